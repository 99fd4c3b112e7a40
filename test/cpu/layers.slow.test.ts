// Attention and the normalisations, taken whole, against their definitions; and the moves around them, read in place.
import fc from 'fast-check';
import { createContext, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import type { HostTensor } from 'tensoryard/sdk';
import { afterAll, describe, expect, test } from 'vitest';
import { runs } from '../support/soak.js';
import { Draw, streamFrom, tensorOf, type Call } from './kernels/draw.js';
import { difference, runOn } from './kernels/reference.js';

const profile = profiler();
const [single, threaded, portable] = await Promise.all(
  [{ threads: 1 }, { threads: 3 }, { threads: 2, blas: false }].map((options) => createContext(options)),
);
await single.use(profile);
afterAll(() => Promise.all([single, threaded, portable].map((ctx) => ctx.close())));

async function launchesOf(run: () => unknown): Promise<string[]> {
  await single.sync();
  profile.clear();
  await run();
  await single.sync();
  return profile
    .rows()
    .flatMap(({ op, calls }) => Array(calls).fill(op))
    .sort();
}

/** The call is one kernel, agrees with its decomposition in float64, and has the same bits on three threads. */
async function check(call: Call): Promise<void> {
  const widen = (x: HostTensor) => (x.dtype === 'bool' ? x : tensorOf('float64', x.shape, (i) => x.data[i] as number));
  const wanted = await runOn(single, { ...call, inputs: call.inputs.map(widen) });
  let one: HostTensor[];
  expect(await launchesOf(async () => (one = await runOn(single, call)))).toEqual([call.name]);
  const [three, plain] = await Promise.all([runOn(threaded, call), runOn(portable, call)]);
  wanted.forEach((want, i) => {
    for (const got of [one, plain]) expect(difference(got[i].data, { ...want, dtype: 'float32' })).toBeUndefined();
    expect(difference(three[i].data, one[i], true)).toBeUndefined();
  });
}

const checkRandom = (numRuns: number, make: (draw: Draw) => Call) =>
  fc.assert(
    fc.asyncProperty(fc.noBias(fc.gen()), (generate) => check(make(new Draw(generate, false)))),
    { ...runs(numRuns), endOnFailure: true },
  );

const small = (draw: Draw, shape: number[], bound = 1) => draw.values('float32', shape, { range: [-bound, bound] });

test.each(['LayerNorm', 'LayerNormGrad', 'RmsNorm', 'RmsNormGrad'])('%s', (name) =>
  checkRandom(25, (draw) => {
    const columns = draw.oneOf(draw.int(1, 20), draw.int(21, 700));
    const shape = [...draw.oneOf([], [draw.int(1, 70)], [3, draw.int(1, columns > 20 ? 150 : 3000)]), columns];
    const [x, scale] = [draw.values('float32', shape, { range: [-1, 3] }), small(draw, [columns])];
    const third = name.endsWith('Grad')
      ? [small(draw, shape, 0.1)]
      : name === 'LayerNorm'
        ? [small(draw, [columns])]
        : [];
    return { name, inputs: [x, scale, ...third], attrs: { epsilon: draw.oneOf(0.01, 0.5) } };
  }),
);

describe.each(['Attention', 'AttentionGrad'])('%s', (name) => {
  const isBackward = name === 'AttentionGrad';
  test('of random sizes, masks and heads', () =>
    checkRandom(70, (draw) => {
      const length = () => draw.oneOf(1, draw.int(2, 20), draw.int(21, 140));
      const [batch, keyHeads, queries, keys] = [draw.oneOf(1, 1, 2, 9), draw.int(1, 2), length(), length()];
      const heads = keyHeads * draw.int(queries === 1 ? 2 : 1, 3);
      const [depth, valueDepth] = draw.shuffled([draw.int(9, 40), draw.int(1, 20)]);
      const shapes = [
        [batch, heads, queries, depth],
        [batch, keyHeads, keys, depth],
        [batch, keyHeads, keys, valueDepth],
        ...(isBackward ? [[batch, heads, queries, valueDepth]] : []),
      ];
      const [next, hidden] = [streamFrom(keys), draw.oneOf(0.1, 0.95)];
      const maskShape = [...draw.narrowed([batch, heads, queries]), keys];
      const mask = draw.oneOf<HostTensor[]>(
        [],
        [tensorOf('bool', maskShape, () => Number(next() > hidden))],
        [tensorOf('float32', maskShape, () => (next() > hidden ? next() : -Infinity))],
      );
      const inputs = [...shapes.map((shape) => small(draw, shape)), ...mask];
      return { name, inputs, attrs: { scale: draw.oneOf(0.3, -0.7), causal: draw.bool() } };
    }));

  const noise = (shape: number[], next = streamFrom(shape[2])) => tensorOf('float32', shape, () => next() - 0.5);

  test('of keys so many that a block of queries is shorter', () => {
    const [query, key] = [noise([1, 1, 50, 3]), noise([1, 1, 7001, 3])];
    return check({
      name,
      inputs: [query, key, key, ...(isBackward ? [query] : [])],
      attrs: { scale: 1, causal: true },
    });
  });

  test('keeps what is not finite out of a query that sees no key', () => {
    const x = noise([1, 2, 9, 9]);
    const spoiled = tensorOf('float32', x.shape, (i) => (i % 81 < 9 ? NaN : (x.data[i] as number)));
    const mask = tensorOf('bool', [9, 9], (i) => Number(i >= 9));
    return check({ name, inputs: [x, x, ...(isBackward ? [x, spoiled] : [spoiled]), mask], attrs: { scale: 1 } });
  });
});

test('attention holds no matrix of scores', async () => {
  await using ctx = await createContext({ threads: 1 });
  using x = ops.fill(ctx, [1, 1, 2048, 16], 0.5);
  const peak = () => Object.values<any>(ctx.memory({ detail: true }).devices)[0].peakBytes;
  const before = peak();
  await ctx.tidy(() => ctx.execute('AttentionGrad', [x, x, x, ops.attention(x, x, x)], { scale: 1 })[0].data());
  expect(peak() - before).toBeLessThan((2048 * 2048 * 4) / 3);
});

describe('moves', () => {
  /** The launches of the traced function, which must give the very bits of the eager ops. */
  async function launches(f: (...inputs: Tensor[]) => Tensor[], ...shapes: number[][]): Promise<string[]> {
    const resultsOn = (ctx: Context, g: typeof f) =>
      ctx.tidy(() => {
        const next = streamFrom(1);
        const inputs = shapes.map((shape) =>
          ctx.tensor(tensorOf('float32', shape, () => next() - 0.5).data, { shape }),
        );
        return Promise.all(g(...inputs).map(async (y) => ({ dtype: y.dtype, shape: y.shape, data: await y.data() })));
      });
    const wanted = await resultsOn(single, f);
    const compare = async (ctx: Context) => {
      using traced = ctx.fn(f);
      const got = await resultsOn(ctx, traced);
      expect(got.flatMap(({ data }, i) => difference(data, wanted[i], true) ?? [])).toEqual([]);
    };
    await compare(threaded);
    return launchesOf(() => compare(single));
  }
  const swap = (x: Tensor) => ops.transpose(x, [0, 2, 1, 3]);

  test.each([1, 9])('around attention and its gradient are no launches, in a batch of %i', async (batch) => {
    const layer = (projected: Tensor, dy: Tensor) => {
      const tape = projected.context.tape();
      tape.watch(projected);
      const y = tape.record(() => {
        const [q, k, v] = ops.split(projected, 3, 1).map((x) => swap(ops.reshape(x, [batch, 70, 2, 11])));
        return ops.reshape(swap(ops.attention(q, k, v, { causal: true })), [-1, 22]);
      });
      return [y, tape.gradient(y, projected, { upstream: dy })!];
    };
    expect(await launches(layer, [batch * 70, 66], [batch * 70, 22])).toEqual(['Attention', 'AttentionGrad']);
  });

  test('stay where their result is needed, or where strides cannot reach it', async () => {
    const f = (x: Tensor, y: Tensor) => {
      const [query, key] = [swap(x), ops.reshape(ops.transpose(y), [2, 3, 20, 10])];
      const mixed = ops.attention(query, key, key);
      return [query, mixed, swap(mixed)];
    };
    expect(await launches(f, [2, 20, 3, 10], [30, 40])).toEqual(['Attention', 'Transpose', 'Transpose', 'Transpose']);
  });

  test('let attention read the filled part of a cache', async () => {
    const f = (query: Tensor, cache: Tensor) => {
      const [key, value] = ops.unstack(ops.slice(cache, [0, 0, 0, 3, 0], [2, 1, 2, 37, 16]));
      return [ops.attention(query, key, value, { causal: true })];
    };
    expect(await launches(f, [1, 6, 1, 16], [2, 1, 2, 64, 16])).toEqual(['Attention']);
  });

  test('before a product are no launches', async () => {
    const f = (x: Tensor, w: Tensor) => {
      const [a, b] = ops.split(x, 2, 3).map(swap);
      return [ops.tanh(ops.matMul(a, b, { transposeB: true })), ops.matMul(ops.transpose(w), w)];
    };
    expect(await launches(f, [2, 50, 3, 42], [70, 90])).toEqual(['BatchMatMulV2+Tanh', 'MatMul']);
  });

  test('of any kind give the same results', () => {
    const property = fc.asyncProperty(fc.noBias(fc.gen()), async (generate) => {
      const draw = new Draw(generate, false);
      const shuffle = (keepsLast: boolean) =>
        keepsLast ? [...draw.shuffled([0, 1, 2]), 3] : draw.shuffled([0, 1, 2, 3]);
      const [first, second, third] = [0, 1, 2].map(() => shuffle(draw.int(0, 3) > 0));
      const [axis, part, joined, isProduct] = [draw.int(0, 3), draw.int(0, 1), draw.int(0, 3), draw.bool()];
      const shape = [...draw.shuffled([2, 4, 6]), draw.oneOf(4, 20)];
      const reshapes = draw.shuffled([0, 1, 2]);
      const f = (x: Tensor) => {
        const half = ops.split(ops.transpose(x, first), 2, axis)[part];
        const y = ops.transpose(ops.reshape(half, [...reshapes.map((i) => half.shape[i]), -1]), second);
        const results = isProduct
          ? [ops.matMul(y, y, { transposeB: true })]
          : x.context.execute('AttentionGrad', [y, y, y, y], { scale: 1 });
        return [
          ops.transpose(
            ops.concat(
              results.map((z) => ops.transpose(z, third)),
              joined,
            ),
            first,
          ),
        ];
      };
      await launches(f, shape);
    });
    return fc.assert(property, { ...runs(80), endOnFailure: true });
  });
});
