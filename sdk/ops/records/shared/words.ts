// Shifts and masks of int32 and int64 tensors, written in arithmetic that wraps.
import { bytesPerElement, type DType } from '../../../base/dtype.js';
import type { Operand, Tensor } from '../../../contract/tensor.js';
import * as ops from '../../index.js';

export const widthOf = (dtype: DType): number => 8 * bytesPerElement(dtype);

/** `2 ** exponent` as `word` holds it: the highest is negative. */
export const power = (word: DType, exponent: number): bigint => BigInt.asIntN(widthOf(word), 1n << BigInt(exponent));

/** `x / divisor` rounded down, for a positive divisor. */
export function shiftDown(x: Tensor, divisor: Operand): Tensor {
  const quotient = ops.div(x, divisor);
  return ops.where(ops.less(x, ops.mul(quotient, divisor)), ops.add(quotient, -1), quotient);
}

/** `x` with only its lowest `count` bits. That is all of them, or fewer than all but the sign. */
export function lowBits(x: Tensor, count: number): Tensor {
  if (count === widthOf(x.dtype)) return x;
  const divisor = power(x.dtype, count);
  return ops.add(x, ops.mul(shiftDown(x, divisor), -divisor));
}

/** The remainder of `x`, read as unsigned, by any positive `divisor` that is no wider. */
export function unsignedRemainder(x: Tensor, divisor: bigint): Tensor {
  const width = widthOf(x.dtype);
  const [sign, wrapped] = [power(x.dtype, width - 1), (n: bigint) => BigInt.asIntN(width, n)];
  // Half of x is not negative. Its quotient, doubled, falls short by 1 at most.
  const half = shiftDown(x, 2);
  const rest =
    wrapped(divisor) < 0n
      ? x
      : ops.sub(
          x,
          ops.mul(ops.div(ops.where(ops.less(x, 0), ops.add(half, sign), half), divisor), wrapped(2n * divisor)),
        );
  return ops.where(ops.less(ops.add(rest, sign), wrapped(divisor + sign)), rest, ops.sub(rest, wrapped(divisor)));
}
