// How a typed function finds its context.
import type { Context } from '../../context.js';
import { StatusError } from '../../status.js';
import { isTensor, isVariable, type Operand, type Tensor } from '../../values/tensor.js';
import type { Attrs } from '../attrs.js';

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
