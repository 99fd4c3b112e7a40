// Compares a device's values with the expected ones.
import {
  formatShape,
  formatSpec,
  isFloat,
  sameShape,
  stridesOf,
  type DType,
  type HostTensor,
} from '../../sdk/index.js';
import { roundTo } from './precision.js';
import { literalOf } from './reproduction.js';

export interface Closeness {
  /** The error allowed in a float, relative to its size but at least to 1. Other dtypes must be equal. */
  readonly tolerance: number;
  /** The error is relative to the largest element, since a sum whose terms cancel keeps their rounding error. */
  readonly byLargest?: boolean;
  /** The least precise dtype on the way. A value that is too large for it may have become infinite. */
  readonly stored?: DType;
}

const bytesOf = ({ buffer, byteOffset, byteLength }: ArrayBufferView) => new Uint8Array(buffer, byteOffset, byteLength);

/** Most large results are exact, and this finds that out many times as fast as a loop over any kind of array. */
function hasSameBytes(a: HostTensor['data'], b: HostTensor['data']): boolean {
  const isLarge = ArrayBuffer.isView(a) && ArrayBuffer.isView(b) && a.length > 256;
  return isLarge && a[Symbol.toStringTag] === b[Symbol.toStringTag] && Buffer.compare(bytesOf(a), bytesOf(b)) === 0;
}

/** Says how `actual` differs, if it does. Without `closeness` even the sign of a zero counts. */
function differenceOf(actual: HostTensor, expected: HostTensor, closeness?: Closeness): string | undefined {
  if (actual.dtype !== expected.dtype || !sameShape(actual.shape, expected.shape)) {
    return `is ${formatSpec(actual)}, but should be ${formatSpec(expected)}`;
  }
  if (hasSameBytes(actual.data, expected.data)) return undefined;
  const inexact = closeness !== undefined && isFloat(expected.dtype);
  const [got, wanted] = [actual.data as Float64Array, expected.data as Float64Array];
  let floor = 1;
  if (inexact && closeness.byLargest)
    for (const x of wanted) if (Number.isFinite(x)) floor = Math.max(floor, Math.abs(x));
  let [first, count] = [-1, 0];
  for (let i = 0; i < wanted.length; i++) {
    if (Object.is(got[i], wanted[i])) continue;
    const isClose =
      inexact &&
      Number.isFinite(wanted[i]) &&
      (Math.abs(got[i] - wanted[i]) <= closeness.tolerance * Math.max(floor, Math.abs(wanted[i])) ||
        got[i] === roundTo(closeness.stored ?? 'float64', wanted[i]));
    if (!isClose && count++ === 0) first = i;
  }
  if (count === 0) return undefined;
  const { shape } = expected;
  const position = stridesOf(shape).map((stride, axis) => Math.floor(first / stride) % shape[axis]);
  const where = shape.length > 0 ? ` at ${formatShape(position)}` : '';
  const extent = `${count} of ${wanted.length} elements differ${inexact ? `; tolerance ${closeness.tolerance}` : ''}`;
  return `has ${literalOf(got[first])}${where}, but should have ${literalOf(wanted[first])} (${extent})`;
}

/** A fault that a check found, as opposed to an error that the device raised. */
export class CheckError extends Error {}

/** Thrown by a check that turns out not to apply to this device. */
export class NotApplicable extends Error {}

export function expectSame(what: string, actual: HostTensor, expected: HostTensor, closeness?: Closeness): void {
  const difference = differenceOf(actual, expected, closeness);
  if (difference) throw new CheckError(`${what} ${difference}.`);
}
