// The release's examples, and plugins that were built on it, run unchanged on today's package.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { describe, expect, onTestFinished, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { CLI, node, outputOf, project, ROOT } from '../support/processes.js';
import { recorded, recordedJson } from './support.js';

const example = (name: string, ...args: string[]) => outputOf(node(ROOT, recorded('examples', name), ...args));
const VITEST = 'node_modules/vitest/vitest.mjs';

const PRINTED = {
  'async-driver.mjs': /^\[\[8,12\],\[18,26\]\]\n16 bytes in use/,
  'compare-devices.mjs': /^First difference: Sigmoid\(float32\[3\]\) on HASTY:0: element 1 of output 0 is 0.25/,
  'gpu.mjs': /step 200: loss 0\.03/,
  'graphdef.mjs': /on CPU:1: .* as the model gives\nsharded: .* as the model gives\n$/,
  'nan-guard.mjs': /^Caught: Log\(float32\[3\]\) made NaN at element 2 of output 0/,
  'tensor-parallel.js': /\[64,84\] on CPU:0[^]*loss (0\.\d{3})\d* split, \1\d* on.*\n$/,
  'tfjs-backend.mjs': /^Accuracy on new images: 100%[^]*mapped, 0 forwarded/,
  'tfjs-device.mjs': /\{ CPU:0: 30, TFJS:0: 30, TFJS:1: 30 \}\n$/,
};

describe('the examples', { timeout: 180_000 }, () => {
  test('are all run', () => {
    // test/cluster/starting.slow.test.ts runs cluster.mjs, since it has servers.
    const others = ['cluster.mjs', 'http-server.mjs', 'is-main.mjs', 'mnist', 'placement.test.mjs'];
    expect(readdirSync(recorded('examples')).sort()).toEqual([...Object.keys(PRINTED), ...others].sort());
  });

  for (const [name, printed] of Object.entries(PRINTED))
    test.skipIf(name === 'gpu.mjs' && !HAS_GPU)(name, async () => expect(await example(name)).toMatch(printed));

  test('http-server.mjs', async () => {
    const child = spawn(process.execPath, [recorded('examples/http-server.mjs'), '0']);
    onTestFinished(() => void child.kill('SIGKILL'));
    const [url] = /http:\S+/.exec(String(await once(child.stdout, 'data')))!;
    const response = await fetch(url, { method: 'POST', body: '{"rows":[[1,2,3,4]]}' });
    const { probabilities }: any = await response.json();
    expect(probabilities[0].reduce((a: number, b: number) => a + b)).toBeCloseTo(1, 5);
    child.kill('SIGTERM');
    expect(await once(child, 'exit')).toEqual([0, null]);
  });

  test('placement.test.mjs', async () => {
    const files = { 'placement.test.mjs': readFileSync(recorded('examples/placement.test.mjs'), 'utf8') };
    expect(await outputOf(node(project(files, ['vitest']), VITEST, 'run'))).toMatch(/Tests +5 passed/);
  });

  test.each([
    ["the release's MNIST", recorded('examples/mnist/index.js')],
    ["today's MNIST", 'examples/mnist/index.js'],
  ])("%s resumes the release's checkpoint, and gets as far as the release did", async (_, script) => {
    const { savedSteps, steps, accuracy } = recordedJson('mnist.json');
    const path = join(project(), 'mnist.safetensors');
    copyFileSync(recorded('files/mnist.safetensors'), path);
    const printed = await outputOf(node(ROOT, script, '--model', 'cnn', '--steps', `${steps}`, '--checkpoint', path));
    expect(printed).toContain(`Resuming from step ${savedSteps}`);
    // Another BLAS rounds differently, which can change a few of the 10,000 guesses.
    expect(Math.abs(Number(/test accuracy: (.*)%/.exec(printed)![1]) - accuracy)).toBeLessThan(0.15);
  });
});

describe('a plugin', { timeout: 180_000 }, () => {
  test("that the release's `tensoryard new` wrote compiles and passes its tests", async () => {
    const folder = project(recordedJson('new-project.json'), ['@types', 'tsx', 'typescript', 'vitest']);
    await outputOf(node(folder, 'node_modules/typescript/bin/tsc'));
    expect(await outputOf(node(folder, VITEST, 'run'))).toMatch(/Tests +3 passed/);
  });

  test("with the release's SDK bundled into it works in a program, on a thread and in the command", async () => {
    const folder = project({ 'host.mjs': readFileSync(join(import.meta.dirname, 'plugin-host.mjs'), 'utf8') });
    writeFileSync(join(folder, 'plugin.mjs'), gunzipSync(readFileSync(recorded('bundled-plugin.mjs.gz'))));
    expect(JSON.parse(await outputOf(node(folder, 'host.mjs')))).toEqual({
      eager: { value: [-1, -8], gradient: [-3, -12] },
      traced: { value: [-1, -8], gradient: [-3, -12] },
      wrapped: { value: [-1, -2], watched: ['Neg'] },
      threaded: [-1, -2],
      failure: { isStatusError: true, code: 'DATA_LOSS' },
    });
    const listed = await outputOf(node(folder, CLI, 'devices', '--plugin', './plugin.mjs', '--no-config', '--json'));
    expect(listed).toContain('ACME:0');
  });
});
