// Weights in compiled functions: constant ones are packed once, and narrow ones are read where they lie.
import { createContext, type Context, type DType, type Tensor } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { add, cast, conv2d, matMul, mul, relu, slice, transpose, zeros } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';

/** Small whole numbers, whose products are exact in any order. */
function whole(ctx: Context, shape: number[], dtype: DType = 'float32', device?: string): Tensor {
  const length = shape.reduce((a, b) => a * b);
  const values = Float32Array.from(
    { length },
    (_, i) => ((i * 7 + (i % 5) + length) % 11) - (dtype === 'uint8' ? 0 : 5),
  );
  return ctx.tensor(values, { shape, dtype, device });
}

const usedBytes = (ctx: Context, device = 0) =>
  Object.values(ctx.memory({ detail: true }).devices)[device].detail!.usedBytes;

async function expectSame(got: Tensor, wanted: Tensor): Promise<void> {
  const [a, b] = (await Promise.all([got.data(), wanted.data()])) as Float32Array[];
  expect(got.shape).toEqual(wanted.shape);
  expect(a.findIndex((value, i) => value !== b[i])).toBe(-1);
}

const check = (ctx: Context, f: (x: Tensor) => Tensor, eager: (x: Tensor) => Tensor, shape: number[]) =>
  ctx.tidy(() => expectSame(f(whole(ctx, shape)), eager(whole(ctx, shape))));

describe.each(['auto', false] as const)('with blas: %s', (blas) => {
  test.each([false, true])('one packed copy serves all traces (transposed: %s)', async (transposeB) => {
    await using ctx = await createContext({ threads: 3, blas });
    const [depth, columns] = [2101, 301];
    const bias = whole(ctx, [columns]);
    const empty = usedBytes(ctx);
    const weights = whole(ctx, transposeB ? [columns, depth] : [depth, columns]);
    const bytes = usedBytes(ctx) - empty;
    const layer = (x: Tensor) => relu(add(matMul(x, weights, { transposeB }), bias));
    const [f, g] = [ctx.fn(layer), ctx.fn(layer)];
    for (const rows of [9, 40, 250]) for (const each of [f, g]) await check(ctx, each, layer, [rows, depth]);
    expect(Math.round((usedBytes(ctx) - empty) / bytes)).toBe(2);
    await ctx.clearCaches();
    expect(Math.round((usedBytes(ctx) - empty) / bytes)).toBe(1);
    await check(ctx, f, layer, [9, depth]);
    for (const each of [f, g, weights]) each.dispose();
    expect(Math.round((usedBytes(ctx) - empty) / bytes)).toBe(0);
  });

  test('a constant is read rightly in every form', async () => {
    await using ctx = await createContext({ threads: 2, blas });
    const [square, stack, filter] = [
      [200, 200],
      [2, 200, 90],
      [3, 3, 20, 70],
    ].map((shape) => whole(ctx, shape));
    const forms: [(x: Tensor) => Tensor, number[]][] = [
      [(x) => add(matMul(x, square), matMul(x, square, { transposeB: true })), [50, 200]],
      [(x) => matMul(x, square, { transposeA: true }), [3, 200, 30]],
      [(x) => matMul(x, stack), [2, 70, 200]],
      [(x) => matMul(x, slice(square, [0, 30], [200, 120])), [90, 200]],
      [(x) => matMul(x, transpose(square)), [90, 200]],
      [(x) => conv2d(x, filter, { padding: 'SAME' }), [2, 13, 11, 20]],
    ];
    for (const [form, shape] of forms) await check(ctx, ctx.fn(form), form, shape);
  });

  test('weights that are written over lose their copy', async () => {
    await using ctx = await createContext({ threads: 1, blas });
    const variable = ctx.tidy(() => ctx.variable(whole(ctx, [300, 300])));
    for (let round = 0; round < 2; round++) {
      {
        using weights = variable.read();
        const layer = (x: Tensor) => matMul(x, weights);
        using f = ctx.fn(layer);
        await check(ctx, f, layer, [30, 300]);
      }
      ctx.tidy(() => void variable.assignAdd(whole(ctx, [300, 300])));
    }
  });

  test('copies give way to tensors', async () => {
    await using ctx = await createContext({ threads: 1, blas });
    await ctx.register(cpuDevice({ name: 'CPU:1', threads: 1, memoryLimit: 6 << 20 }));
    await ctx.device('CPU:1', async () => {
      const weights = whole(ctx, [512, 512]);
      const layer = (x: Tensor) => matMul(x, weights);
      const f = ctx.fn(layer);
      await check(ctx, f, layer, [16, 512]);
      expect(usedBytes(ctx, 1)).toBeGreaterThan(2 << 20);
      await ctx.tidy(() => zeros(ctx, [1100, 1024]).ready());
      await check(ctx, f, layer, [16, 512]);
      expect(usedBytes(ctx, 1)).toBeLessThan(2 << 20);
    });
  });
});

test.each(['float16', 'bfloat16', 'int8', 'uint8'] as const)('%s weights with column scales', async (dtype) => {
  await using ctx = await createContext({ threads: 3 });
  const [depth, columns] = [1103, 517];
  const scale = whole(ctx, [columns]);
  for (const transposeB of [false, true]) {
    const weights = whole(ctx, transposeB ? [columns, depth] : [depth, columns], dtype);
    const layer = (x: Tensor, w: Tensor) => mul(matMul(x, cast(w, 'float32'), { transposeB }), scale);
    using f = ctx.fn(layer);
    for (const rows of [1, 3, 8, 21]) {
      expect(f.graph(whole(ctx, [rows, depth]), weights).nodes).toHaveLength(1);
      await check(
        ctx,
        (x) => f(x, weights),
        (x) => layer(x, weights),
        [rows, depth],
      );
    }
  }
});
