// Pooling, on channels-last tensors.
import { checkShape, DTYPES, sizeOf, type Operand, type Tensor, type ValueType } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { arrange, channelsLast, count, reshapeTo, Value } from '../value.js';
import { alongAxis, indicesOf, padOrCrop, takeAlong, widened } from './shared.js';
import { asImage, pairOf, perAxis, windowsOf, withSpace, type WindowAxis } from './windows.js';

function poolWindows(node: Call): WindowAxis[] {
  return windowsOf(node, node.value(0).shape.slice(2), node.ints('kernel_shape') ?? []);
}

/** What must follow an axis for its last window, which may be less than the node asks for, or more. */
const overhangOf = ({ input, stride, span, before, output }: WindowAxis): number =>
  Math.max(0, (output - 1) * stride + span - before - input);

const padded = (x: Tensor, windows: readonly WindowAxis[], value?: Operand): Tensor =>
  padOrCrop(x, [[0, 0], ...windows.map((axis) => [axis.before, overhangOf(axis)]), [0, 0]], value);

/** For any rank and dilation: each spatial axis of a padded tensor becomes two, for the windows and their elements. */
function unfolded(x: Tensor, windows: readonly WindowAxis[]): { elements: Tensor; axes: number[] } {
  const elements = windows.reduceRight((y, { size, stride, dilation, output }, i) => {
    const positions = count(output * size).map((at) => Math.floor(at / size) * stride + (at % size) * dilation);
    return takeAlong(y, i + 1, positions, [output, size]);
  }, x);
  return { elements, axes: windows.map((_, i) => 2 * i + 2) };
}

const suitsKernels = (windows: readonly WindowAxis[]): boolean =>
  windows.length <= 2 && windows.every(({ dilation }) => dilation === 1);

/** Runs `pool`, which has a kernel for images. */
function poolImage(pool: typeof ops.maxPool, x: Tensor, given: readonly WindowAxis[], isPadded: boolean): Tensor {
  const windows = asImage(given);
  const padding = isPadded ? 'VALID' : pairOf(windows, (axis): [number, number] => [axis.before, overhangOf(axis)]);
  const image = given.length === 1 ? ops.expandDims(x, 1) : x;
  const y = pool(
    image,
    pairOf(windows, ({ size }) => size),
    { strides: pairOf(windows, ({ stride }) => stride), padding },
  );
  return withSpace(
    y,
    given.map(({ output }) => output),
  );
}

/** The mean of each window, with its padding counted as zeros. */
function means(x: Tensor, windows: readonly WindowAxis[]): Tensor {
  if (suitsKernels(windows)) return poolImage(ops.avgPool, padded(x, windows), windows, true);
  const { elements, axes } = unfolded(padded(x, windows), windows);
  return ops.mean(elements, axes);
}

export function averagePool(node: Call): Value {
  const [windows, order] = [poolWindows(node), channelsLast(node.value(0).rank)];
  const y = windows.reduce(
    (scaled, { input, size, stride, dilation, before, after, output }, i) => {
      const [low, high] = node.flag('count_include_pad') ? [-before, input + after] : [0, input];
      const factors = count(output).map((window) => {
        const [first, end] = [low, high].map((limit) =>
          Math.min(size, Math.max(0, Math.ceil((limit - (window * stride - before)) / dilation))),
        );
        return size / (end - first);
      });
      if (factors.every((factor) => factor === 1)) return scaled;
      return ops.mul(
        scaled,
        alongAxis(node.ctx.tensor(factors, { dtype: scaled.dtype as ValueType }), i + 1, order.length),
      );
    },
    means(node.tensor(0, order), windows),
  );
  return new Value(y, order);
}

/** For each window, the position among all the input's elements of its first largest one. */
function positionsOfMaxima(node: Call, elements: Tensor, windows: readonly WindowAxis[], axes: number[]): Tensor {
  const { shape } = node.value(0);
  const [size, order] = [sizeOf(shape), channelsLast(shape.length)];
  const positions = ops.range(node.ctx, 0, size, 1, 'int32');
  const candidates = unfolded(
    padded(arrange(reshapeTo(positions, shape), undefined, order), windows, size),
    windows,
  ).elements;
  const first = ops.min(
    ops.where(ops.equal(elements, ops.max(elements, axes, { keepDims: true })), candidates, size),
    axes,
  );
  if (!node.flag('storage_order')) return first;
  const reversed = [0, 1, ...count(windows.length, 2).reverse()];
  const byColumns = ops.transpose(
    reshapeTo(
      positions,
      reversed.map((axis) => shape[axis]),
    ),
    reversed,
  );
  return ops.gather(reshapeTo(byColumns, [size]), first);
}

function maxPool(node: Call): Result[] {
  const [windows, order] = [poolWindows(node), channelsLast(node.value(0).rank)];
  const x = node.tensor(0, order);
  const least = DTYPES[x.dtype as ValueType].range?.[0] ?? -Infinity;
  if (suitsKernels(windows) && !node.wants(1)) {
    const isNarrow = windows.every((axis) => Math.max(axis.before, overhangOf(axis)) < axis.size);
    return [new Value(poolImage(ops.maxPool, isNarrow ? x : padded(x, windows, least), windows, !isNarrow), order)];
  }
  const { elements, axes } = unfolded(padded(x, windows, least), windows);
  const positions = node.wants(1) ? [ops.cast(positionsOfMaxima(node, elements, windows, axes), 'int64')] : [];
  return [ops.max(elements, axes), ...positions].map((y) => new Value(y, order));
}

function maxUnpool(node: Call): Result {
  const { shape, dtype } = node.value(0);
  const axes = shape.length - 2;
  const [sizes, strides, pads] = [
    perAxis(node, 'kernel_shape', axes, 1),
    perAxis(node, 'strides', axes, 1),
    perAxis(node, 'pads', axes, 0, 2),
  ];
  const whole = checkShape(
    shape.map((length, i) =>
      i < 2 ? length : (length - 1) * strides[i - 2] + sizes[i - 2] - pads[i - 2] - pads[i - 2 + axes],
    ),
    'the result',
  );
  const positions = indicesOf(reshapeTo(node.tensor(1), [sizeOf(shape), 1]), sizeOf(whole));
  const y = ops.scatterUpdate(
    ops.zeros(node.ctx, [sizeOf(whole)], dtype),
    positions,
    reshapeTo(node.tensor(0), [sizeOf(shape)]),
  );
  const wanted = node.has(2) ? node.numbers(2) : whole;
  return padOrCrop(
    reshapeTo(y, whole),
    whole.map((length, i) => [0, wanted[i] - length]),
  );
}

export const POOLING: Rules = {
  AveragePool: widened(averagePool),
  MaxPool: maxPool,
  MaxUnpool: maxUnpool,
  LpPool: widened((node) => {
    const [windows, order, p] = [poolWindows(node), channelsLast(node.value(0).rank), node.attr('p', 2)];
    const sums = ops.mul(
      means(ops.pow(ops.abs(node.tensor(0, order)), p), windows),
      sizeOf(windows.map(({ size }) => size)),
    );
    return new Value(ops.pow(sums, 1 / p), order);
  }),
};
