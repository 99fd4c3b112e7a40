// The element types of files, and how their bytes become a tensor's data and back.
import { endianness } from 'node:os';
import { invalid, StatusError, viewOf, type DType, type NumericData, type ValueType } from '../../sdk/index.js';

export type ByteOrder = 'little' | 'big';

/** NumPy has no code for bfloat16, but knows this name once ml_dtypes is imported. It takes no byte order. */
export const NPY_BFLOAT16 = 'bfloat16';

export interface Element {
  /** Its name in each format. */
  readonly safetensors: string;
  readonly npy: string;
  readonly width: number;
  /** The narrowest dtype that holds it without loss. */
  readonly dtype: ValueType;
  /** From aligned bytes in this machine's order. Absent where they are the dtype's own. */
  readonly widen?: (bytes: Uint8Array) => NumericData;
}

function view<T>(
  Class: { new (buffer: ArrayBufferLike, offset: number, length: number): T; BYTES_PER_ELEMENT: number },
  bytes: Uint8Array,
): T {
  return new Class(bytes.buffer, bytes.byteOffset, bytes.length / Class.BYTES_PER_ELEMENT);
}

// `BigInt64Array.from` would first put every element on the JavaScript heap.
function widenUnsigned32(values: Uint32Array): BigInt64Array {
  return new BigInt64Array(values.length).map((_, i) => BigInt(values[i]));
}

function fromUnsigned64(bytes: Uint8Array): BigInt64Array {
  const values = view(BigInt64Array, bytes);
  const large = values.find((value) => value < 0n);
  if (large === undefined) return values;
  throw new StatusError(
    'OUT_OF_RANGE',
    `it holds ${BigInt.asUintN(64, large)}, which int64 cannot. Save it as a float.`,
  );
}

export const ELEMENTS: readonly Element[] = [
  { safetensors: 'F64', npy: 'f8', width: 8, dtype: 'float64' },
  { safetensors: 'F32', npy: 'f4', width: 4, dtype: 'float32' },
  { safetensors: 'I64', npy: 'i8', width: 8, dtype: 'int64' },
  { safetensors: 'I32', npy: 'i4', width: 4, dtype: 'int32' },
  { safetensors: 'U8', npy: 'u1', width: 1, dtype: 'uint8' },
  { safetensors: 'BOOL', npy: 'b1', width: 1, dtype: 'bool' },
  { safetensors: 'F16', npy: 'f2', width: 2, dtype: 'float16' },
  { safetensors: 'BF16', npy: NPY_BFLOAT16, width: 2, dtype: 'bfloat16' },
  { safetensors: 'I8', npy: 'i1', width: 1, dtype: 'int8' },
  {
    safetensors: 'I16',
    npy: 'i2',
    width: 2,
    dtype: 'int32',
    widen: (bytes) => new Int32Array(view(Int16Array, bytes)),
  },
  {
    safetensors: 'U16',
    npy: 'u2',
    width: 2,
    dtype: 'int32',
    widen: (bytes) => new Int32Array(view(Uint16Array, bytes)),
  },
  {
    safetensors: 'U32',
    npy: 'u4',
    width: 4,
    dtype: 'int64',
    widen: (bytes) => widenUnsigned32(view(Uint32Array, bytes)),
  },
  { safetensors: 'U64', npy: 'u8', width: 8, dtype: 'int64', widen: fromUnsigned64 },
];

/** The element that `dtype` is written as. */
export function elementOf(dtype: DType, what: string): Element {
  const element = ELEMENTS.find((each) => each.dtype === dtype && !each.widen);
  if (element) return element;
  throw invalid(
    `${what} has dtype ${dtype}, which files do not hold. Give numbers or bools; keep text in the metadata.`,
  );
}

/** Takes over `bytes`. */
export function decode(bytes: Uint8Array, { width, dtype, widen }: Element, order: ByteOrder): NumericData {
  const aligned = inOrder(bytes.byteOffset % width === 0 ? bytes : new Uint8Array(bytes), width, order);
  // NumPy and PyTorch take any byte but 0 for true, and save it as it is. Kernels count on 1.
  if (dtype === 'bool') for (let i = 0; i < aligned.length; i++) if (aligned[i] > 1) aligned[i] = 1;
  return widen ? widen(aligned) : viewOf(dtype, aligned.buffer, aligned.byteOffset, aligned.length / width);
}

/** Takes over `data`. */
export function encode(data: NumericData, order: ByteOrder): Uint8Array {
  return inOrder(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), data.BYTES_PER_ELEMENT, order);
}

/** Converts in place between this machine's byte order and `order`. */
function inOrder(bytes: Uint8Array, width: number, order: ByteOrder): Uint8Array {
  if (width === 1 || (order === 'little') === (endianness() === 'LE')) return bytes;
  Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)[
    width === 2 ? 'swap16' : width === 4 ? 'swap32' : 'swap64'
  ]();
  return bytes;
}
