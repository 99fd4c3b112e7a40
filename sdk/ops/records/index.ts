// The built-in ops that compute or move values.
import { show, StatusError } from '../../base/status.js';
import type { AttrsByOp, OpRecord } from '../../contract/op.js';
import { completed } from '../derive.js';
import { STANDARD_PREFIX } from '../functions/call.js';
import { withNarrowTypes } from '../narrow.js';
import { Signature } from '../signature.js';
import { ACTIVATION_OPS } from './activations.js';
import { ARITHMETIC_OPS } from './arithmetic.js';
import { ATTENTION_OPS } from './attention.js';
import { BATCH_NORM_OP } from './batch-norm.js';
import { BIT_OPS } from './bits.js';
import { BLOCK_OPS } from './blocks.js';
import { CAST_OP } from './cast.js';
import { CONVOLUTION_OPS } from './convolution.js';
import { CREATION_OPS } from './creation.js';
import { DYNAMIC_SLICING_OPS } from './dynamic-slicing.js';
import { EINSUM_OP } from './einsum.js';
import { INDEXING_OPS } from './indexing.js';
import { JOINING_OPS } from './joining.js';
import { LOCAL_RESPONSE_OP } from './local-response.js';
import { LOGIC_OPS } from './logic.js';
import { MATMUL_OPS } from './matmul.js';
import { NORMALIZATION_OPS } from './normalization.js';
import { POOLING_OPS } from './pooling.js';
import { RANDOM_OPS } from './random.js';
import { REARRANGING_OPS } from './rearranging.js';
import { REDUCTION_OPS } from './reductions.js';
import { RESIZE_OPS } from './resize.js';
import { SCAN_OPS } from './scans.js';
import { SCATTERING_OPS } from './scattering.js';
import { sparingEmptyTensors } from './shared/empty.js';
import { SLICING_OPS } from './slicing.js';
import { SOFTMAX_OPS } from './softmax.js';
import { TRIGONOMETRY_OPS } from './trigonometry.js';
import { UNARY_OPS } from './unary.js';
import { VIEW_OPS } from './views.js';
import { VOLUME_OPS } from './volumes.js';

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
  ...TRIGONOMETRY_OPS,
  EINSUM_OP,
  ...SCATTERING_OPS,
  ...BLOCK_OPS,
  ...VOLUME_OPS,
  LOCAL_RESPONSE_OP,
  ...NORMALIZATION_OPS,
  ...ATTENTION_OPS,
  ...DYNAMIC_SLICING_OPS,
  ...BIT_OPS,
];

export const STANDARD_OPS: readonly OpRecord[] = RECORDS.map((record) =>
  completed(withNarrowTypes(sparingEmptyTensors(record)), findStandard),
);

/** For a decomposition that runs outside any context. */
export function findStandard(name: string): Signature {
  const record = STANDARD_OPS.find((each) => each.name === name || STANDARD_PREFIX + each.name === name);
  if (record) return new Signature(record, true);
  throw new StatusError(
    'NOT_FOUND',
    `its decomposition needs ${show(name)}, which is no standard op. Give it composite: true, or a reference kernel.`,
  );
}

// A record counts only if its type keeps its name, so annotate none as `OpRecord`.
declare module '../../contract/op-types.js' {
  // eslint-disable-next-line @typescript-eslint/no-empty-object-type
  interface OpAttrs extends AttrsByOp<(typeof RECORDS)[number]> {}
}

/** With kernels for these alone, a device trains an MLP, a CNN or a transformer without fallback: the other ops decompose into them. */
export const PRIMITIVE_OPS: readonly string[] = [
  ...['AddV2', 'Mul', 'RealDiv', 'Sqrt', 'Exp', 'Log', 'Less', 'Equal', 'SelectV2', 'Cast'],
  ...['Sum', 'Max', 'MatMul'],
  ...['Transpose', 'ConcatV2', 'GatherV2', 'UnsortedSegmentSum'],
];
