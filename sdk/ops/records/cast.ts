// Conversion between dtypes.
import { bytesPerElement, infoOf, isFloat, widen, withNarrow, type DType } from '../../base/dtype.js';
import { withStickyBit } from '../../base/half.js';
import { StatusError } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { expr, type Expr } from '../../contract/expr.js';
import { defineOp } from '../../contract/op.js';
import { mapElements, unlessString } from './shared/elementwise.js';
import { positives, sample, values } from './shared/samples.js';
import { ELEMENTWISE } from './shared/sharding.js';
import { input, NUMBER_AND_BOOL_TYPES } from './shared/signature.js';
import * as ops from '../index.js';

/** What to store for each element. The array that stores it does the truncating, wrapping and rounding. */
function converter(from: DType, to: DType): (x: never) => unknown {
  if (from === to) return (x) => x;
  const [decode, encode] = [infoOf(from)!.decode, infoOf(to)!.encode];
  if (decode) {
    const convert = converter(widen(from), to);
    return (x) => convert(decode(x) as never);
  }
  if (encode) return (x: number | bigint) => encode(Number(typeof x === 'bigint' ? withStickyBit(x) : x));
  if (to === 'bool') return (x) => Number(x) !== 0;
  if (to === 'int64') return (x: number) => (Number.isFinite(x) ? BigInt(Math.trunc(x)) : 0n);
  // TensorFlow leaves a float that int32 cannot hold undefined. Saturating is what vector instructions do.
  if (isFloat(from) && !isFloat(to)) return (x: number) => Math.min(Math.max(x, -(2 ** 31)), 2 ** 31 - 1);
  if (from !== 'int64' || to === 'float64') return Number;
  return (x: bigint) => Number(to === 'float32' ? withStickyBit(x) : BigInt.asIntN(32, x));
}

/** A narrow dtype is only cast to and from its wide one. Undefined where going through that would round twice. */
function scalarCast(x: Expr, to: DType): Expr | undefined {
  if (x.dtype === to) return unlessString(x);
  const isExact = bytesPerElement(x.dtype) < 4 || x.dtype === 'float32' || (x.dtype === 'int32' && to === 'float16');
  if (infoOf(to)!.encode && !isExact) return undefined;
  return expr.cast(expr.cast(expr.cast(x, widen(x.dtype)), widen(to)), to);
}

export const CAST_OP = defineOp({
  name: 'Cast',
  inputs: [input('x', 'SrcT')],
  outputs: ['y'],
  handlesNarrow: true,
  sharding: ELEMENTWISE,
  attrs: { SrcT: attr.type(), DstT: attr.type(), Truncate: attr.bool(false) },
  infer({ inputs, attrs: { SrcT, DstT, Truncate } }) {
    if (Truncate)
      throw new StatusError('UNIMPLEMENTED', 'attribute Truncate = true is not supported. Casts round to nearest.');
    if ((SrcT === 'string') !== (DstT === 'string')) {
      throw new StatusError(
        'UNIMPLEMENTED',
        `a cast from ${SrcT} to ${DstT} is not supported. Convert strings in JavaScript.`,
      );
    }
    return [{ dtype: DstT, shape: inputs[0].shape }];
  },
  reference: ({ inputs, attrs, outputs }) =>
    mapElements(inputs, outputs[0], converter(attrs.SrcT, attrs.DstT) as (x: number) => number),
  scalar: ([x], { DstT }) => scalarCast(x, DstT),
  gradient: ({ attrs }, [dy]) => (isFloat(attrs.SrcT) && isFloat(attrs.DstT) ? [() => ops.cast(dy, attrs.SrcT)] : []),
  samples: (dtype) =>
    (dtype === 'string' ? [dtype] : withNarrow(NUMBER_AND_BOOL_TYPES)).map((DstT) =>
      sample([(DstT === 'uint8' && isFloat(dtype) ? positives : values)(dtype, [3, 7])], { DstT }),
    ),
});
