// Fused heads and tails against the same ops run one by one, at sizes that are cut into blocks and shared by threads.
import { createContext, type Context, type DType, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { afterAll, describe, expect, test } from 'vitest';
import { streamFrom, tensorOf } from './kernels/draw.js';
import { difference } from './kernels/reference.js';

const single = await createContext({ threads: 1, blas: false });
const threaded = await createContext({ threads: 3, blas: false });
afterAll(() => Promise.all([single.close(), threaded.close()]));

type Chain = (...inputs: Tensor[]) => Tensor;

function inputsOn(ctx: Context, shapes: readonly number[][], dtype: DType): Tensor[] {
  const next = streamFrom(shapes.length);
  const valueAt = () => (dtype === 'int32' ? Math.floor(next() * 19) - 9 : next() * 2 - 1);
  return shapes.map((shape) => ctx.tensor(tensorOf(dtype, shape, valueAt).data, { dtype, shape }));
}

/** The chain becomes one node, which gives the very bits of the eager ops on one thread and on three. */
async function check(chain: Chain, shapes: number[][], dtype: DType = 'float32'): Promise<void> {
  const wanted = await single.tidy(async () => {
    const result = chain(...inputsOn(single, shapes, dtype));
    return { dtype: result.dtype, shape: result.shape, data: await result.data() };
  });
  for (const ctx of [single, threaded]) {
    using fused = ctx.fn(chain);
    await ctx.tidy(async () => {
      const inputs = inputsOn(ctx, shapes, dtype);
      expect(fused.graph(...inputs).nodes.filter(({ fusion }) => fusion?.core)).toHaveLength(1);
      expect(difference(await fused(...inputs).data(), wanted, true)).toBeUndefined();
    });
  }
}

describe('a head', () => {
  const layouts = [
    { shape: [700_001], axes: [0] },
    { shape: [150_001, 3], axes: [1] },
    { shape: [3001, 131], axes: [1] },
    { shape: [61, 6007], axes: [1] },
    { shape: [150_001, 3], axes: [0] },
    { shape: [601, 701], axes: [0] },
    { shape: [1501, 37, 7], axes: [1] },
    { shape: [5, 301, 263], axes: [1] },
    { shape: [41, 53, 211], axes: [0, 2] },
    { shape: [1, 300_007], axes: [0] },
  ];

  test.each(layouts)('is summed over $axes of $shape', ({ shape, axes }) =>
    check((x, y) => ops.sum(ops.square(ops.sub(x, y)), axes), [shape, shape.slice(-1)]),
  );

  test.each(['mean', 'max', 'min', 'prod'] as const)('goes into %s', (name) =>
    check(
      (x, y) => ops[name](ops.exp(ops.mul(ops.mul(x, y), 0.1)), 0),
      [
        [601, 523],
        [601, 1],
      ],
    ),
  );

  test.each(['float64', 'int32'] as const)('of %s is summed', (dtype) =>
    check((x, y) => ops.sum(ops.mul(x, y), 0), [[601, 523], [523]], dtype),
  );

  test.each([0, 1])('of comparisons goes into any and all over axis %i', async (axis) => {
    const shapes = [
      [701, 523],
      [701, 523],
    ];
    await check((x, y) => ops.any(ops.greater(ops.mul(x, y), 0.93), axis), shapes);
    await check((x, y) => ops.all(ops.less(ops.mul(x, y), 0.93), axis), shapes);
  });

  test('goes into a reduction that has only a reference kernel', () =>
    check((x) => ops.mean(ops.mul(x, x), 1), [[301, 53]], 'int32'));
});

describe('a tail', () => {
  // Unlike a lone Relu, this shows if it is applied twice.
  const finish = (product: Tensor, bias: Tensor) => ops.tanh(ops.add(ops.mul(product, 0.1), bias));

  test.each([
    { a: [203, 300], b: [300, 531], bias: [531] },
    { a: [601, 70], b: [70, 45], bias: [601, 1] },
    { a: [130, 31], b: [31, 301], bias: [130, 301] },
    { a: [9, 5000], b: [5000, 33], bias: [33] },
    { a: [1, 2100], b: [2100, 1031], bias: [1031] },
    { a: [7, 67, 35], b: [7, 35, 131], bias: [7, 1, 131] },
    { a: [30_001, 3, 5], b: [30_001, 5, 7], bias: [3, 7] },
    { a: [37, 0], b: [0, 41], bias: [41] },
  ])('follows $a times $b', ({ a, b, bias }) => check((x, w, c) => finish(ops.matMul(x, w), c), [a, b, bias]));

  test('follows a product of transposes in float64', () =>
    check(
      (x, w, c) => finish(ops.matMul(x, w, { transposeA: true, transposeB: true }), c),
      [[290, 131], [275, 290], [275]],
      'float64',
    ));

  const image = [3, 33, 31, 13];
  const options = { padding: 'SAME' } as const;
  const dense = [ops.conv2d, ops.conv2dBackpropInput, ops.conv2dBackpropFilter] as const;
  const depthwise = [ops.depthwiseConv2d, ops.depthwiseConv2dBackpropInput, ops.depthwiseConv2dBackpropFilter] as const;

  test.each([
    { name: 'conv2d', family: dense, filter: [3, 3, 13, 19], channels: 19 },
    { name: 'conv2d', family: dense, filter: [1, 1, 13, 70], channels: 70 },
    { name: 'depthwiseConv2d', family: depthwise, filter: [5, 5, 13, 1], channels: 13 },
    { name: 'depthwiseConv2d', family: depthwise, filter: [3, 3, 13, 2], channels: 26 },
  ])(
    'follows $name by $filter, and its gradients',
    async ({ family: [forward, toInput, toFilter], filter, channels }) => {
      const result = image.with(3, channels);
      await check((x, w, c) => finish(forward(x, w, options), c), [image, filter, [channels]]);
      await check((w, dy, c) => finish(toInput(image, w, dy, options), c), [filter, result, image]);
      await check((x, dy, c) => finish(toFilter(x, filter, dy, options), c), [image, result, filter]);
    },
  );
});

test('a kernel is made again after hundreds of others have taken its place', async () => {
  using x = single.tensor([-1, 2]);
  for (const alpha of [...Array(600).keys(), 0, 1]) {
    using y = ops.leakyRelu(x, alpha + 1);
    expect([...(await y.data())]).toEqual([-alpha - 1, 2]);
  }
});
