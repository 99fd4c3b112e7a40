// One remote device, on a real server: ops, errors, functions, ops by name and large tensors.
import { readFileSync } from 'node:fs';
import {
  ALL_TYPES,
  attr,
  createContext,
  holdsBits,
  isNarrow,
  defineOp,
  definePlugin,
  sgd,
  whileLoop,
  wrapDevice,
  type Context,
  type DeviceHandle,
  type Tensor,
} from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { connectCluster, startLocalCluster, type Cluster, type LocalCluster } from 'tensoryard/devices/remote';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { checkDevice } from 'tensoryard/testing';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { faultsOfOp, plain, RECORDED_OPS } from '../oracle/faults.js';
import { mismatch } from '../oracle/recorded.js';
import { mismatchIn, NARROW, samplesIn, tensorOf } from '../support/narrow.js';
import { EDGES, maker } from './edges.js';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { connected, failureOf, figuresOf, START_MS } from './support.js';

const NAME = '/job:worker/replica:0/task:0/device:CPU:0';
const hostOf = async (tensor: Tensor) => ({ dtype: tensor.dtype, shape: tensor.shape, data: await tensor.data() });

describe.runIf(HAS_TENSORFLOW)('on a server', () => {
  let local: LocalCluster;
  beforeAll(async () => void (local = await startLocalCluster({ tasks: 1 })), START_MS);
  afterAll(() => local?.stop());

  describe('with one connection', () => {
    let ctx: Context;
    let cluster: Cluster;
    let device: DeviceHandle;
    const there = (values: Parameters<Context['tensor']>[0]) => ctx.tensor(values, { device });
    const scoped = (name: string, body: () => unknown) => test(name, () => ctx.tidy(async () => void (await body())));
    beforeAll(async () => {
      ctx = await createContext();
      cluster = await connectCluster(ctx, local.spec);
      [device] = cluster.devices;
    });
    afterAll(() => ctx?.close());
    afterEach(async () => {
      // The constants of decompositions stay on the task until then.
      await ctx.clearCaches();
      // The first sends the last releases.
      for (let i = 0; i < 2; i++) await ctx.sync();
      expect(figuresOf(ctx, device).tensors).toBe(ctx.memory().devices[NAME].buffers);
    });

    test.each(RECORDED_OPS)('the recorded cases of %s', async (op) => {
      expect(await faultsOfOp(ctx, plain(ctx, device), op)).toEqual([]);
    });

    test("calls at the edges of TensorFlow's kernels give what the host does", async () => {
      const faults: string[] = [];
      for (const [name, edge] of EDGES) {
        const run = (where: string) =>
          ctx.tidy(() => Promise.all([ctx.device(where, () => edge(maker(ctx), ctx))].flat().map(hostOf)));
        const want = await run('CPU:0');
        const got = await run(NAME).catch((error) => void faults.push(`${name}: ${error.message}`));
        const found = got?.map((each, i) => mismatch(each, want[i], { rtol: 1e-4, atol: 1e-4 }));
        found?.forEach((fault, i) => fault && faults.push(`${name}, result ${i}: ${fault}`));
      }
      expect(faults).toEqual([]);
    });

    test.each([...NARROW, 'float32', 'int32', 'int64'] as const)(
      'every op in %s gives what the host does',
      async (dtype) => {
        const faults: string[] = [];
        // The recorded cases cover the other ops in the wide dtypes.
        for (const { record, inputs, attrs } of samplesIn(dtype).filter(
          ({ record }) => isNarrow(dtype) || record.composite,
        )) {
          const call = () =>
            ctx.execute(
              record.name,
              inputs.map((x) => tensorOf(ctx, x)),
              attrs,
            );
          const run = (where: string) => ctx.tidy(() => Promise.all(ctx.device(where, call).map(hostOf)));
          const want = await run('CPU:0');
          const got = await run(NAME).catch((error) => void faults.push(`${record.name}: ${error.message}`));
          const found = got?.map((each, i) => mismatchIn(each, want[i]));
          found?.forEach((fault, i) => fault && faults.push(`${record.name}, result ${i}: ${fault}`));
        }
        expect(faults).toEqual([]);
      },
    );

    scoped("bit ops are TensorFlow's own, eager or traced, and so keep subnormals and NaNs", async () => {
      const words = there(Int32Array.of(1, 0x7fc00123, -1));
      const flipped = (x: Tensor) => ops.bitwiseXor(ops.bitcast(ops.bitcast(x, 'float32'), 'int32'), 2);
      using traced = ctx.fn(flipped);
      for (const f of [flipped, traced]) expect(await f(words).array()).toEqual([3, 0x7fc00121, -3]);
      expect(ctx.explain('BitwiseAnd', [words, words])).toMatchObject({ device: NAME, by: 'kernel' });
    });

    scoped('a traced loop keeps its state on the task', async () => {
      using f = ctx.fn((x: Tensor) =>
        whileLoop(
          (y) => ops.less(ops.sum(y), 20),
          (y) => ops.add(y, y),
          x,
        ),
      );
      const y = f(there([1, 2]));
      expect([y.device, await y.array()]).toEqual([NAME, [8, 16]]);
    });

    scoped('narrow arithmetic rounds once, on the task, eager or traced', async () => {
      const every = Uint16Array.from({ length: 2 ** 16 }, (_, i) => i);
      const steps = (x: Tensor, y: Tensor) => [
        ...[ops.add, ops.sub, ops.mul, ops.less, ops.equal, ops.maximum].map((op) => op(x, y)),
        ops.sub(ops.add(ops.add(x, y), x), y),
        ops.cast(ops.cast(ops.mul(ops.cast(x, 'float32'), 0.7), x.dtype), 'float32'),
        ops.sum(ops.onesLike(x)),
        ops.mean(ops.add(ops.zerosLike(x), 3)),
      ];
      using traced = ctx.fn(steps);
      for (const dtype of NARROW) {
        // TensorFlow flushes float32's subnormals to zero, and with them bfloat16's.
        const bits = dtype === 'bfloat16' ? every.filter((x) => (x & 0x7fff) > 0x2100) : every;
        const make = (data: Uint16Array) =>
          ctx.tensor(holdsBits(dtype) ? data : new Int8Array(data), { dtype, bits: holdsBits(dtype) });
        const [x, y] = [make(bits), make(bits.map((_, i) => bits[(i * 7919) % bits.length]))];
        expect(await x.to(device).data({ bits: true })).toEqual(await x.data({ bits: true }));
        const want = await Promise.all(steps(x, y).map(hostOf));
        for (const f of [steps, traced]) {
          const got = await Promise.all(ctx.device(device, () => f(x, y)).map(hostOf));
          expect(got.map((each, i) => mismatch(each, want[i], { rtol: 0, atol: 0 }))).toEqual(
            want.map(() => undefined),
          );
        }
        expect(['Neg', 'Relu'].map((op) => ctx.explain(op, [x.to(device)]).by)).toEqual(['kernel', 'decomposition']);
      }
      const nearTie = ctx.tensor([1 + 2 ** -11 + 2 ** -40], { dtype: 'float64', device });
      const half = ops.cast(nearTie, 'float16');
      const [distinct] = await cluster.execute('Unique', [half], { outputs: ['float16', 'int32'] });
      expect(await distinct.array()).toEqual([1 + 2 ** -10]);
    });

    scoped('a masked class with label 0 adds nothing to a cross-entropy, eager or traced', async () => {
      const [logits, labels] = [there([[-Infinity, 1, 1]]), there([[0, 1, 0]])];
      using traced = ctx.fn(ops.softmaxCrossEntropy);
      for (const loss of [ops.softmaxCrossEntropy(logits, labels), traced(logits, labels)])
        expect([loss.device, await loss.array()]).toEqual([NAME, [expect.closeTo(Math.LN2, 6)]]);
    });

    scoped('scopes, explain, to, the tape, variables and wrappers work as on a local device', async () => {
      const properties = { model: 'CPU', driver: 'TensorFlow over gRPC' };
      expect(ctx.listDevices()[1]).toEqual({ name: NAME, type: 'CPU', kind: 'physical', state: 'ready', properties });
      const x = ctx.tensor([1, 2]);
      expect(ctx.device('/job:worker', () => ctx.explain('Neg', [x]))).toMatchObject({
        device: NAME,
        reason: 'scope',
        copies: [{ input: 0, to: NAME, bytes: 8 }],
      });
      const w = ctx.variable(x.to(device));
      const optimizer = sgd([w], { learningRate: 0.25 });
      optimizer.minimize(() => ops.sum(ops.square(w)));
      expect([w.device, w.read().dataSync()]).toEqual([NAME, Float32Array.of(0.5, 1)]);
      w.dispose();
      const seen: unknown[] = [];
      const log = await ctx.register(loggingDevice({ over: device, sink: (event) => seen.push(event) }));
      const y = ctx.device(log, () => ops.neg(x));
      expect([y.backingDevice, await y.array(), seen.length > 0]).toEqual([NAME, [-1, -2], true]);
      expect(await ops.tile(there(['é', '', '𝄞']), [2]).array()).toEqual(['é', '', '𝄞', 'é', '', '𝄞']);
    });

    scoped('what the server has no kernel for falls back, and explain says so', async () => {
      const bytes = ops.reshape(there(Uint8Array.of(1, 2, 3, 4)), [2, 2]);
      expect(ctx.explain('MatMul', [bytes, bytes])).toMatchObject({ reason: 'fallback' });
      const product = ops.matMul(bytes, bytes);
      expect([product.device, await product.data()]).toEqual([NAME, Uint8Array.of(7, 10, 15, 22)]);
    });

    scoped("a plugin's op runs on the server if that has it, and else falls back", async () => {
      const record = (name: string, f: (x: number) => number) =>
        defineOp({
          name,
          inputs: [{ name: 'x', type: 'T' }],
          attrs: { T: attr.type(['float32']) },
          infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
          reference: ({ inputs: [x] }) => [(x.data as Float32Array).map(f)],
        });
      const records = [record('Rint', () => NaN), record('Halve', (x) => x / 2)];
      await ctx.use(
        definePlugin({ name: 'two', apiVersion: 1, setup: (host) => records.forEach((op) => host.registerOp(op)) }),
      );
      const x = there([1.25]);
      expect(records.map(({ name }) => ctx.explain(name, [x]).reason)).toEqual(['input', 'fallback']);
      expect(records.map(({ name }) => ctx.execute(name, [x])[0].dataSync()[0])).toEqual([1, 0.625]);
    });

    scoped('ops go in batches, and trap 2: their ids stay in range and are used again', async () => {
      const [one, before] = [there([1]), figuresOf(ctx, device)];
      let sum = ops.neg(one);
      for (let i = 0; i < 20_000; i++) {
        using last = sum;
        sum = ops.add(last, one);
      }
      expect(sum.dataSync()[0]).toBe(19_999);
      const { totalCalls, totalOps, peakOpId } = figuresOf(ctx, device);
      expect(totalOps - before.totalOps).toBeGreaterThan(20_000);
      expect(totalCalls - before.totalCalls).toBeLessThan(5000);
      expect(peakOpId).toBeGreaterThanOrEqual(2 ** 30);
      expect(peakOpId).toBeLessThan(2 ** 30 + 5000);
    });

    scoped('each failure in a batch is found, and poisons only what depends on it', async () => {
      const x = there([10, 20, 30]);
      const isBad = (i: number) => i % 37 === 5;
      const rows = Array.from({ length: 120 }, (_, i) => {
        const picked = ops.gather(ops.add(x, i), isBad(i) ? i : 1);
        ctx.execute('Assert', [ops.greater(ops.sum(x), i === 60 ? 100 : 0), 'too small']);
        const result = ops.neg(picked);
        return result.data().then(
          ([value]) => value,
          ({ code, op, device, message }) => [code, op, device, /= (\d+) is not/.exec(message)?.[1]],
        );
      });
      const expected = rows.map((_, i) => (isBad(i) ? ['INVALID_ARGUMENT', 'GatherV2', NAME, `${i}`] : -20 - i));
      expect(await Promise.all(rows)).toEqual(expected);
      const unread = await failureOf(ctx.sync());
      expect([unread.op, unread.message]).toEqual(['Assert', expect.stringMatching(/task:0.*too small[^\n]*$/)]);
    });

    scoped('a traced function is registered once, runs as one op, and is removed', async () => {
      const f = ctx.fn((x: Tensor, i: Tensor) => ops.sum(ops.gather(ops.reshape(ops.exp(x), [2, 2]), i)));
      const [x, good, bad] = [there([0, 0, 1, 1]), there(Int32Array.of(0)), there(Int32Array.of(5))];
      expect(await f(x, good).array()).toBe(2);
      const before = figuresOf(ctx, device);
      await f(x, good).ready();
      await ctx.sync();
      // The others are the two waits.
      expect(figuresOf(ctx, device).totalOps - before.totalOps).toBeLessThanOrEqual(3);
      expect(await failureOf(f(x, bad).data())).toMatchObject({
        code: 'INVALID_ARGUMENT',
        op: 'GatherV2',
        device: NAME,
      });
      f.dispose();
      await ctx.sync();
      expect([before.functions, figuresOf(ctx, device).functions]).toEqual([1, 0]);
    });

    scoped('an op with no record runs by name, and its shapes come back', async () => {
      const x = there([3, 1, 3, 2]);
      const [values, places] = await cluster.execute('Unique', [x], {
        outputs: ['float32', 'int64'],
        attrs: { out_idx: 'int64' },
      });
      expect([values.shape, values.device, await places.data()]).toEqual([[3], NAME, BigInt64Array.of(0n, 1n, 0n, 2n)]);
      expect(await ops.neg(values).array()).toEqual([-3, -1, -2]);
      const [buckets] = await cluster.execute('Bucketize', [x], {
        outputs: ['int32'],
        attrs: { boundaries: { floats: [2, 3] } },
      });
      expect(await buckets.array()).toEqual([2, 0, 2, 1]);
      const [joined] = await cluster.execute('StringJoin', ['a', 'b'], {
        outputs: ['string'],
        attrs: { N: 2, separator: '-' },
        device,
      });
      expect(await joined.array()).toBe('a-b');
      expect(await cluster.execute('NoOp', [], { outputs: [], device })).toEqual([]);
    });

    test.each<[string, object, string, RegExp]>([
      ['Nonesuch', { outputs: [] }, 'NOT_FOUND', /Nonesuch failed on .*task:0/],
      ['Unique', { outputs: ['float32'] }, 'INVALID_ARGUMENT', /has 2 output\(s\), but 1/],
      ['Lgamma', { outputs: ['float32', 'int32'] }, 'INVALID_ARGUMENT', /has 1 output\(s\), but 2/],
      ['Lgamma', { outputs: ['int32'] }, 'INVALID_ARGUMENT', /output 0 is float, not int32/],
      ['Lgamma', {}, 'INVALID_ARGUMENT', /outputs is missing/],
      ['Lgamma', { outputs: ['float32'], device: 'CPU:0' }, 'INVALID_ARGUMENT', /outside this cluster/],
      ['Lgamma', { outputs: ['float32'], attrs: { a: { int: 1.5 } } }, 'INVALID_ARGUMENT', /attribute a is 1.5/],
      ['_Recv', { outputs: ['float32'] }, 'INVALID_ARGUMENT', /raw name/],
    ])('%s by name with %j is refused', async (op, options, code, message) => {
      using x = there([1, 2]);
      const before = ctx.memory().tensors;
      const error = await failureOf(cluster.execute(op, [x], options as never));
      expect([error.code, error.message, ctx.memory().tensors]).toEqual([code, expect.stringMatching(message), before]);
    });

    scoped('trap 6: 100 MB go both ways, in messages far below the 2 GiB that abort a server', async () => {
      const values = new Int32Array(25_000_000);
      for (let i = 0; i < values.length; i++) values[i] = i;
      const back = await ops.neg(ctx.tensor(values, { shape: [5000, 5000], device })).data();
      expect([back.length, (back as Int32Array).findIndex((value, i) => value + i !== 0)]).toEqual([values.length, -1]);
      // The shape of these says nothing of their size.
      const texts = await ops.tile(there(['x'.repeat(1 << 20), 'y']), [24]).data();
      expect([...texts].map((text) => `${text}`.length)).toEqual(
        Array(24)
          .fill([1 << 20, 1])
          .flat(),
      );
      expect((await there(texts).data()).join()).toBe(texts.join());
      expect(figuresOf(ctx, device).peakMessageBytes).toBeGreaterThan(4 << 20);
      expect(figuresOf(ctx, device).peakMessageBytes).toBeLessThan(20 << 20);
    });

    test.skipIf(process.platform !== 'linux')('disposed tensors leave the server', () => {
      const residentMb = () =>
        Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${local.pids[0]}/status`, 'utf8'))![1]) >> 10;
      const before = residentMb();
      for (let i = 0; i < 12; i++)
        expect(
          ctx.tidy(() => ctx.device(device, () => ops.max(ops.fill(ctx, [25_000_000], there(i))).dataSync()[0])),
        ).toBe(i);
      expect(residentMb() - before).toBeLessThan(400);
    });
  });

  test('with xla the server compiles functions, and bad data is still refused', async () => {
    const { ctx, devices } = await connected(local.spec, { xla: true });
    const f = ctx.fn((x: Tensor, i: Tensor) => ops.sum(ops.gather(ops.tanh(ops.matMul(x, x)), i)));
    const run = (device: DeviceHandle | string, i: number) =>
      ctx.device(device, () => f(maker(ctx)(4, 4), ctx.tensor(Int32Array.of(i))).array());
    expect(await run(devices[0], 1)).toBeCloseTo((await run('CPU:0', 1)) as number, 4);
    expect(figuresOf(ctx, devices[0]).functions).toBe(2);
    expect(await failureOf(run(devices[0], 9))).toMatchObject({ code: 'INVALID_ARGUMENT', op: 'GatherV2' });
    const rounded = ctx.fn((x: Tensor) => ops.cast(ops.cast(ops.neg(x), 'bfloat16'), 'float32'));
    expect(await rounded(ctx.tensor([257], { device: devices[0] })).array()).toEqual([-256]);
    const awkward = ctx.fn((x: Tensor) => [ops.max(x), ops.cumsum(ops.cast(ops.greater(x, 0), 'uint8'))]);
    const results = awkward(ctx.tensor([1, NaN, 2], { device: devices[0] }));
    expect(await Promise.all(results.map((result) => result.array()))).toEqual([NaN, [1, 1, 2]]);
  });

  test('the profiler gets a span for each op', async () => {
    const { ctx, devices } = await connected(local.spec);
    const profile = profiler();
    await ctx.use(profile);
    ops.exp(ops.exp(ctx.tensor([1], { device: devices[0] })));
    await ctx.sync();
    expect(profile.rows()).toMatchObject([{ op: 'Exp', device: NAME, calls: 2 }]);
  });

  test("the conformance kit's checks of storage and behaviour pass through a wrapper", async () => {
    const report = await checkDevice(
      () => wrapDevice({ name: 'PASS:0', over: NAME, dtypes: ALL_TYPES, execute: (op, next) => next(op) }),
      {
        setup: (ctx) => connectCluster(ctx, local.spec),
        only: [
          'storage',
          ...'aliasing adoption live-tensors views release order variables leaks errors'
            .split(' ')
            .map((id) => `behaviour/${id}`),
        ],
        timeoutMs: 30_000,
      },
    );
    expect(report.failures).toEqual([]);
    expect(report.passed).toBeGreaterThan(20);
  });
});
