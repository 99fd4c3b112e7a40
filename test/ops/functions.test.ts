// The typed functions: how their arguments, options and defaults reach the ops.
import { createContext, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { checkGradients } from 'tensoryard/testing';
import { afterAll, beforeAll, expect, test } from 'vitest';

let ctx: Context;
let x: Tensor;
let image: Tensor;
beforeAll(async () => {
  ctx = await createContext();
  x = ctx.tensor([
    [1, -2, 3],
    [-4, 5, 6],
  ]);
  image = ctx.tensor([1, 2, 3, 4, 5, 6, 7, 8, 9], { shape: [1, 3, 3, 1] });
});
afterAll(() => ctx.close());

const box = () => ops.ones(ctx, [2, 2, 1, 1]);
const pixels = () => ctx.tensor([1, 2, 3, 4], { shape: [1, 2, 2, 1] });

// prettier-ignore
const CALLS: [() => Tensor, string, unknown[]][] = [
  [() => ops.sub(10, x), 'float32[2,3]', [9, 12, 7, 14, 5, 4]],
  [() => ops.mod(x, 4), 'float32[2,3]', [1, 2, 3, -0, 1, 2]],
  [() => ops.div(ops.cast(x, 'int32'), 2), 'int32[2,3]', [0, -1, 1, -2, 2, 3]],
  [() => ops.addN([x, x, x]), 'float32[2,3]', [3, -6, 9, -12, 15, 18]],
  [() => ops.clipByValue(x, -1, 4), 'float32[2,3]', [1, -1, 3, -1, 4, 4]],
  [() => ops.where(ops.greater(x, 0), x, 0), 'float32[2,3]', [1, 0, 3, 0, 5, 6]],
  [() => ops.leakyRelu(x, 0.5), 'float32[2,3]', [1, -1, 3, -2, 5, 6]],
  [() => ops.sum(x), 'float32[]', [9]],
  [() => ops.max(x, -1, { keepDims: true }), 'float32[2,1]', [3, 6]],
  [() => ops.mean(x, [0]), 'float32[3]', [-1.5, 1.5, 4.5]],
  [() => ops.any(ops.less(x, 0), null, { keepDims: true }), 'bool[1,1]', [1]],
  [() => ops.argMax(x), 'int32[3]', [0, 1, 1]],
  [() => ops.argMin(x, 1, { dtype: 'int64' }), 'int64[2]', [1n, 0n]],
  [() => ops.cumsum(x, 1, { exclusive: true, reverse: true }), 'float32[2,3]', [1, 3, 0, 11, 6, 0]],
  [() => ops.cumprod(x, 1, { exclusive: true }), 'float32[2,3]', [1, 1, -2, 1, -4, -20]],
  [() => ops.einsum('ij,kj->ki', x, [[1, 0, 1]]), 'float32[1,2]', [4, 2]],
  [() => ops.einsum('j, ...j, ...k -> ...k', [1, 0, 1], x, x), 'float32[2,3]', [4, -8, 12, -8, 10, 12]],
  [() => ops.einsum('i,j,ij,j->', [1, 2], [1, 0, 1], x, [1, 1, 2]), 'float32[]', [23]],
  [() => ops.einsum('ji', x), 'float32[3,2]', [1, -4, -2, 5, 3, 6]],
  [() => ops.einsum('ij, ij', x, x), 'float32[]', [91]],
  [() => ops.einsum('a,...j,j', [1, 2], x, [1, 0, 1]), 'float32[2,2]', [4, 8, 2, 4]],
  [() => ops.einsum('ij->ii', x), 'float32[2,2]', [2, 0, 0, 7]],
  [() => ops.einsum('ij->iji', x), 'float32[2,3,2]', [1, 0, -2, 0, 3, 0, 0, -4, 0, 5, 0, 6]],
  [() => ops.gatherNd(x, [[1, 2], [0, 3]], { badIndices: 'IGNORE' }), 'float32[2]', [6, 0]],
  [() => ops.scatterNd([[2], [0], [2]], ops.sum(x, 0), [4]), 'float32[4]', [3, 0, 6, 0]],
  [() => ops.scatterUpdate(x, [[0, 1], [0, 1]], [7, 8]), 'float32[2,3]', [1, 8, 3, -4, 5, 6]],
  [() => ops.bincount(ops.argMax(x), 3), 'int32[3]', [1, 2, 0]],
  [() => ops.bincount([[0, 0, 1], [1, 5, 1]], 2, { weights: x }), 'float32[2,2]', [-1, 3, 0, 2]],
  [() => ops.mirrorPad(ops.sum(x, 0), [[1, 2]]), 'float32[6]', [3, -3, 3, 9, 3, -3]],
  [() => ops.depthToSpace(ops.spaceToDepth(pixels(), 2), 2), 'float32[1,2,2,1]', [1, 2, 3, 4]],
  [() => ops.spaceToBatch(x, [2], [[1, 0]]), 'float32[4,2]', [0, -2, 0, 5, 1, 3, -4, 6]],
  [() => ops.batchToSpace(x, [2], [[0, 1]]), 'float32[1,5]', [1, -4, -2, 5, 3]],
  [() => ops.localResponseNorm(pixels(), { radius: 0, bias: 0, alpha: 4 }), 'float32[1,2,2,1]', [0.5, 0.5, 0.5, 0.5]],
  [() => ops.conv3d(ops.expandDims(image, -1), ops.ones(ctx, [2, 2, 1, 1, 1]), { dilations: [2, 1, 1] }), 'float32[1,1,2,1,1]', [18, 22]],
  [() => ops.conv3d(ops.reshape(x, [1, 6, 1, 1, 1]), ops.ones(ctx, [2, 1, 1, 1, 1]), { strides: 6, padding: 'SAME' }), 'float32[1,1,1,1,1]', [-1]],
  [() => ops.maxPool3d(ops.expandDims(image, -1), 2, { padding: 'SAME' }), 'float32[1,2,2,1,1]', [5, 6, 8, 9]],
  [() => ops.avgPool3d(ops.expandDims(image, -1), [3, 2, 1], { strides: 1 }), 'float32[1,1,2,1,1]', [4.5, 5.5]],
  [() => ops.topK(x, 2).indices, 'int32[2,2]', [2, 0, 2, 1]],
  [() => ops.transpose(x), 'float32[3,2]', [1, -4, -2, 5, 3, 6]],
  [() => ops.reverse(x), 'float32[2,3]', [6, 5, -4, 3, -2, 1]],
  [() => ops.reverse(x, 0), 'float32[2,3]', [-4, 5, 6, 1, -2, 3]],
  [() => ops.shape(ops.squeeze(image, 0)), 'int32[3]', [3, 3, 1]],
  [() => ops.size(ops.expandDims(x), { dtype: 'int64' }), 'int64[]', [6n]],
  [() => ops.rank(ops.tile(x, [1, 2])), 'int32[]', [2]],
  [() => ops.concat([x]), 'float32[2,3]', [1, -2, 3, -4, 5, 6]],
  [() => ops.concat([x, [[0], [7]]], 1), 'float32[2,4]', [1, -2, 3, 0, -4, 5, 6, 7]],
  [() => ops.stack(ops.unstack(x, -1)), 'float32[3,2]', [1, -4, -2, 5, 3, 6]],
  [() => ops.split(x, 2)[1], 'float32[1,3]', [-4, 5, 6]],
  [() => ops.split(x, [1, -1], 1)[1], 'float32[2,2]', [-2, 3, 5, 6]],
  [() => ops.stridedSlice(x, [1, 0], [2, -1], undefined, { shrinkAxisMask: 1 }), 'float32[2]', [-4, 5]],
  [() => ops.stridedSliceGrad([4], [1], [0], [2], ctx.tensor([8, 9]), { endMask: 1 }), 'float32[4]', [0, 8, 0, 9]],
  [() => ops.pad(ops.slice(x, [0, 2], [1, 1]), [[0, 0], [1, 2]], 9), 'float32[1,4]', [9, 3, 9, 9]],
  [() => ops.gather(x, [2, 0], 1, { batchDims: 1 }), 'float32[2]', [3, -4]],
  [() => ops.oneHot(ops.argMax(x, 1), 3), 'float32[2,3]', [0, 0, 1, 0, 0, 1]],
  [() => ops.argWhere(ops.less(x, 0)), 'int64[2,2]', [0n, 1n, 1n, 0n]],
  [() => ops.range(ctx, 1, 4), 'int32[3]', [1, 2, 3]],
  [() => ops.range(ctx, 0, 1, 0.5), 'float32[2]', [0, 0.5]],
  [() => ops.fill(ctx, [2], 7), 'float32[2]', [7, 7]],
  [() => ops.zeros(ctx, [2], 'string'), 'string[2]', ['', '']],
  [() => ops.ones(ctx, [2], 'bool'), 'bool[2]', [1, 1]],
  [() => ops.matMul(x, x, { transposeB: true }), 'float32[2,2]', [14, 4, 4, 77]],
  [() => ops.matMul(x, [[[1], [1]]], { transposeA: true }), 'float32[1,3,1]', [-3, 3, 9]],
  [() => ops.biasAdd(x, [1, 2, 3]), 'float32[2,3]', [2, 0, 6, -3, 7, 9]],
  [() => ops.batchNorm(pixels(), { scale: [6], offset: [1], mean: [2], variance: [3], epsilon: 1 }).y, 'float32[1,2,2,1]', [-2, 1, 4, 7]],
  [() => ops.batchNorm(pixels(), { scale: [1], offset: [0], training: true }).mean, 'float32[1]', [2.5]],
  [() => ops.batchNorm(image, { scale: [1], offset: [0], mean: [0], variance: [1.5], training: true, averageFactor: 0.25 }).variance, 'float32[1]', [3]],
  [() => ops.conv2d(image, box()), 'float32[1,2,2,1]', [12, 16, 24, 28]],
  [() => ops.conv2d(image, box(), { strides: 2, padding: 'SAME' }), 'float32[1,2,2,1]', [12, 9, 15, 9]],
  [() => ops.depthwiseConv2d(image, box(), { dilations: [2, 1], padding: [[0, 0], [1, 0]] }), 'float32[1,1,3,1]', [8, 18, 22]],
  [() => ops.conv2dBackpropInput([1, 3, 3, 1], box(), pixels()), 'float32[1,3,3,1]', [1, 3, 2, 4, 10, 6, 3, 7, 4]],
  [() => ops.conv2dBackpropFilter(image, [2, 2, 1, 1], pixels()), 'float32[2,2,1,1]', [37, 47, 67, 77]],
  [() => ops.depthwiseConv2dBackpropInput([1, 3, 3, 1], box(), pixels()), 'float32[1,3,3,1]', [1, 3, 2, 4, 10, 6, 3, 7, 4]],
  [() => ops.depthwiseConv2dBackpropFilter(image, [2, 2, 1, 1], pixels()), 'float32[2,2,1,1]', [37, 47, 67, 77]],
  [() => ops.maxPool(image, 2), 'float32[1,1,1,1]', [5]],
  [() => ops.maxPoolGrad(pixels(), [[[[4]]]], [[[[7]]]], 2), 'float32[1,2,2,1]', [0, 0, 0, 7]],
  [() => ops.maxPoolGradGrad(pixels(), [[[[4]]]], ops.neg(pixels()), 2), 'float32[1,1,1,1]', [-4]],
  [() => ops.avgPool(image, 2, { padding: 'SAME' }), 'float32[1,2,2,1]', [3, 4.5, 7.5, 9]],
  [() => ops.avgPoolGrad([1, 2, 2, 1], ops.maxPool(pixels(), 2), 2), 'float32[1,2,2,1]', [1, 1, 1, 1]],
  [() => ops.resizeBilinear(pixels(), [1, 3], { alignCorners: true }), 'float32[1,1,3,1]', [1, 1.5, 2]],
  [() => ops.resizeNearestNeighbor(image, [1, 1], { halfPixelCenters: true }), 'float32[1,1,1,1]', [5]],
];

const sourceOf = (call: () => unknown) => String(call).replace(/^\(\) => |__vi\w+\.|\n\s*/g, '');

test.each(CALLS.map((row) => [sourceOf(row[0]), ...row] as const))('%s', async (_, call, spec, values) => {
  const result = call();
  expect([`${result.dtype}[${result.shape}]`, [...(await result.data())]]).toEqual([spec, values]);
});

test.each([0, 1, -2, 2])('softmax and logSoftmax work along axis %i, and leave only their results', async (axis) => {
  const logits = ops.randomNormal(ctx, [2, 3, 4], { seed: 1, dtype: 'float64' });
  const want = await ops.div(ops.exp(logits), ops.sum(ops.exp(logits), axis, { keepDims: true })).data();
  const before = ctx.memory().tensors;
  const [shares, logs] = [ops.softmax(logits, axis), ops.logSoftmax(logits, axis)];
  expect([ctx.memory().tensors - before, shares.shape, logs.shape]).toEqual([2, logits.shape, logits.shape]);
  for (const got of [shares, ops.exp(logs)])
    expect([...(await got.data())]).toEqual([...want].map((share) => expect.closeTo(share as number, 12)));
  expect((await checkGradients((x) => ops.softmax(x, axis), [logits])).failures).toEqual([]);
});

test('a seed decides the random values', async () => {
  const draw = (seed: number | number[]) => ops.randomNormal(ctx, [4], { seed }).array();
  expect(await draw(7)).toEqual(await draw([7, 0]));
  expect(await draw(7)).not.toEqual(await draw(8));
  expect(ops.randomUniform(ctx, [4], { seed: 1, dtype: 'float64' }).dtype).toBe('float64');
});

test('functions of ops with spare outputs leave only what they return', async () => {
  const before = ctx.memory().tensors;
  const losses = [
    ops.sparseSoftmaxCrossEntropy(x, [2, 0]),
    ops.softmaxCrossEntropy(x, [
      [0, 0, 1],
      [1, 0, 0],
    ]),
  ];
  ops.batchNorm(image, { scale: [1], offset: [0], training: true });
  expect(ctx.memory().tensors - before).toBe(5);
  expect(await losses[0].array()).toEqual(
    [...(await losses[1].data())].map((loss) => expect.closeTo(loss as number, 5)),
  );
});

test('a failed assertion is reported by sync, with its data', async () => {
  ops.assert(ops.all(ops.less(x, 9)), [x]);
  await ctx.sync();
  ops.assert(ops.all(ops.greater(x, 0)), [ctx.tensor('not positive'), x], { summarize: 2 });
  await expect(ctx.sync()).rejects.toMatchObject({
    code: 'INVALID_ARGUMENT',
    message: expect.stringContaining('[not positive] [1 -2...]'),
  });
});

const SLIDE = { strides: [1, 1, 1, 1], padding: 'SAME' };

// prettier-ignore
const REFUSALS: [() => unknown, string, string][] = [
  [() => ctx.execute('Conv2D', [image, box()], { ...SLIDE, data_format: 'NCHW' }), 'UNIMPLEMENTED', 'data_format'],
  [() => ctx.execute('Conv2D', [image, box()], { ...SLIDE, strides: [2, 1, 1, 1] }), 'UNIMPLEMENTED', 'strides'],
  [() => ctx.execute('MaxPool', [image], { ...SLIDE, ksize: [1, 1, 1, 2] }), 'UNIMPLEMENTED', 'ksize'],
  [() => ctx.execute('Cast', [x], { DstT: 'int32', Truncate: true }), 'UNIMPLEMENTED', 'Truncate'],
  [() => ctx.execute('Conv2D', [ops.ones(ctx, [1, 2, 2, 4]), ops.ones(ctx, [1, 1, 2, 2])], SLIDE), 'UNIMPLEMENTED', 'grouped'],
  [() => ops.cast(x, 'string'), 'UNIMPLEMENTED', 'float32 to string'],
  [() => ctx.execute('Conv2D', [image, box()], { ...SLIDE, explicit_paddings: [0, 0, 1, 1, 1, 1, 0, 0] }), 'INVALID_ARGUMENT', 'explicit_paddings'],
  [() => ops.maxPool(image, 2, { padding: [[2, 0], [0, 0]] }), 'INVALID_ARGUMENT', 'nothing to pool'],
  [() => ops.sum(x, [0, -2]), 'INVALID_ARGUMENT', 'twice'],
  [() => ops.matMul(x, x), 'INVALID_ARGUMENT', '[2,3] by [2,3]'],
  [() => ops.range(ctx, 0, Infinity, 0.5), 'INVALID_ARGUMENT', 'finite'],
  [() => ops.softmax(x, 2), 'INVALID_ARGUMENT', 'axis 2 is out of range'],
  [() => ops.concat([x], 2), 'INVALID_ARGUMENT', 'axis 2 is out of range'],
  [() => ops.conv2d(image, box(), { padding: [[1], [1, 1, 1]] as any }), 'INVALID_ARGUMENT', '[[top, bottom], [left, right]]'],
  [() => ops.conv2d(image, box(), { strides: [1, 2, 2, 1] as any }), 'INVALID_ARGUMENT', '[vertical, horizontal]'],
  [() => (ops.maxPool as any)(image), 'INVALID_ARGUMENT', 'the size of the window'],
  [() => ops.einsum('ij->ik', x), 'INVALID_ARGUMENT', 'Einsum: equation'],
  [() => ops.einsum('ij,ij->', x), 'INVALID_ARGUMENT', "'ij,jk->ik'"],
  [() => ops.einsum(x as any, x), 'INVALID_ARGUMENT', 'equation'],
  [() => ops.gatherNd(x, [0], { badIndices: 'clip' } as any), 'INVALID_ARGUMENT', 'IGNORE'],
  [() => ops.maxPool3d(x, [2, 2] as any), 'INVALID_ARGUMENT', '[depth, height, width]'],
  [() => ops.add(1, 2), 'INVALID_ARGUMENT', 'ctx.tensor'],
  [() => ops.concat(x as any), 'INVALID_ARGUMENT', 'one array'],
  [() => (ops.zeros as any)([2, 3]), 'INVALID_ARGUMENT', 'context first'],
  [() => (ops.randomUniform as any)(ctx, [2]), 'INVALID_ARGUMENT', 'seed'],
  [() => ops.matMul(x, x, { transpose_b: true } as any), 'INVALID_ARGUMENT', 'transposeB'],
  [() => ops.matMul(x, x, true as any), 'INVALID_ARGUMENT', 'matMul: the options'],
  [() => ops.add(x, x.data() as any), 'INVALID_ARGUMENT', 'an unawaited promise'],
  [() => (x as any) * 2, 'INVALID_ARGUMENT', 'Tensor float32[2,3] on CPU:0 is not a JavaScript number'],
  [() => (ctx.variable(1) as any) < 2, 'INVALID_ARGUMENT', 'v.read()'],
  [() => ops.sum(x, 0, true as any), 'INVALID_ARGUMENT', 'keepDims'],
  [() => ops.conv2d(image, box(), { stride: 2 } as any), 'INVALID_ARGUMENT', 'strides'],
];

test.each(REFUSALS.map((row) => [sourceOf(row[0]), ...row] as const))('%s is refused', (_, call, code, words) => {
  expect(call).toThrow(expect.objectContaining({ code, message: expect.stringContaining(words) }));
});

test('a tensor joins text as its description', () => {
  expect('it is ' + (x as any)).toBe('it is Tensor float32[2,3] on CPU:0');
});
