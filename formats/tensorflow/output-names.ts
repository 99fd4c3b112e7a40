// What TensorFlow calls the outputs of each op. A function's body refers to them by these names.
import { STANDARD_OPS } from '../../sdk/index.js';

/** Ops that are not among the standard records. */
const OPS_BY_OUTPUTS = {
  value: 'ReadVariableOp',
  resource: 'VarHandleOp',
  'values indices': 'TopK',
  'output_false output_true': 'Switch RefSwitch',
  'output value_index': 'Merge RefMerge',
  'output_handle tensor': 'TensorListPopBack',
  'tensor lengths': 'TensorListConcat TensorListConcatV2',
  'handle flow': 'TensorArrayV3',
  'value lengths': 'TensorArrayConcatV2 TensorArrayConcatV3',
  'out idx': 'ListDiff',
  'selected_indices valid_outputs': 'NonMaxSuppressionV4',
  'selected_indices selected_scores valid_outputs': 'NonMaxSuppressionV5',
  'y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3':
    'FusedBatchNormV2 FusedBatchNorm _FusedBatchNormEx',
};

const OUTPUTS = new Map([
  ...STANDARD_OPS.map(({ name, outputs }) => [name, outputs] as const),
  ...Object.entries(OPS_BY_OUTPUTS).flatMap(([outputs, ops]) =>
    ops.split(' ').map((op) => [op, outputs.split(' ')] as const),
  ),
]);

/** One name may stand for a list of outputs. */
export function outputNamesOf(op: string): readonly string[] {
  return OUTPUTS.get(op) ?? ['output'];
}
