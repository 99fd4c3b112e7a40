// The native kernels against the records' reference kernels, on random calls and on each way of cutting a product.
import fc from 'fast-check';
import { createContext } from 'tensoryard';
import { afterAll, describe, expect, test } from 'vitest';
import { CALLS } from '../cpu/kernels/calls.js';
import { Draw, ints, streamFrom, tensorOf, type Call } from '../cpu/kernels/draw.js';
import { difference, referenceOf, runOn } from '../cpu/kernels/reference.js';
import { HAS_BLAS, INSTRUCTIONS } from './support.js';

const SEED = 31_415;
const OPS = ['MatMul', 'BatchMatMulV2', 'Conv2D', 'Conv2DBackpropInput', 'Conv2DBackpropFilter'];
const settings = [
  ...(HAS_BLAS ? [1, 2, 6].map((threads) => ({ threads, blas: { everySize: true } })) : []),
  ...(INSTRUCTIONS ? [1, 6].map((threads) => ({ threads, blas: 'auto' as const })) : []),
];
const contexts = await Promise.all(settings.map((options) => createContext(options)));
afterAll(() => Promise.all(contexts.map((ctx) => ctx.close())));

/** The call matches the reference on any number of threads, and a second run gives the very bits of the first. In machine code, so does any number of threads. */
async function check(call: Call): Promise<void> {
  const [want] = referenceOf(call);
  const shapes = call.inputs.map(({ dtype, shape }) => `${dtype}[${shape}]`).join(' ');
  let emitted;
  for (const [i, ctx] of contexts.entries()) {
    if (settings[i].blas === 'auto' && want.dtype !== 'float32') continue;
    const label = `${call.name} ${shapes} ${JSON.stringify(call.attrs ?? {})} in context ${i}`;
    const [[first], [second]] = [await runOn(ctx, call), await runOn(ctx, call)];
    expect(first.shape, label).toEqual(want.shape);
    expect(difference(first.data, want), label).toBeUndefined();
    expect(difference(second.data, first, true), `${label}, again`).toBeUndefined();
    if (settings[i].blas === 'auto') expect(difference(first.data, (emitted ??= first), true), label).toBeUndefined();
  }
}

describe.runIf(contexts.length > 0).each([
  { size: 'small', numRuns: 60 },
  { size: 'large', numRuns: 5 },
])('$size random calls', ({ size, numRuns }) => {
  test.each(OPS)('%s', (name) => {
    const property = fc.asyncProperty(fc.noBias(fc.gen()), (generate) =>
      check({ name, ...CALLS[name](new Draw(generate, size === 'large'), name) }),
    );
    return fc.assert(property, { seed: SEED + OPS.indexOf(name), numRuns, endOnFailure: size === 'large' });
  });
});

describe.runIf(contexts.length > 0).each(['float32', 'float64'] as const)('in %s', (dtype) => {
  function noise(...shape: number[]) {
    const next = streamFrom(shape.length + shape[0]);
    return tensorOf(dtype, shape, () => (next() - 0.5) / 2);
  }

  const flips = [false, true].flatMap((a) => [false, true].map((b) => ({ transpose_a: a, transpose_b: b })));
  test.each(flips)('tall, wide, deep and square products with %o', async (attrs) => {
    for (const [rows, depth, columns] of [
      [3001, 37, 43],
      [41, 35, 3003],
      [67, 1501, 71],
      [251, 131, 259],
      [1, 1101, 603],
      [1203, 521, 1],
      [5, 601, 203],
    ]) {
      const a = attrs.transpose_a ? noise(depth, rows) : noise(rows, depth);
      const b = attrs.transpose_b ? noise(columns, depth) : noise(depth, columns);
      await check({ name: 'MatMul', inputs: [a, b], attrs });
    }
  });

  test('a batch that does not divide among the threads', () =>
    check({ name: 'BatchMatMulV2', inputs: [noise(3, 1, 101, 67), noise(1, 67, 103)], attrs: {} }).then(() =>
      check({ name: 'BatchMatMulV2', inputs: [noise(3, 101, 167), noise(3, 103, 167)], attrs: { adj_y: true } }),
    ));

  test.each([
    { image: [1, 5, 6, 81], size: 3, filters: 261, stride: 1 },
    { image: [3, 27, 29, 40], size: 3, filters: 5, stride: 1 },
    { image: [1, 61, 59, 7], size: 5, filters: 19, stride: 2 },
    { image: [2, 33, 31, 45], size: 1, filters: 51, stride: 1 },
    { image: [2, 13, 11, 100], size: 3, filters: 23, stride: 2 },
    { image: [1, 6, 5, 256], size: 3, filters: 21, stride: 1 },
    { image: [2, 9, 12, 50], size: 3, filters: 18, stride: 1, dilation: 2 },
  ])('convolutions of $image that pass a block of patches', async ({ image, size, filters, stride, dilation = 1 }) => {
    const filter = [size, size, image[3], filters];
    const result = [image[0], Math.ceil(image[1] / stride), Math.ceil(image[2] / stride), filters];
    const [x, w, dy] = [image, filter, result].map((shape) => noise(...shape));
    const attrs = { strides: [1, stride, stride, 1], dilations: [1, dilation, dilation, 1], padding: 'SAME' };
    await check({ name: 'Conv2D', inputs: [x, w], attrs });
    await check({ name: 'Conv2DBackpropInput', inputs: [ints(image), w, dy], attrs });
    await check({ name: 'Conv2DBackpropFilter', inputs: [x, ints(filter), dy], attrs });
  });

  test('NaN and infinity spread even through zeros, and what an output held before does not', async () => {
    const special = tensorOf(dtype, [70, 70], (i) => [NaN, Infinity][i / 71] ?? 1);
    await check({ name: 'MatMul', inputs: [special, tensorOf(dtype, [70, 70], () => 0)] });
    await check({ name: 'MatMul', inputs: [noise(70, 70), noise(70, 70)] });
    const larger = tensorOf(dtype, [131, 131], (i) => [NaN, Infinity][i / 132] ?? 1);
    await check({ name: 'MatMul', inputs: [larger, tensorOf(dtype, [131, 131], () => 0)] });
    await check({ name: 'MatMul', inputs: [noise(131, 131), larger] });
  });
});
