// What flows between a plan's steps.
import { isTracing, knownValues } from '../../kit/index.js';
import { invalid, isInteger, isTensor, StatusError, statusOf, type Context, type Tensor } from '../../sdk/index.js';
import { identity } from '../../sdk/ops/index.js';
import { checkArray, Constant, readInts } from '../importer/index.js';
import type { TensorArray, TensorList } from './lists/list.js';

/** Each has one owner, who releases it. */
export type Value = Tensor | Constant | TensorList | TensorArray;

/** Borrowed. A constant goes where its node asks, else where it is used. */
export function tensorOf(ctx: Context, value: Value | undefined): Tensor {
  if (!(value instanceof Constant)) return checkIsTensor(value);
  const { device } = value;
  return value.on(ctx, device === undefined ? ctx.currentDevice() : ctx.device(device, () => ctx.currentDevice()));
}

function checkIsTensor(value: Value | undefined): Tensor {
  if (isTensor(value)) return value;
  throw invalid(
    value ? 'it is given a list of tensors in place of a tensor. Stack the list first.' : 'it lacks an input.',
  );
}

/** A new handle, on the same device. */
export function share(tensor: Tensor): Tensor {
  return tensor.context.device(tensor.device, () => identity(tensor));
}

/** The value for a second owner. */
export function forward(value: Value): Value {
  return value instanceof Constant ? value : isTensor(value) ? share(value) : value.retain();
}

export function release(value: Value | null | undefined): void {
  if (!(value instanceof Constant)) value?.dispose();
}

/** A trace knows the values only of short ranges, and TensorFlow 1 fills and stacks an array by one of its whole length. */
const RANGES = new WeakMap<Tensor, readonly [start: number, step: number]>();

/** @param inputs Those of the Range that has made it. */
export function noteRange(range: Tensor, inputs: readonly Value[]): void {
  if (isTracing(range) && isInteger(range.dtype)) RANGES.set(range, [numbersOf(inputs[0])[0], numbersOf(inputs[2])[0]]);
}

/** It waits for values that a device computes. In a trace, those are FAILED_PRECONDITION. */
export function numbersOf(value: Value | undefined): number[] {
  if (value instanceof Constant) return value.toNumbers();
  const tensor = checkIsTensor(value);
  const [known, range] = [knownValues(tensor), RANGES.get(tensor)];
  if (!known && !range) return readInts(tensor);
  checkArray('the values of an input', known?.length ?? tensor.shape[0]);
  if (known) return Array.from(known as ArrayLike<unknown>, Number);
  return Array.from({ length: tensor.shape[0] }, (_, i) => range![0] + i * range![1]);
}

/** Undefined for values that exist only when the graph that is being traced runs. */
export function knownNumbersOf(value: Value | undefined): number[] | undefined {
  try {
    return numbersOf(value);
  } catch (error) {
    if (isTensor(value) && isTracing(value) && statusOf(error).code === 'FAILED_PRECONDITION') return undefined;
    throw error;
  }
}

/** A trace that fails with this gives way to a run op by op. */
export function untraceable(why: string, cause?: unknown): StatusError {
  const message = `it cannot be traced: ${why} Run the graph outside ctx.fn.`;
  return new StatusError('FAILED_PRECONDITION', message, { cause });
}

/** Traces what must hold for any data, such as both branches of a cond. A failure of that need not be one of the graph. */
export function forAnyData<T>(trace: () => T): T {
  try {
    return trace();
  } catch (cause) {
    const { code, message } = statusOf(cause);
    throw code === 'FAILED_PRECONDITION' ? cause : untraceable(message, cause);
  }
}
