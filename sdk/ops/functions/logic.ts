// Comparisons, boolean logic and selection. Operands broadcast as in NumPy.
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, callAll, known, listOf } from './call.js';

/** `a == b`. NaN equals nothing. */
export const equal = (a: Operand, b: Operand): Tensor => call('Equal', [a, b]);
/** `a != b`. */
export const notEqual = (a: Operand, b: Operand): Tensor => call('NotEqual', [a, b]);
/** `a < b`. */
export const less = (a: Operand, b: Operand): Tensor => call('Less', [a, b]);
/** `a <= b`. */
export const lessEqual = (a: Operand, b: Operand): Tensor => call('LessEqual', [a, b]);
/** `a > b`. */
export const greater = (a: Operand, b: Operand): Tensor => call('Greater', [a, b]);
/** `a >= b`. */
export const greaterEqual = (a: Operand, b: Operand): Tensor => call('GreaterEqual', [a, b]);
/** `a && b`. */
export const logicalAnd = (a: Operand, b: Operand): Tensor => call('LogicalAnd', [a, b]);
/** `a || b`. */
export const logicalOr = (a: Operand, b: Operand): Tensor => call('LogicalOr', [a, b]);
/** `!x`. */
export const logicalNot = (x: Operand): Tensor => call('LogicalNot', [x]);
/** Which elements are NaN. */
export const isNaN = (x: Operand): Tensor => call('IsNan', [x]);
/** Which elements are infinite. */
export const isInf = (x: Operand): Tensor => call('IsInf', [x]);
/** Which elements are neither NaN nor infinite. */
export const isFinite = (x: Operand): Tensor => call('IsFinite', [x]);
/** `condition ? a : b`, element by element. */
export const where = (condition: Operand, a: Operand, b: Operand): Tensor => call('SelectV2', [condition, a, b]);

/** Fails if the scalar `condition` is false, quoting `summarize` elements of each of `data`. `ctx.sync()` reports it. */
export function assert(condition: Operand, data: readonly Operand[], options?: { summarize?: number }): void {
  callAll('Assert', [condition, ...listOf('Assert', data)], known('assert', options, 'summarize'));
}
