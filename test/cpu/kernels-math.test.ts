// The float32 vector functions hold the error bounds of docs/cpu-kernels.md over the whole range.
import { createContext } from 'tensoryard';
import { afterAll, expect, test } from 'vitest';
import { streamFrom, tensorOf } from './kernels/draw.js';
import { referenceOf, runOn } from './kernels/reference.js';

const ctx = await createContext({ threads: 1, blas: false });
afterAll(() => ctx.close());

const COUNT = 200_000;
const MAGNITUDES = [0, 1e-45, 1e-38, 0.5, 1, 2, 3, 88.72, 88.73, 103, 2 ** 19, 2 ** 24 - 1, 2 ** 24, 3.4e38, Infinity];
const EDGES = [NaN, ...MAGNITUDES.flatMap((value) => [value, -value])];

/** Every pair of edges first, and then arbitrary bits, moderate values, neighbours of 1 and multiples of pi / 2. */
function argument(position: 0 | 1): Float32Array {
  const next = streamFrom(position + 1);
  const centred = (width: number) => (next() - 0.5) * width;
  const bits = new Uint32Array(1);
  const kinds = [
    () => new Float32Array(bits.fill(next() * 2 ** 32).buffer)[0],
    () => centred(8),
    () => centred(220),
    () => Math.round(centred(40)),
    () => 1 + centred(2 ** (-20 * next())),
    () => (Math.round(centred(2 ** (22 * next()))) * Math.PI) / 2,
  ];
  return Float32Array.from({ length: COUNT }, (_, i) =>
    i < EDGES.length ** 2
      ? EDGES[position === 0 ? i % EDGES.length : Math.floor(i / EDGES.length)]
      : kinds[Math.floor(next() * kinds.length)](),
  );
}

/** In units in the last place. NaN, infinities and the sign of zero have to be right. */
function errorOf(got: number, exact: number): number {
  const rounded = Math.fround(exact);
  if (!Number.isFinite(got) || !Number.isFinite(rounded) || (got === 0 && rounded === 0)) {
    return Object.is(got, rounded) ? 0 : Infinity;
  }
  return Math.abs(got - exact) / 2 ** Math.max(-149, Math.floor(Math.log2(Math.abs(exact))) - 23);
}

const BOUNDS = { Exp: 1.5, Expm1: 2, Log: 1.5, Log1p: 1.5, Tanh: 3, Erf: 2, Sin: 3, Cos: 3, Pow: 1.5 };

test.each(Object.entries(BOUNDS))('%s is within %d ulp', async (name, bound) => {
  const args = name === 'Pow' ? [argument(0), argument(1)] : [argument(0)];
  const callIn = (dtype: 'float32' | 'float64') => ({
    name,
    inputs: args.map((values) => tensorOf(dtype, [COUNT], (i) => values[i])),
  });
  const got = (await runOn(ctx, callIn('float32')))[0].data as Float32Array;
  const exact = referenceOf(callIn('float64'))[0].data as Float64Array;
  const errors = exact.map((value, i) => errorOf(got[i], value));
  const worst = errors.reduce((at, error, i) => (error > errors[at] ? i : at), 0);
  const label = `${name}(${args.map((values) => values[worst])}) = ${got[worst]}, for ${exact[worst]}`;
  expect(errors[worst], label).toBeLessThanOrEqual(bound);
});
