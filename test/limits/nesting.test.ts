// Names, devices, structures, graphs and tapes: things work at each limit, and are refused past it.
import {
  attr,
  cond,
  defineOp,
  grad,
  LIMITS,
  sgd,
  whileLoop,
  wrapDevice,
  type DeviceRef,
  type Tensor,
} from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectReject, expectThrow, open } from '../support/core.js';
import { scaled } from '../support/soak.js';
import { nested } from './support.js';

test('nameLength', async () => {
  const ctx = await open();
  const use = (plugin: string, op: string, attribute: string) => {
    const record = defineOp({
      name: op,
      inputs: [],
      attrs: { [attribute]: attr.float() },
      infer: () => [{ dtype: 'float32', shape: [] }],
      reference: ({ attrs }) => [Float32Array.of(attrs[attribute] as number)],
    });
    return ctx.use({ name: plugin, apiVersion: 1, setup: (host) => host.registerOp(record) });
  };
  const [longest, longer] = ['N'.repeat(LIMITS.nameLength), 'N'.repeat(LIMITS.nameLength + 1)];
  await use(longest, longest, longest);
  expect(await ctx.execute(longest, [], { [longest]: 3 })[0].array()).toBe(3);
  const refusal = ['INVALID_ARGUMENT', `longer than ${LIMITS.nameLength}`] as const;
  await expectReject(use(longer, 'A', 'a'), ...refusal);
  await expectReject(use('b', longer, 'a'), ...refusal);
  await expectReject(use('c', 'C', longer), ...refusal);

  const type = longest.slice('/job:localhost/replica:0/task:0/device::0'.length);
  const device = await ctx.register(wrapDevice({ name: `${type}:0` }));
  expect(device.name).toHaveLength(LIMITS.nameLength);
  expect(await ops.neg(ctx.tensor(1, { device })).array()).toBe(-1);
  expectThrow(() => wrapDevice({ name: `${type}N:0` }), ...refusal);
  expectThrow(() => ctx.device(longer, () => 1), ...refusal);
});

test('deviceDepth', async () => {
  const ctx = await open();
  const layer = (level: number, below: DeviceRef) => {
    const name = `LAYER:${level}`;
    if (level % 3 === 0) return ctx.register(parallelDevice({ name, components: [below] }));
    return ctx.register(
      level % 3 === 1 ? wrapDevice({ name, over: below }) : loggingDevice({ name, over: below, sink() {} }),
    );
  };
  let top: DeviceRef = 'CPU:0';
  for (let level = 0; level < LIMITS.deviceDepth; level++) top = await layer(level, top);
  const gradient = ctx.device(top, () => {
    const weights = ctx.variable([1, 2]);
    return grad(ctx.fn((x) => ops.mul(x, weights)))(ctx.tensor([3, 4]));
  });
  expect(await gradient.array()).toEqual([1, 2]);
  for (const level of [99, 100])
    await expectReject(layer(level, top), 'INVALID_ARGUMENT', `${LIMITS.deviceDepth} deep`);
});

test('replicas, however nesting multiplies them', async () => {
  const ctx = await open();
  const group = (name: string, components: DeviceRef[]) => ctx.register(parallelDevice({ name, components }));
  const row = await group('ROW:0', new Array(32).fill('CPU:0'));
  const grid = await group('GRID:0', new Array(LIMITS.replicas / 32).fill(row));
  const sums = grid.gather(grid.allReduce(grid.shard(ops.ones(ctx, [LIMITS.replicas])), 'sum'));
  expect(await sums.array()).toEqual(new Array(LIMITS.replicas).fill(LIMITS.replicas));
  const wrapped = await ctx.register(wrapDevice({ name: 'WRAP:0', over: grid }));
  for (const components of [[grid, 'CPU:0'], [wrapped, wrapped], new Array(LIMITS.replicas + 1).fill('CPU:0')])
    await expectReject(group('MORE:0', components), 'INVALID_ARGUMENT', `over ${LIMITS.replicas} devices`);
});

