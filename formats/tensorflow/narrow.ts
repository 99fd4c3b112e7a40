// Which ops TensorFlow is given in float16, bfloat16 and int8.
import { narrowTypeOf } from '../../kit/index.js';
import type { OpSpec } from '../../sdk/index.js';
import { RECORDS } from './attrs.js';

/**
 * Its CPU has these kernels for all three dtypes, and they only move elements or round once. Of the others, some are
 * missing, and many round after each step or keep their sums in 16 bits.
 */
const EXACT = new Set(
  `Const Fill ZerosLike OnesLike Transpose BroadcastTo Tile ReverseV2 Slice StridedSlice StridedSliceGrad Pad PadV2 ConcatV2
  Pack Split SplitV Unpack GatherV2 OneHot SelectV2 Neg Abs Square AddV2 Sub Mul BiasAdd Equal NotEqual Less LessEqual
  Greater GreaterEqual`.split(/\s+/),
);

/** Whether TensorFlow must get this call of a standard op as casts around the same op on float32 or int32. */
export function needsWidening(op: OpSpec): boolean {
  const record = RECORDS.get(op.name);
  // The largest of no int8 values is -128, which the least int32 does not wrap to.
  if (/^(Max|Min)$/.test(op.name) && op.attrs.T === 'int8') return false;
  return record !== undefined && !record.role && !record.handlesNarrow && !EXACT.has(op.name) && !!narrowTypeOf(op);
}
