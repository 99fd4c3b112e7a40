// The narrow dtypes on a GPU: every bit pattern, every rounding boundary, and each template that reads or writes them.
import type { Context, Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { encodeData, sizeOf, type DType } from 'tensoryard/sdk';
import { describe, expect, test } from 'vitest';

interface GpuFixture {
  ctx: Context;
  gpu: { name: string };
}

const HALVES = ['float16', 'bfloat16'] as const;
const PATTERNS = Uint16Array.from({ length: 65_536 }, (_, bits) => bits);

/** The first few places at which two arrays differ. */
function differences(got: ArrayLike<unknown>, wanted: ArrayLike<unknown>): string[] {
  expect(got.length).toBe(wanted.length);
  const found: string[] = [];
  for (let i = 0; i < got.length && found.length < 5; i++)
    if (!Object.is(got[i], wanted[i])) found.push(`element ${i} is ${got[i]}, not ${wanted[i]}`);
  return found;
}

/** The context must have `fallback: false`. */
export function testNarrowTypes(fixture: GpuFixture, { has64Bits = false } = {}): void {
  /** Runs `f` on the GPU and op by op on CPU:0, and expects the very same values. */
  function expectSame(f: (...xs: Tensor[]) => Tensor | Tensor[], make: () => Tensor[], isTraced = false) {
    const { ctx, gpu } = fixture;
    return ctx.tidy(async () => {
      const inputs = make();
      using traced = ctx.fn(f);
      const got = [ctx.device(gpu, () => (isTraced ? traced : f)(...inputs.map((x) => x.to(gpu))))].flat();
      for (const [i, wanted] of [f(...inputs)].flat().entries()) {
        expect([got[i].device, got[i].dtype]).toEqual([gpu.name, wanted.dtype]);
        expect(differences(await got[i].data(), await wanted.data()), `result ${i}`).toEqual([]);
      }
    });
  }
  /** Small whole numbers, whose sums are exact in float32 in any order. */
  const whole = (dtype: DType, ...shape: number[]) =>
    fixture.ctx.tensor(
      Array.from({ length: sizeOf(shape) }, (_, i) => ((i * i + shape[0]) % 23) - 9),
      { dtype, shape },
    );
  const int32 = (values: number[]) => fixture.ctx.tensor(values, { dtype: 'int32' });

  describe.each(HALVES)('%s', (dtype) => {
    const patterns = (device?: { name: string }) => fixture.ctx.tensor(PATTERNS, { dtype, bits: true, device });

    test('widens every bit pattern', () =>
      expectSame(
        (x) => ops.cast(x, 'float32'),
        () => [patterns()],
      ));

    test('rounds each value, each midpoint and their neighbours to nearest even', () =>
      fixture.ctx.tidy(async () => {
        const values = (await patterns().data()) as Float32Array;
        // Past the largest value, the midpoint is that with the next power of two.
        const next = (i: number) =>
          Math.abs(values[i + 1]) < Infinity ? values[i + 1] : 2 * values[i] - values[i - 1];
        const points = new Int32Array(Float32Array.from([...values, 1e-45, 3.4e38]).buffer);
        const midpoints = new Int32Array(values.map((x, i) => (x + next(i)) / 2).buffer);
        const words = [...points, ...midpoints].flatMap((bits) => [bits - 1, bits, bits + 1]);
        // One length is stored in fours, and the other one by one.
        for (const length of [words.length - 2, words.length - 1]) {
          const singles = new Float32Array(Int32Array.from(words).buffer, 0, length);
          const got = ops.cast(fixture.ctx.tensor(singles, { device: fixture.gpu }), dtype);
          expect(differences(await got.data({ bits: true }), encodeData(dtype, singles))).toEqual([]);
        }
      }));

    test('rounds once from integers and doubles that float32 cannot hold', async () => {
      const near = [2 ** 30 + 2 ** 22, 2 ** 24 + 2 ** 16, 2 ** 30 + 3 * 2 ** 22, 257, 2049, 65_520];
      const integers = [0, 2 ** 31 - 1, ...near.flatMap((x) => [x - 1, x, x + 1])].flatMap((x) => [x, -x]);
      const cast = (x: Tensor) => ops.cast(x, dtype);
      await expectSame(cast, () => [int32([...integers, -(2 ** 31)])]);
      if (!has64Bits) return;
      const long = integers.flatMap((x) => [-1n, 0n, 1n].map((extra) => (BigInt(x) << 32n) + extra));
      await expectSame(cast, () => [fixture.ctx.tensor(long, { dtype: 'int64' })]);
      const doubles = near.flatMap((x) => [x * (1 - 2 ** -50), x, -x * (1 + 2 ** -50)]);
      const specials = [NaN, -Infinity, 1e300, -1e-300, 2 ** -25 + 2 ** -70];
      await expectSame(cast, () => [fixture.ctx.tensor([...doubles, ...specials], { dtype: 'float64' })]);
    });

    test('keeps every bit of what it moves', () =>
      fixture.ctx.tidy(async () => {
        const x = ops.reshape(patterns(fixture.gpu), [256, 256]);
        const order = int32(Array.from({ length: 256 }, (_, i) => 255 - i));
        const turned = ops.transpose(ops.transpose(ops.reverse(ops.gather(x, order), [0])));
        const rejoined = [1, 128].reduce((y, at) => ops.concat(ops.split(y, [at, 256 - at], 1), 1), turned);
        expect(rejoined.device).toBe(fixture.gpu.name);
        expect(differences(await rejoined.data({ bits: true }), PATTERNS)).toEqual([]);
      }));

    test('rounds at each step of a fused expression', () => {
      const f = (x: Tensor, y: Tensor) => {
        const rounded = ops.cast(ops.cast(ops.mul(y, 1.001), dtype), 'float32');
        return [ops.sub(ops.add(ops.mul(x, 0.3), 100), 100), ops.sub(rounded, y)];
      };
      return expectSame(f, () => [whole(dtype, 3, 67), ops.cast(ops.mul(whole('int32', 3, 67), 64), 'float32')], true);
    });

    test('accumulates sums and products in float32', () => {
      const f = (x: Tensor, a: Tensor, b: Tensor) => [ops.sum(x), ops.mean(x, 0), ops.matMul(a, b), ops.max(x, 1)];
      return expectSame(f, () => [whole(dtype, 512, 9), whole(dtype, 19, 1100), whole(dtype, 1100, 21)]);
    });

    test('rounds a product before its tail, and a reduction before what follows it', () => {
      const f = (a: Tensor, b: Tensor) => [
        ops.sub(ops.matMul(a, b), 1000),
        ops.sub(a, ops.sum(ops.square(a), 1, { keepDims: true })),
      ];
      return expectSame(f, () => [whole(dtype, 9, 300), whole(dtype, 300, 7)], true);
    });
  });

  test.each([
    ['bfloat16', 1],
    ['float16', 19],
    ['int8', 19],
  ] as const)('a product reads %s weights where they are, for %i rows', async (dtype, rows) => {
    const f = (x: Tensor, w: Tensor, scale: Tensor) => ops.relu(ops.matMul(x, ops.mul(ops.cast(w, 'float32'), scale)));
    const make = () => [whole('float32', rows, 70), whole(dtype, 70, 37), ops.abs(whole('float32', 37))];
    await expectSame((x, w, scale) => ops.add(f(x, w, scale), 0), make, true);
    fixture.ctx.tidy(() => {
      using traced = fixture.ctx.fn(f);
      const { nodes } = traced.graph(...(make().map((x) => x.to(fixture.gpu)) as Parameters<typeof f>));
      expect(nodes.map(({ inputs, outputs }) => [inputs[1].dtype, outputs[0].shape])).toEqual([[dtype, [rows, 37]]]);
    });
  });

  test('blocks are read and written at places that only the GPU knows', () => {
    const f = (x: Tensor, starts: Tensor) => {
      const blocks = [
        [2, 131, 68],
        [3, 100, 63],
      ].map((sizes) => ops.dynamicSlice(x, starts, sizes));
      return [...blocks, ...blocks.map((block) => ops.dynamicUpdateSlice(x, ops.neg(block), starts))];
    };
    return expectSame(f, () => [whole('bfloat16', 4, 140, 68), int32([1, 2 ** 31 - 1, 3])]);
  });

  test('int8 wraps, and is moved in pieces of any length', () => {
    const f = (x: Tensor, y: Tensor) => [
      ops.mul(ops.mul(x, x), x),
      ops.mul(y, 77),
      ops.pad(ops.transpose(x), [
        [1, 0],
        [0, 2],
      ]),
      ops.matMul(x, x, { transposeB: true }),
      ops.mean(x, 1),
      ops.max(ops.slice(x, [0, 0], [3, 0]), 1),
      ops.cast(x, 'float32'),
    ];
    return expectSame(f, () => [whole('int8', 7, 9), whole('int8', 128, 128)]);
  });

  test('an op without a kernel for narrow dtypes runs between casts', () =>
    expectSame(
      (x) => ops.cumsum(x, 1),
      () => [whole('bfloat16', 3, 301)],
    ));

  test('narrow tensors take no more memory than their bytes', () =>
    fixture.ctx.tidy(() => {
      const held = () => fixture.ctx.memory({ detail: true }).devices[fixture.gpu.name].detail!.bufferBytes;
      const taken = (['float16', 'bfloat16', 'int8'] as const).map((dtype) => {
        const before = held();
        whole(dtype, 4096).to(fixture.gpu);
        return held() - before;
      });
      expect(taken).toEqual([8192, 8192, 4096]);
    }));
}
