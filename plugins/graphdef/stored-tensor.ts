// A TensorProto that stays in its file's bytes. Listed values go straight into a typed array, and never onto the heap.
import type * as Protobuf from 'protobufjs';
import {
  decodeText,
  decodeType,
  fromInt64,
  specOfTensor,
  tensorFrom,
  type AttrValue,
  type TensorProto,
  type TensorShapeProto,
} from '../../formats/tensorflow/index.js';
import { sizeOf, type HostTensor, type TensorData, type TensorSpec, type ValueType } from '../../sdk/index.js';
import { countPacked, decodeMessage, endOfField, orDamaged, readerOf } from './decode.js';
import { checkHeap } from './heap.js';

interface List {
  /** Its number in TensorProto. */
  readonly field: number;
  /** That of one value. Numbers may also be packed, many to a field. */
  readonly wireType: number;
  /** Undefined for varints. */
  readonly width?: number;
  readonly read: (reader: Protobuf.Reader) => unknown;
}

const [VARINT, FIXED64, DELIMITED, FIXED32] = [0, 1, 2, 5];
const [DTYPE, SHAPE, CONTENT] = [(1 << 3) | VARINT, (2 << 3) | DELIMITED, (4 << 3) | DELIMITED];

const INTS: List = { field: 7, wireType: VARINT, read: (reader) => reader.int32() };
const HALVES: List = { ...INTS, field: 13 };
const LISTS: Readonly<Record<ValueType, List>> = {
  float32: { field: 5, wireType: FIXED32, width: 4, read: (reader) => reader.float() },
  float64: { field: 6, wireType: FIXED64, width: 8, read: (reader) => reader.double() },
  int32: INTS,
  uint8: INTS,
  int8: INTS,
  float16: HALVES,
  bfloat16: HALVES,
  string: { field: 8, wireType: DELIMITED, read: (reader) => decodeText(reader.bytes()) },
  int64: { field: 10, wireType: VARINT, read: (reader) => fromInt64(reader.int64()) },
  bool: { field: 11, wireType: VARINT, read: (reader) => Number(reader.bool()) },
};

/** Heap bytes for a string's place in the arrays that it passes through, for its header, and for each of its bytes. */
const STRING_BYTES = { place: 40, header: 32, character: 2 };

export class StoredTensor {
  readonly spec: TensorSpec;
  readonly #bytes: Uint8Array;
  readonly #content: Uint8Array | undefined;
  #listed = 0;

  /** @param attr As `decodeMessage` gives it, with the bytes of a message for its `tensor`. */
  constructor(attr: AttrValue) {
    this.#bytes = attr.tensor as Uint8Array;
    const head = orDamaged(() => readHead(this.#bytes));
    const dtype = decodeType(head.dtype);
    this.#content = head.tensor_content;
    if (dtype !== 'resource') {
      const list = LISTS[dtype];
      this.#eachRun(list, (reader, end) => (this.#listed += end < 0 ? 1 : countPacked(reader, end, list.width)));
    }
    this.spec = specOfTensor(head, this.#listed);
  }

  /** The data is a view of the file where that is aligned for it. */
  read(): HostTensor {
    const { dtype, shape } = this.spec;
    if (dtype === 'string') {
      const { place, header, character } = STRING_BYTES;
      const made = this.#content?.length ? sizeOf(shape) : this.#listed;
      checkHeap('its strings', sizeOf(shape) * place + made * header + this.#bytes.length * character);
    }
    return tensorFrom(this.spec, this.#content, (data) => this.#copyList(data));
  }

  #copyList(data: TensorData): number {
    const list = LISTS[this.spec.dtype as ValueType];
    let count = 0;
    this.#eachRun(list, (reader, end) => {
      if (end < 0) data[count++] = list.read(reader) as never;
      while (reader.pos < end) data[count++] = list.read(reader) as never;
      if (end >= 0 && reader.pos > end) throw new Error('a list of values ends in mid-number');
    });
    return count;
  }

  /** Calls `visit` at each field of the list: with the end of a packed run of values, or with -1 at a lone value. */
  #eachRun({ field, wireType }: List, visit: (reader: Protobuf.Reader, end: number) => void): void {
    const reader = readerOf(this.#bytes);
    orDamaged(() => {
      while (reader.pos < reader.len) {
        const tag = reader.uint32();
        const start = reader.pos;
        if (tag === ((field << 3) | wireType)) visit(reader, -1);
        else if (tag === ((field << 3) | DELIMITED)) visit(reader, endOfField(reader, reader.len));
        reader.pos = start;
        reader.skipType(tag & 7);
      }
    });
  }
}

/** All but the lists. */
function readHead(bytes: Uint8Array): TensorProto {
  const reader = readerOf(bytes);
  let [dtype, shape, content]: [number?, Uint8Array?, Uint8Array?] = [];
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    if (tag === DTYPE) dtype = reader.int32();
    else if (tag === CONTENT) content = reader.bytes();
    else if (tag !== SHAPE) reader.skipType(tag & 7);
    else if (!shape) shape = reader.bytes();
    else throw new Error('a tensor has two shapes');
  }
  const tensor_shape = shape && decodeMessage<TensorShapeProto>('TensorShapeProto', 'its shape', shape);
  return { dtype, tensor_shape, tensor_content: content };
}
