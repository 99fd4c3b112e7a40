// Batch normalization of NHWC images, for inference and for training.
import { sizeOf, type Shape } from '../../base/shape.js';
import { attr } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { elementsOf } from './shared/elements.js';
import { positives, sample, values } from './shared/samples.js';
import { checkRank, checkShapeIs, input } from './shared/signature.js';
import * as ops from '../index.js';

const PIXEL_AXES = [0, 1, 2];
const VECTOR_NAMES = ['scale', 'offset', 'mean', 'variance'];

const pixelCount = (shape: Shape) => sizeOf(shape.slice(0, 3));
/** The running variance is the unbiased estimate; the one that normalizes is not. */
const besselFactor = (count: number) => count / Math.max(count - 1, 1);

function batchStatistics(x: Tensor): [mean: Tensor, variance: Tensor] {
  const mean = ops.mean(x, PIXEL_AXES);
  return [mean, ops.mean(ops.squaredDifference(x, mean), PIXEL_AXES)];
}

/** The outputs are y, the running mean and variance, the mean and variance that normalized, and a scalar zero. */
export const BATCH_NORM_OP = defineOp({
  name: 'FusedBatchNormV3',
  sharding: { piecewise: true },
  inputs: [input('x'), ...VECTOR_NAMES.map((name) => input(name, 'U'))],
  outputs: ['y', 'batch_mean', 'batch_variance', 'reserve_space_1', 'reserve_space_2', 'reserve_space_3'],
  attrs: {
    T: attr.type(['float32']),
    U: attr.type(['float32']),
    epsilon: attr.float(0.0001),
    exponential_avg_factor: attr.float(1),
    data_format: attr.oneOf(['NHWC'], 'NHWC', ['NCHW', 'NDHWC', 'NCDHW']),
    is_training: attr.bool(true),
  },
  infer({ inputs: [x, ...vectors], attrs }) {
    checkRank(x, 4, 'x');
    const vector = { dtype: attrs.U, shape: [x.shape[3]] };
    const readsRunning = !attrs.is_training || attrs.exponential_avg_factor !== 1;
    vectors.slice(0, readsRunning ? 4 : 2).forEach((given, i) => checkShapeIs(given, vector.shape, VECTOR_NAMES[i]));
    return [{ dtype: attrs.T, shape: x.shape }, vector, vector, vector, vector, { dtype: attrs.U, shape: [] }];
  },
  reference({ inputs, attrs: { epsilon, is_training, exponential_avg_factor: factor } }) {
    const [x, scale, offset, ...running] = inputs.map(elementsOf);
    const [channels, count] = [scale.length, pixelCount(inputs[0].shape)];
    const channelMeans = (term: (value: number, channel: number) => number) => {
      const sums = new Float64Array(channels);
      x.forEach((value, i) => (sums[i % channels] += term(value, i % channels)));
      return sums.map((sum) => sum / count);
    };
    const mean = is_training ? channelMeans((value) => value) : running[0];
    const variance = is_training ? channelMeans((value, channel) => (value - mean[channel]) ** 2) : running[1];
    const updated = [mean, variance.map((value) => value * besselFactor(count))].map((batch, i) =>
      !is_training
        ? running[i]
        : factor === 1
          ? batch
          : batch.map((value, channel) => running[i][channel] * (1 - factor) + value * factor),
    );
    const gain = Float64Array.from(scale, (value, channel) => value / Math.sqrt(variance[channel] + epsilon));
    const y = x.map((value, i) => (value - mean[i % channels]) * gain[i % channels] + offset[i % channels]);
    return [y, ...[...updated, mean, variance, [0]].map((vector) => Float32Array.from(vector))];
  },
  decompose({
    inputs: [x, scale, offset, ...running],
    attrs: { epsilon, is_training, exponential_avg_factor: factor },
  }) {
    const [mean, variance] = is_training ? batchStatistics(x) : running;
    const y = ops.add(ops.mul(ops.sub(x, mean), ops.mul(scale, ops.rsqrt(ops.add(variance, epsilon)))), offset);
    const blend = (batch: Tensor, i: number) =>
      factor === 1 ? batch : ops.add(ops.mul(running[i], 1 - factor), ops.mul(batch, factor));
    const updated = is_training ? [mean, ops.mul(variance, besselFactor(pixelCount(x.shape)))].map(blend) : running;
    return [y, ...[...updated, mean, variance].map((vector) => ops.identity(vector)), ops.zeros(x.context, [])];
  },
  // As in TensorFlow, gradients flow from y alone, and none to the running statistics.
  gradient({ inputs: [x, scale, , ...running], attrs: { epsilon, is_training } }, [dy]) {
    // Computed again, not read from the outputs, so that a second derivative sees how they depend on x.
    const [mean, variance] = is_training ? batchStatistics(x) : running;
    const inverseDeviation = ops.rsqrt(ops.add(variance, epsilon));
    const normalized = ops.mul(ops.sub(x, mean), inverseDeviation);
    const [dScale, dOffset] = [ops.sum(ops.mul(dy, normalized), PIXEL_AXES), ops.sum(dy, PIXEL_AXES)];
    const throughStatistics = () => ops.div(ops.add(dOffset, ops.mul(normalized, dScale)), pixelCount(x.shape));
    return [
      () => ops.mul(is_training ? ops.sub(dy, throughStatistics()) : dy, ops.mul(scale, inverseDeviation)),
      () => dScale,
      () => dOffset,
    ];
  },
  samples(dtype) {
    const inputs = [
      values(dtype, [2, 2, 3, 5]),
      ...[1, 2, 0].map((variant) => values(dtype, [5], variant)),
      positives(dtype, [5]),
    ];
    return [
      sample(inputs, { is_training: false, epsilon: 0.01 }),
      sample(inputs),
      sample(inputs, { exponential_avg_factor: 0.25 }),
    ];
  },
});
