// Index spaces with strided operands, reduced to as few axes as possible for a walk.
import { bytesPerElement } from '../../base/dtype.js';
import type { Shape, TensorSpec } from '../../base/shape.js';

export interface StridedAxis {
  readonly length: number;
  /** One for each operand. */
  readonly strides: readonly number[];
}

/** The axes from last to first, without those of length 1, and joined wherever every operand allows. */
export function coalesce(shape: Shape, strides: readonly (readonly number[])[]): StridedAxis[] {
  const axes: StridedAxis[] = [];
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    const length = shape[axis];
    if (length === 1) continue;
    const inner = axes.at(-1);
    if (inner && strides.every((operand, index) => operand[axis] === inner.strides[index] * inner.length)) {
      axes[axes.length - 1] = { length: inner.length * length, strides: inner.strides };
    } else {
      axes.push({ length, strides: strides.map((operand) => operand[axis]) });
    }
  }
  return axes;
}

/** Strides in bytes of a tensor that is broadcast to `rank` axes: zero wherever it has one element. */
export function byteStrides({ dtype, shape }: TensorSpec, rank = shape.length): number[] {
  return broadcastStrides(shape, rank, bytesPerElement(dtype));
}

/** Strides of a shape that is broadcast to `rank` axes, where one element counts as `unit`. */
export function broadcastStrides(shape: Shape, rank = shape.length, unit = 1): number[] {
  const strides: number[] = [];
  for (let axis = shape.length; axis < rank; axis++) strides.push(0);
  for (const length of shape) strides.push(length);
  for (let axis = rank - 1, stride = unit; axis >= rank - shape.length; axis--) {
    const length = strides[axis];
    strides[axis] = length === 1 ? 0 : stride;
    stride *= length;
  }
  return strides;
}
