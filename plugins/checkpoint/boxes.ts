// Rectangular pieces of a tensor, and copies between them on the host.
import { sizeOf, stridesOf, type NumericData, type Shape } from '../../sdk/index.js';

export interface Box {
  readonly begin: readonly number[];
  readonly shape: Shape;
}

/** Boxes of at most `most` elements. Each is one run of the tensor's row-major order, and they come in that order. */
export function* runsOf(shape: Shape, most: number): Generator<Box> {
  if (sizeOf(shape) <= most) return void (yield { begin: shape.map(() => 0), shape });
  const [length, ...row] = shape;
  const step = Math.max(1, Math.floor(most / sizeOf(row)));
  for (let at = 0; at < length; at += step)
    for (const inner of runsOf(row, most))
      yield { begin: [at, ...inner.begin], shape: [Math.min(step, length - at), ...inner.shape] };
}

/** Undefined if they share no element. */
export function overlap(a: Box, b: Box): Box | undefined {
  const begin = a.begin.map((start, axis) => Math.max(start, b.begin[axis]));
  const shape = begin.map((start, axis) => Math.min(...[a, b].map((box) => box.begin[axis] + box.shape[axis])) - start);
  return shape.every((length) => length > 0) ? { begin, shape } : undefined;
}

/** Copies the elements that the boxes share. Each array holds its box in row-major order, and both have one dtype. */
export function copyOverlap(from: Box, source: NumericData, to: Box, target: NumericData): void {
  const shared = overlap(from, to);
  if (!shared) return;
  const { begin, shape } = shared;
  const [fromStrides, toStrides] = [stridesOf(from.shape), stridesOf(to.shape)];
  const copy = (axis: number, read: number, write: number): void => {
    if (axis === shape.length) return void (target[write] = source[read]);
    read += (begin[axis] - from.begin[axis]) * fromStrides[axis];
    write += (begin[axis] - to.begin[axis]) * toStrides[axis];
    const inner = sizeOf(shape.slice(axis + 1));
    if (inner === fromStrides[axis] && inner === toStrides[axis])
      return target.set(source.subarray(read, read + shape[axis] * inner) as never, write);
    for (let i = 0; i < shape[axis]; i++) copy(axis + 1, read + i * fromStrides[axis], write + i * toStrides[axis]);
  };
  copy(0, 0, 0);
}
