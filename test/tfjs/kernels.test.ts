// Mapped kernels against TF.js's CPU backend, in modes and at sizes that its own specs leave out.
import fc from 'fast-check';
import { createContext } from 'tensoryard';
import { profiler } from 'tensoryard/plugins/profiler';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
import { afterAll, expect, test } from 'vitest';
import { Draw } from '../cpu/kernels/draw.js';
import { expectClose, ints, noise, resultsOn, tf } from './support.js';

const warnings: string[] = [];
const profile = profiler();
const ctx = await createContext({ plugins: [profile], onWarning: (text) => warnings.push(text) });
const bridge = await registerTfjsBackend(tf, ctx, { forward: false });
afterAll(async () => {
  await ctx.close();
  expect(warnings).toEqual([]);
});

async function agree(compute: () => any, label = ''): Promise<void> {
  const expected = await resultsOn('cpu', compute);
  expectClose(await resultsOn(bridge.name, compute), expected, 2e-5, 2e-5, label);
}

/** The result, and its gradients for each input. */
const withGradients = (f: (...xs: any[]) => any, ...xs: any[]) => {
  const y = f(...xs);
  return [y, ...tf.grads(f)(xs, noise(y.shape))];
};

const SPECIAL = [0, -0, 1, -1, 0.5, -2.5, 1e-20, 7, -30, 1e30, -1e30, NaN, Infinity, -Infinity];
const UNARY =
  'abs acos acosh asin asinh atan atanh ceil cosh elu exp expm1 floor isFinite isInf isNaN log log1p neg reciprocal relu relu6 round rsqrt selu sigmoid sign sinh softplus sqrt square step tanh leakyRelu';

test.each(UNARY.split(' '))('%s, op by op and compiled', (name) =>
  agree(() => [1, 400].map((copies) => (tf as any)[name](tf.tile(SPECIAL, [copies])))),
);

const WHOLE = [[7], [-7], [0], [2 ** 24 + 1]];
test.each('add sub mul div floorDiv mod maximum minimum less equal'.split(' '))('%s of integers', (name) =>
  agree(() => (tf as any)[name](ints(WHOLE), ints([2, -3, 0, 1]))),
);

const bools = () =>
  tf.tensor([
    [true, false, true],
    [false, false, true],
  ]);
/** Values that only the device has. */
const computed = (values: unknown) => ints(values).add(ints(0));

