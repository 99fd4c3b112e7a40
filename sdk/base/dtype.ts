// Element types and the host arrays that hold them.
import { invalid } from './status.js';

interface DataTypes {
  float32: Float32Array;
  float64: Float64Array;
  int32: Int32Array;
  int64: BigInt64Array;
  uint8: Uint8Array;
  bool: Uint8Array;
  string: string[];
}

/** A dtype that has values. */
export type ValueType = keyof DataTypes;
/** `resource` is the dtype of a variable's handle, which has no values of its own. */
export type DType = ValueType | 'resource';
/** Elements in row-major order. */
export type TensorData<D extends DType = DType> = DataTypes[D & ValueType];
export type NumericData = Exclude<TensorData, string[]>;

export const FLOAT_TYPES: readonly ValueType[] = ['float32', 'float64'];
export const INDEX_TYPES: readonly ValueType[] = ['int32', 'int64'];
export const INTEGER_TYPES: readonly ValueType[] = [...INDEX_TYPES, 'uint8'];
export const NUMBER_TYPES: readonly ValueType[] = [...FLOAT_TYPES, ...INTEGER_TYPES];
export const VALUE_TYPES: readonly ValueType[] = [...NUMBER_TYPES, 'bool', 'string'];

interface ArrayClass {
  new (length: number): NumericData;
  new (buffer: ArrayBufferLike, byteOffset: number, length: number): NumericData;
}

const ARRAY_CLASSES: Partial<Record<DType, ArrayClass>> = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};

export function isFloat(dtype: DType): boolean {
  return dtype === 'float32' || dtype === 'float64';
}

export function isInteger(dtype: DType): boolean {
  return dtype === 'int32' || dtype === 'int64' || dtype === 'uint8';
}

/** Bytes in one element. A string counts as one reference. */
export function bytesPerElement(dtype: DType): number {
  if (dtype === 'float32' || dtype === 'int32') return 4;
  if (dtype === 'uint8' || dtype === 'bool') return 1;
  return dtype === 'resource' ? 0 : 8;
}

/** A new array of zeros, or of empty strings. */
export function allocate<D extends DType>(dtype: D, length: number): TensorData<D> {
  const Class: ArrayClass | undefined = ARRAY_CLASSES[dtype];
  return (Class ? new Class(length) : new Array<string>(length).fill('')) as TensorData<D>;
}

/** Elements of a numeric or bool dtype, seen in place. */
export function viewOf(dtype: DType, buffer: ArrayBufferLike, byteOffset: number, length: number): NumericData {
  const Class = ARRAY_CLASSES[dtype];
  if (!Class) throw invalid(`${dtype} values have no binary form. Keep them in a JavaScript array.`);
  return new Class(buffer, byteOffset, length);
}

/** The name of the class that holds `dtype`. */
export function arrayNameOf(dtype: DType): string {
  return ARRAY_CLASSES[dtype]?.name ?? 'string[]';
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
