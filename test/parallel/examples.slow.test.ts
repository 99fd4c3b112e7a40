// The examples and pages that use the parallel device and checkpoints, run as a user would run them.
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { describeCheckpoint, saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect, onTestFinished, test, vi } from 'vitest';
import { openContext, temporaryFolder } from '../checkpoint/support.js';

const ROOT = new URL('../..', import.meta.url);
const MNIST = 'examples/mnist/index.js';

async function node(...args: string[]): Promise<string> {
  const options = {
    cwd: ROOT,
    env: { ...process.env, FORCE_COLOR: '0' },
    timeout: 55_000,
  };
  return (await promisify(execFile)(process.execPath, args, options)).stdout;
}

test('the tensor-parallel example splits its weights and learns as one device does', async () => {
  const output = await node('examples/tensor-parallel.js');
  expect(output).toMatch(/0:84\].*84:167\].*167:250\].*\n.*CPU:0.*CPU:1.*CPU:2/);
  const losses = [...output.matchAll(/loss (\S+) split, (\S+) on/g)].map(([, split, whole]) => [+split, +whole]);
  expect(losses).toHaveLength(4);
  for (const [split, whole] of losses) expect(split).toBeCloseTo(whole, 4);
  expect(losses[3][0]).toBeLessThan(losses[0][0] / 10);
});

test('MNIST reaches 97% with its defaults, and shows where its first step ran', { timeout: 180_000 }, async () => {
  const output = await node(MNIST);
  expect(output).toMatch(/^ +\[LOG:0\] MatMul\(float32\[64,784\].* on CPU:0, CPU:1$/m);
  expect(output).toMatch(/^ +\d+ ran on CPU:0 and CPU:1: MatMul, /m);
  expect(output.split('\n').findIndex((line) => line.startsWith('step '))).toBeLessThan(12);
  expect(output).toMatch(/^step \d+\/\d+ +loss [\d.]+ +\d+ samples\/s$/m);
  expect(Number(/test accuracy: (\d+\.\d)%\n$/.exec(output)![1])).toBeGreaterThanOrEqual(97);
});

test('the MNIST CNN learns on three devices', { timeout: 180_000 }, async () => {
  const output = await node(MNIST, '--model', 'cnn', '--devices', '3', '--steps', '60');
  expect(Number(/test accuracy: (.*)%/.exec(output)![1])).toBeGreaterThan(80);
});

test('MNIST, stopped and then killed, resumes to the weights of an unbroken run', async () => {
  const ctx = await openContext();
  const folder = temporaryFolder();
  const [unbroken, broken] = [join(folder, 'unbroken'), join(folder, 'broken')];
  const whole = await node(MNIST, '--steps', '160', '--checkpoint', unbroken);
  const [accuracy, percent] = /test accuracy: (.*)%/.exec(whole)!;
  expect(Number(percent)).toBeGreaterThan(90);

  await node(MNIST, '--steps', '7', '--checkpoint', broken);
  const child = spawn(process.execPath, [MNIST, '--steps', '160', '--checkpoint', broken], {
    cwd: ROOT,
    stdio: 'ignore',
  });
  const closed = once(child, 'close');
  onTestFinished(() => void child.kill('SIGKILL'));
  const savedStep = async () => Number((await describeCheckpoint(ctx, broken)).metadata.step);
  await vi.waitUntil(async () => (await savedStep()) >= 50, { timeout: 50_000, interval: 5 });
  child.kill('SIGKILL');
  await closed;

  const step = await savedStep();
  const resumed = await node(MNIST, '--steps', '160', '--checkpoint', broken);
  expect(resumed).toContain(`Resuming from step ${step}`);
  expect(resumed).toContain(accuracy);
  expect(readFileSync(broken).equals(readFileSync(unbroken))).toBe(true);
  expect(await node(MNIST, '--steps', '160', '--checkpoint', broken, '--devices', '3')).toContain(accuracy);
}, 120_000);

test('MNIST explains a checkpoint that it cannot use, and leaves the file alone', async () => {
  const folder = temporaryFolder();
  const [other, damaged] = [join(folder, 'other'), join(folder, 'damaged')];
  await saveTensors(await openContext(), other, {}, { metadata: { model: 'cnn', step: '3' } });
  writeFileSync(damaged, 'cut');
  for (const [path, message] of [
    [other, 'not a checkpoint of the mlp'],
    [damaged, 'truncated'],
    [join(folder, 'no', 'file'), 'its directory exists'],
  ]) {
    await expect(node(MNIST, '--checkpoint', path)).rejects.toMatchObject({
      code: 1,
      stderr: expect.stringContaining(message),
    });
  }
  expect(readFileSync(damaged, 'utf8')).toBe('cut');
});
