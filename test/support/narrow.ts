// Calls of the standard ops in float16, bfloat16 and int8, for checks against TensorFlow.
import {
  DTYPES,
  holdsBits,
  STANDARD_OPS,
  type Context,
  type HostTensor,
  type Tensor,
  type ValueType,
} from 'tensoryard';
import { mismatch } from '../oracle/recorded.js';

export const NARROW = ['float16', 'bfloat16', 'int8'] as const;

export function tensorOf(ctx: Context, { dtype, shape, data }: HostTensor): Tensor {
  return ctx.tensor(data, { dtype: dtype as ValueType, shape, bits: holdsBits(dtype) });
}

/** The samples of each op that takes `dtype`. */
export function samplesIn(dtype: ValueType) {
  return STANDARD_OPS.flatMap((record) => {
    const allowed = Object.values(record.attrs).find(({ kind }) => kind === 'type')?.allowed;
    return allowed?.includes(dtype) ? record.samples!(dtype).map((sample) => ({ record, ...sample })) : [];
  });
}

/** Both have numbers, not bits. Two float32 results that nearly agree may round to neighbouring values. */
export function mismatchIn(got: HostTensor, want: HostTensor): string | undefined {
  const rtol = holdsBits(want.dtype) ? DTYPES[want.dtype as ValueType].epsilon : undefined;
  return mismatch(got, want, { rtol, atol: 1e-5 });
}
