// Shapes, and the plain descriptions of tensors that op records and devices see.
import { bytesPerElement, type DType, type TensorData } from './dtype.js';
import { LIMITS } from './limits.js';
import { invalid, show, StatusError } from './status.js';

/** Lengths by axis. On a parallel tensor, -1 marks an axis on which the parts differ. */
export type Shape = readonly number[];

export interface TensorSpec {
  readonly dtype: DType;
  readonly shape: Shape;
}

/** A tensor's values on the calling thread. */
export interface HostTensor<D extends DType = DType> extends TensorSpec {
  readonly dtype: D;
  readonly data: TensorData<D>;
}

export function sizeOf(shape: Shape): number {
  let size = 1;
  for (let axis = 0; axis < shape.length; axis++) size *= shape[axis];
  return size;
}

export function bytesOf({ dtype, shape }: TensorSpec): number {
  return sizeOf(shape) * bytesPerElement(dtype);
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a === b) return true;
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

/** Row-major strides, in elements. */
export function stridesOf(shape: Shape): number[] {
  const strides = new Array<number>(shape.length);
  for (let axis = shape.length - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
  return strides;
}

export function formatShape(shape: Shape): string {
  return `[${shape.join(',')}]`;
}

/** As in `float32[2,3]`. */
export function formatSpec({ dtype, shape }: TensorSpec): string {
  return dtype + formatShape(shape);
}

/** Checks a shape that a caller gave, and returns a copy. */
export function checkShape(shape: unknown, what = 'shape'): Shape {
  if (Array.isArray(shape) && shape.length > LIMITS.rank)
    throw invalid(`${what} has ${shape.length} axes. Use at most ${LIMITS.rank}.`);
  const lengths = Array.isArray(shape) ? Array.from(shape as unknown[]) : undefined;
  if (!lengths?.every((length) => Number.isSafeInteger(length) && (length as number) >= 0)) {
    throw invalid(`${what} is ${show(shape)}. Give an array of whole numbers, none negative, such as [2, 3].`);
  }
  return lengths as number[];
}

/** Throws if a tensor like this would have too many elements. An empty one's other axes count: kernels loop over them. */
export function checkSize({ dtype, shape }: TensorSpec, what: string): void {
  let extent = 1;
  for (let axis = 0; axis < shape.length; axis++) if (shape[axis] > 0) extent *= shape[axis];
  if (extent <= LIMITS.stringElements) return;
  const strings = dtype === 'string' && sizeOf(shape) > 0;
  if (extent <= LIMITS.elements && !strings) return;
  const rule = strings
    ? `A string tensor holds at most ${LIMITS.stringElements} elements`
    : `A tensor's lengths, zeros aside, multiply to at most ${LIMITS.elements}`;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `${what} would have shape ${formatShape(shape)}. ${rule}; work in pieces.`,
  );
}

/** Throws if a tensor like this is too large to be made from JavaScript values. */
export function checkLiteralSize(spec: TensorSpec, what: string): void {
  checkSize(spec, what);
  if (bytesOf(spec) <= LIMITS.literalBytes) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `${what} would take ${bytesOf(spec)} bytes, over the limit of ${LIMITS.literalBytes}. Work in pieces.`,
  );
}

/** An axis in `0..rank-1`; negative ones count from the end. */
export function normalizeAxis(axis: number, rank: number, what = 'axis'): number {
  if (Number.isInteger(axis) && axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
  const remedy = rank === 0 ? 'A scalar has no axes.' : `Use a whole number from ${-rank} to ${rank - 1}.`;
  throw invalid(`${what} ${show(axis)} is out of range for rank ${rank}. ${remedy}`);
}

/** NumPy's broadcasting. Equal shapes return `a` itself. */
export function broadcastShapes(a: Shape, b: Shape): Shape {
  if (b.length === 0 || sameShape(a, b)) return a;
  if (a.length === 0) return b;
  const shape = new Array<number>(Math.max(a.length, b.length));
  for (let back = 1; back <= shape.length; back++) {
    const x = back <= a.length ? a[a.length - back] : 1;
    const y = back <= b.length ? b[b.length - back] : 1;
    if (x !== y && x !== 1 && y !== 1) {
      throw invalid(
        `shapes ${formatShape(a)} and ${formatShape(b)} do not broadcast. From the last axis on, lengths must be equal or 1.`,
      );
    }
    shape[shape.length - back] = x === 1 ? y : x;
  }
  return shape;
}
