// Rank, size and list length: things work at each limit, and are refused past it.
import { attr, defineDevice, defineOp, grad, LIMITS, wrapDevice, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow, open } from '../support/core.js';
import { scaled } from '../support/soak.js';
import { nested } from './support.js';

const total = (x: Tensor) => ops.sum(x).dataSync()[0];
const holes = () => new Array(2 ** 32 - 1);

test('rank', async () => {
  const ctx = await open();
  const shape = new Array<number>(LIMITS.rank).fill(1).fill(2, -4);
  const x = ops.ones(ctx, shape);
  const twice = shape.map((_, axis) => (axis % 15 === 0 ? 2 : 1));
  expect([ops.transpose(x), ops.tile(x, twice), ops.matMul(x, x)].map(total)).toEqual([16, 128, 32]);
  expect([...grad((x) => ops.tile(x, twice))(x).dataSync()]).toEqual(new Array(16).fill(8));
  expect(await ctx.tensor(nested(LIMITS.rank, 7)).array()).toEqual(nested(LIMITS.rank, 7));

  for (const make of [
    () => ops.expandDims(x),
    () => ops.stack([x, x]),
    () => ops.ones(ctx, [...shape, 1]),
    () => ctx.tensor(1, { shape: holes() }),
    () => ctx.tensor(nested(LIMITS.rank + 1, 7)),
    () => ops.add(x, nested(100_000, 7)),
  ])
    expectThrow(make, 'INVALID_ARGUMENT', `${LIMITS.rank}`);
});

test('elements, on a device that has room for any number', async () => {
  const ctx = await open();
  const kernels = { Fill: { run: () => [{}] } };
  await ctx.register(defineDevice({ name: 'VAST:0', copyIn: () => ({}), copyOut: () => new Float32Array(), kernels }));
  const zeros = (shape: number[]) => ctx.device('VAST:0', () => ops.zeros(ctx, shape));
  expect(zeros([65535, 65537]).shape.reduce((a, b) => a * b)).toBe(LIMITS.elements);
  expectThrow(() => zeros([65536, 65536]), 'RESOURCE_EXHAUSTED', '[65536,65536]', `${LIMITS.elements}`);
});

test("an empty tensor's other axes count as its elements", async () => {
  const ctx = await open();
  const empty = ctx.tensor([], { shape: [65535, 0, 65537] });
  expect([total(empty), total(ops.softmax(empty)), total(ops.cumsum(empty, 1))]).toEqual([0, 0, 0]);
  expectThrow(() => ctx.tensor([], { shape: [65536, 0, 65536] }), 'RESOURCE_EXHAUSTED', 'zeros aside');
  expectThrow(() => ops.tile(empty, [2, 1, 1]), 'RESOURCE_EXHAUSTED', 'zeros aside');
  expectThrow(() => ops.reshape(empty, [0, 2 ** 30, 2 ** 30]), 'RESOURCE_EXHAUSTED', 'zeros aside');
});

test('stringElements', async () => {
  const ctx = await open();
  const [a, length] = [ctx.tensor(['a']), scaled(LIMITS.stringElements)];
  const strings = await ops.tile(a, [length]).data();
  expect([strings.length, strings.at(-1)]).toEqual([length, 'a']);
  expectThrow(() => ops.tile(a, [LIMITS.stringElements + 1]), 'RESOURCE_EXHAUSTED', 'A string tensor');
  const rows = new Array(4097).fill(new Array(4096).fill('a'));
  expectThrow(() => ctx.tensor(rows), 'RESOURCE_EXHAUSTED', 'A string tensor');
});

test('literalBytes', async () => {
  const ctx = await open();
  const lengths: number[] = [];
  const copyIn = (tensor: { data: { length: number } }) => (lengths.push(tensor.data.length), {});
  await ctx.register(defineDevice({ name: 'VAST:0', copyIn, copyOut: () => new Float32Array() }));
  // Pages that are never touched take no memory.
  const values = new Float64Array(LIMITS.literalBytes / 8 + 1);
  const length = scaled(LIMITS.literalBytes / 8, 1024);
  ctx.tensor(values.subarray(0, length), { device: 'VAST:0' });
  expect(lengths).toEqual([length]);
  expectThrow(() => ctx.tensor(values, { device: 'VAST:0' }), 'RESOURCE_EXHAUSTED', `${LIMITS.literalBytes}`);
  for (const repeated of [holes(), new Array(60_000).fill(new Array(60_000).fill(0))])
    expectThrow(() => ctx.tensor(repeated), 'RESOURCE_EXHAUSTED', 'bytes, over the limit');
  expectThrow(() => ctx.tensor([[1], holes()]), 'INVALID_ARGUMENT', 'ragged');
});

