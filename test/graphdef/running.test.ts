// Feeds, fetches, pruning, placement and lifetimes.
import {
  API_VERSION,
  attr,
  defineDevice,
  defineOp,
  definePlugin,
  runReference,
  type Context,
  type Tensor,
  type TensorData,
} from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { exportGraph, loadGraph, wire, type NodeDevices } from 'tensoryard/plugins/graphdef';
import { fakeDevice, record } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, memoryOn, open } from '../support/core.js';
import { constant, encode, floats, graphDef, node, placeholder } from './graphs.js';

const AFFINE = encode([
  placeholder('x', [-1, 2]),
  constant('w', floats(2, 3)),
  node('bias', 'PlaceholderWithDefault', ['w'], { dtype: { type: 1 }, shape: { shape: wire.encodeShape([2]) } }),
  node('scaled', 'Mul', ['x', 'w'], { _class: { list: { s: [Buffer.from('loc:@w')] } } }),
  node('__proto__', 'Add', ['scaled:0', 'bias']),
  node('rows', 'Unpack', ['scaled'], { num: { i: 2 }, axis: { i: 1 } }),
]);

const arrays = (tensors: Tensor[]) => Promise.all(tensors.map((tensor) => tensor.array()));

test('a graph lists its ends, and any tensor can be fed or fetched', async () => {
  const graph = await loadGraph(await open(), AFFINE);
  expect(graph.inputs).toEqual([
    { name: 'x:0', dtype: 'float32', shape: [-1, 2], optional: false },
    { name: 'bias:0', dtype: 'float32', shape: [2], optional: true },
  ]);
  expect(graph.outputs).toEqual(['__proto__:0', 'rows:0']);
  expect(await arrays(graph.run({ x: [[1, 1]] }))).toEqual([[[4, 6]], [2]]);
  const fetches = ['rows:1', '__proto__', 'w', 'x', 'rows:1'];
  expect(await arrays(graph.run({ 'x:0': [[1, 2]], bias: [0, 1] }, fetches))).toEqual([
    [6],
    [[2, 7]],
    [2, 3],
    [[1, 2]],
    [6],
  ]);
  expect(await arrays(graph.run({ scaled: [10, 20], w: [1, 1] }, ['__proto__']))).toEqual([[11, 21]]);
  expect(await arrays(graph.run({ x: [[1, 1]], 'rows:0': [9] }, ['rows:0', 'rows:1']))).toEqual([[9], [3]]);
});

test('mistakes in feeds and fetches are named, and leak nothing', async () => {
  const ctx = await open();
  const graph = await loadGraph(ctx, AFFINE);
  const x = [[1, 1]];
  expectThrow(() => graph.run({}), 'INVALID_ARGUMENT', "need [ 'x:0' ]");
  expectThrow(() => graph.run({ y: x }), 'NOT_FOUND', "no 'y' to feed", "'x:0'");
  expectThrow(() => graph.run({ x }, ['toString']), 'NOT_FOUND', "no 'toString' to fetch", "'rows:0'");
  expectThrow(() => graph.run({ x }, ['rows:2']), 'INVALID_ARGUMENT', "no 'rows:2'");
  expectThrow(() => graph.run({ x, 'x:0': x }), 'INVALID_ARGUMENT', 'name one tensor');
  expectThrow(() => graph.run({ x: [1, 2] }), 'INVALID_ARGUMENT', 'is float32[2]. Give float32[-1,2]');
  expectThrow(
    () => graph.run({ scaled: [1, 2, 3] }, ['__proto__']),
    'INVALID_ARGUMENT',
    "node '__proto__'",
    'broadcast',
  );
  expectThrow(() => graph.run({ x }, 'rows' as never), 'INVALID_ARGUMENT', 'array');
  {
    using whole = ctx.tensor(x, { dtype: 'int32' });
    expectThrow(() => graph.run({ x: whole }), 'INVALID_ARGUMENT', 'is int32[1,2]');
    expectThrow(() => graph.run(whole as never), 'INVALID_ARGUMENT', "such as { 'x:0': tensor }");
  }
  graph.dispose();
  expectThrow(() => graph.run({ x }), 'FAILED_PRECONDITION', 'disposed');
  await expectNoLeaks(ctx);
});

const MIXED = encode([
  placeholder('x'),
  node('fine', 'Neg', ['x']),
  node('twice', 'Scale', ['fine'], { factor: { f: 2 } }),
  node('fft', 'FFT', ['twice']),
  node('fft2', 'FFT', ['fft']),
  node('v', 'VarHandleOp'),
  node('read', 'ReadVariableOp', ['v']),
  constant('short', { dtype: 5 }),
  node('merge', 'Merge', ['x', 'next']),
  node('next', 'NextIteration', ['merge']),
  node('odd', 'Neg', ['x'], { fast: { b: true } }),
  node('all', 'AddN', ['fft2', 'read', 'short', 'merge', '^odd']),
]);

