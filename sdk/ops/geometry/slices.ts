// Resolves StridedSlice's entries and masks into a start, stride and length on each axis.
import { formatShape, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';

/** On each axis of the input, the slice takes `lengths` positions, from `begin` in steps of `strides`. */
export interface ResolvedSlice {
  readonly begin: readonly number[];
  readonly strides: readonly number[];
  readonly lengths: Shape;
  /** The shape of the output: `lengths` with new axes put in and shrunk ones left out. */
  readonly shape: Shape;
}

/** Python's reading of `from:to:stride`, in which an undefined end is the edge. */
function clampRange(
  length: number,
  from: number | undefined,
  to: number | undefined,
  stride: number,
): [number, number] {
  const [low, high] = stride > 0 ? [0, length] : [-1, length - 1];
  const clamp = (position: number) => Math.min(Math.max(position < 0 ? position + length : position, low), high);
  const first = from === undefined ? (stride > 0 ? low : high) : clamp(from);
  const stop = to === undefined ? (stride > 0 ? high : low) : clamp(to);
  return [first, Math.max(0, Math.ceil((stop - first) / stride))];
}

/** `masks` holds the op's attributes: `begin_mask` and the rest. */
export function resolveStridedSlice(
  input: Shape,
  begin: readonly number[],
  end: readonly number[],
  strides: readonly number[],
  masks: Attrs,
): ResolvedSlice {
  if (end.length !== begin.length || strides.length !== begin.length) {
    throw invalid(
      `begin, end and strides have ${begin.length}, ${end.length} and ${strides.length} entries. Give each the same number.`,
    );
  }
  const has = (mask: string, entry: number) => entry < 32 && ((Number(masks[mask] ?? 0) >> entry) & 1) === 1;
  const kinds = begin.map((_, entry) =>
    has('ellipsis_mask', entry) ? 'ellipsis' : has('new_axis_mask', entry) ? 'new' : 'axis',
  );
  if (kinds.indexOf('ellipsis') !== kinds.lastIndexOf('ellipsis'))
    throw invalid('ellipsis_mask has several bits set. Set one at most.');
  if (!kinds.includes('ellipsis')) kinds.push('ellipsis');
  const uncovered = input.length - kinds.filter((kind) => kind === 'axis').length;
  if (uncovered < 0)
    throw invalid(
      `the slice has entries for ${input.length - uncovered} axes, more than shape ${formatShape(input)} has. Drop the extra ones.`,
    );

  const slice = { begin: [] as number[], strides: [] as number[], lengths: [] as number[], shape: [] as number[] };
  const take = (first: number, length: number, stride: number) => {
    slice.begin.push(first);
    slice.lengths.push(length);
    slice.strides.push(stride);
    return length;
  };
  kinds.forEach((kind, entry) => {
    const [axis, stride] = [slice.begin.length, strides[entry]];
    if (kind === 'new') {
      slice.shape.push(1);
    } else if (kind === 'ellipsis') {
      for (const length of input.slice(axis, axis + uncovered)) slice.shape.push(take(0, length, 1));
    } else if (stride === 0) {
      throw invalid(`strides[${entry}] is 0. Use a positive or negative step.`);
    } else if (has('shrink_axis_mask', entry)) {
      const position = begin[entry] < 0 ? begin[entry] + input[axis] : begin[entry];
      if (position < 0 || position >= input[axis] || stride < 0) {
        throw invalid(
          `cannot take position ${begin[entry]} with stride ${stride} from axis ${axis} of ${formatShape(input)}. Use a position in range and stride 1.`,
        );
      }
      take(position, 1, 1);
    } else {
      const from = has('begin_mask', entry) ? undefined : begin[entry];
      const to = has('end_mask', entry) ? undefined : end[entry];
      slice.shape.push(take(...clampRange(input[axis], from, to, stride), stride));
    }
  });
  return slice;
}
