// Runs an op's reference kernel.
import { onRejection } from '../base/async/future.js';
import { arrayNameOf, isDataOf, type TensorData } from '../base/dtype.js';
import { formatSpec, sizeOf } from '../base/shape.js';
import { show, StatusError } from '../base/status.js';
import type { OpRecord, OpSpec } from '../contract/op.js';
import { evaluate } from './derive.js';
import { findStandard } from './records/index.js';

/**
 * The checked results of `record.reference`, or without one of its decomposition into standard ops. One of them may be an input's own array.
 * @param data The values of each input, borrowed. A host input's entry is ignored.
 */
export function runReference(record: OpRecord, op: OpSpec, data: readonly (TensorData | undefined)[]): TensorData[] {
  const { attrs, outputs } = op;
  const inputs = op.inputs.map(({ dtype, shape, value }, i) => ({ dtype, shape, value, data: value ?? data[i]! }));
  return checkResults(op, evaluate(record, { inputs, attrs, outputs }, findStandard));
}

/** Checks that a kernel's `results` are the arrays that the op's outputs need. */
export function checkResults({ name, outputs }: OpSpec, results: unknown): TensorData[] {
  const fits = (result: unknown, i: number): boolean =>
    isDataOf(outputs[i].dtype, result) && result.length === sizeOf(outputs[i].shape);
  if (Array.isArray(results) && results.length === outputs.length && results.every(fits))
    return results as TensorData[];
  onRejection(results, () => undefined);
  const expected = outputs.map((spec) => `a ${arrayNameOf(spec.dtype)} for ${formatSpec(spec)}`).join(', ');
  throw new StatusError('INTERNAL', `the kernel returned ${show(results)}. For ${name} it must return [${expected}].`);
}
