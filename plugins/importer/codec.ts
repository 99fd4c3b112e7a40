// The messages of a model's file. Each is decoded only once it is known to fit in the heap, since a few bytes can take hundreds.
import type * as Protobuf from 'protobufjs';
import { asBuffer, loadProtobuf, parseSchema } from '../../formats/protobuf/index.js';
import { StatusError, statusOf, type TensorData } from '../../sdk/index.js';
import { checkHeap } from './heap.js';

/** Fields and list items in one node, or in a graph or function apart from its nodes. */
const MAX_ITEMS = 2 ** 22;
const MAX_DEPTH = 100;

/** Heap bytes for each, with what joining the nodes and reading their attributes adds. Measured on Node 20, rounded up. */
const BYTES = { node: 720, input: 200, entry: 120, message: 100, view: 150, string: 40, character: 3, number: 64 };

/** Messages that become nodes. */
const NODE = /^(NodeDef|NodeProto)$/;

export class Codec {
  #loaded: { readonly protobuf: typeof Protobuf; readonly root: Protobuf.Root } | undefined;

  /**
   * @param schema Messages in proto3 text. One that is declared as `bytes` stays a view of the file.
   * @param format As in "it is not a GraphDef".
   */
  constructor(
    readonly schema: string,
    readonly format: string,
    readonly remedy: string,
  ) {}

  /** Call this before the other members. @param user The function to name if protobufjs does not load. */
  load(user: string): void {
    if (this.#loaded) return;
    const protobuf = loadProtobuf(user);
    this.#loaded = { protobuf, root: parseSchema(protobuf, this.schema) };
  }

  /** @internal */
  readerOf(bytes: Uint8Array): Protobuf.Reader {
    return this.#loaded!.protobuf.Reader.create(asBuffer(bytes));
  }

  /** @param what Names the message if it is too large. */
  decode<Message>(name: string, what: string, bytes: Uint8Array): Message {
    const type = this.#loaded!.root.lookupType(name);
    return this.orDamaged(() => {
      checkHeap(what, new Estimate(this.readerOf(bytes)).ofMessage(type, bytes.length, 0));
      return type.decode(Object.assign(this.readerOf(bytes), { discardUnknown: true })) as Message;
    });
  }

  encode(name: string, message: object): Uint8Array {
    return this.#loaded!.root.lookupType(name).encode(message).finish();
  }

  /** Runs `read`, in which any error but ours says that the bytes are malformed. */
  orDamaged<T>(read: () => T): T {
    try {
      return read();
    } catch (cause) {
      const { code, message } = statusOf(cause);
      if (code !== 'UNKNOWN') throw cause;
      throw new StatusError('DATA_LOSS', `it is damaged, or not ${this.format} (${message}). ${this.remedy}`, {
        cause,
      });
    }
  }

  /** How many values a repeated field of a message has. */
  countList(message: Uint8Array, list: List): number {
    let count = 0;
    this.#eachRun(message, list, (reader, end) => (count += end < 0 ? 1 : countPacked(reader, end, list.width)));
    return count;
  }

  /** Reads those values straight into `data`, so that they never reach the heap, and gives their number. */
  copyList(message: Uint8Array, list: List, data: TensorData): number {
    let count = 0;
    this.#eachRun(message, list, (reader, end) => {
      if (end < 0) data[count++] = list.read(reader) as never;
      while (reader.pos < end) data[count++] = list.read(reader) as never;
      if (end >= 0 && reader.pos > end) throw new Error('a list of values ends in mid-number');
    });
    return count;
  }

  /** Calls `visit` at each field of the list: with the end of a packed run of values, or with -1 at a lone value. */
  #eachRun(
    message: Uint8Array,
    { field, wireType }: List,
    visit: (reader: Protobuf.Reader, end: number) => void,
  ): void {
    const reader = this.readerOf(message);
    this.orDamaged(() => {
      while (reader.pos < reader.len) {
        const tag = reader.uint32();
        const start = reader.pos;
        if (tag === ((field << 3) | wireType)) visit(reader, -1);
        else if (tag === ((field << 3) | WIRE.delimited)) visit(reader, endOfField(reader, reader.len));
        reader.pos = start;
        reader.skipType(tag & 7);
      }
    });
  }
}

