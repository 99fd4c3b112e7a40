// Element types and the host arrays that hold them.
import { decodeBfloat16, decodeFloat16, encodeBfloat16, encodeFloat16 } from './half.js';
import { invalid } from './status.js';

interface DataTypes {
  float32: Float32Array;
  float64: Float64Array;
  int32: Int32Array;
  int64: BigInt64Array;
  uint8: Uint8Array;
  bool: Uint8Array;
  string: string[];
  /** The bits. */
  float16: Uint16Array;
  /** The bits. */
  bfloat16: Uint16Array;
  int8: Int8Array;
}

/** A dtype that has values. */
export type ValueType = keyof DataTypes;
/** `resource` is the dtype of a variable's handle, which has no values of its own. */
export type DType = ValueType | 'resource';
/** Elements in row-major order. */
export type TensorData<D extends DType = DType> = DataTypes[D & ValueType];
export type NumericData = Exclude<TensorData, string[]>;

interface ArrayClass {
  new (length: number): NumericData;
  new (buffer: ArrayBufferLike, byteOffset: number, length: number): NumericData;
}

/** All that is known of one dtype. */
export interface DTypeInfo {
  readonly kind: 'float' | 'integer' | 'bool' | 'string';
  /** Of one element. A string counts as one reference. */
  readonly bytes: number;
  readonly array?: ArrayClass;
  /** For an integer or bool: its least and greatest value. */
  readonly range?: readonly [number | bigint, number | bigint];
  /** For a float: the distance from 1 to the next value. */
  readonly epsilon?: number;
  /** Makes it a narrow dtype: arithmetic is done in this one and then rounded or wrapped, and a device must ask for it. */
  readonly wide?: ValueType;
  /** For a float whose array holds bits: from a number to the nearest element, and back. */
  readonly encode?: (value: number) => number;
  readonly decode?: (bits: number) => number;
}

const HALF = { kind: 'float', bytes: 2, array: Uint16Array, wide: 'float32' } as const;

export const DTYPES: Readonly<Record<ValueType, DTypeInfo>> = {
  float32: { kind: 'float', bytes: 4, array: Float32Array, epsilon: 2 ** -23 },
  float64: { kind: 'float', bytes: 8, array: Float64Array, epsilon: 2 ** -52 },
  int32: { kind: 'integer', bytes: 4, array: Int32Array, range: [-(2 ** 31), 2 ** 31 - 1] },
  int64: { kind: 'integer', bytes: 8, array: BigInt64Array, range: [-(2n ** 63n), 2n ** 63n - 1n] },
  uint8: { kind: 'integer', bytes: 1, array: Uint8Array, range: [0, 255] },
  bool: { kind: 'bool', bytes: 1, array: Uint8Array, range: [0, 1] },
  string: { kind: 'string', bytes: 8 },
  float16: { ...HALF, epsilon: 2 ** -10, encode: encodeFloat16, decode: decodeFloat16 },
  bfloat16: { ...HALF, epsilon: 2 ** -7, encode: encodeBfloat16, decode: decodeBfloat16 },
  int8: { kind: 'integer', bytes: 1, array: Int8Array, range: [-128, 127], wide: 'int32' },
};

/** Undefined for `resource`. */
export function infoOf(dtype: DType): DTypeInfo | undefined {
  // A lookup by a key that varies is slow enough to show in a tiny op, which makes several.
  return dtype === 'float32' ? DTYPES.float32 : DTYPES[dtype as ValueType];
}

export const ALL_TYPES: readonly ValueType[] = Object.keys(DTYPES) as ValueType[];
export const NARROW_TYPES: readonly ValueType[] = ALL_TYPES.filter(isNarrow);

