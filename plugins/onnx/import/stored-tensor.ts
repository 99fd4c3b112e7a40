// A TensorProto that stays in its file's bytes until it is needed.
import { decodeText, fromInt64, tensorFrom } from '../../../formats/tensorflow/index.js';
import {
  allocate,
  bytesOf,
  DTYPES,
  formatSpec,
  LIMITS,
  show,
  sizeOf,
  StatusError,
  type HostTensor,
  type TensorSpec,
  type ValueType,
} from '../../../sdk/index.js';
import { checkHeap, WIRE, type List, type Stored } from '../../importer/index.js';
import { codec, ELEMENT_TYPES, MAX_MODEL_BYTES, type SparseTensorProto, type TensorProto } from '../schema.js';
import { damaged, toNumber } from './parse.js';

const INTS: List = { field: 5, wireType: WIRE.varint, read: (reader) => reader.int32() };
/** The other dtypes are listed as int32, and the 16-bit floats as their bits. */
const LISTS: Partial<Record<ValueType, List>> = {
  float32: { field: 4, wireType: WIRE.fixed32, width: 4, read: (reader) => reader.float() },
  float64: { field: 10, wireType: WIRE.fixed64, width: 8, read: (reader) => reader.double() },
  string: { field: 6, wireType: WIRE.delimited, read: (reader) => decodeText(reader.bytes()) },
  int64: { field: 7, wireType: WIRE.varint, read: (reader) => fromInt64(reader.int64()) },
  bool: { ...INTS, read: (reader) => Number(reader.bool()) },
};
const EXTERNAL = 1;
/** Heap bytes for a string, apart from its characters. */
const STRING_BYTES = 72;

/** It may be one that `isSupported` denies. */
export const dtypeOf = (elementType: number): ValueType =>
  (ELEMENT_TYPES[elementType] ?? `element type ${elementType}`) as ValueType;

export const isSupported = (dtype: string): boolean => Object.hasOwn(DTYPES, dtype);

function checkedSpec(name: string, dtype: ValueType, dims: TensorProto['dims']): TensorSpec {
  const spec = { dtype, shape: Object.freeze(dims.map(toNumber)) };
  if (spec.shape.some((length) => length < 0)) throw damaged(`tensor ${show(name)} has a negative length`);
  const fits = spec.shape.length <= LIMITS.rank && spec.shape.every((length) => length <= MAX_MODEL_BYTES);
  if (fits && (!isSupported(dtype) || bytesOf(spec) <= MAX_MODEL_BYTES)) return spec;
  const message = `tensor ${show(name)} claims to be ${dtype}${show(spec.shape)}. The limit is 2 GiB and ${LIMITS.rank} axes.`;
  throw new StatusError('RESOURCE_EXHAUSTED', message);
}

export class StoredTensor implements Stored {
  readonly name: string;
  readonly spec: TensorSpec;
  /** Where its values are, if they are in another file. */
  readonly external: ReadonlyMap<string, string> | undefined;
  /** Its raw values. For external data, they are set once that has been read. */
  content: Uint8Array | undefined;
  readonly #bytes: Uint8Array;

  constructor(bytes: Uint8Array) {
    const head = codec.decode<TensorProto>('TensorProto', 'a tensor', bytes);
    this.#bytes = bytes;
    this.name = head.name;
    this.spec = checkedSpec(head.name, dtypeOf(head.data_type), head.dims);
    this.content = head.raw_data?.length ? head.raw_data : undefined;
    if (!isSupported(this.spec.dtype)) return;
    const isExternal = head.data_location === EXTERNAL;
    if ((isExternal || this.content) && this.spec.dtype === 'string')
      throw damaged(`the strings of ${show(head.name)} are raw data`);
    if (isExternal) this.external = new Map(head.external_data!.map(({ key, value }) => [key, value]));
    else if (this.content) this.#expect(this.content.length, bytesOf(this.spec), 'bytes');
    else this.#expect(codec.countList(bytes, this.#list), sizeOf(this.spec.shape), 'values');
  }

  read(): HostTensor {
    if (this.spec.dtype === 'string')
      checkHeap('its strings', sizeOf(this.spec.shape) * STRING_BYTES + 2 * this.#bytes.length);
    return tensorFrom(this.spec, this.content, (data) => codec.copyList(this.#bytes, this.#list, data));
  }

  get #list(): List {
    return LISTS[this.spec.dtype as ValueType] ?? INTS;
  }

  #expect(found: number, needed: number, unit: string): void {
    if (found !== needed)
      throw damaged(`tensor ${show(this.name)} is ${formatSpec(this.spec)}, but has ${found} ${unit}`);
  }
}

/** Each index is a position among all the elements, or a row of coordinates. */
export function denseOf({ dims }: SparseTensorProto, values: StoredTensor, indices: StoredTensor): Stored {
  const spec = checkedSpec(values.name, values.spec.dtype as ValueType, dims);
  const [count, width = 1] = indices.spec.shape;
  const lengths = indices.spec.shape.length === 2 ? spec.shape : [sizeOf(spec.shape)];
  if (
    indices.spec.dtype !== 'int64' ||
    count !== sizeOf(values.spec.shape) ||
    width !== lengths.length ||
    spec.dtype === 'string'
  )
    throw damaged(`the indices of sparse tensor ${show(values.name)} do not fit its values`);
  const read = (): HostTensor => {
    const [data, given, coordinates] = [
      allocate(spec.dtype, sizeOf(spec.shape)),
      values.read().data,
      indices.read().data,
    ];
    for (let i = 0; i < count; i++) {
      const position = lengths.reduce((before, length, axis) => {
        const at = Number(coordinates[i * width + axis]);
        if (at >= 0 && at < length) return before * length + at;
        throw damaged(`sparse tensor ${show(values.name)} has an index out of range`);
      }, 0);
      data[position] = given[i];
    }
    return { ...spec, data };
  };
  return { spec, read };
}
