// Cases that the random programs have found, each at its smallest.
import { setTimeout as sleep } from 'node:timers/promises';
import { ALL_TYPES, cond, sgd, whileLoop, wrapDevice, type Context, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { exportOnnx, loadOnnx } from 'tensoryard/plugins/onnx';
import { fakeDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectOutputs, recordedGraph } from '../graphdef/graphs.js';
import arrayDevice from '../parallel/array-device.mjs';
import { expectNoLeaks, expectReject, expectThrow, open } from '../support/core.js';
import { addWrapper } from '../support/core-devices.js';

const addMesh = (ctx: Context, devices = ['CPU:0', 'CPU:1']) => ctx.register(meshDevice({ axes: { x: 2 }, devices }));
const doubledIfPositive = (x: Tensor): Tensor =>
  cond(
    ops.greater(ops.sum(x), 0),
    () => ops.add(x, x),
    () => ops.neg(x),
  );

test('a tensor on a mesh can be disposed of while it is read', async () => {
  const ctx = await open();
  await ctx.register(arrayDevice({ async: true }));
  const x = (await addMesh(ctx, ['ARRAY:0', 'CPU:0'])).distribute([1, 2, 3], ['x']);
  const values = x.array();
  x.dispose();
  expect(await values).toEqual([1, 2, 3]);
  await expectNoLeaks(ctx);
});

test.each(['mesh', 'wrapper'])('sync waits for a read of a %s that the program has given up', async (top) => {
  const ctx = await open();
  // The read gets to its second step only when the first device, which is drained last, has finished.
  await ctx.register(fakeDevice({ name: 'SLOW:0', delayMs: 10 }));
  const array = arrayDevice();
  await ctx.register({ ...array, copyOut: (...args) => sleep(10).then(() => array.copyOut(...args)) });
  const mesh = await addMesh(ctx, ['ARRAY:0', 'SLOW:0']);
  if (top === 'wrapper') await addWrapper(ctx, 'WRAP:0', mesh.name);
  const inScope = <T>(work: () => T) => ctx.tidy(() => ctx.device(top === 'mesh' ? mesh : 'WRAP:0', work));
  expectThrow(
    () => inScope(() => doubledIfPositive(mesh.distribute([1, 2], ['x']))),
    'FAILED_PRECONDITION',
    'cannot block',
  );
  await expectNoLeaks(ctx);
  const controller = new AbortController();
  const read = inScope(() => ops.neg(mesh.distribute([1, 2], ['x'])).data({ signal: controller.signal }));
  controller.abort();
  await expectReject(read, 'CANCELLED');
  await expectNoLeaks(ctx);
});

test('sync ends although a read is waiting for it, or never ends', async () => {
  const ctx = await open();
  const [array, waiting] = [arrayDevice(), [] as (() => void)[]];
  let isStuck = false;
  await ctx.register({
    ...array,
    copyOut(payload, spec, host) {
      const later = host.defer();
      if (!isStuck) waiting.push(() => later.resolve(array.copyOut(payload, spec, host)));
      return later;
    },
    sync: () => waiting.splice(0).forEach((answer) => answer()),
  });
  await addWrapper(ctx, 'WRAP:0', 'ARRAY:0');
  const x = ctx.tensor([1, 2], { device: 'WRAP:0' });
  const read = x.array();
  await ctx.sync();
  expect(await read).toEqual([1, 2]);
  isStuck = true;
  const never = x.array({ signal: AbortSignal.timeout(1) });
  await expectReject(never, 'DEADLINE_EXCEEDED');
  await ctx.sync();
});

test('a group takes a dtype that the device under a wrapped component does not store', async () => {
  const ctx = await open();
  await ctx.register(arrayDevice({ dtypes: ['float32'] }));
  await addWrapper(ctx, 'WRAP:0', 'ARRAY:0');
  const mesh = await addMesh(ctx, ['WRAP:0', 'CPU:0']);
  expect(
    await ctx
      .fn(doubledIfPositive)(mesh.distribute([1, 2], ['x']))
      .array(),
  ).toEqual([2, 4]);
  const byHand = mesh.local((part) => ops.neg(part), { inputs: [['x']], outputs: [['x']] });
  for (const f of [byHand, ctx.fn(byHand)])
    expect(await f(mesh.distribute(Int32Array.of(1, 2), ['x'])).array()).toEqual([-1, -2]);
});

test('a traced loop may change a layout under a wrapper', async () => {
  const ctx = await open();
  const mesh = await addMesh(ctx);
  await addWrapper(ctx, 'WRAP:0', mesh.name);
  const f = ctx.fn((x: Tensor) =>
    whileLoop(
      (y) => ops.less(ops.sum(y), 10),
      (y) => mesh.distribute(ops.add(y, y), []),
      x,
    ),
  );
  const x = mesh.distribute([1, 2], ['x']);
  expect(await ctx.device('WRAP:0', () => f(x)).array()).toEqual([4, 8]);
});

test('an op is explained in pieces through a wrapper over a mesh', async () => {
  const ctx = await open();
  const mesh = await addMesh(ctx);
  const over = await ctx.register(
    wrapDevice({ name: 'WRAP:0', over: mesh, dtypes: ALL_TYPES, compile: (_, next) => next }),
  );
  const log = await ctx.register(loggingDevice({ over, sink() {} }));
  const x = mesh.distribute([1, 2, 3], ['x']);
  const y = ctx.device(log, () => ops.dynamicUpdateSlice(x, [7], Int32Array.of(1)));
  expect(await y.array()).toEqual([1, 7, 3]);
});

test('a mesh is refused as a component, bare or wrapped', async () => {
  const ctx = await open();
  const { name } = await addMesh(ctx);
  await addWrapper(ctx, 'WRAP:0', name);
  for (const component of [name, 'WRAP:0'])
    await expectReject(
      ctx.register(parallelDevice({ components: ['CPU:0', component] })),
      'INVALID_ARGUMENT',
      'one more axis',
    );
});

test('a model that does not compile itself can still branch inside a traced function', async () => {
  const ctx = await open();
  const x = ctx.tensor([1, 2]);
  using model = await loadOnnx(ctx, await exportOnnx(ctx, doubledIfPositive, { inputs: { x } }), { compile: false });
  const f = ctx.fn((x: Tensor) => model.run({ x }).output);
  expect([await f(x).array(), await f(ctx.tensor([-1, -2])).array()]).toEqual([
    [2, 4],
    [1, 2],
  ]);
});

test('a mesh of wrappers takes a shape that is on the mesh', async () => {
  const ctx = await open();
  for (const k of [0, 1]) await addWrapper(ctx, `WRAP:${k}`, `CPU:${k}`);
  const mesh = await addMesh(ctx, ['WRAP:0', 'WRAP:1']);
  const f = (x: Tensor) => ctx.device(mesh, () => ctx.execute('Tile', [x, ctx.tensor(Int32Array.of(2))])[0]);
  for (const each of [f, ctx.fn(f)]) expect(await each(mesh.distribute([1, 2], ['x'])).array()).toEqual([1, 2, 1, 2]);
});

test('recover gives the error of the first failed step, though a later one failed elsewhere', async () => {
  const ctx = await open();
  await ctx.register(arrayDevice({ fault: 'throw', at: 'Mul' }));
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'ARRAY:0'] }));
  const weights = ctx.variable(group.replicate(5));
  const optimizer = sgd(weights, { learningRate: 1 });
  for (const divisor of [1, 0]) {
    const factor = ops.cast(ops.floorDiv(1, group.replicate(ctx.tensor(divisor, { dtype: 'int32' }))), 'float32');
    optimizer.apply(factor);
  }
  expect(await optimizer.recover()).toMatchObject({ code: 'ABORTED' });
  expect(group.unpack(weights).map((part) => part.dataSync()[0])).toEqual([5, 5]);
});

test('a graph branches on data under a wrapper over a parallel device', async () => {
  const ctx = await open();
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  await addWrapper(ctx, 'WRAP:0', group.name);
  const { path, x, outputs } = recordedGraph('branch_functions');
  using graph = await loadGraph(ctx, path, { devices: 'clear' });
  const results = ctx.device('WRAP:0', () =>
    graph.run({ x: ctx.tensor(x.data, { shape: x.shape }) }, Object.keys(outputs)),
  );
  await expectOutputs(
    results.map((each) => group.unpack(each)[1]),
    outputs,
  );
});
