// A mesh over each kind of device.
import { createContext } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { processDevice, workerDevice } from 'tensoryard/devices/worker';
import * as T from 'tensoryard/ops';
import { restore, saveTensors } from 'tensoryard/plugins/checkpoint';
import { checkDevice, fakeDevice, formatReport } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import npu from '../plugins/fixtures/npu.mjs';
import { DRIVER } from '../process/support.js';
import { HAS_GPU } from '../support/gpu.js';
import { expectTrainsAsOneDevice } from './training.js';

const fake = (name) => ({ module: 'tensoryard/testing', export: 'fakeDevice', name });
const KINDS = {
  'a WebGPU device': (name) => webgpuDevice({ name }),
  'a worker device': (name) => workerDevice(fake(name)),
  'a process device': (name) => processDevice(fake(name)),
  'a plugin with only float32 and int32': (name) => fakeDevice({ name, dtypes: ['float32', 'int32'] }),
  'an asynchronous compiler with no kernels': (name) => npu({ name, precision: undefined }),
  'a logging wrapper': (name) => loggingDevice({ name, over: 'CPU:1', sink() {} }),
};

for (const [kind, make] of Object.entries(KINDS))
  describe.skipIf(kind.includes('WebGPU') && !HAS_GPU)(kind, () => {
    test('trains beside a CPU and another of its kind, eager and traced, and holds any dtype', async () => {
      await using ctx = await createContext({ cpus: 2, threads: 1 });
      const [first, second] = [await ctx.register(make('OTHER:0')), await ctx.register(make('OTHER:1'))];
      const mesh = await ctx.register(meshDevice({ axes: { all: 3 }, devices: [first, 'CPU:0', second] }));
      for (const traced of [false, true]) await expectTrainsAsOneDevice(ctx, mesh, 'all', traced);

      const total = mesh.local((x) => mesh.axis('all').allReduce(T.sum(x)), { inputs: [['all']], outputs: [[]] });
      for (const run of [total, ctx.fn(total)]) expect(await run(ctx.tensor([1, 2, 3, 4])).array()).toBe(10);

      for (const dtype of ['bfloat16', 'float64', 'int64'] as const) {
        const x = mesh.distribute(ctx.tensor([1, 2, 3, 4], { dtype }), ['all']);
        const squares = ctx.variable(T.mul(x, x));
        expect(Number(await T.sum(squares).array())).toBe(30);
        await saveTensors(ctx, 'mem://x.safetensors', { x });
        await restore(ctx, 'mem://x.safetensors', { x: squares });
        expect(await squares.read().data()).toEqual(await x.data());
      }
    });
  });

test('a process that is killed fails the call by name, and the other devices go on', async () => {
  await using ctx = await createContext({ threads: 1 });
  const device: any = await ctx.register(
    processDevice({ module: DRIVER, name: 'FRAIL:0', options: { onAbs: 'neverSettles' } }),
  );
  const mesh = await ctx.register(meshDevice({ axes: { data: 2 }, devices: ['CPU:0', device] }));
  const [pid, x] = [await device.pid(), mesh.distribute([1, -2, 3], ['data'])];
  const f = (y) => T.exp(T.sum(T.abs(y)));
  const lost = { code: 'UNAVAILABLE', message: expect.stringContaining('FRAIL:0') };
  await x.ready();
  const waiting = [f(x).data(), saveTensors(ctx, 'mem://x.safetensors', { x: T.abs(x) })];
  const failures = waiting.map((call) => expect(call).rejects.toMatchObject(lost));
  process.kill(pid, 'SIGKILL');
  await Promise.all(failures);
  for (const run of [f, ctx.fn(f)]) await expect(async () => run(x).data()).rejects.toMatchObject(lost);
  expect(await T.neg(ctx.tensor(1)).array()).toBe(-1);
});

test('an op that fails on every device is reported once, and not at all if it is only explained', async () => {
  await using ctx = await createContext({ cpus: 2, threads: 1 });
  const mesh = await ctx.register(meshDevice({ axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'] }));
  const zeros = ctx.tensor(Int32Array.of(0, 0));
  ctx.device(mesh, () => ctx.explain('Reciprocal', [zeros]));
  await ctx.sync();
  for (const layout of [[], ['data']]) {
    await expect(T.reciprocal(mesh.distribute(zeros, layout)).data()).rejects.toThrow('division by zero');
    await ctx.sync();
  }
  T.reciprocal(mesh.distribute(zeros));
  await expect(ctx.sync()).rejects.toThrow('division by zero');
});

test('the conformance suite reads the tensors of a mesh whole', async () => {
  let count = 0;
  const ids: string[] = [];
  const factory = () => meshDevice({ name: `MESH:${count++}`, axes: { a: 2 }, devices: ['CPU:0', 'CPU:1'] });
  const report = await checkDevice(factory, { context: { cpus: 2 }, only: ['Sum'], onCheck: (id) => ids.push(id) });
  expect(ids.length).toBeGreaterThan(0);
  expect(report, formatReport(report)).toMatchObject({ failures: [], skips: [] });
});