// Plugins declare what they take by these lists, so no narrow dtype is in them. `withNarrow` adds those.
export const VALUE_TYPES: readonly ValueType[] = ALL_TYPES.filter((dtype) => !isNarrow(dtype));
export const FLOAT_TYPES: readonly ValueType[] = VALUE_TYPES.filter(isFloat);
export const INTEGER_TYPES: readonly ValueType[] = VALUE_TYPES.filter(isInteger);
export const NUMBER_TYPES: readonly ValueType[] = [...FLOAT_TYPES, ...INTEGER_TYPES];
export const INDEX_TYPES: readonly ValueType[] = ['int32', 'int64'];

/** `dtypes`, and the narrow dtypes that widen to one of them. */
export function withNarrow<D extends DType>(dtypes: readonly D[]): (D | ValueType)[] {
  return [...new Set([...dtypes, ...NARROW_TYPES.filter((dtype) => dtypes.includes(widen(dtype) as D))])];
}

export function isFloat(dtype: DType): boolean {
  return infoOf(dtype)?.kind === 'float';
}

export function isInteger(dtype: DType): boolean {
  return infoOf(dtype)?.kind === 'integer';
}

export function isNarrow(dtype: DType): boolean {
  return infoOf(dtype)?.wide !== undefined;
}

/** Whether its array holds bits, and not the values themselves. */
export function holdsBits(dtype: DType): boolean {
  return infoOf(dtype)?.decode !== undefined;
}

/** The dtype that arithmetic on `dtype` is done in. */
export function widen<D extends DType>(dtype: D): D | ValueType {
  return infoOf(dtype)?.wide ?? dtype;
}

/** Bytes in one element. A string counts as one reference. */
export function bytesPerElement(dtype: DType): number {
  return infoOf(dtype)?.bytes ?? 0;
}

/** The values that `data` stands for: a new Float32Array for the bits of a 16-bit float, and else `data` itself. */
export function decodeData(dtype: DType, data: TensorData): TensorData {
  const decode = infoOf(dtype)?.decode;
  if (!decode) return data;
  const values = new Float32Array(data.length);
  for (let i = 0; i < values.length; i++) values[i] = decode(data[i] as number);
  return values;
}

/** A new array of a dtype other than int64 and string, with these numbers. Floats round to nearest even, and integers wrap. */
export function encodeData(dtype: DType, values: ArrayLike<number>): NumericData {
  const encode = infoOf(dtype)?.encode;
  const data = allocate(dtype, values.length) as Float32Array;
  if (!encode) data.set(values);
  else for (let i = 0; i < values.length; i++) data[i] = encode(values[i]);
  return data;
}

/** A new array of zeros, or of empty strings. */
export function allocate<D extends DType>(dtype: D, length: number): TensorData<D> {
  const Class = infoOf(dtype)?.array;
  return (Class ? new Class(length) : new Array<string>(length).fill('')) as TensorData<D>;
}

/** Elements of a numeric or bool dtype, seen in place. */
export function viewOf(dtype: DType, buffer: ArrayBufferLike, byteOffset: number, length: number): NumericData {
  const Class = infoOf(dtype)?.array;
  if (!Class) throw invalid(`${dtype} values have no binary form. Keep them in a JavaScript array.`);
  return new Class(buffer, byteOffset, length);
}

/** The name of the class that holds `dtype`. */
export function arrayNameOf(dtype: DType): string {
  return infoOf(dtype)?.array?.name ?? 'string[]';
}

/** Whether `data` is the kind of array that holds `dtype`, in any realm. */
export function isDataOf(dtype: DType, data: unknown): data is TensorData {
  if (dtype === 'string') return Array.isArray(data) && data.every((item) => typeof item === 'string');
  return ArrayBuffer.isView(data) && (data as NumericData)[Symbol.toStringTag] === arrayNameOf(dtype);
}

/** A copy in unshared memory. `slice` will not do: on a Buffer it makes a view. */
export function copyOf(dtype: DType, data: TensorData): TensorData {
  if (Array.isArray(data)) return data.slice();
  const copy = allocate(dtype, data.length) as Float32Array;
  copy.set(data as Float32Array);
  return copy;
}