test('arrayItems', async () => {
  const ctx = await open();
  const rows = scaled(LIMITS.arrayItems, 512) / 2;
  expect(((await ops.ones(ctx, [rows, 1]).array()) as number[][])[rows - 1]).toEqual([1]);
  const empty = ctx.tensor([], { shape: [LIMITS.arrayItems + 1, 0] });
  await expectReject(empty.array(), 'RESOURCE_EXHAUSTED', 'data()');
  expect(await empty.data()).toHaveLength(0);
});

test('listLength: lists of inputs and outputs work, also on a wrapper, in a graph and on a tape', async () => {
  const ctx = await open();
  await ctx.register(wrapDevice({ name: 'WRAP:0' }));
  const roundTrip = (x: Tensor) => {
    const parts = ops.unstack(x);
    return ops.add(ops.add(ops.stack(parts), ops.concat(ops.split(x, x.shape[0]))), ops.addN(parts));
  };
  const length = scaled(LIMITS.listLength, 64);
  ctx.tidy(() => {
    expect(ops.unstack(ops.ones(ctx, [LIMITS.listLength])).length).toBe(LIMITS.listLength);
    const x = ops.ones(ctx, [length]);
    using traced = ctx.fn(roundTrip);
    const onWrapper = (x: Tensor) => ctx.device('WRAP:0', () => roundTrip(x));
    for (const run of [roundTrip, onWrapper, traced, grad(roundTrip)])
      expect(ctx.tidy(() => new Set<unknown>(run(x).dataSync()))).toEqual(new Set([length + 2]));
  });
  await expectNoLeaks(ctx);
});

test('listLength: one more is refused', async () => {
  const ctx = await open();
  const length = LIMITS.listLength + 1;
  const [x, list] = [ops.ones(ctx, [length]), new Array(length).fill(ctx.tensor([1]))];
  const many = defineOp({
    name: 'Many',
    inputs: [],
    attrs: { n: attr.int() },
    infer: ({ attrs }) => new Array(attrs.n).fill({ dtype: 'float32', shape: [] }),
  });
  await ctx.use({ name: 'many', apiVersion: 1, setup: (host) => host.registerOp(many) });
  for (const call of [
    () => ops.unstack(x),
    () => ops.split(x, length),
    () => ops.split(ctx.tensor([]), 2 ** 31),
    () => ctx.execute('Many', [], { n: length }),
    ...[ops.addN, ops.stack, ops.concat, ops.identityN].map((op) => () => op(list)),
    () => ctx.execute('ConcatV2', [...list, 0]),
    () => ctx.execute('AddN', holes()),
    () => ops.squeeze(x, holes()),
    () => ops.reshape(x, new Int32Array(length)),
  ])
    expectThrow(call, 'INVALID_ARGUMENT', `over the limit of ${LIMITS.listLength}`);
});

test('spatialLength', async () => {
  const ctx = await open();
  const most = LIMITS.spatialLength;
  const image = ctx.tensor([1, 2, 3, 6], { shape: [1, 2, 2, 1] });
  const everywhere = { strides: 1, padding: 'SAME' } as const;
  expect([...ops.maxPool(image, most, everywhere).dataSync()]).toEqual([6, 6, 6, 6]);
  expect([...ops.avgPool(image, most, everywhere).dataSync()]).toEqual([3, 3, 3, 3]);
  expect([...grad((x) => ops.avgPool(x, most, everywhere))(image).dataSync()]).toEqual([1, 1, 1, 1]);
  const filter = ops.ones(ctx, [1, 1, 1, 1]);
  expect([...ops.conv2d(image, filter, { strides: most, padding: 'SAME' }).dataSync()]).toEqual([1]);
  const width = scaled(most, 512);
  expect(ops.resizeNearestNeighbor(image, [1, width]).dataSync().at(-1)).toBe(2);
  expect(ops.resizeBilinear(image, [1, width]).dataSync().at(-1)).toBe(2);

  for (const call of [
    () => ops.maxPool(image, most + 1, everywhere),
    () => ops.conv2d(image, filter, { strides: most + 1 }),
    () => ops.resizeBilinear(image, [1, most + 1]),
  ])
    expectThrow(call, 'INVALID_ARGUMENT', `within ${most}`);
});

test('indexTable', async () => {
  const ctx = await open();
  const lengths: number[] = [];
  const kernels = { GatherV2: { run: ({ outputs }: any) => (lengths.push(outputs[0].shape[0]), [{}]) } };
  await ctx.register(defineDevice({ name: 'VAST:0', copyIn: () => ({}), copyOut: () => new Float32Array(), kernels }));
  const tile = (times: number) => ctx.device('VAST:0', () => ops.tile(ctx.tensor([1]), [times]));
  tile(scaled(LIMITS.indexTable, 256));
  expect(lengths).toEqual([scaled(LIMITS.indexTable, 256)]);
  expectThrow(() => tile(LIMITS.indexTable + 1), 'RESOURCE_EXHAUSTED', `over the limit of ${LIMITS.indexTable}`);
});
