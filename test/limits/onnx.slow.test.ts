// ONNX files at each limit, and just past it. Where the limit is gigabytes, a file at it gets as far as the next check.
import { truncateSync } from 'node:fs';
import { join } from 'node:path';
import protobuf from 'protobufjs';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { expect, test, vi } from 'vitest';
import { graph, ints, model, node, tensorProto, values, type ModelParts } from '../onnx/models.js';
import { expectReject, open } from '../support/core.js';
import { project } from '../support/processes.js';
import { SOAK } from '../support/soak.js';

const NEG = { inputs: { x: 'float32' }, outputs: ['y'], nodes: ['y = Neg(x)'] };
const UINT8 = 2;

async function load(parts: Partial<ModelParts>) {
  return loadOnnx(await open(), model({ ...NEG, ...parts }));
}

async function expectNegates(parts: Partial<ModelParts>): Promise<void> {
  using loaded = await load(parts);
  expect(await loaded.run({ x: 3 }).y.array()).toBe(-3);
}

const local = (name: string, nodes: string[]) => ({
  name,
  domain: 'local',
  input: ['x'],
  output: ['y'],
  opset_import: [{ domain: '', version: 21 }],
  node: nodes.map((text) => node(text)),
});

/** Sizes that add up to `bytes`, in tensors of 1 GiB. */
const pieces = (bytes: number): number[] =>
  Array.from({ length: Math.ceil(bytes / 2 ** 30) }, (_, i) => Math.min(2 ** 30, bytes - i * 2 ** 30));

test('one tensor', async () => {
  const claiming = (bytes: number) => load({ weights: { w: { dims: [bytes], data_type: UINT8 } } });
  await expectReject(claiming(2 ** 31 - 1), 'DATA_LOSS', 'but has 0');
  await expectReject(claiming(2 ** 31), 'RESOURCE_EXHAUSTED', '2 GiB');
});

test('external data', async () => {
  const external = (length: number, i: number) => [
    `w${i}`,
    { dims: [length], data_type: UINT8, data_location: 1, external_data: [{ key: 'location', value: `${i}` }] },
  ];
  const claiming = (bytes: number) => load({ weights: Object.fromEntries(pieces(bytes).map(external)) });
  await expectReject(claiming(2 ** 35), 'FAILED_PRECONDITION', "Give the model's path");
  await expectReject(claiming(2 ** 35 + 1), 'RESOURCE_EXHAUSTED', '32 GiB');
});

test('sparse tensors', async () => {
  const sparse = (length: number, i: number) => ({
    dims: [length],
    values: tensorProto(values('uint8', [1], [1]), `w${i}`),
    indices: tensorProto(ints(0)),
  });
  await expectNegates({ sparse: pieces(2 ** 32).map(sparse) });
  await expectReject(load({ sparse: pieces(2 ** 32 + 1).map(sparse) }), 'RESOURCE_EXHAUSTED', '4 GiB');
});

test('calls inside calls', async () => {
  const calls = (depth: number) => ({
    nodes: [`y = local.F${depth - 1}(x)`],
    functions: Array.from({ length: depth }, (_, i) =>
      local(`F${i}`, [i === 0 ? 'y = Neg(x)' : `y = local.F${i - 1}(x)`]),
    ),
  });
  await expectNegates(calls(100));
  await expectReject(load(calls(101)), 'INVALID_ARGUMENT', 'over 100 deep');
});

test('branches inside branches', async () => {
  const branching = (depth: number, y: string): object => {
    if (depth === 0) return node(`${y} = Neg(x)`);
    const [then_branch, else_branch] = [branching(depth - 1, `${y}t`), `${y}t = Identity(x)`].map((each) =>
      graph({ nodes: [each], outputs: { [`${y}t`]: { dtype: 'float32', shape: [] } } }),
    );
    return node(`${y} = If(flag)`, { then_branch, else_branch });
  };
  const nested = (depth: number) => ({ nodes: [node('flag = Cast(x)', { to: 9 }), branching(depth, 'y')] });
  await expectNegates(nested(31));
  // The test's own writer has the same limit.
  const writer = vi.spyOn(protobuf.util, 'recursionLimit' as never, 'get').mockReturnValue(200 as never);
  const bytes = model({ ...NEG, ...nested(32) });
  writer.mockRestore();
  await expectReject(loadOnnx(await open(), bytes), 'DATA_LOSS', 'nest over 100 deep');
});

test.runIf(SOAK > 1)('fields and list items in one node (in a soak)', async () => {
  const listing = (length: number) => ({
    nodes: [...NEG.nodes, node('z = Constant()', { value_ints: new Array(length).fill(0) })],
  });
  // The node's other fields count too.
  await expectNegates(listing(2 ** 22 - 16));
  await expectReject(load(listing(2 ** 22)), 'RESOURCE_EXHAUSTED', 'list items');
});

test.runIf(SOAK > 1)('nodes (in a soak)', async () => {
  const unused = (count: number, op: string) => Array.from({ length: count }, (_, i) => `v${i} = ${op}(x)`);
  const functions = [local('F', [...NEG.nodes, ...unused(997, 'Neg')])];
  // Each call counts 1,000: itself, its output and its body. The graph's input counts one.
  const nodes = (count: number) => ({
    functions,
    nodes: [...unused(999, 'local.F'), ...NEG.nodes, ...unused(count - 999_002, 'Neg').map((text) => `u${text}`)],
  });
  await expectNegates(nodes(1_000_000));
  await expectReject(load(nodes(1_000_001)), 'RESOURCE_EXHAUSTED', '1000000 nodes');
});

test.runIf(SOAK > 1)("the model's file (in a soak)", async () => {
  const [ctx, path] = [await open(), join(project({ 'zeros.onnx': '' }), 'zeros.onnx')];
  truncateSync(path, 2 ** 31 - 1);
  await expectReject(loadOnnx(ctx, path), 'DATA_LOSS');
  truncateSync(path, 2 ** 31);
  await expectReject(loadOnnx(ctx, path), 'RESOURCE_EXHAUSTED', 'under 2 GiB');
});
