// `tensoryard run`, as a user runs it.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createContext, type Context, type TensorOptions } from 'tensoryard';
import { loadNpy, saveNpy } from 'tensoryard/plugins/checkpoint';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { CLI, node as runNode, outputOf, project } from '../support/processes.js';
import { encode, expectOutputs, node, placeholder, recordedGraph } from './graphs.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

const { path, x, outputs } = recordedGraph('keras_residual');

async function folderWithInput(options?: TensorOptions, files?: Record<string, string>): Promise<string> {
  const folder = project(files);
  await saveNpy(ctx, join(folder, 'in.npy'), ctx.tensor(x.data, { shape: x.shape, ...options }));
  return folder;
}

test('it shards a float64 batch over a list of devices, and reports placements and a trace', async () => {
  const folder = await folderWithInput({ dtype: 'float64' });
  const flags = '--input x=in.npy --device CPU:0,CPU:1 --out a/b --placement --trace trace.json'.split(' ');
  const printed = await outputOf(runNode(folder, CLI, 'run', path, ...flags));
  expect(printed).toMatch(/^Identity:0 +float32\[3,5\] +a.b.Identity\.npy$/m);
  for (const device of ['CPU:0', 'CPU:1']) expect(printed).toMatch(new RegExp(`^Conv2D +${device} +\\d+ +kernel`, 'm'));
  await expectOutputs([await loadNpy(ctx, join(folder, 'a/b/Identity.npy'))], outputs);
  expect(JSON.parse(readFileSync(join(folder, 'trace.json'), 'utf8')).traceEvents.length).toBeGreaterThan(2);
});

test.skipIf(!HAS_GPU)('it opens a GPU that --device names', async () => {
  const [folder, mlp] = [project(), recordedGraph('mlp')];
  await saveNpy(ctx, join(folder, 'in.npy'), ctx.tensor(mlp.x.data, { shape: mlp.x.shape }));
  const flags = '--input x=in.npy --device GPU:0,CPU:0 --out . --placement'.split(' ');
  expect(await outputOf(runNode(folder, CLI, 'run', mlp.path, ...flags))).toMatch(/^MatMul +GPU:0 +3 +kernel/m);
  await expectOutputs([await loadNpy(ctx, join(folder, 'Identity.npy'))], mlp.outputs);
});

test("it runs on a plugin's device, and says what fell back", async () => {
  const plugin = `import { fakeDevice } from 'tensoryard/testing';
    export default () => fakeDevice({ name: 'ACME:0', supports: ['MatMul'] });`;
  const folder = await folderWithInput({}, { 'acme.mjs': plugin });
  const flags = '--input in.npy --plugin acme.mjs --device ACME:0 --placement --json'.split(' ');
  const report = JSON.parse(await outputOf(runNode(folder, CLI, 'run', path, ...flags)));
  expect(Number(report.outputs[0].preview.split(' ')[0])).toBeCloseTo(outputs['Identity:0'].data[0] as number, 5);
  expect(report.placement).toContainEqual(expect.objectContaining({ op: 'MatMul', device: 'ACME:0', count: 3 }));
  const declined = expect.stringContaining('ACME:0 declined');
  expect(report.placement).toContainEqual(expect.objectContaining({ op: 'Conv2D', device: 'CPU:0', reason: declined }));
});

test('output files get safe, distinct names, and --device overrides device fields', async () => {
  const folder = await folderWithInput();
  const names = ['../../up', 'a/b', 'A_B', 'nul', '-rf', 'x'.repeat(300)];
  writeFileSync(
    join(folder, 'g.pb'),
    encode([placeholder('x'), ...names.map((name) => node(name, 'Neg', ['x'], {}, '/gpu:7'))]),
  );
  await outputOf(runNode(folder, CLI, 'run', 'g.pb', '--input', 'x:0=in.npy', '--device', 'cpu:1', '--out', 'out'));
  const stems = ['______up', 'a_b', 'A_B-2', '_nul', '_rf', 'x'.repeat(200)];
  expect(readdirSync(join(folder, 'out')).sort()).toEqual(stems.map((stem) => `${stem}.npy`).sort());
});

test.each([
  [['in.npy'], 'it is a NumPy array'],
  [[path], "the fetches need [ 'x:0' ]"],
  [[path, '--input', 'y=in.npy'], "no 'y:0' to feed"],
  [[path, '--input', 'in.npy', '--device', 'ACME:0'], "there is no device 'ACME:0'"],
  [[path, '--input', 'in.npy', '--out', 'in.npy'], 'Give a folder'],
])('a mistake is one line and status 2: %#', async (args, message) => {
  const { status, stderr } = await runNode(await folderWithInput(), CLI, 'run', ...args);
  expect([status, stderr.trim().split('\n')]).toEqual([2, [expect.stringContaining(message)]]);
});