const CASES: Record<string, () => any> = {
  bitwiseAnd: () => tf.bitwiseAnd(ints([12, -1, -(2 ** 31), 2 ** 31 - 1]), ints([10, 77, -2, -256])),
  'reductions of bools': () => [
    bools().sum(1),
    bools().max(0),
    bools().min(1),
    bools().mean(),
    bools().argMax(1),
    bools().prod(0),
    tf.cumsum(bools(), 1),
  ],
  'integers in float kernels': () => [
    tf.clipByValue(ints([-9, 0, 9]), -2.5, Infinity),
    tf.step(ints([-1, 2])),
    ints([1, 2]).mean(),
    tf.pow(ints([2, -3]), ints(3)),
  ],
  'resizing integers': () => [
    tf.image.resizeBilinear(
      ints([
        [[1], [4]],
        [[9], [2]],
      ]),
      [3, 5],
    ),
    tf.image.resizeNearestNeighbor(ints([[[1], [4]]]), [3, 5]),
  ],
  'batch norm': () =>
    withGradients(
      (x, mean, scale, offset) => tf.batchNorm(x, mean, noise([24], 0.5, 2), offset, scale),
      noise([2, 10, 10, 24]),
      noise([24]),
      noise([24], 1, 2),
      noise([24], 0, 3),
    ),
  gathers: () => [
    ...withGradients(
      (x) =>
        tf.gather(
          x,
          computed([
            [2, 0],
            [1, 1],
          ]),
          1,
        ),
      noise([2, 3, 4]),
    ),
    tf.gather(
      noise([2, 3, 4]),
      computed([
        [3, 0],
        [1, 1],
      ]),
      2,
      1,
    ),
    tf.gatherND(noise([3, 4, 5]), computed([[[2, 3]], [[0, 1]]])),
    tf.gatherND(noise([3, 4]), ints([2, 3])),
  ],
  scatters: () => [
    tf.scatterND(
      computed([
        [1, 2],
        [0, 0],
        [1, 2],
      ]),
      noise([3, 2]),
      [2, 3, 2],
    ),
    tf.tensorScatterUpdate(noise([3, 2, 2]), computed([[2], [0], [2]]), noise([3, 2, 2], 5, 6)),
    tf.sparseToDense(
      ints([
        [1, 2],
        [0, 0],
        [1, 2],
      ]),
      [1, 2, 3],
      [2, 3],
      9,
    ),
    tf.sparseToDense(ints([3, 1]), 5, [4]),
    tf.scatterND(ints([3, 1]), ints([5, 6]), [4]),
    tf.unsortedSegmentSum(noise([4, 3]), computed([2, -1, 9, 2]), 3),
    tf.denseBincount(
      computed([
        [1, 1, 9],
        [0, 2, 2],
      ]),
      noise([2, 3]),
      3,
    ),
    tf.denseBincount(ints([[1, 1, 9]]), tf.tensor([]), 3, true),
    tf.oneHot(computed([2, -1, 7]), 3, 5, -1),
  ],
  'hyperbolic functions just short of overflow': () => [tf.sinh([89, -89.4]), tf.cosh([89, -89.4])],
  angles: () => withGradients(tf.atan2, noise([3, 1]), noise([4], 1, 2)),
  'running products': () => [tf.cumprod([2, 0, 1e30, 1e30]), tf.cumprod(ints([[2, -3, 5]]), 1, true, true)],
  einsum: () => [
    tf.einsum('abc,cde->abde', noise([2, 3, 4]), noise([4, 2, 5])),
    tf.einsum('aecd,abcd->acbe', noise([2, 3, 4, 5]), noise([2, 6, 4, 5])),
    tf.einsum('abc->ca', noise([2, 3, 4])),
  ],
  'broadcast products': () => [
    tf.matMul(noise([3, 5, 4]), noise([2, 5]), true, true),
    tf.matMul(ints([[1, 2]]), ints([[3], [4]])),
  ],
  rearranging: () => [
    tf.depthToSpace(noise([2, 2, 3, 18]), 3),
    ...withGradients(
      (x) =>
        tf.spaceToBatchND(
          x,
          [2, 3],
          [
            [1, 0],
            [0, 2],
          ],
        ),
      noise([2, 3, 4, 2]),
    ),
    ...['reflect', 'symmetric'].map((mode: any) =>
      tf.mirrorPad(
        noise([3, 4]),
        [
          [2, 1],
          [0, 2],
        ],
        mode,
      ),
    ),
    tf.pad(
      bools(),
      [
        [1, 0],
        [0, 1],
      ],
      1,
    ),
    tf.diag(noise([2, 2])),
    tf.split(noise([7, 2]), [2, -1, 1])[1],
  ],
  'dilated pooling': () => tf.pool(noise([1, 7, 8, 2]), [2, 3], 'max', 'same', 2),
  'local response normalisation': () =>
    withGradients((x) => tf.localResponseNormalization(x, 2, 1.5, 0.3, 0.75), noise([2, 3, 2, 7])),
  volumes: () =>
    ['same', 'valid'].flatMap((pad: any) => [
      tf.conv3d(noise([2, 5, 6, 4, 2]), noise([2, 3, 2, 2, 3]), [2, 1, 2], pad),
      tf.conv3d(noise([1, 6, 6, 5, 2]), noise([3, 2, 2, 2, 3]), 1, pad, 'NDHWC', 2),
      tf.maxPool3d(noise([2, 5, 6, 4, 2]), [2, 3, 2], 2, pad),
      tf.avgPool3d(noise([2, 5, 6, 4, 2]), [3, 2, 3], [2, 1, 2], pad),
    ]),
  crops: () =>
    ['bilinear', 'nearest'].map((method: any) =>
      tf.image.cropAndResize(
        noise([2, 9, 11, 3]),
        [
          [0, 0, 1, 1],
          [0.9, 1.2, -0.1, 0.3],
        ],
        [1, 0],
        [7, 4],
        method,
        5,
      ),
    ),
};
test.each(Object.keys(CASES))('%s', (name) => agree(CASES[name]));

test("an einsum whose terms share no axis, which TF.js's CPU backend gets wrong", async () => {
  const [a, b] = [noise([2, 3]), noise([4, 5])];
  const expected = await resultsOn('cpu', () => tf.outerProduct(b.sum(1), a.sum(1)));
  expectClose(await resultsOn(bridge.name, () => tf.einsum('ab,cd->ca', a, b)), expected, 1e-5);
});

