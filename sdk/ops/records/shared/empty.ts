// Keeps calls on empty tensors quick. Such a tensor costs no memory, so its other axes can be very long.
import { allocate, isInteger } from '../../../base/dtype.js';
import { sizeOf, type TensorSpec } from '../../../base/shape.js';
import type { InputSpec, OpRecord } from '../../../contract/op.js';
import { zeros } from '../../functions/creation.js';

const LONG_AXIS = 2 ** 16;

const isEmpty = ({ shape }: TensorSpec): boolean => sizeOf(shape) === 0;
const isLongAndEmpty = (spec: TensorSpec): boolean => isEmpty(spec) && spec.shape.some((length) => length > LONG_AXIS);
/** Indices are checked even if nothing comes of them. */
const mayHoldIndices = (input: InputSpec): boolean => !input.value && isInteger(input.dtype) && !isEmpty(input);
const computesNothing = (inputs: readonly InputSpec[], outputs: readonly TensorSpec[]): boolean =>
  outputs.length > 0 && outputs.every(isEmpty) && !inputs.some(mayHoldIndices);

/** `record`, without the loops and tables that its kernel and decomposition would spend on empty tensors. */
export function sparingEmptyTensors(record: OpRecord): OpRecord {
  const spared = { ...record };
  if (record.reference) {
    spared.reference = (op) =>
      computesNothing(op.inputs, op.outputs)
        ? op.outputs.map(({ dtype }) => allocate(dtype, 0))
        : record.reference!(op);
  }
  if (record.composite) {
    spared.decompose = (op) =>
      computesNothing(op.specs, op.outputs)
        ? op.outputs.map(({ dtype, shape }) => zeros(op.inputs[0].context, shape, dtype))
        : record.decompose!(op);
  } else if (record.decompose && !record.scalar) {
    spared.decompose = (op) =>
      op.specs.some(isLongAndEmpty) || op.outputs.some(isLongAndEmpty) ? undefined : record.decompose!(op);
  }
  return spared;
}
