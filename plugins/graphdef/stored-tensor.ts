// A TensorProto that stays in its file's bytes. Listed values go straight into a typed array, and never onto the heap.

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
import { sizeOf, type HostTensor, type TensorSpec, type ValueType } from '../../sdk/index.js';
import { checkHeap, WIRE, type List } from '../importer/index.js';
import { codec } from './codec.js';

const { varint: VARINT, fixed64: FIXED64, delimited: DELIMITED, fixed32: FIXED32 } = WIRE;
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
  readonly #listed: number;

  /** @param attr As the codec gives it, with the bytes of a message for its `tensor`. */
  constructor(attr: AttrValue) {
    this.#bytes = attr.tensor as Uint8Array;
    const head = codec.orDamaged(() => readHead(this.#bytes));
    const dtype = decodeType(head.dtype);
    this.#content = head.tensor_content;
    this.#listed = dtype === 'resource' ? 0 : codec.countList(this.#bytes, LISTS[dtype]);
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
    return tensorFrom(this.spec, this.#content, (data) => codec.copyList(this.#bytes, LISTS[dtype as ValueType], data));
  }
}

/** All but the lists. */
function readHead(bytes: Uint8Array): TensorProto {
  const reader = codec.readerOf(bytes);
  let [dtype, shape, content]: [number?, Uint8Array?, Uint8Array?] = [];
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    if (tag === DTYPE) dtype = reader.int32();
    else if (tag === CONTENT) content = reader.bytes();
    else if (tag !== SHAPE) reader.skipType(tag & 7);
    else if (!shape) shape = reader.bytes();
    else throw new Error('a tensor has two shapes');
  }
  const tensor_shape = shape && codec.decode<TensorShapeProto>('TensorShapeProto', 'its shape', shape);
  return { dtype, tensor_shape, tensor_content: content };
}