export const WIRE = { varint: 0, fixed64: 1, delimited: 2, fixed32: 5 } as const;

/** A repeated field that holds a tensor's values. */
export interface List {
  readonly field: number;
  /** That of one value. Numbers may also be packed, many to a field. */
  readonly wireType: number;
  /** Undefined for varints. */
  readonly width?: number;
  readonly read: (reader: ValueReader) => unknown;
}

/** The part of protobufjs's reader that reads one value. The package's types must not need that peer. */
interface ValueReader extends Record<'float' | 'double' | 'int32', () => number> {
  int64(): number | { readonly low: number; readonly high: number };
  bool(): boolean;
  bytes(): Uint8Array;
}

/** Reads the length of a field, and gives the position of its end. */
function endOfField(reader: Protobuf.Reader, limit: number): number {
  const end = reader.uint32() + reader.pos;
  if (end > limit) throw new Error(`the field at byte ${reader.pos} runs past the end of its message`);
  return end;
}

/** How many numbers lie from the reader's position to `end`. @param width Undefined for varints. */
function countPacked({ buf, pos }: Protobuf.Reader, end: number, width: number | undefined): number {
  if (width) return Math.ceil((end - pos) / width);
  let count = 0;
  for (let at = pos; at < end; at++) if (buf[at] < 128) count++;
  return count;
}

/** One walk over a message's bytes that builds nothing, and adds up the heap that decoding it would take. */
class Estimate {
  #items = 0;

  constructor(readonly reader: Protobuf.Reader) {}

  ofMessage(type: Protobuf.Type, end: number, depth: number): number {
    if (depth > MAX_DEPTH) throw new Error(`its messages nest over ${MAX_DEPTH} deep`);
    const isNode = NODE.test(type.name);
    const outer = this.#items;
    if (isNode) this.#items = 0;
    // A function's arguments become nodes.
    let bytes = isNode || type.name === 'ArgDef' ? BYTES.node : BYTES.message;
    while (this.reader.pos < end) {
      const tag = this.reader.uint32();
      // A file of zeros, as a download leaves that never began, would otherwise be read to its end.
      if (tag >>> 3 === 0) throw new Error('a field has the number 0');
      bytes += this.#ofField(type.fieldsById[tag >>> 3], tag & 7, end, depth);
    }
    if (isNode) this.#items = outer;
    return bytes;
  }

  #ofField(field: Protobuf.Field | undefined, wireType: number, limit: number, depth: number): number {
    const { reader } = this;
    if (field) this.#count(1);
    if (!field || wireType !== 2) {
      reader.skipType(wireType);
      return field ? BYTES.number : 0;
    }
    const end = endOfField(reader, limit);
    const bytes = field.map ? this.#ofEntry(field, end, depth) : this.#ofValue(field, end, depth);
    reader.pos = end;
    return bytes;
  }

  #ofEntry(field: Protobuf.Field, end: number, depth: number): number {
    const { reader } = this;
    let bytes = BYTES.entry;
    while (reader.pos < end) {
      const tag = reader.uint32();
      if ((tag & 7) !== 2) reader.skipType(tag & 7);
      else {
        const stop = endOfField(reader, end);
        bytes += tag >>> 3 === 2 ? this.#ofValue(field, stop, depth) : BYTES.character * (stop - reader.pos);
        reader.pos = stop;
      }
    }
    return bytes;
  }

  #ofValue({ name, type, resolvedType }: Protobuf.Field, end: number, depth: number): number {
    if (resolvedType) return this.ofMessage(resolvedType as Protobuf.Type, end, depth + 1);
    const text = BYTES.character * (end - this.reader.pos);
    if (type === 'string') return (name === 'input' || name === 'output' ? BYTES.input : BYTES.string) + text;
    if (type === 'bytes') return name === 's' ? BYTES.view + text : BYTES.view + BYTES.node;
    const count = countPacked(this.reader, end, type === 'float' ? 4 : undefined);
    this.#count(count);
    return count * BYTES.number;
  }

  #count(items: number): void {
    if ((this.#items += items) <= MAX_ITEMS) return;
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `it has over ${MAX_ITEMS} fields and list items in one node, function or library, the limit. ` +
        'Put long lists in constants, or split the model.',
    );
  }
}
