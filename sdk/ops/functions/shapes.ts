// Ops that measure a tensor, or give its elements another shape, order or dtype.
import type { DType } from '../../base/dtype.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { axesOf, call, callAll, callComposite, known, listOf } from './call.js';
import type { IndexOptions } from './reductions.js';

/** A new handle to the same storage. */
export const identity = (x: Operand): Tensor => call('Identity', [x]);
/** `identity` of several tensors at once. */
export const identityN = (xs: readonly Operand[]): Tensor[] => callAll('IdentityN', listOf('IdentityN', xs));
/** `x`, with no gradient flowing back through it. */
export const stopGradient = (x: Operand): Tensor => call('StopGradient', [x]);
/** Converts elements. Floats truncate towards zero, and anything but zero is true. */
export const cast = (x: Operand, dtype: DType): Tensor => call('Cast', [x], { DstT: dtype });

/** The same storage in another shape. One length may be -1, to be worked out. */
export const reshape = (x: Operand, shape: Operand): Tensor => call('Reshape', [x, shape]);
/** Inserts an axis of length 1. */
export const expandDims = (x: Operand, axis: Operand = 0): Tensor => call('ExpandDims', [x, axis]);

/** Removes axes of length 1: those in `axes`, or all of them. */
export function squeeze(x: Operand, axes?: number | readonly number[]): Tensor {
  return call('Squeeze', [x], { squeeze_dims: typeof axes === 'number' ? [axes] : axes });
}

/** Axis `i` of the result is axis `perm[i]` of `x`. The default reverses the axes. */
export const transpose = (x: Operand, perm?: Operand): Tensor => call('Transpose', [x, perm ?? axesOf(x).reverse()]);
/** Stretches axes of length 1, and adds leading axes, to reach `shape`. */
export const broadcastTo = (x: Operand, shape: Operand): Tensor => call('BroadcastTo', [x, shape]);
/** Repeats `x` `multiples[i]` times along each axis `i`. */
export const tile = (x: Operand, multiples: Operand): Tensor => call('Tile', [x, multiples]);

/** Reverses the order of elements along `axes`, or along all axes. */
export function reverse(x: Operand, axes: Operand = axesOf(x)): Tensor {
  return call('ReverseV2', [x, typeof axes === 'number' ? [axes] : axes]);
}

/** Spreads each pixel's channels over a square of `side` by `side` pixels. `x` is `[batch, height, width, channels]`. */
export const depthToSpace = (x: Operand, side: number): Tensor =>
  callComposite('DepthToSpace', [x], { block_size: side });
/** The inverse of `depthToSpace`. */
export const spaceToDepth = (x: Operand, side: number): Tensor =>
  callComposite('SpaceToDepth', [x], { block_size: side });
/** Pads the axes after the first, cuts them into blocks, and makes a batch of each position within a block. */
export const spaceToBatch = (x: Operand, block: Operand, paddings: Operand): Tensor =>
  callComposite('SpaceToBatchND', [x, block, paddings]);
/** The inverse of `spaceToBatch`. */
export const batchToSpace = (x: Operand, block: Operand, crops: Operand): Tensor =>
  callComposite('BatchToSpaceND', [x, block, crops]);

/** The shape of `x` as a tensor. It never waits for the values of `x`. */
export const shape = (x: Operand, options?: IndexOptions): Tensor =>
  call('Shape', [x], { out_type: known('shape', options, 'dtype').dtype });
/** The number of elements, as a scalar tensor. */
export const size = (x: Operand, options?: IndexOptions): Tensor =>
  call('Size', [x], { out_type: known('size', options, 'dtype').dtype });
/** The number of axes, as a scalar tensor. */
export const rank = (x: Operand): Tensor => call('Rank', [x]);