const ACTIVATIONS = ['linear', 'relu', 'relu6', 'elu', 'prelu', 'leakyrelu', 'sigmoid'] as const;

function drawTail(draw: Draw, channels: number) {
  const [activation, hasBias] = [draw.oneOf(...ACTIVATIONS), draw.bool()];
  return () => ({
    activation,
    leakyreluAlpha: 0.3,
    bias: hasBias ? noise([channels]) : undefined,
    preluActivationWeights: noise([channels], 0, 2),
  });
}

function drawPadding(draw: Draw, size: number[], steps: unknown[], isFirst = false): [any, any] {
  const amounts = size.map((length) => [draw.int(0, length - 1), draw.int(0, length - 1)]);
  const explicit = isFirst ? [[0, 0], [0, 0], ...amounts] : [[0, 0], ...amounts, [0, 0]];
  // With a number, TF.js takes the window's height for its width.
  const isSquare = [size, ...steps].every((amounts) => new Set([amounts].flat()).size === 1);
  const pad = draw.oneOf('same', 'valid', explicit, isSquare ? amounts[0][0] : 'same');
  return [pad, typeof pad === 'string' ? undefined : draw.oneOf(undefined, 'floor', 'round', 'ceil')];
}

const pair = (draw: Draw, low: number, high: number): [number, number] => [draw.int(low, high), draw.int(low, high)];

/** Each gives a description of its call, and the call. */
const RANDOM: Record<string, (draw: Draw) => [unknown, () => any]> = {
  'fused convolutions'(draw) {
    const [size, image, channels, filters] = [pair(draw, 1, 3), pair(draw, 5, 9), draw.int(1, 5), draw.int(1, 5)];
    const [strides, dilations] = draw.shuffled([pair(draw, 1, 2), 1]);
    const [depthwise, dataFormat] = draw.oneOf([true, 'NHWC'], [false, 'NHWC'], [false, 'NCHW']);
    const [pad, dimRoundingMode] = drawPadding(draw, size, [strides, dilations], dataFormat === 'NCHW');
    const tail = drawTail(draw, depthwise ? channels * filters : filters);
    const options = { strides, dilations, pad, dimRoundingMode, dataFormat };
    const shape = dataFormat === 'NCHW' ? [2, channels, ...image] : [2, ...image, channels];
    const inputs = () => ({ x: noise(shape), filter: noise([...size, channels, filters]) });
    const call = () => tf.fused[depthwise ? 'depthwiseConv2d' : 'conv2d']({ ...inputs(), ...options, ...tail() });
    return [{ ...options, size, shape, depthwise }, call];
  },
  'gradients of convolutions'(draw) {
    const [size, image, strides] = [pair(draw, 1, 3), pair(draw, 4, 8), pair(draw, 1, 3)];
    const [convolve, format] = draw.oneOf(['depthwiseConv2d', 'NHWC'], ['conv2d', 'NHWC'], ['conv2d', 'NCHW']);
    const [pad] = drawPadding(draw, size, [strides], format === 'NCHW');
    const shape = format === 'NCHW' ? [2, 3, ...image] : [2, ...image, 3];
    const f = (x: any, filter: any) => tf[convolve](x, filter, strides, pad, format);
    return [{ convolve, shape, size, strides, pad }, () => withGradients(f, noise(shape), noise([...size, 3, 2]))];
  },
  'fused products'(draw) {
    const [[rows, columns], depth, transposeA, transposeB] = [
      pair(draw, 1, 9),
      draw.int(1, 9),
      draw.bool(),
      draw.bool(),
    ];
    const a = [...draw.oneOf([], [3]), ...(transposeA ? [depth, rows] : [rows, depth])];
    const b = transposeB ? [columns, depth] : [depth, columns];
    const tail = drawTail(draw, columns);
    return [{ a, b }, () => tf.fused.matMul({ a: noise(a), b: noise(b), transposeA, transposeB, ...tail() })];
  },
  pooling(draw) {
    const [size, image, strides] = [pair(draw, 2, 3), pair(draw, 4, 8), pair(draw, 1, 3)];
    const [pool, [pad]] = [draw.oneOf('maxPool', 'avgPool'), drawPadding(draw, size, [strides])];
    const f = (x: any) => tf[pool](x, size, strides, pad);
    return [{ pool, image, size, strides, pad }, () => withGradients(f, noise([2, ...image, 3]))];
  },
  volumes(draw) {
    const triple = (low: number, high: number): any => [...pair(draw, low, high), draw.int(low, high)];
    const [size, volume, strides, pad] = [triple(1, 3), triple(3, 8), triple(1, 4), draw.oneOf('same', 'valid')];
    const call = (x = noise([2, ...volume, 2])) => [
      tf.conv3d(x, noise([...size, 2, 3]), strides, pad),
      tf.maxPool3d(x, size, strides, pad),
      tf.avgPool3d(x, size, strides, pad),
    ];
    return [{ size, volume, strides, pad }, call];
  },
  resizing(draw) {
    const [resize, side, size] = [
      draw.oneOf('resizeBilinear', 'resizeNearestNeighbor'),
      draw.int(2, 30),
      pair(draw, 1, 50),
    ];
    const flags = draw.oneOf([false, false], [true, false], [false, true]);
    const f = (x: any) => tf.image[resize](x, size, ...flags);
    return [{ resize, side, size, flags }, () => withGradients(f, noise([1, side, side, 2], 0, 0.5))];
  },
  'strided slices'(draw) {
    const length = draw.int(1, 3);
    const list = (make: () => number) => Array.from({ length }, make);
    const [begin, end] = [list(() => draw.int(-3, 2)), list(() => draw.int(-6, 6))];
    const ellipsis = draw.oneOf(0, 1 << draw.int(0, length - 1));
    const [newAxis, shrink] = pair(draw, 0, 2 ** length - 1).map((mask) => mask & ~ellipsis & draw.int(0, 7));
    // TF.js's CPU backend cannot both drop an axis and take steps.
    const strides = list(() => (shrink ? 1 : draw.oneOf(1, 2, -1, -2)));
    const masks = [...pair(draw, 0, 2 ** length - 1), ellipsis, newAxis, shrink];
    // Nor can it make every empty slice.
    fc.pre(!(tf.slice_util.sliceInfo as any)([3, 4, 5, 3], begin, end, strides, ...masks).finalShape.includes(0));
    return [{ begin, end, strides, masks }, () => tf.stridedSlice(noise([3, 4, 5, 3]), begin, end, strides, ...masks)];
  },
};

