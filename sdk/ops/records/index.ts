// The built-in ops that compute or move values.
import type { AttrsByOp, OpRecord } from '../../contract/op.js';
import { ACTIVATION_OPS } from './activations.js';
import { ARITHMETIC_OPS } from './arithmetic.js';
import { BATCH_NORM_OP } from './batch-norm.js';
import { CAST_OP } from './cast.js';
import { CONVOLUTION_OPS } from './convolution.js';
import { CREATION_OPS } from './creation.js';
import { INDEXING_OPS } from './indexing.js';
import { JOINING_OPS } from './joining.js';
import { LOGIC_OPS } from './logic.js';
import { MATMUL_OPS } from './matmul.js';
import { POOLING_OPS } from './pooling.js';
import { RANDOM_OPS } from './random.js';
import { REARRANGING_OPS } from './rearranging.js';
import { REDUCTION_OPS } from './reductions.js';
import { RESIZE_OPS } from './resize.js';
import { SCAN_OPS } from './scans.js';
import { sparingEmptyTensors } from './shared/empty.js';
import { SLICING_OPS } from './slicing.js';
import { SOFTMAX_OPS } from './softmax.js';
import { UNARY_OPS } from './unary.js';
import { VIEW_OPS } from './views.js';

const RECORDS = [
  ...UNARY_OPS,
  ...ACTIVATION_OPS,
  ...ARITHMETIC_OPS,
  ...LOGIC_OPS,
  CAST_OP,
  ...REDUCTION_OPS,
  ...SCAN_OPS,
  ...VIEW_OPS,
  ...CREATION_OPS,
  ...REARRANGING_OPS,
  ...SLICING_OPS,
  ...JOINING_OPS,
  ...INDEXING_OPS,
  ...MATMUL_OPS,
  ...SOFTMAX_OPS,
  ...CONVOLUTION_OPS,
  ...POOLING_OPS,
  BATCH_NORM_OP,
  ...RESIZE_OPS,
  ...RANDOM_OPS,
];

export const STANDARD_OPS: readonly OpRecord[] = RECORDS.map(sparingEmptyTensors);

/** The attributes of each op, by its name. A record counts only if its type keeps its name, so annotate none as `OpRecord`. */
export type StandardAttrs = AttrsByOp<(typeof RECORDS)[number]>;

/** With kernels for these alone, a device trains an MLP or a CNN without fallback: the other ops decompose into them. */
export const PRIMITIVE_OPS: readonly string[] = [
  ...['AddV2', 'Mul', 'RealDiv', 'Sqrt', 'Exp', 'Log', 'Less', 'Equal', 'SelectV2', 'Cast'],
  ...['Sum', 'Max', 'MatMul'],
  ...['Transpose', 'ConcatV2', 'GatherV2', 'UnsortedSegmentSum'],
];
