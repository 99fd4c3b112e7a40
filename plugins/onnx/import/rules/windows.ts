// Where the windows of a convolution or a pooling lie along each spatial axis.
import { formatShape, invalid, show, type Shape, type Tensor } from '../../../../sdk/index.js';
import { type Call } from '../call.js';
import { count, reshapeTo } from '../value.js';

export interface WindowAxis {
  readonly input: number;
  readonly size: number;
  readonly stride: number;
  readonly dilation: number;
  /** From a window's first element to its last. */
  readonly span: number;
  /** The padding that the node asks for. */
  readonly before: number;
  readonly after: number;
  readonly output: number;
}

/** An attribute with `each` whole numbers for each of `axes` axes, none of them below `absent`. */
export function perAxis(node: Call, name: string, axes: number, absent: number, each = 1): readonly number[] {
  const values = node.ints(name);
  if (!values?.length) return count(axes * each).fill(absent);
  if (values.length === axes * each && values.every((value) => value >= absent && value < 2 ** 31)) return values;
  throw invalid(`${name} is ${show(values)}, but must be ${axes * each} numbers of at least ${absent}.`);
}

/** @param lengths Those of the spatial axes. */
export function windowsOf(node: Call, lengths: Shape, sizes: Shape): WindowAxis[] {
  const axes = lengths.length;
  if (axes === 0 || sizes.length !== axes || sizes.some((size) => size < 1))
    throw invalid(`a window of ${formatShape(sizes)} does not suit the spatial axes ${formatShape(lengths)}.`);
  const [strides, dilations, pads] = [
    perAxis(node, 'strides', axes, 1),
    perAxis(node, 'dilations', axes, 1),
    perAxis(node, 'pads', axes, 0, 2),
  ];
  const padding = node.choice('auto_pad', 'NOTSET', '', 'VALID', 'SAME_UPPER', 'SAME_LOWER');
  return lengths.map((input, axis) => {
    const [size, stride, dilation] = [sizes[axis], strides[axis], dilations[axis]];
    const span = (size - 1) * dilation + 1;
    if (padding.startsWith('SAME')) {
      const output = Math.ceil(input / stride);
      const total = Math.max(0, (output - 1) * stride + span - input);
      const before = (padding === 'SAME_UPPER' ? Math.floor : Math.ceil)(total / 2);
      return { input, size, stride, dilation, span, before, after: total - before, output };
    }
    const [before, after] = padding === 'VALID' ? [0, 0] : [pads[axis], pads[axis + axes]];
    const steps = (before + input + after - span) / stride;
    // With `ceil_mode` a last window may stick out, but does not begin in the padding.
    const last = node.flag('ceil_mode')
      ? Math.ceil(steps) - +(Math.ceil(steps) * stride >= before + input)
      : Math.floor(steps);
    if (last < 0)
      throw invalid(`a window of ${span} does not fit in an axis of ${input} with ${before + after} of padding.`);
    return { input, size, stride, dilation, span, before, after, output: last + 1 };
  });
}

const UNIT: WindowAxis = { input: 1, size: 1, stride: 1, dilation: 1, span: 1, before: 0, after: 0, output: 1 };

/** One spatial axis is an image of one line. */
export const asImage = (windows: readonly WindowAxis[]): readonly WindowAxis[] =>
  windows.length === 1 ? [UNIT, ...windows] : windows;

/** A channels-last tensor with these spatial lengths, which differ from its own by axes of length 1 at most. */
export const withSpace = (x: Tensor, lengths: Shape): Tensor => reshapeTo(x, [x.shape[0], ...lengths, x.shape.at(-1)!]);

export const pairOf = <T>(windows: readonly WindowAxis[], pick: (axis: WindowAxis) => T): [T, T] =>
  windows.map(pick) as [T, T];
