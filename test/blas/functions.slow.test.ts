// The native kernels inside compiled functions, where they apply the elementwise ops that follow them.
import { createContext, type Tensor } from 'tensoryard';
import { add, conv2d, conv2dBackpropFilter, conv2dBackpropInput, matMul, mul, relu } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { streamFrom, tensorOf } from '../cpu/kernels/draw.js';
import { difference } from '../cpu/kernels/reference.js';
import { STATUS } from './support.js';

const SAME = { padding: 'SAME' } as const;
const [IMAGES, FILTER, RESULT] = [
  [2, 31, 29, 40],
  [3, 3, 40, 21],
  [2, 31, 29, 21],
];

const CORES: Record<string, [number[], number[], (a: Tensor, b: Tensor) => Tensor]> = {
  'a tall product': [[3001, 37], [37, 43], matMul],
  'a wide product': [[41, 35], [35, 3003], matMul],
  'a deep product': [[67, 1501], [1501, 71], matMul],
  'a batch of products': [[3, 101, 167], [3, 167, 103], matMul],
  'a convolution': [IMAGES, FILTER, (x, filter) => conv2d(x, filter, SAME)],
  "a filter's gradient": [IMAGES, RESULT, (x, dy) => conv2dBackpropFilter(x, FILTER, dy, SAME)],
  "an input's gradient": [FILTER, RESULT, (filter, dy) => conv2dBackpropInput(IMAGES, filter, dy, SAME)],
};

const SETTINGS = [1, 2, 6].flatMap((threads) =>
  ['auto' as const, ...(STATUS.native ? [{ path: STATUS.path }] : [])].map((blas) => ({ threads, blas })),
);

describe.each(SETTINGS)('with %j, the very bits of the eager ops', ({ threads, blas }) => {
  test.each(Object.keys(CORES))('%s', async (name) => {
    await using ctx = await createContext({ threads, blas });
    const next = streamFrom(threads);
    const noise = (shape: readonly number[]) =>
      ctx.tensor(tensorOf('float32', shape, () => next() - 0.5).data, { shape });
    const [aShape, bShape, core] = CORES[name];
    const [a, b] = [noise(aShape), noise(bShape)];
    const { shape } = core(a, b);
    const [bias, gate] = [noise(shape.slice(-1)), noise(shape)];
    const layer = (x: Tensor, y: Tensor) => mul(relu(add(core(x, y), bias)), gate);
    const eager = { dtype: 'float32' as const, shape, data: await layer(a, b).data() };
    expect(difference(await ctx.fn(layer)(a, b).data(), eager, true)).toBeUndefined();
  });
});
