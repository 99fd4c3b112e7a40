// The device examples run as scripts, and work as modules.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { add, div, exp, neg } from 'tensoryard/ops';
import { addFakeDevices, assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, onTestFinished, test } from 'vitest';
import boardDevice from '../../examples/async-driver.mjs';
import comparingDevice from '../../examples/compare-devices.mjs';
import { serve } from '../../examples/http-server.mjs';
import nanGuard from '../../examples/nan-guard.mjs';
import { expectNoLeaks, expectReject, open } from '../support/core.js';
import { node, outputOf, project, ROOT } from '../support/processes.js';

test.each([
  ['nan-guard.mjs', /^Caught: Log\(float32\[3\]\) made NaN at element 2 of output 0/],
  [
    'compare-devices.mjs',
    /^First difference: Sigmoid\(float32\[3\]\) on HASTY:0: element 1 of output 0 is 0.25, not 0.268/,
  ],
  ['async-driver.mjs', /^\[\[8,12\],\[18,26\]\]\n16 bytes in use/],
])('%s runs', async (file, printed) => {
  expect(await outputOf(node(ROOT, `examples/${file}`))).toMatch(printed);
});

test('the NaN guard blames the op that makes a bad value, and no op that passes one on', async () => {
  const ctx = await open();
  const device = await ctx.register(nanGuard());
  await ctx.tidy(async () => {
    await expectReject(neg(div(ctx.tensor([1], { device }), 0)).data(), 'OUT_OF_RANGE', 'RealDiv', 'made Infinity');
    expect(await neg(ctx.tensor([Infinity], { device })).array()).toEqual([-Infinity]);
  });
  await expectNoLeaks(ctx);
});

test('the comparing device is silent on devices that agree, and reports a failure as a difference', async () => {
  const ctx = await open();
  const [gpu] = await addFakeDevices(ctx, { fail: ({ name }) => name === 'Neg' });
  const device: any = await ctx.register(comparingDevice({ suspect: gpu.name }));
  const result = await ctx.tidy(() => neg(add(exp(ctx.tensor([0], { device })), 1)).array());
  expect(result).toEqual([-2]);
  expect(device.differences()).toEqual([{ op: 'Neg', message: expect.stringContaining('it failed') }]);
  await expectNoLeaks(ctx);
});

test('the device with an asynchronous driver conforms', async () => {
  const report = await checkDevice(boardDevice);
  assertConforms(report);
  expect(Object.keys(report.coverage.native)).toEqual(['AddV2', 'Mul', 'MatMul']);
});

async function post(url: string, body: string): Promise<{ status: number; body: any }> {
  const response = await fetch(url, { method: 'POST', body });
  return { status: response.status, body: await response.json() };
}

test('the server spreads requests over its devices, refuses bad ones, and goes round a lost device', async () => {
  const ctx = await open();
  const gpus = await addFakeDevices(ctx, { count: 3, delayMs: 2 });
  const server = await serve(ctx, gpus);
  const url = `http://127.0.0.1:${server.address().port}/predict`;
  const burst = () => Promise.all(Array.from({ length: 9 }, () => post(url, '{"rows":[[1,2,3,4]]}')));
  const devicesOf = (answers: { body: any }[]) => [...new Set(answers.map(({ body }) => body.device))].sort();
  try {
    const answers = await burst();
    expect(devicesOf(answers)).toEqual(['GPU:0', 'GPU:1', 'GPU:2']);
    const { probabilities } = answers[0].body;
    expect(probabilities[0].reduce((a: number, b: number) => a + b)).toBeCloseTo(1, 5);
    for (const { body } of answers) expect(body.probabilities).toEqual(probabilities);

    for (const bad of ['{"rows":[[1,2]]}', '{}', 'null', 'rows']) expect((await post(url, bad)).status).toBe(400);
    expect((await post(url, ' '.repeat(2 << 20))).status).toBe(413);
    gpus[1].lose();
    expect(devicesOf(await burst())).toEqual(['GPU:0', 'GPU:2']);
  } finally {
    await once(server.close(), 'close');
  }
  await expectNoLeaks(ctx);
});

test('the server runs as a script, and ends on a signal', async () => {
  const child = spawn(process.execPath, ['examples/http-server.mjs', '0'], { cwd: ROOT });
  onTestFinished(() => void child.kill('SIGKILL'));
  const [url] = /http:\S+/.exec(String(await once(child.stdout, 'data')))!;
  expect(await post(url, '{"rows":[[1,2,3,4]]}')).toMatchObject({ status: 200, body: { device: 'CPU:0' } });
  child.kill('SIGTERM');
  expect(await once(child, 'exit')).toEqual([0, null]);
});

test('the placement tests pass', async () => {
  const folder = project({ 'placement.test.mjs': readFileSync(join(ROOT, 'examples/placement.test.mjs'), 'utf8') }, [
    'vitest',
  ]);
  expect(await outputOf(node(folder, 'node_modules/vitest/vitest.mjs', 'run'))).toMatch(/Tests +5 passed/);
});
