// Gives saved values the dtype that they are loaded or restored as.
import {
  allocate,
  decodeData,
  DTYPES,
  encodeData,
  isFloat,
  StatusError,
  widen,
  type NumericData,
  type ValueType,
} from '../../sdk/index.js';
import type { Element } from './elements.js';

export interface DtypeOptions {
  /** Keeps float16, bfloat16 and int8 as they are. Default: false, which widens them to float32 and int32. */
  readonly keepDtypes?: boolean;
}

export function loadsAs({ dtype }: Element, options: DtypeOptions | undefined): ValueType {
  return options?.keepDtypes ? dtype : widen(dtype);
}

/** Integers do not become floats: quantised weights mean nothing without their scales. */
export function canConvert(from: ValueType, to: ValueType): boolean {
  return DTYPES[from].kind === DTYPES[to].kind;
}

/**
 * Floats round to nearest even. A value beyond the range of `to` is refused.
 * @param what Names the values in that error.
 */
export function convert(data: NumericData, from: ValueType, to: ValueType, what: string): NumericData {
  if (from === to) return data;
  const values = decodeData(from, data) as NumericData;
  if (to === widen(from)) return isFloat(to) ? values : encodeData(to, values as Int8Array);
  const outOfRange = (value: number | bigint): StatusError =>
    new StatusError('OUT_OF_RANGE', `${what} holds ${value}, which ${to} cannot. Use a variable of ${from}.`);
  if (isFloat(to)) {
    const result = encodeData(to, values as Float32Array);
    const { decode = Number } = DTYPES[to];
    for (let i = 0; i < values.length; i++)
      if (Number.isFinite(values[i]) && !Number.isFinite(decode(result[i] as number))) throw outOfRange(values[i]);
    return result;
  }
  const result = allocate(to, values.length) as NumericData;
  const [least, greatest] = DTYPES[to].range!;
  for (let i = 0; i < values.length; i++) {
    if (values[i] < least || values[i] > greatest) throw outOfRange(values[i]);
    result[i] = to === 'int64' ? BigInt(values[i]) : Number(values[i]);
  }
  return result;
}
