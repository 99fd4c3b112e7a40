// Runs an op's reference kernel.
import { show, StatusError } from '../status.js';
import { arrayNameOf, isDataOf, type TensorData } from '../values/dtype.js';
import { formatSpec, sizeOf } from '../values/shape.js';
import type { OpRecord, OpSpec } from './record.js';

/**
 * The checked results of `record.reference`. One of them may be an input's own array.
 * @param data The values of each input, borrowed. A host input's entry is ignored.
 */
export function runReference(record: OpRecord, op: OpSpec, data: readonly (TensorData | undefined)[]): TensorData[] {
  const { attrs, outputs } = op;
  if (!record.reference)
    throw new StatusError('NOT_FOUND', `${record.name} has no reference kernel. Add one to its record.`);
  const inputs = op.inputs.map(({ dtype, shape, value }, i) => ({ dtype, shape, value, data: value ?? data[i]! }));
  const results: unknown = record.reference({ inputs, attrs, outputs });
  const fits = (result: unknown, i: number): boolean =>
    isDataOf(outputs[i].dtype, result) && result.length === sizeOf(outputs[i].shape);
  if (Array.isArray(results) && results.length === outputs.length && results.every(fits))
    return results as TensorData[];
  const expected = outputs.map((spec) => `a ${arrayNameOf(spec.dtype)} for ${formatSpec(spec)}`).join(', ');
  throw new StatusError(
    'INTERNAL',
    `the reference kernel of ${record.name} returned ${show(results)}. It must return [${expected}].`,
  );
}