test('one error lists all that is unsupported, if the fetches need it', async () => {
  const graph = await loadGraph(await open(), MIXED);
  expect(await arrays(graph.run({ x: 1 }, ['fine']))).toEqual([-1]);
  const listed = [
    "Scale ('twice'), FFT ('fft' and 1 more)",
    "VarHandleOp ('v'), ReadVariableOp ('read'): Variables must be frozen",
  ];
  listed.push("Const ('short'): dtype int16", "NextIteration ('next'): Control flow", "Neg ('odd'): attribute 'fast'");
  expectThrow(() => graph.run({ x: 1 }), 'UNIMPLEMENTED', ...listed);
});

test("a plugin's op fills a gap", async () => {
  const ctx = await open();
  const graph = await loadGraph(ctx, MIXED);
  expectThrow(() => graph.run({ x: 3 }, ['twice']), 'UNIMPLEMENTED', 'Scale');
  const scale = defineOp({
    name: 'Scale',
    inputs: [{ name: 'x', type: 'float32' }],
    attrs: { factor: attr.float() },
    infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
    reference: ({ inputs, attrs }) => [(inputs[0].data as Float32Array).map((x) => x * attrs.factor)],
  });
  await ctx.use(definePlugin({ name: 'scale', apiVersion: API_VERSION, setup: (host) => host.registerOp(scale) }));
  expect(await arrays(graph.run({ x: 3 }, ['twice']))).toEqual([-6]);
});

const ASSERTING = encode([
  placeholder('x', []),
  constant('zero', { dtype: 1 }),
  constant('why', { dtype: 7, string_val: [Buffer.from('x must be positive')] }),
  node('y', 'Sqrt', ['x', '^checks']),
  node('checks', 'NoOp', ['^assert', '^x', '^finite']),
  node('positive', 'Greater', ['x', 'zero']),
  node('assert', 'Assert', ['positive', 'why', 'x'], { T: { list: { type: [7, 1] } } }),
  node('finite', 'CheckNumerics', ['x'], { message: { s: Buffer.from('x is wild') } }),
]);

test.each([true, false])('control inputs run first, and a failed one fails the run (compiled: %s)', async (compile) => {
  const ctx = await open();
  await ctx.register(fakeDevice({ name: 'GPU:0', dtypes: ['float32', 'int32', 'bool'], delayMs: 0 }));
  await ctx.register(parallelDevice({ name: 'MESH:0', components: ['CPU:0', 'CPU:1'] }));
  const [graph] = await Promise.all([0, 1].map(() => loadGraph(ctx, ASSERTING, { compile })));
  expect(graph.outputs).toEqual(['y:0']);
  await ctx.tidy(async () => {
    const { value, ops } = record(ctx, () => graph.run({ x: 4 }));
    expect(await arrays(value)).toEqual([2]);
    expect(ops.map(({ op }) => op).join()).toMatch(/Greater.*Assert.*Sqrt/);
    for (const device of ['CPU:0', 'GPU:0', 'MESH:0']) {
      const run = (x: number) => ctx.device(device, () => graph.run({ x }, ['y', 'zero']));
      for (const result of run(-4)) await expectReject(result.ready(), 'INVALID_ARGUMENT', 'x must be positive');
      await expectReject(run(Infinity)[0].ready(), 'INVALID_ARGUMENT', 'x is wild');
      await run(4)[0].ready();
      if (device === 'CPU:0') await ctx.sync();
    }
    graph.run({ x: -4 });
    await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'x must be positive');
  });
  graph.dispose();
  await expectNoLeaks(ctx);
});

test.each([true, false])('an assertion on a shape fails the run (compiled: %s)', async (compile) => {
  const nodes = [
    placeholder('x'),
    constant('one', { dtype: 3, int_val: [1] }),
    node('size', 'Size', ['x']),
    node('single', 'Equal', ['size', 'one']),
    node('assert', 'Assert', ['single', 'size'], { T: { list: { type: [3] } } }),
    node('y', 'Neg', ['x', '^assert']),
  ];
  const graph = await loadGraph(await open(), encode(nodes), { compile });
  await expectReject(arrays(graph.run({ x: [1, 2] })), 'INVALID_ARGUMENT', 'assertion failed: [2]');
  expect(await arrays(graph.run({ x: [1] }))).toEqual([[-1]]);
});

