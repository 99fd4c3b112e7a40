// tfjsDevice among other devices, and beside a program that uses TF.js itself.
import '@tensorflow/tfjs-backend-cpu';
import '@tensorflow/tfjs-backend-wasm';
import * as tf from '@tensorflow/tfjs-core';
import { createContext, type Context, type DeviceRef } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import * as ops from 'tensoryard/ops';
import { loadTfjsDevice, registerTfjsBackend, tfjsDevice } from 'tensoryard/plugins/tfjs';
import { expect, test } from 'vitest';

tf.enableProdMode();

const wave = (ctx: Context, shape: number[]) =>
  ctx.tensor(
    new Float32Array(shape.reduce((a, b) => a * b)).map((_, i) => Math.sin(i * i)),
    { shape },
  );

/** The gradients of a small CNN's loss. */
function gradientsOn(ctx: Context, device: DeviceRef): Promise<number[]> {
  return ctx.tidy(() =>
    ctx.device(device, async () => {
      const weights = [wave(ctx, [3, 3, 2, 4]), wave(ctx, [36, 3])];
      const tape = ctx.tape();
      for (const weight of weights) tape.watch(weight);
      const loss = tape.record(() => {
        const features = ops.maxPool(ops.relu(ops.conv2d(wave(ctx, [2, 6, 6, 2]), weights[0], { padding: 'SAME' })), 2);
        const logits = ops.matMul(ops.reshape(features, [2, -1]), weights[1]);
        return ops.mean(ops.sparseSoftmaxCrossEntropy(logits, ctx.tensor([2, 0], { dtype: 'int32' })));
      });
      const gradients = await Promise.all(tape.gradient(loss, weights).map((gradient) => gradient!.data()));
      return gradients.flatMap((values) => [...(values as Float32Array)]);
    }),
  );
}

test.each(['cpu', 'wasm'])('%s differentiates a CNN with no fallback, and frees all that it made', async (backend) => {
  await using ctx = await createContext({ fallback: false });
  const device = await ctx.register(tfjsDevice(tf, { backend }));
  const held = () => [tf.engine().state.numTensors, tf.engine().registry.wasm?.numDataIds()];
  const before = held();
  const expected = await gradientsOn(ctx, 'CPU:0');
  expect(await gradientsOn(ctx, device)).toEqual(expected.map((value) => expect.closeTo(value, 4)));
  await ctx.clearCaches();
  expect(held()).toEqual(before);
});

test('wasm multiplies by one tensor in several shapes, and keeps long sums exact', async () => {
  await using ctx = await createContext({ fallback: false });
  const device = await ctx.register(tfjsDevice(tf, { backend: 'wasm' }));
  const compute = () => {
    const [weights, long] = [wave(ctx, [24]), ops.add(wave(ctx, [700, 3, 5]), 1)];
    const results = [
      ...[4, 6, 2, 4].map((depth) => ops.matMul(wave(ctx, [3, depth]), ops.reshape(weights, [depth, -1]))),
      ops.mean(ops.fill(ctx, [2 ** 21], 0.1)),
      ops.mean(long, [-1, 0], { keepDims: true }),
      ops.div(ops.sum(long), 1e4),
    ];
    return results.flatMap((result) => [...(result.dataSync() as Float32Array)]);
  };
  expect(ctx.device(device, compute)).toEqual(compute().map((value) => expect.closeTo(value, 5)));
});

test("TF.js's tidy frees none of a device's tensors", async () => {
  await using ctx = await createContext();
  const x = ctx.tensor([-1], { device: await ctx.register(tfjsDevice(tf)) });
  let y = x;
  tf.tidy(() => void (y = ops.abs(x)));
  expect(await y.array()).toEqual([1]);
});

test('both backends are components, in this thread and in workers', async () => {
  await using ctx = await createContext();
  const inWorker = (name: string, backend: string) =>
    workerDevice({ module: 'tensoryard/plugins/tfjs', options: { name, backend } });
  const devices = [tfjsDevice(tf), inWorker('TFJS:1', 'cpu'), inWorker('TFJS:2', 'wasm')];
  const components = await Promise.all(devices.map((device) => ctx.register(device)));
  const mesh = await ctx.register(parallelDevice({ components }));
  const rows = mesh.shard([
    [1, 2],
    [3, 4],
    [5, 6],
  ]);
  const totals = mesh.unpack(mesh.allReduce(ops.matMul(rows, rows, { transposeB: true })));
  expect(totals.map((total) => [total.device, total.dataSync()[0]])).toEqual(components.map(({ name }) => [name, 91]));
});

test('wasm devices share one instance with each other and with TF.js, and are lost with it', async () => {
  tf.engine().reset();
  await using ctx = await createContext();
  const names = ['TFJS:0', 'TFJS:1'];
  const registering = names.map((name) => ctx.register(tfjsDevice(tf, { name, backend: 'wasm' })));
  await Promise.all([tf.setBackend('wasm'), ...registering]);
  const tensors = names.map((device) => ctx.tensor([1, 2], { device }));
  await ctx.unregister(await ctx.register(loadTfjsDevice({ name: 'TFJS:2', backend: 'wasm' })));
  expect(tf.neg([3]).arraySync()).toEqual([-3]);
  for (const x of tensors) expect(await ops.neg(x).array()).toEqual([-1, -2]);

  tf.engine().reset();
  await expect(ops.neg(tensors[0]).data()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  await expect(ctx.sync()).resolves.toBeUndefined();
  const anew = ctx.tensor([4], { device: await ctx.register(tfjsDevice(tf, { name: 'TFJS:2', backend: 'wasm' })) });
  expect(await ops.neg(anew).array()).toEqual([-4]);
});

test('mistakes are named', async () => {
  await using ctx = await createContext();
  using bridge = await registerTfjsBackend(tf, ctx);
  expect(() => tfjsDevice(undefined as never)).toThrow(/tf is undefined/);
  expect(() => tfjsDevice(tf, { engine: 'cpu' } as never)).toThrow(/unknown option/);
  expect(() => tfjsDevice(tf, { backend: 'abacus' })).toThrow(/'abacus' backend, but this tf has: cpu, wasm/);
  expect(() => tfjsDevice(tf, { backend: bridge.name })).toThrow(/is a context already/);
  await expect(loadTfjsDevice({ backend: 'abacus' })).rejects.toThrow(/one of 'cpu', 'wasm'/);
});

test('it names its backend, and narrow dtypes never reach that', async () => {
  await using ctx = await createContext();
  const device = await ctx.register(tfjsDevice(tf));
  expect(ctx.listDevices().at(-1)!.properties).toEqual({
    model: 'TF.js cpu backend',
    driver: `tfjs-core ${tf.version_core}`,
  });
  using bridge = await registerTfjsBackend(tf, ctx, { name: 'narrow' });
  for (const dtype of ['float16', 'bfloat16', 'int8'] as const) {
    const x = ctx.tensor([3, -5], { dtype });
    const [sum, back] = ctx.device(device, () => [ops.add(x, x), ops.cast(ops.neg(ops.cast(x, 'float32')), dtype)]);
    expect([sum.dtype, await sum.array(), await back.array()]).toEqual([dtype, [6, -10], [-3, 5]]);
    expect(() => x.to(device)).toThrow(`does not store ${dtype}`);
    expect(() => bridge.toTfjs(x)).toThrow('by a cast');
  }
});
