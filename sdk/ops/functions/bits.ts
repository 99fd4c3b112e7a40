// Ops on the bits of integers. Operands broadcast as in NumPy.
import type { DType } from '../../base/dtype.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { callComposite } from './call.js';

/** `a & b`. */
export const bitwiseAnd = (a: Operand, b: Operand): Tensor => callComposite('BitwiseAnd', [a, b]);
/** `a | b`. */
export const bitwiseOr = (a: Operand, b: Operand): Tensor => callComposite('BitwiseOr', [a, b]);
/** `a ^ b`. */
export const bitwiseXor = (a: Operand, b: Operand): Tensor => callComposite('BitwiseXor', [a, b]);
/** `~x`. */
export const bitwiseNot = (x: Operand): Tensor => callComposite('Invert', [x]);
/** `x << by`, with `by` held between 0 and the dtype's width less 1. */
export const leftShift = (x: Operand, by: Operand): Tensor => callComposite('LeftShift', [x, by]);
/** `x >> by`, which keeps the sign. `by` is held as in `leftShift`. */
export const rightShift = (x: Operand, by: Operand): Tensor => callComposite('RightShift', [x, by]);
/** The same bits as another dtype. A smaller dtype adds a last axis, least significant first, and a larger one removes it. */
export const bitcast = (x: Operand, dtype: DType): Tensor => callComposite('Bitcast', [x], { type: dtype });
