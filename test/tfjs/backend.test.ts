// Where a TF.js program's kernels run, who frees its tensors, and how the backend comes and goes.
import { createContext, sgd, shortName, type Context, type ContextOptions, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { div, mul, neg, sum } from 'tensoryard/ops';
import { registerTfjsBackend, tfjsDevice, type TfjsBackendOptions } from 'tensoryard/plugins/tfjs';
import type { DeviceHost } from 'tensoryard/sdk';
import { fakeDevice } from 'tensoryard/testing';
import { describe, expect, onTestFinished, test } from 'vitest';
import { runModule } from './programs.js';
import { expectClose, ints, noise, resultsOn, tf } from './support.js';

async function start(options?: TfjsBackendOptions, context?: ContextOptions) {
  const ctx = await createContext({ cpus: 2, threads: 1, ...context });
  onTestFinished(() => ctx.close());
  return { ctx, bridge: await registerTfjsBackend(tf, ctx, options) };
}

const failure = (code: string, message: RegExp) =>
  expect.objectContaining({ code, message: expect.stringMatching(message) });

function watch(ctx: Context): string[] {
  const seen: string[] = [];
  ctx.observe(({ op, device }) => void seen.push(`${op} ${shortName(device)}`));
  return seen;
}

describe('placement', () => {
  test('a scope comes before the chosen device, and each device gets a weight once', async () => {
    const { ctx } = await start({ device: 'CPU:1' });
    const seen = watch(ctx);
    const weight = noise([2000]);
    for (let i = 0; i < 2; i++) tf.dispose([tf.neg(weight), ctx.device('CPU:0', () => tf.abs(weight))]);
    expect(seen.filter((line) => !line.startsWith('Copy'))).toEqual([
      'Const CPU:1',
      'Neg CPU:1',
      'Identity CPU:0',
      'Abs CPU:0',
      'Neg CPU:1',
      'Abs CPU:0',
    ]);
  });

  test("with neither, kernels run on the context's default device", async () => {
    const { ctx, bridge } = await start({}, { defaultDevice: 'CPU:1' });
    const away = ctx.device('CPU:0', () => tf.neg([1]));
    expect([away, tf.neg(away)].map((t) => shortName(bridge.fromTfjs(t).device))).toEqual(['CPU:0', 'CPU:1']);
  });

  test('ctx.currentDevice names the device, the request and the components', async () => {
    const { ctx } = await start({}, { defaultDevice: 'CPU:1', softPlacement: true });
    const [first, second] = ctx.listDevices().map(({ name }) => name);
    const mesh = await ctx.register(parallelDevice({ components: [first, second] }));
    const { name } = await ctx.register(loggingDevice({ over: mesh }));
    expect([null, 'GPU', name].map((device) => ctx.device(device, () => ctx.currentDevice()))).toMatchObject([
      { name: second, requested: '', components: [] },
      { name: second, requested: expect.stringMatching(/GPU:0$/), components: [] },
      { name, requested: name, components: [first, second] },
    ]);
  });

  test('one model goes from device to device', async () => {
    const { ctx, bridge } = await start();
    const lines: string[] = [];
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
    const devices = [
      await ctx.register(loggingDevice({ sink: ({ op }) => void lines.push(op) })),
      await ctx.register(loggingDevice({ name: 'LOG:1', over: 'CPU:1', sink() {} })),
      mesh,
      await ctx.register(workerDevice({ module: 'tensoryard/testing', export: 'fakeDevice' })),
      await ctx.register(loggingDevice({ name: 'LOG:2', over: mesh, sink() {} })),
      await ctx.register(parallelDevice({ name: 'PARALLEL:1', components: [mesh, 'CPU:0'] })),
      await ctx.register(tfjsDevice(tf)),
    ];
    const program = (filter: any, weights: any) => {
      const features = tf.fused.conv2d({
        x: noise([2, 4, 4, 3]),
        filter,
        strides: 1,
        pad: 'same',
        bias: noise([50]),
        activation: 'relu',
      });
      return tf.atan(tf.image.rotateWithOffset(features, 0.3).mean([1, 2]).matMul(weights)).softmax();
    };
    const make = () => [noise([3, 3, 3, 50]), noise([50, 30])] as const;
    const expected = await resultsOn('cpu', () => program(...make()));
    for (const order of [devices, devices.toReversed(), devices.slice(2)]) {
      const weights = make();
      for (const device of [...order, { name: 'CPU:0' }]) {
        expectClose(
          await ctx.device(device, () => resultsOn(bridge.name, () => program(...weights))),
          expected,
          1e-5,
          0,
          device.name,
        );
      }
      tf.dispose([...weights]);
    }
    expect(lines).toEqual(expect.arrayContaining(['Conv2D', 'Mean', 'Softmax']));
    expect(ctx.memory().tensors).toBe(0);
  });

  test('a device that replaces another gets the weights again', async () => {
    const { ctx } = await start();
    const weight = tf.ones([2000]).neg();
    for (let i = 0; i < 2; i++) {
      const device = await ctx.register(fakeDevice());
      expect(await ctx.device(device, () => weight.sum()).array()).toBe(-2000);
      await ctx.unregister(device);
    }
  });

  test.each(['lost', 'unregistered', 'replaced'])('only what a %s device alone had goes with it', async (fate) => {
    const { ctx, bridge } = await start();
    const device = await ctx.register(fakeDevice());
    const written = tf.tensor(new Float32Array(2000).fill(1));
    const [copied, only] = ctx.device(device, () => [written.neg(), written.neg()]);
    await copied.sum().data();
    if (fate === 'lost') device.lose();
    else await ctx.unregister(device);
    if (fate === 'replaced') await ctx.register(fakeDevice());

    expect([written, copied].map((t) => bridge.fromTfjs(t).dataSync()[0])).toEqual([1, -1]);
    expect([written, copied].map((t) => t.dataSync()[0])).toEqual([1, -1]);
    const next = fate === 'replaced' ? 'GPU:0' : 'CPU:1';
    expect(ctx.device(next, () => written.mul(copied).sum()).arraySync()).toBe(-2000);
    for (const use of [() => only, () => ctx.device(next, () => only.neg())])
      await expect(async () => use().data()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });

  test('a device that has recovered gets the weights again, and so does a group that it is in', async () => {
    const { ctx } = await start();
    const inner = fakeDevice();
    let host!: DeviceHost;
    const device = await ctx.register({
      ...inner,
      open: (given) => ((host = given), inner.open?.(given)),
    } as typeof inner);
    const mesh = await ctx.register(parallelDevice({ components: [device, 'CPU:1'] }));
    const weight = tf.ones([2000]).neg();
    const seen = watch(ctx);
    for (let i = 0; i < 2; i++) {
      for (const on of [device, mesh, device, mesh]) await ctx.device(on, () => weight.sum()).data();
      host.lost('it was reset');
      host.recovered();
    }
    const copies = ['Identity GPU:0', 'Replicate PARALLEL:0'];
    expect(seen.filter((line) => copies.includes(line))).toEqual([...copies, ...copies]);
  });

  test('a batch is sharded over a parallel device', async () => {
    const { ctx, bridge } = await start();
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
    const y = ctx.device(mesh, () => bridge.toTfjs(mesh.shard([[1], [2], [3], [4]])).matMul([[1, 10]]));
    expect(y.shape).toEqual([2, 2]);
    expect(await mesh.gather(bridge.fromTfjs(y)).array()).toEqual([1, 2, 3, 4].map((x) => [x, 10 * x]));
    expect(() => y.dataSync()).toThrow(failure('FAILED_PRECONDITION', /parts differ.*fromTfjs/));
    expect(() => bridge.toTfjs(mesh.shard([1, 2, 3]))).toThrow(/parts of one shape/);
  });

  test('a device that answers by promise is read with await, and profiled', async () => {
    const { ctx } = await start();
    const device = await ctx.register(fakeDevice({ delayMs: 1 }));
    await ctx.device(device, async () => {
      const y = tf.neg([1, 2]);
      expect(() => y.dataSync()).toThrow(failure('FAILED_PRECONDITION', /dataSync/));
      expect(await y.array()).toEqual([-1, -2]);
      expect((await tf.profile(() => tf.neg(y))).kernels[0].kernelTimeMs).toBeGreaterThan(0);
    });
  });

  test("a placement's refusal is thrown, and not forwarded", async () => {
    const { ctx, bridge } = await start({}, { fallback: false });
    const device = await ctx.register(fakeDevice({ supports: () => 'it is idle' }));
    expect(() => ctx.device(device, () => tf.sin([1]))).toThrow(failure('INVALID_ARGUMENT', /it is idle/));
    expect(() => ctx.device('CPU:7', () => tf.sin([1]))).toThrow(/no device/);
    expect(bridge.report().forwarded).toEqual([]);
  });
});

describe('forwarding', () => {
  test('the report counts each kernel, with the reason', async () => {
    const { bridge } = await start();
    tf.unique(tf.unique(tf.neg([1])).values);
    expect(tf.concat([tf.tensor(['a']), tf.tensor(['é'])]).arraySync()).toEqual(['a', 'é']);
    expect(bridge.report()).toEqual({
      mapped: [{ kernel: 'Neg', calls: 1 }],
      forwarded: [
        { kernel: 'Unique', calls: 2, reasons: ['no op corresponds to it'] },
        { kernel: 'Concat', calls: 1, reasons: ['string tensors stay on the host'] },
      ],
    });
    expect(String(bridge.report())).toMatch(/1 mapped, 3 forwarded.*\n {2}Unique x2: no op/);
    bridge.clearReport();
    expect(bridge.report()).toEqual({ mapped: [], forwarded: [] });
  });

  test('forward: false makes it an error', async () => {
    await start({ forward: false });
    expect(() => tf.unique([1])).toThrow(failure('UNIMPLEMENTED', /Unique.*no op/));
  });

  test('a long chain of ops is forwarded only for few elements on a CPU device', async () => {
    const { ctx, bridge } = await start();
    const device = await ctx.register(fakeDevice());
    const angles = [tf.atan([1]), tf.atan(tf.ones([4096])), ctx.device(device, () => tf.atan([1]))];
    for (const angle of angles) expect(angle.dataSync()[0]).toBeCloseTo(Math.PI / 4, 6);
    const { mapped, forwarded } = bridge.report();
    expect(mapped).toContainEqual({ kernel: 'Atan', calls: 2 });
    expect(forwarded).toEqual([{ kernel: 'Atan', calls: 1, reasons: [expect.stringContaining('few elements')] }]);
  });

  test('a read in a loss is no collective, so uneven shards may still take a pass each', async () => {
    const { ctx, bridge } = await start();
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
    const [w, factor] = [ctx.variable(mesh.replicate(1)), bridge.toTfjs(mesh.replicate(2))];
    const loss = (x: Tensor) => div(sum(mul(mul(x, w), factor.dataSync()[0])), x.shape[0]);
    const step = dataParallelStep(mesh, { loss, variables: w, optimizer: sgd(w) });
    expect(await step(ctx.tensor([1, 2, 6])).array()).toBeCloseTo(6, 5);
  });

  test("a program's own CPU kernel runs, even one written in ops", async () => {
    tf.registerKernel({
      kernelName: 'Twice',
      backendName: 'cpu',
      kernelFunc: ({ inputs }) => tf.tidy(() => tf.mul(inputs.x as any, 2)),
    });
    onTestFinished(() => tf.unregisterKernel('Twice', 'cpu'));
    await start();
    expect(
      tf
        .engine()
        .runKernel<any>('Twice', { x: tf.neg([3]) })
        .arraySync(),
    ).toEqual([-6]);
  });

  test('a bad index fails the call if the host has it, and else the read', async () => {
    await start();
    expect(() => tf.gather([1, 2], ints([2]))).toThrow(/index value 2/);
    const computed = (index: number) => ints([[index]]).add(ints(0));
    for (const index of [2, -1]) {
      for (const result of [tf.gather([1, 2], computed(index)), tf.scatterND(computed(index), [1], [2])]) {
        await expect(result.data()).rejects.toMatchObject({ code: 'INVALID_ARGUMENT' });
      }
    }
  });
});

describe('lifetimes', () => {
  test('tf.tidy and tf.memory count as on any backend, and free the device', async () => {
    const { ctx } = await start();
    const before = tf.memory();
    const y = tf.tidy(() => tf.tensor([1, 2, 3, 4]).reshape([2, 2]).square().add(1));
    expect(tf.memory()).toMatchObject({ numTensors: before.numTensors + 1, numBytes: before.numBytes + 16 });
    expect(ctx.memory().tensors).toBe(1);
    y.dispose();
    expect([tf.memory(), ctx.memory().tensors]).toEqual([before, 0]);
  });

  test("the context's tidy and tapes leave TF.js's tensors alone", async () => {
    const { ctx, bridge } = await start();
    const x = ctx.tensor([1, 2]);
    const tape = ctx.tape();
    tape.watch(x);
    let results: any[] = [];
    ctx.tidy(() => void tape.record(() => (results = [bridge.toTfjs(neg(x)), bridge.toTfjs(x).mul([3, 4])])));
    expect(results.map((t) => t.arraySync())).toEqual([
      [-1, -2],
      [3, 8],
    ]);
    expect(tape.gradient(bridge.fromTfjs(results[1]), x)).toBeNull();
  });

  test('tensors pass both ways without a copy, and each side frees its own', async () => {
    const { ctx, bridge } = await start();
    const x = ctx.tensor(new Float32Array(6).fill(2), { device: 'CPU:1' });
    const { devices } = ctx.memory();
    const theirs = bridge.toTfjs(x);
    const shaped = theirs.reshape([2, 3]);
    const back = bridge.fromTfjs(shaped);
    expect([back.shape, back.device, ctx.memory().devices]).toEqual([[2, 3], x.device, devices]);
    x.dispose();
    expect(theirs.dataSync()[0]).toBe(2);
    tf.dispose([theirs, shaped]);
    expect(back.dataSync()[5]).toBe(2);
    back.dispose();
    const fresh = tf.tensor([true]);
    ctx.tidy(() => void expect(bridge.fromTfjs(fresh).dtype).toBe('bool'));
    fresh.dispose();
    expect(ctx.memory().tensors).toBe(0);
  });

  test('what cannot pass is refused', async () => {
    const { ctx, bridge } = await start();
    await using other = await createContext();
    const [ours, theirs] = [ctx.tensor(1), tf.scalar(1)];
    expect(() => bridge.toTfjs(theirs as any)).toThrow(/not a tensor/);
    expect(() => bridge.fromTfjs(ours as any)).toThrow(/not a TF.js tensor/);
    expect(() => bridge.toTfjs(other.tensor(1))).toThrow(/another context/);
    expect(() => bridge.toTfjs(ctx.tensor(1n))).toThrow(/int64/);
    expect(() => bridge.fromTfjs(tf.scalar('a'))).toThrow(/string/);
    expect(() =>
      ctx
        .fn((x) => bridge.fromTfjs(bridge.toTfjs(x).neg()))(ours)
        .dataSync(),
    ).toThrow(failure('FAILED_PRECONDITION', /trac/));
    for (const tensor of [ours, theirs]) tensor.dispose();
    expect(() => bridge.toTfjs(ours)).toThrow(/disposed/);
    expect(() => bridge.fromTfjs(theirs)).toThrow(/disposed/);
  });

  test('tf.profile and tf.time wait for the device', async () => {
    const { ctx } = await start();
    const a = noise([300, 300]);
    const { kernels, newTensors } = await tf.profile(() => tf.tidy(() => tf.matMul(a, a).relu()));
    expect(kernels.map(({ name }) => name).filter((name) => name !== 'Reshape')).toEqual(['BatchMatMul', 'Relu']);
    expect([newTensors, kernels.every(({ kernelTimeMs }) => (kernelTimeMs as number) >= 0)]).toEqual([1, true]);

    let finished = 0;
    const inner = fakeDevice();
    const execute = async (op: any, host: any) => {
      await new Promise((resolve) => setTimeout(resolve, 1));
      return (finished++, inner.execute!(op, host));
    };
    const slow = await ctx.register({ ...inner, execute } as typeof inner);
    await ctx.device(slow, () => tf.time(() => tf.tidy(() => void tf.neg(tf.neg([1])))));
    expect(finished).toBe(2);
  });
});

describe('coming and going', () => {
  test('live tensors follow setBackend, between TF.js and two contexts', async () => {
    const [first, second] = [await start({ name: 'first' }), await start({ name: 'second_one' })];
    await tf.setBackend('cpu');
    const whole = ints([1, 2]);
    // On the CPU backend these two share their data.
    const total = tf.variable(whole.cast('float32'));
    for (const name of ['first', 'second_one', 'cpu', 'first']) {
      await tf.setBackend(name);
      tf.tidy(() => total.assign(total.add(0.5)));
      expect(tf.tidy(() => whole.add(ints(1)).arraySync())).toEqual([2, 3]);
    }
    expect(total.arraySync()).toEqual([3, 4]);
    tf.dispose([whole, total]);
    expect(
      [first, second].map(({ bridge }) => bridge.report().mapped.find(({ kernel }) => kernel === 'Add')!.calls),
    ).toEqual([4, 2]);
    expect(second.ctx.memory().tensors).toBe(0);
  });

  test('removing the backend frees its tensors and its name', async () => {
    const { ctx, bridge } = await start();
    const y = tf.fused.matMul({ a: [[1]], b: [[2]], activation: 'relu6' });
    await expect(registerTfjsBackend(tf, ctx)).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    tf.removeBackend(bridge.name);
    expect([ctx.memory().tensors, ...Object.values(ctx.memory().devices).map(({ bytes }) => bytes)]).toEqual([0, 0, 0]);
    expect(() => y.dataSync()).toThrow(failure('FAILED_PRECONDITION', /was removed/));
    expect(() => bridge.toTfjs(ctx.tensor(1))).toThrow(/was removed/);

    using again = await registerTfjsBackend(tf, ctx);
    bridge.dispose();
    expect([tf.getBackend(), tf.neg(1).arraySync()]).toEqual([again.name, -1]);
    expect(() => tf.neg(y)).toThrow(/was removed/);
    y.dispose();
  });

  test('after the context is closed, kernels and reads fail, disposal works, and the name is free', async () => {
    const { ctx } = await start();
    const y = tf.neg([1]);
    await ctx.close();
    for (const use of [() => tf.neg(y), () => tf.atan(y), () => y.dataSync()])
      expect(use).toThrow(failure('FAILED_PRECONDITION', /closed/));
    y.dispose();
    await expect(registerTfjsBackend(tf, ctx)).rejects.toThrow(/closed/);
    await start();
    expect(tf.neg(1).arraySync()).toBe(-1);
  });

  test('mistakes are named, and register nothing', async () => {
    await using ctx = await createContext();
    const names = tf.engine().backendNames();
    const register = registerTfjsBackend as (...args: unknown[]) => Promise<unknown>;
    await expect(register(ctx, tf)).rejects.toThrow(/tf is/);
    await expect(register(tf, {})).rejects.toThrow(/a context/);
    await expect(register(tf, ctx, { devise: 'CPU:0' })).rejects.toThrow(/unknown option/);
    await expect(register(tf, ctx, { name: 'other', device: 'GPU:0' })).rejects.toThrow(/no device/);
    await expect(register(tf, ctx, { name: '__proto__' })).rejects.toThrow(/name is/);
    await expect(register(tf, ctx, { name: 'cpu' })).rejects.toMatchObject({ code: 'ALREADY_EXISTS' });
    expect(tf.engine().backendNames()).toEqual(names);
  });

  test('tfjs-core alone needs the CPU backend imported, and then works', async () => {
    const printed = await runModule(`
      import * as tf from '@tensorflow/tfjs-core';
      import { createContext } from 'tensoryard';
      import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
      const ctx = await createContext();
      await registerTfjsBackend(tf, ctx).catch(({ message }) => console.log(message));
      await import('@tensorflow/tfjs-backend-cpu');
      await registerTfjsBackend(tf, ctx);
      console.log(tf.atan(tf.sub([1], 1)).arraySync());`);
    expect(printed).toEqual([expect.stringMatching(/Install @tensorflow\/tfjs-backend-cpu/), '[ 0 ]']);
  });
});
