// Products that read narrow weights where they lie, against the same ops run one by one.
import { createContext, type Context, type DType, type Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, cast, matMul, mul, sum, tanh, transpose } from 'tensoryard/ops';
import { encodeData, sizeOf } from 'tensoryard/sdk';
import { afterAll, describe, expect, test } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { streamFrom } from './kernels/draw.js';

const single = await createContext({ threads: 1, blas: false });
const threaded = await createContext({ threads: 3, blas: false });
const native = HAS_BLAS ? [await createContext({ threads: 2, blas: { everySize: true } })] : [];
const contexts = [single, threaded, ...native, await createContext({ threads: 2 })];
afterAll(() => Promise.all(contexts.map((ctx) => ctx.close())));

const STORED = ['float16', 'bfloat16', 'int8', 'uint8'] as const;
type Spec = readonly [DType, number[]];

/** As the dtype stores them, so that no context has to convert them again. */
function valuesOf([dtype, shape]: Spec, seed: number) {
  const values = new Float32Array(sizeOf(shape));
  const next = streamFrom(seed + values.length);
  const [isInteger, offset] = [dtype.includes('int'), dtype === 'int8' ? 128 : 0];
  for (let i = 0; i < values.length; i++) values[i] = isInteger ? Math.floor(next() * 256) - offset : next() - 0.5;
  return encodeData(dtype, values);
}

const make = (ctx: Context, [dtype, shape]: Spec, values = valuesOf([dtype, shape], 1)): Tensor =>
  ctx.tensor(values, { dtype, shape, bits: values instanceof Uint16Array });

const wide = (x: Tensor) => cast(x, 'float32');
const productOf = ({ nodes }: { nodes: readonly { name: string; inputs: readonly { dtype: DType }[] }[] }) =>
  nodes.find(({ name }) => name.includes('MatMul'))!;

/** The product reads `reads`, is close to the eager result, and has the same bits on one thread and on three. */
async function check(
  f: (...inputs: Tensor[]) => Tensor,
  specs: Spec[],
  reads: DType[],
  tolerance = 2e-6,
): Promise<void> {
  const values = specs.map(valuesOf);
  const inputsOn = (ctx: Context) => specs.map((spec, i) => make(ctx, spec, values[i]));
  const wanted = (await single.tidy(() => f(...inputsOn(single)).data())) as Float32Array;
  const bound = tolerance * wanted.reduce((most, value) => Math.max(most, Math.abs(value)), 1);
  const results: Float32Array[] = [];
  for (const ctx of contexts) {
    using fused = ctx.fn(f);
    await ctx.tidy(async () => {
      const inputs = inputsOn(ctx);
      expect(
        productOf(fused.graph(...inputs))
          .inputs.slice(0, 2)
          .map(({ dtype }) => dtype),
      ).toEqual(reads);
      const got = (await fused(...inputs).data()) as Float32Array;
      expect(
        wanted.findIndex((value, i) => !(Math.abs(value - got[i]) <= bound)),
        JSON.stringify(specs),
      ).toBe(-1);
      results.push(got);
    });
  }
  expect(results[0].findIndex((value, i) => value !== results[1][i])).toBe(-1);
}

const flip = (shape: number[], flips: boolean) =>
  flips ? [...shape.slice(0, -2), ...shape.slice(-2).reverse()] : shape;

describe.each(STORED)('%s weights', (dtype) => {
  test.each([false, true])('are read by few rows and by many, with transposeB %s', async (transposeB) => {
    const sizes = [
      [1, 1, 1],
      [1, 1031, 1301],
      [2, 4099, 67],
      [3, 13, 3301],
      [5, 31, 17],
      [8, 530, 131],
      [9, 5, 3],
      [70, 730, 750],
      [37, 600, 1],
      [3, 0, 5],
    ];
    for (const [rows, depth, columns] of sizes) {
      const specs: Spec[] = [
        ['float32', [rows, depth]],
        [dtype, flip([depth, columns], transposeB)],
        ['float32', [columns]],
      ];
      await check((x, w, scale) => mul(matMul(x, wide(w), { transposeB }), scale), specs, ['float32', dtype]);
    }
  });

  test.each([false, true])('are read on the left, with transposeA %s', async (transposeA) => {
    for (const [rows, depth, columns] of [
      [301, 530, 1],
      [4, 70, 33],
      [721, 300, 19],
    ]) {
      const specs: Spec[] = [
        [dtype, flip([rows, depth], transposeA)],
        ['float32', [depth, columns]],
      ];
      await check((w, x) => matMul(wide(w), x, { transposeA }), specs, [dtype, 'float32']);
    }
  });

  test.each([2, 11])('are read in broadcast batches of %i rows', async (rows) => {
    const specs: Spec[] = [
      ['bfloat16', [2, 1, rows, 521]],
      [dtype, [3, 521, 35]],
      ['float32', [3, 1, 35]],
    ];
    await check((x, w, scale) => matMul(wide(x), mul(wide(w), scale)), specs, ['bfloat16', dtype]);
    await check((x, w) => matMul(wide(x), transpose(wide(w), [0, 2, 1])), specs.with(1, [dtype, [3, 35, 521]]), [
      'bfloat16',
      dtype,
    ]);
  });

  test.each([1, 40])('are scaled by column after the product of %i rows', async (rows) => {
    const [x, bias]: Spec[] = [
      ['float32', [rows, 48]],
      ['float32', [48]],
    ];
    const w: Spec = [dtype, [48, 48]];
    const reads: DType[] = ['float32', dtype];
    await check((a, b, s) => add(matMul(a, mul(s, wide(b))), s), [x, w, bias], reads);
    await check((a, b) => matMul(a, mul(wide(b), 0.01)), [x, w], reads);
    await check((a, b, s) => matMul(a, mul(wide(b), s), { transposeB: true }), [x, w, ['float32', [48, 1]]], reads);
    await check((a, b, s) => matMul(a, transpose(mul(wide(b), s))), [x, w, ['float32', [48, 1]]], reads);
    await check((a, b, s) => matMul(a, mul(transpose(wide(b)), s)), [x, w, bias], reads);
    // These change along the sum, so they must stay before it.
    await check((a, b, s) => matMul(a, mul(wide(b), s)), [x, w, ['float32', [48, 1]]], ['float32', 'float32']);
    await check((a, b, s) => matMul(a, mul(wide(b), s), { transposeB: true }), [x, w, bias], ['float32', 'float32']);
  });

  test.each(['argument', 'variable', 'constant'])('in a %s are never widened in memory', async (kind) => {
    for (const [rows, side] of [
      [1, 16],
      [1, 1024],
      [16, 1024],
    ]) {
      await using ctx = await createContext({ threads: 1 });
      const [x, w, scale] = [
        make(ctx, ['float32', [rows, side]]),
        make(ctx, [dtype, [side, side]]),
        make(ctx, ['float32', [side]]),
      ];
      const variable = ctx.variable(w);
      const f = ctx.fn((a: Tensor, given: Tensor) => {
        const weights = kind === 'argument' ? given : kind === 'variable' ? variable.read() : w;
        return matMul(a, mul(wide(weights), scale));
      });
      await f(x, w).data();
      expect(productOf(f.graph(x, w)).inputs[1].dtype).toBe(dtype);
      expect(Object.values(ctx.memory({ detail: true }).devices)[0].detail!.peakBytes).toBeLessThan(3 * 1024 * 1024);
    }
  });
});

