// Ops that pick positions on each axis independently: slices, tiles, reversals and the like.
import type { TensorData } from '../../../base/dtype.js';
import { stridesOf, type HostTensor, type Shape } from '../../../base/shape.js';
import type { AttrDefs, Attrs } from '../../../contract/attrs.js';
import type { Context } from '../../../contract/context.js';
import type { InputSpec, OpRecord } from '../../../contract/op.js';
import type { Tensor } from '../../../contract/tensor.js';
import { indexTable, offsetsOf, takeElements } from './elements.js';
import * as ops from '../../index.js';

/** On each axis, `lengths[axis]` positions of a tensor of shape `from`. */
export interface Picks {
  readonly from: Shape;
  readonly lengths: Shape;
  readonly position: (axis: number, i: number) => number;
}

/** The block of `lengths` that starts at `begin`. */
export function blockOf(from: Shape, begin: readonly number[], lengths: Shape): Picks {
  return { from, lengths, position: (axis, i) => begin[axis] + i };
}

export function pickedOffsets({ from, lengths, position }: Picks): Uint32Array {
  const strides = stridesOf(from);
  return offsetsOf(lengths, (axis, i) => position(axis, i) * strides[axis]);
}

export const pickElements = (x: HostTensor, picks: Picks): TensorData => takeElements(x, pickedOffsets(picks));

/** The picks as one gather for each axis that they change. */
function gatherPicks(x: Tensor, { from, lengths, position }: Picks): Tensor {
  return lengths.reduce(
    (picked, length, axis) => {
      const positions = indexTable(length, (i) => position(axis, i));
      const unchanged = length === from[axis] && positions.every((at, i) => at === i);
      return unchanged ? picked : ops.gather(picked, positions, axis);
    },
    ops.reshape(x, from),
  );
}

/** The rules of an op that picks from its first input. The output has the shape `lengths`, unless `shape` is given. */
export function pickingRules(
  picksOf: (inputs: readonly InputSpec[], attrs: Attrs) => Picks & { readonly shape?: Shape },
): Pick<OpRecord<AttrDefs>, 'infer' | 'reference' | 'decompose'> {
  return {
    infer({ inputs, attrs }) {
      const { lengths, shape = lengths } = picksOf(inputs, attrs);
      return [{ dtype: inputs[0].dtype, shape }];
    },
    reference: ({ inputs, attrs }) => [pickElements(inputs[0], picksOf(inputs, attrs))],
    decompose: ({ inputs, specs, attrs, outputs }) => [
      ops.reshape(gatherPicks(inputs[0], picksOf(specs, attrs)), outputs[0].shape),
    ],
  };
}

/** The int32 numbers from `first` on, laid along one axis of `shape` so that they broadcast to it. */
export function positionsAlong(context: Context, shape: Shape, axis: number, first = 0): Tensor {
  const data = indexTable(shape[axis], (i) => first + i);
  return ops.constant(context, { dtype: 'int32', shape: shape.slice(axis).fill(1, 1), data });
}

/** Where, in the last two axes of `shape`, the column less the row is at most `diagonal`. */
export function lowerTriangle(context: Context, shape: Shape, diagonal: number): Tensor {
  const sides = shape.slice(-2);
  const limits = positionsAlong(context, sides, 0, Math.min(Math.max(diagonal, -sides[0]), sides[1]) + 1);
  return ops.less(positionsAlong(context, sides, 1), limits);
}