test('the axes and devices of a mesh', async () => {
  const ctx = await open();
  const mesh = async (name: string, sizes: number[]) => {
    const axes = Object.fromEntries(sizes.map((size, i) => [`a${i}`, size]));
    return ctx.register(meshDevice({ name, axes, devices: new Array(sizes.reduce((a, b) => a * b)).fill('CPU:0') }));
  };
  const largest = await mesh('MESH:0', [4, 4, 2, 2, 2, 2, 2, 2]);
  expect(largest.blocksOf(largest.distribute(1, []))).toHaveLength(LIMITS.replicas);
  expect(await ops.sum(largest.distribute([1, 2, 3, 4, 5], [['a0', 'a7']])).array()).toBe(15);
  await expectReject(mesh('MESH:1', new Array(9).fill(1)), 'INVALID_ARGUMENT', 'up to 8 axes');
  await expectReject(mesh('MESH:1', [41, 25]), 'INVALID_ARGUMENT', `over ${LIMITS.replicas} devices`);
});

test('structureDepth and structureItems', async () => {
  const ctx = await open();
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const [x, variable] = [ctx.tensor(1), ctx.variable(1)];
  const uses: [unknown, (tree: any) => unknown][] = [
    [x, ctx.fn((tree) => tree)],
    [x, (tree) => ctx.fn(() => tree)()],
    [x, grad(() => ops.neg(x))],
    [x, (tree) => mesh.pack([tree, tree])],
    [mesh.replicate(x), (tree) => mesh.unpack(tree)[1]],
  ];
  const loop: unknown[] = [];
  loop.push({ loop });
  for (const [leaf, use] of uses) {
    expect(([use(nested(LIMITS.structureDepth, leaf))].flat(LIMITS.structureDepth + 1)[0] as Tensor).shape).toEqual([]);
    for (const tree of [nested(LIMITS.structureDepth + 1, leaf), { deep: nested(100_000, { leaf }) }, loop])
      expectThrow(() => use(tree), 'INVALID_ARGUMENT', 'nested over');
    const wide = Object.assign(new Array(LIMITS.structureItems + 1), [leaf]);
    expectThrow(() => use(wide), 'INVALID_ARGUMENT', `over ${LIMITS.structureItems} items`);
  }
  expectThrow(() => sgd(nested(100_000, variable), { learningRate: 1 }), 'INVALID_ARGUMENT', 'nested over');

  const count = ctx.fn((items: unknown[]) => items.length);
  const items = scaled(LIMITS.structureItems);
  expect(count(new Array(items).fill(x))).toBe(items);
  let doubling: unknown[] = [x];
  for (let level = 0; level < 60; level++) doubling = [doubling, doubling];
  expectThrow(() => count(doubling), 'INVALID_ARGUMENT', `over ${LIMITS.structureItems} items`);
});

test('tidy and keep look through any structure', async () => {
  const ctx = await open();
  const far = ctx.tidy(() => Object.assign(new Array(2 ** 32 - 1), { [2 ** 31]: nested(100_000, ctx.tensor(1)) }));
  expect(ctx.keep(far)).toBe(far);
  expect(ctx.memory().tensors).toBe(1);
});

test('functionDepth', async () => {
  const ctx = await open();
  const negate: (x: Tensor, times: number) => Tensor = ctx.fn((x: Tensor, times: number) =>
    times === 1 ? ops.neg(x) : negate(ops.neg(x), times - 1),
  );
  const x = ctx.tensor(3);
  expectThrow(() => negate(x, LIMITS.functionDepth + 1), 'RESOURCE_EXHAUSTED', `over ${LIMITS.functionDepth} deep`);
  expect(ctx.memory().tensors).toBe(1);
  expect(await negate(x, LIMITS.functionDepth).array()).toBe(3);
});

test.each([
  ['cond', 'eager'],
  ['cond', 'traced'],
  ['whileLoop', 'eager'],
  ['whileLoop', 'traced'],
])('functionDepth counts each %s (%s)', async (kind, mode) => {
  const ctx = await open();
  const negate = (x: Tensor, depth: number): Tensor => {
    if (depth === 0) return ops.neg(x);
    if (kind === 'cond')
      return cond(
        ops.greater(x, 0),
        () => negate(x, depth - 1),
        () => x,
      );
    return whileLoop(
      (y) => ops.greater(y, 0),
      (y) => negate(y, depth - 1),
      x,
    );
  };
  const [f, most] = mode === 'eager' ? [negate, LIMITS.functionDepth] : [ctx.fn(negate), LIMITS.functionDepth - 1];
  const x = ctx.tensor(3);
  expectThrow(() => ctx.tidy(() => f(x, most + 1)), 'RESOURCE_EXHAUSTED', `over ${LIMITS.functionDepth} deep`);
  expect(ctx.memory().tensors).toBe(1);
  expect(await f(x, most).array()).toBe(-3);
});
