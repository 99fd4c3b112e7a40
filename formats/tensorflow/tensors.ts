// Dtypes, shapes and tensors, to and from TensorFlow's messages.
import { isUtf8 } from 'node:buffer';
import {
  allocate,
  bytesOf,
  checkShape,
  formatSpec,
  invalid,
  LIMITS,
  sizeOf,
  StatusError,
  viewOf,
  type DType,
  type HostTensor,
  type NumericData,
  type Shape,
  type TensorData,
  type TensorSpec,
  type ValueType,
} from '../../sdk/index.js';
import { fromInt64, type TensorProto, type TensorShapeProto } from './messages.js';
import { asBuffer } from '../protobuf/index.js';

/** By their numbers in TensorFlow's DataType. */
const TYPE_NAMES = (
  'invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 ' +
  'qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64'
).split(' ');
/** TensorFlow 1 adds this to the type of a reference to a variable. */
const REFERENCE = 100;

const VALUE_FIELDS = {
  float32: 'float_val',
  float64: 'double_val',
  int32: 'int_val',
  uint8: 'int_val',
  int64: 'int64_val',
  bool: 'bool_val',
  string: 'string_val',
  float16: 'half_val',
  bfloat16: 'half_val',
  int8: 'int_val',
} as const satisfies Record<ValueType, keyof TensorProto>;

/** No protocol buffer is larger. */
export const MAX_MESSAGE_BYTES = 2 ** 31 - 1;

export function encodeType(dtype: DType): number {
  return TYPE_NAMES.indexOf(dtype);
}

/** The name of any of TensorFlow's types, which need not be one of ours. */
export function nameOfType(type = 0): string {
  return TYPE_NAMES[type > REFERENCE ? type - REFERENCE : type] ?? `type ${type}`;
}

export function decodeType(type: number | undefined): DType {
  const name = nameOfType(type);
  if (name === 'resource' || Object.hasOwn(VALUE_FIELDS, name)) return name as DType;
  throw new StatusError(
    'UNIMPLEMENTED',
    `dtype ${name} is not supported. Use ${Object.keys(VALUE_FIELDS).join(', ')}.`,
  );
}

export function encodeShape(shape: Shape): TensorShapeProto {
  return { dim: shape.map((size) => ({ size })) };
}

/** An unknown length is -1, and an unknown rank gives undefined. */
export function decodeShape(shape: TensorShapeProto | null | undefined): Shape | undefined {
  return shape?.unknown_rank ? undefined : (shape?.dim ?? []).map(({ size }) => Number(fromInt64(size)));
}

/** The message borrows numeric data. 16-bit floats are given as bits, as `decodeTensor` gives them. */
export function encodeTensor({ dtype, shape, data }: HostTensor): TensorProto {
  const head = { dtype: encodeType(dtype), tensor_shape: encodeShape(shape) };
  return Array.isArray(data)
    ? { ...head, string_val: data.map((text) => Buffer.from(text)) }
    : { ...head, tensor_content: asBuffer(data) };
}

/**
 * Checks all that can be checked without making the tensor.
 * @param listed How many values it lists. Default: those in `proto`.
 */
export function specOfTensor(proto: TensorProto, listed?: number): TensorSpec {
  const dtype = decodeType(proto.dtype);
  if (dtype === 'resource') throw invalid("the tensor is a variable's handle, which has no values.");
  const spec = { dtype, shape: checkShape(decodeShape(proto.tensor_shape), "the tensor's shape") };
  const [size, bytes] = [sizeOf(spec.shape), bytesOf(spec)];
  if (!(bytes <= MAX_MESSAGE_BYTES) || (dtype === 'string' && size > LIMITS.stringElements)) {
    const message = `the tensor claims to be ${formatSpec(spec)}. The limit is 2 GiB, or ${LIMITS.stringElements} strings.`;
    throw new StatusError('RESOURCE_EXHAUSTED', message);
  }
  const content = proto.tensor_content?.length ?? 0;
  if (content > 0 && (dtype === 'string' ? content < size : content !== bytes))
    throw invalid(`the tensor is ${formatSpec(spec)}, but has ${content} bytes of values.`);
  listed ??= proto[VALUE_FIELDS[dtype]]?.length ?? 0;
  if (content === 0 && listed > size) throw invalid(`the tensor is ${formatSpec(spec)}, but lists ${listed} values.`);
  return spec;
}

/** The data is a view of the message's bytes where they are aligned for it. */
export function decodeTensor(proto: TensorProto): HostTensor {
  const spec = specOfTensor(proto);
  const { dtype } = spec;
  const listed: readonly unknown[] = proto[VALUE_FIELDS[dtype as ValueType]] ?? [];
  const convert = (dtype === 'string' ? decodeText : dtype === 'int64' ? fromInt64 : Number) as (x: unknown) => never;
  return tensorFrom(spec, proto.tensor_content, (data) => {
    for (let i = 0; i < listed.length; i++) data[i] = convert(listed[i]);
    return listed.length;
  });
}

/**
 * A tensor from its content, or else from its list. A short list stands for its last value repeated, and an empty one
 * for zeros.
 * @param copyList Writes the listed values, and gives their number.
 */
export function tensorFrom(
  { dtype, shape }: TensorSpec,
  content: Uint8Array | undefined,
  copyList: (data: TensorData) => number,
): HostTensor {
  const size = sizeOf(shape);
  if (content?.length)
    return { dtype, shape, data: dtype === 'string' ? unpackStrings(content, size) : fromBytes(content, dtype, size) };
  const data = allocate(dtype, size);
  const listed = copyList(data);
  if (listed > 0) data.fill(data[listed - 1] as never, listed);
  return { dtype, shape, data };
}

function fromBytes(content: Uint8Array, dtype: DType, size: number): NumericData {
  // `Uint8Array.from` would first put every element on the JavaScript heap.
  if (dtype === 'bool') return new Uint8Array(size).map((_, i) => (content[i] ? 1 : 0));
  const aligned = content.byteOffset % (content.length / size) === 0 ? content : new Uint8Array(content);
  return viewOf(dtype, aligned.buffer, aligned.byteOffset, size);
}

/** All the lengths as varints, then all the bytes. */
function unpackStrings(content: Uint8Array, count: number): string[] {
  let at = 0;
  const lengths = Array.from({ length: count }, () => {
    for (let length = 0, scale = 1; ; scale *= 128) {
      const byte = content[at++];
      if (!(byte >= 128)) return length + byte * scale;
      length += (byte - 128) * scale;
    }
  });
  if (lengths.reduce((end, length) => end + length, at) !== content.length)
    throw invalid("the lengths of the tensor's strings do not add up to its bytes.");
  return lengths.map((length) => decodeText(content.subarray(at, (at += length))));
}

export function decodeText(bytes: Uint8Array): string {
  if (isUtf8(bytes)) return asBuffer(bytes).toString();
  throw new StatusError('UNIMPLEMENTED', 'a string tensor holds bytes that are not UTF-8 text. Use uint8 for bytes.');
}
