// Convolutions. They take and give channels-last tensors, and weights are turned once, on the host.
import {
  checkShape,
  formatShape,
  invalid,
  sizeOf,
  StatusError,
  stridesOf,
  type Shape,
  type Tensor,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { arrange, channelsLast, count, reshapeTo, Value, type Order } from '../value.js';
import { padOrCrop, sliceAxis } from './shared.js';
import { asImage, pairOf, perAxis, windowsOf, withSpace } from './windows.js';

/** `[filters, channels, ...window]` as `[...window, channels, filters]`. */
const filterOrder = (rank: number): Order => [...count(rank - 2, 2), 1, 0];

function checkOperands(x: Value, filter: Value, groups: number, channels: number): void {
  if (x.rank > 5) throw new StatusError('UNIMPLEMENTED', 'a convolution over more than three axes is not supported.');
  if (x.rank >= 3 && filter.rank === x.rank && groups > 0 && channels === x.shape[1] && filter.shape[0] % groups === 0)
    return;
  throw invalid(
    `the weights ${formatShape(filter.shape)} in ${groups} groups do not suit the input ${formatShape(x.shape)}.`,
  );
}

/** Of a channels-last input that is already padded. */
function convolveVolume(x: Tensor, filter: Tensor, groups: number, strides: number[], dilations: number[]): Tensor {
  const options = { strides, dilations } as unknown as Parameters<typeof ops.conv3d>[2];
  if (groups === 1) return ops.conv3d(x, filter, options);
  const filters = ops.split(filter, groups, 4);
  return ops.concat(
    ops.split(x, groups, 4).map((part, i) => ops.conv3d(part, filters[i], options)),
    4,
  );
}

function withBias(node: Call, y: Tensor): Value {
  return new Value(node.has(2) ? ops.biasAdd(y, node.tensor(2)) : y, channelsLast(y.shape.length));
}

/** @param prepare Makes the filter of some of the node's inputs, which by default is only the second. */
export function convolve(
  node: Call,
  inputs: number[] = [1],
  prepare: (...given: Tensor[]) => Tensor = (filter) => filter,
): Tensor {
  const [value, weights, groups] = [node.value(0), node.value(inputs[0]), node.attr('group', 1)];
  checkOperands(value, weights, groups, weights.shape[1] * groups);
  const given = windowsOf(node, value.shape.slice(2), weights.shape.slice(2));
  const [windows, [filters, depth]] = [asImage(given), weights.shape];
  const isDepthwise = windows.length === 2 && groups > 1 && depth === 1;
  const shape = [...windows.map(({ size }) => size), ...(isDepthwise ? [groups, filters / groups] : [depth, filters])];
  const filter = node.derive(inputs, (...tensors) =>
    reshapeTo(arrange(prepare(...tensors), undefined, filterOrder(value.rank)), shape),
  );
  const x = withSpace(
    node.tensor(0, channelsLast(value.rank)),
    windows.map(({ input }) => input),
  );
  const [strides, dilations] = [pairOf(windows, ({ stride }) => stride), pairOf(windows, ({ dilation }) => dilation)];
  const padding = pairOf(windows, ({ before, after }): [number, number] => [before, after]);
  if (windows.length === 3)
    return convolveVolume(padOrCrop(x, [[0, 0], ...padding, [0, 0]]), filter, groups, strides, dilations);
  const y = (isDepthwise ? ops.depthwiseConv2d : ops.conv2d)(x, filter, { strides, dilations, padding });
  return withSpace(
    y,
    given.map(({ output }) => output),
  );
}

/** What a transposed convolution cuts off each end of an axis whose whole length is `whole`. */
function cutsOf(node: Call, lengths: Shape, strides: readonly number[], whole: Shape): number[][] {
  const axes = lengths.length;
  const padding = node.choice('auto_pad', 'NOTSET', '', 'VALID', 'SAME_UPPER', 'SAME_LOWER');
  const [pads, extra] = [perAxis(node, 'pads', axes, 0, 2), perAxis(node, 'output_padding', axes, 0)];
  const wanted =
    node.ints('output_shape')?.slice(-axes) ??
    (padding.startsWith('SAME') ? lengths.map((length, i) => length * strides[i]) : undefined);
  return whole.map((length, i) => {
    if (!wanted) return [pads[i], pads[i + axes] - extra[i]];
    const total = length + extra[i] - wanted[i];
    const before = Math.max(0, (padding === 'SAME_UPPER' ? Math.floor : Math.ceil)(total / 2));
    return [before, total - before - extra[i]];
  });
}

/** Puts zeros between the elements of a channels-last volume, and convolves that with the reversed filter. */
function transposedVolume(
  node: Call,
  x: Tensor,
  groups: number,
  strides: readonly number[],
  dilations: readonly number[],
): Tensor {
  const [channels, depth, ...sizes] = node.value(1).shape;
  const turn = (weights: Tensor): Tensor => {
    const grouped = ops.reverse(reshapeTo(weights, [groups, channels / groups, depth, ...sizes]), [3, 4, 5]);
    return reshapeTo(ops.transpose(grouped, [3, 4, 5, 1, 0, 2]), [...sizes, channels / groups, groups * depth]);
  };
  const spread = strides.reduce((y, stride, i) => {
    const [axis, reach] = [i + 1, (sizes[i] - 1) * dilations[i]];
    const gaps = padOrCrop(
      ops.expandDims(y, axis + 1),
      count(6).map((each) => [0, each === axis + 1 ? stride - 1 : 0]),
    );
    const merged = reshapeTo(gaps, y.shape.with(axis, y.shape[axis] * stride));
    return padOrCrop(
      merged,
      count(5).map((each) => (each === axis ? [reach, reach - stride + 1] : [0, 0])),
    );
  }, x);
  return convolveVolume(spread, node.derive([1], turn), groups, [1, 1, 1], [...dilations]);
}

function convolveTransposed(node: Call): Result {
  const [value, weights, groups] = [node.value(0), node.value(1), node.attr('group', 1)];
  checkOperands(value, weights, groups, weights.shape[0]);
  const [lengths, [channels, depth, ...sizes]] = [value.shape.slice(2), weights.shape];
  const [strides, dilations] = ['strides', 'dilations'].map((name) => perAxis(node, name, lengths.length, 1));
  const whole = lengths.map((length, i) => (length - 1) * strides[i] + (sizes[i] - 1) * dilations[i] + 1);
  const x = node.tensor(0, channelsLast(value.rank));
  let y: Tensor;
  if (lengths.length === 3) y = transposedVolume(node, x, groups, strides, dilations);
  else {
    const pair = (values: readonly number[]): [number, number] => [1, ...values].slice(-2) as [number, number];
    const filter = node.derive([1], (given) =>
      reshapeTo(arrange(given, undefined, filterOrder(value.rank)), [...pair(sizes), depth, channels]),
    );
    const shape = [x.shape[0], ...pair(whole), depth * groups];
    y = withSpace(
      ops.conv2dBackpropInput(shape, filter, withSpace(x, pair(lengths)), {
        strides: pair(strides),
        dilations: pair(dilations),
      }),
      whole,
    );
  }
  const amounts = cutsOf(node, lengths, strides, whole).map((pair) => pair.map((cut) => -cut));
  return withBias(node, padOrCrop(y, [[0, 0], ...amounts, [0, 0]]));
}

/** A depthwise convolution along time that sees only the past, and hands that on to the next call. */
function causalConvolution(node: Call): Result[] {
  const [[batch, channels, length], [, , size]] = [node.value(0).shape, node.value(1).shape];
  const order = channelsLast(3);
  const past = node.has(3)
    ? node.tensor(3, order)
    : ops.zeros(node.ctx, [batch, size - 1, channels], node.value(0).dtype);
  const x = ops.concat([past, node.tensor(0, order)], 1);
  const filter = node.derive([1], (given) =>
    reshapeTo(arrange(given, undefined, filterOrder(3)), [1, size, channels, 1]),
  );
  const { tensor: y } = withBias(node, withSpace(ops.depthwiseConv2d(ops.expandDims(x, 1), filter), [length]));
  const activated = node.choice('activation', 'none', 'silu', 'swish') === 'none' ? y! : ops.silu(y!);
  return [activated, sliceAxis(x, 1, length, size - 1)].map((each) => new Value(each, order));
}

/** Adds each column of patches into the image that they overlap in. */
function columnsToImage(node: Call): Result {
  const [[batch, rows], lengths, sizes] = [
    node.value(0).shape,
    checkShape(node.numbers(1), "the image's shape"),
    node.numbers(2),
  ];
  const windows = windowsOf(node, lengths, sizes);
  const [taps, places] = [sizeOf(sizes), sizeOf(windows.map(({ output }) => output))];
  const [tapStrides, placeStrides] = [stridesOf(sizes), stridesOf(windows.map(({ output }) => output))];
  const columns = ops.transpose(
    reshapeTo(node.tensor(0), checkShape([batch, rows / taps, taps * places], 'the columns')),
    [2, 0, 1],
  );
  const pixelOf = (element: number): number =>
    windows.reduce((pixel, { input, size, stride, dilation, before, output }, axis) => {
      const [tap, place] = [
        Math.floor(element / places / tapStrides[axis]) % size,
        Math.floor((element % places) / placeStrides[axis]) % output,
      ];
      const at = place * stride + tap * dilation - before;
      return pixel >= 0 && at >= 0 && at < input ? pixel * input + at : -1;
    }, 0);
  const sums = ops.unsortedSegmentSum(columns, Int32Array.from(count(taps * places), pixelOf), sizeOf(lengths));
  return reshapeTo(ops.transpose(sums, [1, 2, 0]), [batch, rows / taps, ...lengths]);
}

export const CONVOLUTION: Rules = {
  Conv: (node) => withBias(node, convolve(node)),
  ConvTranspose: convolveTransposed,
  CausalConvWithState: causalConvolution,
  Col2Im: columnsToImage,
};
