// Programs whose nodes run side by side on a CPU device's threads.
import { API_VERSION, createContext, definePlugin, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { ints, scalar, streamFrom, tensorOf, type Call } from './kernels/draw.js';
import { difference, referenceOf, runOn } from './kernels/reference.js';
import { threaded, noise } from './contexts.js';

describe('with slow kernels', () => {
  async function open(...plugins: ReturnType<typeof profiler>[]): Promise<Context> {
    const module = new URL('./slow-kernel.mjs', import.meta.url);
    const slow = definePlugin({
      name: 'slow',
      apiVersion: API_VERSION,
      async setup(host) {
        for (const op of ['Sin', 'Cos']) await host.registerKernel({ op, deviceType: 'CPU', module });
      },
    });
    const ctx = await createContext({ threads: 2, plugins: [slow, ...plugins] });
    onTestFinished(() => ctx.close());
    const both = ctx.fn((x: Tensor, y: Tensor) => [ops.sin(x), ops.cos(y)]);
    const sideBySide = async () => {
      const [first, second] = await Promise.all(both(ctx.tensor([50, 0]), ctx.tensor([50, 0])).map((t) => t.data()));
      expect(first[0]).not.toBe(second[0]);
    };
    // The second thread joins in once it has started.
    await vi.waitFor(sideBySide, { timeout: 20_000 });
    return ctx;
  }

  test('independent nodes run on different threads, and a profile counts each once', async () => {
    const profile = profiler();
    const ctx = await open(profile);
    profile.clear();
    const step = ctx.fn((x: Tensor, y: Tensor) => [ops.sin(x), ops.softmax(ops.softmax(y))]);
    await step(ctx.tensor([20, 0]), noise(ctx, 1, [500, 500]))[1].ready();
    const rows = Object.fromEntries(profile.rows().map(({ op, calls }) => [op, calls]));
    expect(rows).toEqual({ Sin: 1, Softmax: 2 });
  });

  test('the first node to fail in program order is named, though a later one fails sooner', async () => {
    const ctx = await open();
    const step = ctx.fn((x: Tensor, y: Tensor) => [ops.sin(x), ops.cos(y)]);
    const outcome = (x: number[], y: number[]) =>
      ctx.tidy(() => Promise.allSettled(step(ctx.tensor(x), ctx.tensor(y)).map((output) => output.data())));
    const failure = (op: string, text: string) => ({
      reason: { code: 'OUT_OF_RANGE', op, message: expect.stringContaining(text) },
    });
    expect(await outcome([100, 1], [0, 2])).toMatchObject(Array(2).fill(failure('Sin', 'fault 1.')));
    expect(await outcome([50, 0], [0, 3])).toMatchObject(Array(2).fill(failure('Cos', 'fault 3.')));
    expect(await outcome([0, 0], [0, 0])).toMatchObject(Array(2).fill({ status: 'fulfilled' }));
  });
});

test('a bad index stops its node and those after it, and the program then runs again', async () => {
  using step = threaded.fn((table: Tensor, indices: Tensor) => {
    const rows = ops.gather(table, ops.add(indices, 1));
    return ops.sum(ops.gather(ops.softmax(rows), indices));
  });
  const run = (last: number) =>
    threaded.tidy(() => {
      const indices = Int32Array.from({ length: 4000 }, (_, i) => (i === 3999 ? last : i % 9));
      return step(noise(threaded, 1, [10, 256]), threaded.tensor(indices)).array();
    });
  for (const bad of [2 ** 30, 77]) {
    const refusal = { code: 'INVALID_ARGUMENT', op: 'GatherV2', message: expect.stringContaining(`${bad + 1}`) };
    await expect(run(bad)).rejects.toMatchObject(refusal);
    expect(await run(0)).toBeCloseTo(4000, 1);
  }
});

describe('calls that are cut up in their own ways match the reference kernel', () => {
  const counts = (dtype: Parameters<typeof tensorOf>[0], ...shape: number[]) => {
    const next = streamFrom(shape.length + shape[0]);
    return tensorOf(dtype, shape, () => 1 + Math.floor(next() * 9));
  };
  const ids = (count: number, segments: number) => tensorOf('int64', [count], (i) => ((i * 7) % (segments + 1)) - 1);
  const window = { ksize: [1, 2, 2, 1], strides: [1, 2, 2, 1], padding: 'VALID' };
  const calls: [string, Call['inputs'], Call['attrs']?][] = [
    ['AddV2', [counts('int64', 37, 501), counts('int64', 37, 501)]],
    ['Mul', [counts('int64', 501), counts('int64', 3, 13, 501)]],
    ['Sub', [counts('int64', 1, 37, 1, 5), counts('int64', 211, 5)]],
    ['Less', [counts('int64', 1, 1, 20_001), counts('int64', 20_001)]],
    ['FloorMod', [counts('float32', 7, 5, 501), counts('float32', 5, 1)]],
    ['FloorDiv', [counts('int32', 20_001), scalar(3)]],
    ['BiasAdd', [counts('int32', 7, 31, 9, 31), counts('int32', 31)], { data_format: 'NCHW' }],
    ['Cumsum', [counts('float32', 7, 5, 101, 9), scalar(-2)], { reverse: true }],
    ['Cumsum', [counts('float32', 101, 201), scalar(0)]],
    ['TopKV2', [counts('float32', 7, 11, 301), scalar(4)]],
    ['Sum', [counts('int64', 7, 11, 31, 9), ints([3, 2])]],
    ['ArgMax', [counts('float64', 77, 31, 9), scalar(1)]],
    ['Softmax', [counts('float64', 77, 301)]],
    ['MaxPool', [counts('float64', 7, 20, 20, 9)], window],
    ['GatherV2', [counts('float32', 2, 3, 100_003), ints([2, 0]), scalar(1)]],
    ['UnsortedSegmentSum', [counts('float32', 300_007), ids(300_007, 11), scalar(11)]],
    ['UnsortedSegmentSum', [counts('uint8', 203, 9001), ids(203, 2), scalar(2)]],
  ];
  test.each(calls.map(([name, inputs, attrs]) => ({ name, inputs, attrs })))('$name, case %#', async (call) => {
    const found = await runOn(threaded, call);
    referenceOf(call).forEach((want, i) => expect(difference(found[i].data, want, true)).toBeUndefined());
  });

  test('and a fault in one part is worded as it is for the whole', async () => {
    const divisors = tensorOf('int32', [30_000], (i) => (i === 29_000 ? 0 : 3));
    const call = { name: 'FloorDiv', inputs: [counts('int32', 30_000), divisors] };
    const { code, message } = await (async () => referenceOf(call))().catch((error) => error);
    await expect(runOn(threaded, call)).rejects.toMatchObject({ code, message: expect.stringContaining(message) });
  });
});
