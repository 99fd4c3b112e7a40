// What a CPU device makes of a compiled stretch: few launches, and no new code or lasting memory for a new shape.
import { adam, createContext, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { afterEach, expect, test, vi } from 'vitest';
import { noise } from './contexts.js';

afterEach(() => void vi.restoreAllMocks());

const detailOf = (ctx: Context) =>
  Object.values(ctx.memory({ detail: true }).devices)[0].detail as Record<string, number>;

/** A profile of the second call, as the names of its launches, and the results of both. */
async function profiled(threads: number, prepare: (ctx: Context) => () => Tensor[]) {
  await using ctx = await createContext({ threads });
  const [call, profile] = [prepare(ctx), profiler()];
  const read = () => ctx.tidy(() => Promise.all(call().map(async (y) => [...(await y.data())])));
  const first = await read();
  await ctx.use(profile);
  const results = [first, await read()];
  await ctx.sync();
  return { results, launches: profile.rows().flatMap(({ op, calls }) => Array<string>(calls).fill(op)) };
}

test('maps of one tensor are one launch with several outputs, of any dtypes', async () => {
  const f = (x: Tensor, row: Tensor) => {
    const y = ops.tanh(ops.add(x, row));
    return [y, ops.less(y, 0), ops.cast(ops.mul(y, x), 'float64'), ops.cast(x, 'bfloat16')];
  };
  const run = (fuse: boolean) =>
    profiled(3, (ctx) => {
      const [traced, x, row] = [ctx.fn(f, { fuse }), noise(ctx, 1, [301, 203]), noise(ctx, 2, [203])];
      return () => traced(x, row);
    });
  const [joined, apart] = [await run(true), await run(false)];
  expect(joined.launches).toEqual(['AddV2+Tanh+Less+Mul+Cast+Cast']);
  expect(apart.launches).toHaveLength(6);
  expect(joined.results).toEqual(apart.results);
});

test.each([false, true])("Adam's update is two launches for any number of variables (donate: %s)", async (donate) => {
  const run = (threads: number, fuse: boolean) =>
    profiled(threads, (ctx) => {
      const shapes = Array.from({ length: 30 }, (_, i) => (i % 3 ? [i + 1] : [270 + i, 33]));
      const [variables, gradients] = [
        shapes.map((shape, i) => ctx.variable(noise(ctx, i, shape))),
        shapes.map((shape, i) => noise(ctx, 50 + i, shape)),
      ];
      const optimizer = adam(variables);
      const step = ctx.fn((given: Tensor[]) => optimizer.apply(given), { donate, fuse });
      return () => (step(gradients), variables.map((variable) => variable.read()));
    });
  const wanted = await run(1, false);
  for (const threads of [1, 3]) {
    const { launches, results } = await run(threads, true);
    expect(launches).toHaveLength(2);
    expect(results).toEqual(wanted.results);
  }
});

/** The gradients of a transformer's block, traced anew for each length. */
function blockOn(ctx: Context, width: number, maxGraphs: number) {
  const weights = [[width], [width], [width, 3 * width]].map((shape, i) => noise(ctx, i, shape));
  const step = ctx.fn(
    (x: Tensor) => {
      const tape = ctx.tape();
      tape.watch(weights);
      const loss = tape.record(() => {
        const projected = ops.matMul(ops.layerNorm(x, weights[0], weights[1]), weights[2]);
        const [q, k, v] = ops
          .split(projected, 3, 1)
          .map((y) => ops.transpose(ops.reshape(y, [1, -1, 1, width]), [0, 2, 1, 3]));
        return ops.mean(ops.gelu(ops.add(x, ops.reshape(ops.attention(q, k, v, { causal: true }), x.shape))));
      });
      return tape.gradient(loss, weights) as Tensor[];
    },
    { maxGraphs },
  );
  const run = (length: number) => ctx.tidy(() => step(noise(ctx, length, [length, width]))[2].data());
  return { step, run };
}

test('a new length is traced and planned with the code that there is', async () => {
  await using ctx = await createContext({ threads: 1 });
  // So small a stretch runs on this thread, where its code can be counted.
  const { step, run } = blockOn(ctx, 9, 4);
  const modules = vi.spyOn(WebAssembly, 'Module');
  await run(17);
  expect(modules.mock.calls.length).toBeGreaterThan(5);
  modules.mockClear();
  for (let length = 18; length < 30; length++) await run(length);
  expect([step.traces, modules.mock.calls.length]).toEqual([13, 0]);
});

test('memory stays bounded while the length keeps changing', async () => {
  await using ctx = await createContext({ threads: 2 });
  const { step, run } = blockOn(ctx, 32, 4);
  const after = async (lengths: number[]) => {
    // Until the device has settled, the last run's arena may still be held.
    for (const length of lengths) await run(length).then(() => ctx.sync());
    return { ...detailOf(ctx), tensors: ctx.memory().tensors } as Record<string, number>;
  };
  const early = await after([300, 299, 298, 297, 296]);
  const late = await after(Array.from({ length: 120 }, (_, i) => 100 + ((i * 37) % 191)));
  expect(step.traces).toBe(125);
  expect(late.tensors).toBe(early.tensors);
  expect(late.usedBytes).toBeLessThanOrEqual(early.usedBytes);
  // A small block that lives on may split the place of an arena. Without reuse, this would be sixty times as much.
  expect(late.reservedBytes).toBeLessThan(3 * early.reservedBytes);
});
