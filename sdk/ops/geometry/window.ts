// Where the window of a convolution or pooling op lies on an NHWC image.
import { LIMITS } from '../../base/limits.js';
import { formatShape, type Shape } from '../../base/shape.js';
import { invalid, StatusError } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';

/** Tap `t` of output position `o` reads input position `o * stride + t * dilation - before`, if there is one. */
export interface WindowAxis {
  readonly input: number;
  readonly output: number;
  /** The number of taps. */
  readonly size: number;
  readonly stride: number;
  readonly dilation: number;
  /** The padding ahead of the first input position. */
  readonly before: number;
}

export interface WindowGeometry {
  readonly batch: number;
  readonly rows: WindowAxis;
  readonly columns: WindowAxis;
  /** The channels of the input. */
  readonly channels: number;
}

/** The height and width entries of an attribute that has one per axis. */
function spatial(name: string, values: readonly number[]): readonly number[] {
  if (values.length !== 4 || values.some((value) => value < 1)) {
    throw invalid(`attribute ${name} is ${formatShape(values)}. Give four positive numbers: [1, height, width, 1].`);
  }
  if (values[0] !== 1 || values[3] !== 1) {
    const message = `attribute ${name} = ${formatShape(values)} is not supported. Use 1 for the batch and the channels.`;
    throw new StatusError('UNIMPLEMENTED', message);
  }
  return values.slice(1, 3);
}

/** Top, bottom, left and right; zeros unless the padding is EXPLICIT. */
function explicitPaddings(attrs: Attrs): readonly number[] {
  const amounts = (attrs.explicit_paddings ?? []) as readonly number[];
  if (attrs.padding !== 'EXPLICIT' && amounts.length === 0) return [0, 0, 0, 0];
  const allowed = (amount: number, i: number) => (i >= 2 && i < 6 ? amount >= 0 : amount === 0);
  if (attrs.padding === 'EXPLICIT' && amounts.length === 8 && amounts.every(allowed)) return amounts.slice(2, 6);
  throw invalid(
    `attribute explicit_paddings is ${formatShape(amounts)}. Give [0, 0, top, bottom, left, right, 0, 0], none negative, and only with padding 'EXPLICIT'.`,
  );
}

/** The window of a `[height, width, ...]` filter. `attrs` are the op's: strides, padding and any dilations. */
export function resolveWindow(image: Shape, filter: Shape, attrs: Attrs): WindowGeometry {
  if (image.length !== 4)
    throw invalid(`the input has shape ${formatShape(image)}. Give [batch, height, width, channels].`);
  const strides = spatial('strides', attrs.strides as readonly number[]);
  const dilations = spatial('dilations', (attrs.dilations ?? [1, 1, 1, 1]) as readonly number[]);
  const paddings = explicitPaddings(attrs);
  const [rows, columns] = [0, 1].map((axis): WindowAxis => {
    const [input, size, stride, dilation] = [image[axis + 1], filter[axis], strides[axis], dilations[axis]];
    const span = (size - 1) * dilation + 1;
    const [before, after] = paddings.slice(2 * axis);
    if (Math.max(span, stride, dilation, before, after) > LIMITS.spatialLength) {
      throw invalid(
        `on axis ${axis + 1} the window spans ${span}, with stride ${stride}, dilation ${dilation} and padding ${before} and ${after}. Keep each within ${LIMITS.spatialLength}.`,
      );
    }
    if (attrs.padding === 'SAME') {
      const output = Math.ceil(input / stride);
      const overhang = Math.max(0, (output - 1) * stride + span - input);
      return { input, output, size, stride, dilation, before: Math.floor(overhang / 2) };
    }
    // Truncated as in TensorFlow, where a window that only just overhangs gives an empty output.
    const output = Math.trunc((before + input + after - span + stride) / stride) || 0;
    if (output < 0)
      throw invalid(
        `a window that spans ${span} does not fit axis ${axis + 1} of ${formatShape(image)}. Use a smaller one, or padding 'SAME'.`,
      );
    return { input, output, size, stride, dilation, before };
  });
  return { batch: image[0], rows, columns, channels: image[3] };
}

/** The window of a pooling op, whose size is the attribute `ksize`. Every window holds some of the image. */
export function resolvePoolWindow(image: Shape, attrs: Attrs): WindowGeometry {
  const size = spatial('ksize', attrs.ksize as readonly number[]);
  const window = resolveWindow(image, size, attrs);
  if (
    explicitPaddings(attrs).some((amount, i) => amount >= size[i >> 1] || (amount > 0 && image[1 + (i >> 1)] === 0))
  ) {
    throw invalid(
      `explicit_paddings leave a window of ${formatShape(size)} with nothing to pool. Pad by less than the window.`,
    );
  }
  return { ...window, rows: trimmed(window.rows), columns: trimmed(window.columns) };
}

/** Without the taps that lie in the padding at every position. Pooling ignores padding, so they only cost time. */
function trimmed(axis: WindowAxis): WindowAxis {
  const { input, output, size, stride, before } = axis;
  const first = Math.max(0, before - Math.max(0, output - 1) * stride);
  const end = Math.min(size, before + input);
  return { ...axis, size: Math.max(1, end - first), before: before - first };
}