test.each(Object.keys(RANDOM))('random %s', (name) => {
  const property = fc.asyncProperty(fc.noBias(fc.gen()), (generate) => {
    const [call, compute] = RANDOM[name](new Draw(generate, false));
    return agree(compute, JSON.stringify(call));
  });
  return fc.assert(property, { seed: 422, endOnFailure: true, numRuns: 40 });
});

test('nearest neighbours are those that TF.js picks, where float32 would pick others', () =>
  agree(() => withGradients((x) => tf.image.resizeNearestNeighbor(x, [49, 46]), noise([1, 2, 14, 1]))));

test("the gradient of a batch's nearest neighbours, of which TF.js's CPU backend gets only the first image right", async () => {
  const [images, dy] = [noise([3, 2, 3, 2]), noise([3, 4, 7, 2])];
  const gradient = tf.grad((x: any) => tf.image.resizeNearestNeighbor(x, [4, 7]));
  const oneByOne = () => tf.stack(images.unstack().map((x: any, k: number) => gradient(x, dy.unstack()[k])));
  const expected = await resultsOn('cpu', oneByOne);
  expectClose(await resultsOn(bridge.name, () => gradient(images, dy)), expected, 1e-5);
});

test('a fused kernel is one step on a CPU device', async () => {
  await ctx.sync();
  profile.clear();
  await resultsOn(bridge.name, () => [
    tf.fused.matMul({ a: noise([3, 4]), b: noise([4, 5]), bias: noise([5]), activation: 'relu' }),
    tf.fused.conv2d({
      x: noise([5, 5, 2]),
      filter: noise([2, 2, 2, 3]),
      strides: 1,
      pad: 'same',
      bias: noise([3]),
      activation: 'relu6',
    }),
  ]);
  await ctx.sync();
  const steps = profile.rows().map(({ op }) => op);
  expect(steps).toEqual(
    expect.arrayContaining(['Conv2D+AddV2+Relu6', expect.stringMatching(/MatMul.*\+AddV2\+Relu$/)]),
  );
});
