// Calls for which TF.js works out a negative length.
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
import { expect, onTestFinished, test } from 'vitest';
import { expectFailure, openContext } from '../parallel/support.js';
import { tf } from './support.js';

const ones = (...shape: number[]): any => tf.ones(shape);
const image = (width = 2) => ones(1, 2, width, 1);
// prettier-ignore
const CROPS: [number, number][] = [[3, 0], [3, 0]];

test.each<[string, () => unknown]>([
  ['conv2d', () => tf.conv2d(image(), ones(4, 4, 1, 1), 1, 'valid')],
  ['conv2d along one axis', () => tf.conv2d(image(9), ones(4, 4, 1, 1), 1, 'valid')],
  ['conv1d', () => tf.conv1d(ones(1, 2, 1), ones(5, 1, 1), 1, 'valid')],
  ['depthwiseConv2d', () => tf.depthwiseConv2d(image(), ones(6, 6, 1, 1), 1, 0)],
  ['fused.conv2d', () => tf.fused.conv2d({ x: image(), filter: ones(4, 4, 1, 1), strides: 1, pad: 'valid' })],
  ['dilation2d', () => tf.dilation2d(image(), ones(4, 4, 1), 1, 'valid')],
  ['conv2dTranspose', () => tf.conv2dTranspose(image(), ones(1, 1, 1, 1), [1, -1, -1, 1], 1, 'same')],
  [
    'pad',
    () =>
      tf.pad(
        ones(2, 2),
        CROPS.map(([before]) => [-before, 0]),
      ),
  ],
  ['batchToSpaceND', () => tf.batchToSpaceND(image(), [1, 1], CROPS)],
  ['slice', () => tf.slice(ones(4, 4), [6, 6])],
  ['resizeBilinear', () => tf.image.resizeBilinear(image(), [-2, -2])],
  ['resizeNearestNeighbor', () => tf.image.resizeNearestNeighbor(image(), [-1, -1])],
  ['transform', () => tf.image.transform(image(), ones(1, 8), 'nearest', 'constant', 0, [-1, -1])],
])('%s is refused, and nothing leaks', async (_, call) => {
  const ctx = await openContext();
  onTestFinished((await registerTfjsBackend(tf, ctx)).dispose);
  await expectFailure(() => tf.tidy(call as () => void), 'INVALID_ARGUMENT', 'negative length');
  expect([tf.engine().backend.numDataIds(), ctx.memory().tensors]).toEqual([0, 0]);
});

test('a length of zero is no fault', async () => {
  onTestFinished((await registerTfjsBackend(tf, await openContext())).dispose);
  expect(tf.tidy(() => tf.conv2d(image(), ones(3, 3, 1, 1), 1, 'valid').shape)).toEqual([1, 0, 0, 1]);
});
