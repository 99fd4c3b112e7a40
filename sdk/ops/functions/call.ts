// How a typed function finds its context and reads its operands.
import { checkListLength, LIMITS } from '../../base/limits.js';
import { invalid, show, StatusError } from '../../base/status.js';
import type { Attrs } from '../../contract/attrs.js';
import type { Context } from '../../contract/context.js';
import { isTensor, isVariable, type Operand, type Tensor } from '../../contract/tensor.js';

/** The context of the first tensor or variable among `operands`. */
export function contextOf(op: string, operands: readonly unknown[]): Context {
  for (let i = 0; i < operands.length; i++) {
    const operand = operands[i];
    if (isTensor(operand) || isVariable(operand)) return operand.context;
  }
  const message = `${op}: no operand is a tensor or a variable, so there is no context to run in. Make one with ctx.tensor.`;
  throw new StatusError('INVALID_ARGUMENT', message, { op });
}

export function callAll(op: string, operands: readonly Operand[], attrs?: Attrs): Tensor[] {
  return contextOf(op, operands).execute(op, operands, attrs);
}

export function call(op: string, operands: readonly Operand[], attrs?: Attrs): Tensor {
  return contextOf(op, operands).execute(op, operands, attrs)[0];
}

/** Before the name of a composite op, it means the standard one even if a plugin has defined another of that name. */
export const STANDARD_PREFIX = 'standard:';

export function callComposite(op: string, operands: readonly Operand[], attrs?: Attrs): Tensor {
  return contextOf(op, operands).execute(STANDARD_PREFIX + op, operands, attrs)[0];
}

/** Refuses options that are not among `names`, so that a typo is never ignored. The op checks their values. */
export function known<Options extends object>(
  where: string,
  options: Options | undefined,
  ...names: (keyof Options)[]
): Partial<Options> {
  if (options === undefined) return {};
  const plain = typeof options === 'object' && options !== null && !Array.isArray(options);
  if (plain && Object.keys(options).every((name) => names.includes(name as keyof Options))) return options;
  throw invalid(`${where}: the options are ${show(options)}. Give an object with any of ${names.join(', ')}.`);
}

/** The number of axes that an operand has, or will have as a tensor. */
export function rankOf(operand: Operand): number {
  if (isTensor(operand) || isVariable(operand)) return operand.shape.length;
  let rank = 0;
  let first: unknown = operand;
  // The op refuses what is nested any deeper.
  for (; Array.isArray(first) && rank <= LIMITS.rank; first = first[0]) rank++;
  return ArrayBuffer.isView(first) ? rank + 1 : rank;
}

/** The length of one axis of an operand, if it has that axis. */
export function lengthAt(operand: Operand, axis: number): number | undefined {
  if (isTensor(operand) || isVariable(operand)) return operand.shape[axis];
  let list: unknown = operand;
  for (let depth = 0; depth < axis; depth++) list = Array.isArray(list) ? list[0] : undefined;
  return Array.isArray(list) || ArrayBuffer.isView(list) ? (list as unknown[]).length : undefined;
}

/** A seed as an operand. The stream from int32 words is the same as from int64 ones, which not every device stores. */
export function seedOf(op: string, seed: Operand | undefined): Operand {
  if (seed === undefined) {
    const message = `${op}: the seed is missing. Random ops keep no state, so give one: a whole number, or two.`;
    throw new StatusError('INVALID_ARGUMENT', message, { op });
  }
  const pair = typeof seed === 'number' ? [seed, 0] : seed;
  const fits =
    Array.isArray(pair) && pair.length <= 2 && pair.every((word) => typeof word === 'number' && (word | 0) === word);
  return fits ? Int32Array.from(pair as number[]) : pair;
}

export function axesOf(operand: Operand): number[] {
  return Array.from({ length: rankOf(operand) }, (_, axis) => axis);
}

/** Checks an argument that stands for a list input, where a lone tensor is an easy slip. */
export function listOf(op: string, operands: readonly Operand[]): readonly Operand[] {
  if (!Array.isArray(operands))
    throw new StatusError('INVALID_ARGUMENT', `${op}: give the tensors in one array, as in [a, b].`, { op });
  checkListLength(`${op}: the list of inputs`, operands.length);
  return operands as readonly Operand[];
}

/** For an op that may have no tensor among its operands. */
export function callIn(ctx: Context, op: string, operands: readonly Operand[], attrs?: Attrs): Tensor {
  if (typeof ctx?.execute === 'function') return ctx.execute(op, operands, attrs)[0];
  const message = `${op}: the first argument is ${show(ctx)}. Give the context first, as in zeros(ctx, [2, 3]).`;
  throw new StatusError('INVALID_ARGUMENT', message, { op });
}