describe.each(['float16', 'bfloat16'] as const)('in %s', (dtype) => {
  const tolerance = dtype === 'float16' ? 2 ** -9 : 2 ** -6;

  test.each([1, 40])('a product of %i rows reads its operands as they are', async (rows) => {
    const x: Spec = [dtype, [rows, 700]];
    await check((a, w) => tanh(matMul(a, w)), [x, [dtype, [700, 90]]], [dtype, dtype], tolerance);
    const specs: Spec[] = [x, ['int8', [700, 90]], [dtype, [90]]];
    await check((a, w, s) => mul(matMul(a, cast(w, dtype)), s), specs, [dtype, 'int8'], tolerance);
    await check((a, w, s) => matMul(a, mul(cast(w, dtype), s)), specs, [dtype, 'int8'], tolerance);
  });

  test.runIf(HAS_BLAS)('a large product reaches the native library', () => {
    using f = native[0].fn((x: Tensor) => matMul(x, x));
    using x = make(native[0], [dtype, [128, 128]]);
    expect(productOf(f.graph(x))).toMatchObject({ kernel: { hook: expect.stringContaining('blas') } });
  });

  test.each([10, 100_000])('an all-reduce of %i elements rounds once', async (length) => {
    await using ctx = await createContext({ cpus: 3, threads: 1 });
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', 'CPU:2'] }));
    // From here on the steps are 2, so a 1 is lost if it is added alone.
    const large = dtype === 'float16' ? 2048 : 256;
    const parts = [large, 1, 1].map((value, i) =>
      ctx.tensor(new Float32Array(length).fill(value), { dtype }).to(`CPU:${i}`),
    );
    for (const part of mesh.unpack(mesh.allReduce(mesh.pack(parts))))
      expect(new Set((await part.data()) as Float32Array)).toEqual(new Set([large + 2]));
  });
});

test('infinities and NaN stay in their own rows and columns', async () => {
  for (const transposeB of [false, true]) {
    using f = single.fn((x: Tensor, w: Tensor) => matMul(x, wide(w), { transposeB }));
    const columns = single.tensor(
      [
        [1, 2, 6e-8],
        [NaN, 1, 1],
        [-Infinity, 1, 1],
      ],
      { dtype: 'float16' },
    );
    const x = single.tensor([
      [1, 1, 2 ** 24],
      [Infinity, 0, 0],
    ]);
    const y = f(x, transposeB ? columns : transpose(columns));
    expect([...(await y.data())]).toEqual([4, NaN, -Infinity, Infinity, NaN, -Infinity]);
  }
});

test.each(['float16', 'bfloat16'] as const)('a product reads every %s as a cast does', async (dtype) => {
  const w = single.tensor(
    new Uint16Array(65_536).map((_, i) => i),
    { dtype, shape: [1, 65_536], bits: true },
  );
  const [got, wanted] = await Promise.all([matMul(single.tensor([[1]], { dtype }), w).data(), w.data()]);
  expect((wanted as Float32Array).findIndex((value, i) => !Object.is(value + 0, got[i]))).toBe(-1);
});

test('a cast that has other uses is kept for them', () =>
  check(
    (x, w) => add(matMul(x, wide(w)), sum(wide(w), 0)),
    [
      ['float32', [2, 9]],
      ['int8', [9, 5]],
    ],
    ['float32', 'int8'],
  ));
