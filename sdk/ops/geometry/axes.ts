// Which axes an op works along, and how a shape falls into parts around them.
import { formatShape, normalizeAxis, sameShape, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';

/** For each axis of a tensor of `rank`, whether `axes` names it. Naming one twice is an error. */
export function markAxes(axes: readonly number[], rank: number): boolean[] {
  const marked = new Array<boolean>(rank).fill(false);
  for (const given of axes) {
    const axis = normalizeAxis(given, rank);
    if (marked[axis]) throw invalid(`axes ${formatShape(axes)} name axis ${axis} twice. Name each axis once.`);
    marked[axis] = true;
  }
  return marked;
}

/** A shape as `[outer, length, inner]`: the elements before an axis, along it and after it. */
export function aroundAxis(shape: Shape, axis: number): { outer: number; length: number; inner: number } {
  return { outer: sizeOf(shape.slice(0, axis)), length: shape[axis], inner: sizeOf(shape.slice(axis + 1)) };
}

/** GatherV2 takes `[batch, outer, length, inner]` at indices `[batch, count]`, and gives `[batch, outer, count, inner]`. */
export interface GatherGeometry {
  readonly batch: number;
  readonly outer: number;
  readonly length: number;
  readonly inner: number;
  readonly count: number;
  /** The shape of the output. */
  readonly shape: Shape;
}

export function resolveGather(params: Shape, indices: Shape, givenAxis: number, batchDims: number): GatherGeometry {
  const axis = normalizeAxis(givenAxis, params.length);
  const shared = batchDims < 0 ? batchDims + indices.length : batchDims;
  if (shared < 0 || shared > Math.min(axis, indices.length)) {
    throw invalid(
      `batch_dims is ${batchDims}. It can pass neither the axis, ${axis}, nor the rank of the indices, ${indices.length}.`,
    );
  }
  if (!sameShape(params.slice(0, shared), indices.slice(0, shared))) {
    throw invalid(
      `params ${formatShape(params)} and indices ${formatShape(indices)} differ in their first ${shared} axes. Batch axes must be equal.`,
    );
  }
  return {
    batch: sizeOf(params.slice(0, shared)),
    ...aroundAxis(params.slice(shared), axis - shared),
    count: sizeOf(indices.slice(shared)),
    shape: [...params.slice(0, axis), ...indices.slice(shared), ...params.slice(axis + 1)],
  };
}