test('an assertion survives being exported again', async () => {
  const ctx = await open();
  const graph = await loadGraph(ctx, ASSERTING);
  const bytes = await exportGraph(ctx, (x) => graph.run({ x }), { inputs: { x: { dtype: 'float32', shape: [] } } });
  const again = await loadGraph(ctx, bytes);
  expect(await arrays(again.run({ x: 4 }))).toEqual([2]);
  await expectReject(arrays(again.run({ x: -4 })), 'INVALID_ARGUMENT', 'x must be positive');
});

test('only the branch that is taken runs, and a constant condition still compiles', async () => {
  const ctx = await open();
  const nodes = [
    placeholder('x'),
    constant('no', { dtype: 10 }),
    node('training', 'PlaceholderWithDefault', ['no'], { dtype: { type: 10 } }),
    node('switch', 'Switch', ['x', 'training']),
    node('pivot', 'Identity', ['switch:1']),
    { ...constant('noise', floats(9)), input: ['^pivot'] },
    node('negated', 'Neg', ['switch']),
    node('y', 'Merge', ['noise', 'negated']),
  ];
  const graph = await loadGraph(ctx, encode(nodes));
  await ctx.tidy(async () => {
    using whole = ctx.fn((x: Tensor) => graph.run({ x }, ['y', 'y:1']));
    expect(await arrays(whole(ctx.tensor([2])))).toEqual([[-2], 1]);
    for (const training of [true, false])
      expect(await arrays(graph.run({ x: [2], training }))).toEqual([[training ? 9 : -2]]);
  });
  expectThrow(() => graph.run({ x: 2 }, ['noise']), 'INVALID_ARGUMENT', "'noise:0' is in a branch that is not taken");
  expectThrow(() => graph.run({ x: 2, training: [true] }), 'INVALID_ARGUMENT', "node 'switch'", 'not a scalar');
  graph.dispose();
  await expectNoLeaks(ctx);
});

test('a feed may decide a shape', async () => {
  const nodes = [placeholder('x'), placeholder('shape', [2], 'int32'), node('y', 'Reshape', ['x', 'shape'])];
  const graph = await loadGraph(await open(), encode(nodes));
  expect(await arrays(graph.run({ x: [1, 2], shape: [2, 1] }))).toEqual([[[1], [2]]]);
  expect(await arrays(graph.run({ x: [1, 2], shape: [1, 2] }))).toEqual([[[1, 2]]]);
});

test("numbers that are fed in a node's place take its dtype", async () => {
  const int32 = { T: { type: 3 } };
  const nodes = [
    placeholder('x'),
    constant('axis', { dtype: 3 }),
    node('read', 'Identity', ['axis'], int32),
    node('size', 'Size', ['x'], { T: { type: 1 } }),
    node('wide', 'Cast', ['read'], { SrcT: { type: 3 }, DstT: { type: 9 } }),
    node('best', 'TopKV2', ['x', 'axis'], { T: { type: 2 } }),
    node('same', 'Equal', ['read', 'size'], int32),
  ];
  const graph = await loadGraph(await open(), encode(nodes));
  const feeds = { axis: 1, read: 1, size: 1, wide: [1], best: [1], 'best:1': [[0]], same: true };
  const dtypes = graph.run(feeds, Object.keys(feeds)).map(({ dtype }) => dtype);
  expect(dtypes).toEqual(['int32', 'int32', 'int32', 'int64', 'float64', 'int32', 'bool']);
});

test("TensorFlow 1's retired ops run, and its empty placeholder shape is any shape", async () => {
  const nodes = [
    placeholder('x', []),
    ...[1, 3, 10, 4].map((value, i) => constant(`c${i}`, floats(value, value))),
    node('y', 'BatchNormWithGlobalNormalization', ['x', 'c0', 'c1', 'c2', 'c3'], {
      variance_epsilon: { f: 1 },
      scale_after_normalization: { b: true },
    }),
    node('best', 'TopK', ['y'], { k: { i: 1 } }),
  ];
  const graph = await loadGraph(await open(), graphDef.encode({ node: nodes }));
  const results = graph.run({ x: [[[[2, 5]]]] }, ['y', 'best:1']);
  expect((await arrays(results)).flat(4)).toEqual([12, 18, 1]);
});

test('random ops draw anew for each node and each run', async () => {
  const draw = (name: string) => node(name, 'RandomUniform', ['shape'], { dtype: { type: 1 } });
  const shape = constant('shape', { dtype: 3, tensor_shape: wire.encodeShape([1]), int_val: [4] });
  const graph = await loadGraph(await open(), encode([shape, draw('a'), draw('b')]));
  expect(new Set((await arrays([...graph.run(), ...graph.run()])).map(String)).size).toBe(4);
});

