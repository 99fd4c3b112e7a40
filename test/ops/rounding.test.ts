// Every bit pattern of the 16-bit floats, and the midpoints between them, against the formats' definitions.
import { createContext, type Context, type Tensor } from 'tensoryard';
import { cast } from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { referenceDevice } from './support.js';

let ctx: Context;
beforeAll(async () => {
  ctx = await createContext({ threads: 1, blas: false });
  await ctx.register(referenceDevice('REFERENCE:0'));
});
afterAll(() => ctx.close());

const SIGN = 0x8000;
const PATTERNS = Uint16Array.from({ length: 2 ** 16 }, (_, i) => i);

/** The first few places where two long arrays differ. */
function differences(got: ArrayLike<unknown>, want: ArrayLike<unknown>): string[] {
  const found = got.length === want.length ? [] : ['the lengths'];
  for (let i = 0; i < want.length && found.length < 3; i++)
    if (!Object.is(got[i], want[i])) found.push(`${i}: ${got[i]}, not ${want[i]}`);
  return found;
}

/** Each of some positive floats, moved by `steps` of its own precision. */
function moved<T extends Float32Array | Float64Array>(floats: T, steps: number): T {
  const copy = floats.slice() as T;
  if (copy instanceof Float32Array) new Int32Array(copy.buffer).forEach((bits, i, all) => (all[i] = bits + steps));
  else new BigInt64Array(copy.buffer).forEach((bits, i, all) => (all[i] = bits + BigInt(steps)));
  return copy;
}

describe.each([
  ['float16', 10, 15],
  ['bfloat16', 7, 127],
] as const)('%s', (dtype, digits, bias) => {
  const infinity = (2 * bias + 1) << digits;
  /** Infinity's pattern gives the power of two that it stands in place of. */
  const sizeOf = (bits: number) => {
    const [exponent, fraction] = [bits >> digits, (bits % 2 ** digits) / 2 ** digits];
    return (exponent === 0 ? fraction : 1 + fraction) * 2 ** (Math.max(exponent, 1) - bias);
  };
  const values = Float32Array.from(PATTERNS, (bits) => {
    const size = bits % SIGN;
    return size > infinity ? NaN : (bits < SIGN ? 1 : -1) * (size === infinity ? Infinity : sizeOf(size));
  });
  const finite = PATTERNS.slice(0, infinity);
  const midpoints = Float64Array.from(finite, (bits) => (sizeOf(bits) + sizeOf(bits + 1)) / 2);
  /** What a value just below, at and just above each midpoint rounds to. */
  const rounded = (step: number) => finite.map((bits) => bits + (step === 0 ? bits % 2 : Number(step > 0)));
  const bitsOf = (x: Tensor) => x.dataSync({ bits: true }) as Uint16Array;

  test('bits go in and out unchanged, and data gives their values', async () => {
    using x = ctx.tensor(PATTERNS, { dtype, bits: true });
    expect(differences(await x.data({ bits: true }), PATTERNS)).toEqual([]);
    expect(differences(await x.data(), values)).toEqual([]);
  });

  const casting = (device: string) => (data: Float32Array | Float64Array | Int32Array | BigInt64Array) =>
    cast(ctx.tensor(data, { device }), dtype);
  describe.each([
    ['a literal', (data: Parameters<ReturnType<typeof casting>>[0]) => ctx.tensor(data, { dtype })],
    ['the reference cast', casting('REFERENCE:0')],
    ["the CPU's cast", casting('CPU:0')],
  ])('%s', (_, convert) => {
    const expectBits = (data: Parameters<typeof convert>[0], want: Uint16Array) => {
      const negated = (data as Float32Array).map((x) => -x);
      expect(
        differences(
          ctx.tidy(() => bitsOf(convert(data))),
          want,
        ),
      ).toEqual([]);
      expect(
        differences(
          ctx.tidy(() => bitsOf(convert(negated))),
          want.map((bits) => bits + SIGN),
        ),
      ).toEqual([]);
    };

    test('keeps every value', () => {
      expect(
        differences(
          ctx.tidy(() => convert(values).dataSync()),
          values,
        ),
      ).toEqual([]);
    });

    test.each([Float32Array, Float64Array])('rounds floats once, to nearest even (%#)', (Floats) => {
      for (const step of [-1, 0, 1]) expectBits(moved(new Floats(midpoints), step), rounded(step));
    });

    test.each([31, 63])('rounds integers of %i bits once, to nearest even', (width) => {
      const spaced = finite.filter((bits) => midpoints[bits] < 2 ** width && midpoints[bits] - sizeOf(bits) >= 1);
      for (const step of [-1, 0, 1]) {
        const [integers, want] = [
          BigInt64Array.from(spaced, (bits) => BigInt(midpoints[bits]) + BigInt(step)),
          rounded(step),
        ];
        expectBits(
          width > 32 ? integers : Int32Array.from(integers, Number),
          spaced.map((bits) => want[bits]),
        );
      }
    });
  });

  test.each(['REFERENCE:0', 'CPU:0'])('widening on %s is exact', (device) => {
    for (const wide of ['float32', 'float64'] as const) {
      const widened = ctx.tidy(() => cast(ctx.tensor(PATTERNS, { dtype, bits: true, device }), wide).dataSync());
      expect(differences(widened, values)).toEqual([]);
    }
  });
});