const PLACED = encode([
  placeholder('x'),
  node('a', 'Neg', ['x'], {}, '/device:GPU:0'),
  node('b', 'Abs', ['a'], {}, '/job:localhost/replica:0/task:0/device:CPU:2'),
  node('c', 'Square', ['b']),
]);

async function devicesOf(ctx: Context, devices?: NodeDevices): Promise<string[]> {
  using graph = await loadGraph(ctx, PLACED, { devices });
  return ctx.device('CPU:1', () => graph.run({ x: 2 }, ['a', 'b', 'c'])).map(({ device }) => device);
}

test('device fields are kept, remapped or cleared', async () => {
  const ctx = await open();
  const expectOn = async (devices: NodeDevices | undefined, ...names: string[]) =>
    expect(await devicesOf(ctx, devices)).toEqual(names.map(full));
  await expectReject(devicesOf(ctx), 'INVALID_ARGUMENT', "node 'a'", 'there is no device', 'clears or remaps');
  await expectOn('clear', 'CPU:1', 'CPU:1', 'CPU:1');
  await expectOn({ GPU: 'CPU:0' }, 'CPU:0', 'CPU:2', 'CPU:1');
  await expectOn({ 'gpu:0': null, 'ACME:3': 'CPU:1', '/job:localhost': 'CPU:0' }, 'CPU:1', 'CPU:0', 'CPU:1');
  await expectOn((_, { op }) => (op === 'Square' ? 'CPU:2' : null), 'CPU:1', 'CPU:1', 'CPU:2');
  await expectReject(devicesOf(ctx, (() => 3) as never), 'INVALID_ARGUMENT', 'the answer is 3');
  await ctx.register(fakeDevice({ name: 'GPU:0' }));
  await expectOn(undefined, 'GPU:0', 'CPU:2', 'CPU:1');
});

test('weights go once to each device that runs the graph, outlive a tidy, and are freed by dispose', async () => {
  const ctx = await open();
  const weights = floats(...Array.from({ length: 1000 }, (_, i) => i));
  const nodes = [
    placeholder('x'),
    constant('w', weights),
    node('read', 'Identity', ['w']),
    node('y', 'Mul', ['x', 'read']),
  ];
  const bytes = encode(nodes);
  const graph = await loadGraph(ctx, bytes);
  bytes.fill(0);
  for (const x of [2, [2], [[2]]]) {
    await ctx.tidy(async () => {
      const [y] = graph.run({ x: ctx.tensor(x, { device: 'CPU:1' }) });
      expect([y.device, (await y.data())[999]]).toEqual([full('CPU:1'), 1998]);
    });
  }
  expect(['CPU:0', 'CPU:1'].map((device) => memoryOn(ctx, device).bytes)).toEqual([0, 4000]);
  graph.run({}, ['w'])[0].dispose();
  expect(memoryOn(ctx, 'CPU:0').bytes).toBe(4000);
  graph.dispose();
  await expectNoLeaks(ctx);
});

test('weights go again to a device that has been replaced', async () => {
  const ctx = await open();
  const graph = await loadGraph(ctx, AFFINE);
  for (let round = 0; round < 2; round++) {
    await ctx.register(fakeDevice({ name: 'GPU:0' }));
    await expectTensor(ctx.device('GPU:0', () => graph.run({ x: [[1, 1]] }))[0], 'GPU:0', [[4, 6]]);
    await ctx.unregister('GPU:0');
  }
});

test.each([
  ['FLAKY:0', true],
  ['FLAKY:0', false],
  ['MESH:0', true],
])('weights go again after a failed upload to %s (compiled: %s)', async (device, compile) => {
  const ctx = await open();
  let isDown = true;
  await ctx.register(
    defineDevice<TensorData>({
      name: 'FLAKY:0',
      kind: 'physical',
      copyIn: ({ data }) => (isDown && data.length === 2 ? Promise.reject(new Error('no link')) : data.slice()),
      copyOut: (data) => data.slice(),
      execute: (op, host) =>
        runReference(
          host.record(op.name)!,
          op,
          op.inputs.map(({ payload }) => payload),
        ),
    }),
  );
  await ctx.register(parallelDevice({ name: 'MESH:0', components: ['CPU:1', 'FLAKY:0'] }));
  const nodes = [placeholder('x'), constant('w', floats(2, 3)), node('y', 'Mul', ['x', 'w'])];
  const graph = await loadGraph(ctx, encode(nodes), { compile });
  const run = () => ctx.device(device, () => graph.run({ x: 2 })[0]);
  const first = run();
  await expectReject(ctx.sync(), 'UNKNOWN', 'no link');
  isDown = false;
  const second = run();
  await second.ready();
  expect([first.failed, second.failed]).toEqual([true, false]);
});
