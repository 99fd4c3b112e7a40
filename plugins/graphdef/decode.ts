// Decodes the parts of a GraphDef, each only once it is known to fit in the heap. Decoded, a few bytes can take hundreds.
import type * as Protobuf from 'protobufjs';
import { asBuffer, CORE, loadProtobuf, parseSchema } from '../../formats/tensorflow/index.js';
import { StatusError, statusOf } from '../../sdk/index.js';
import { checkHeap } from './heap.js';

/** Tensors and functions stay as views of the file until they are needed, since they can be most of it. */
const SCHEMA = `
${CORE.replace('TensorProto tensor = 8', 'bytes tensor = 8').replace('repeated FunctionDef', 'repeated bytes')}
message FunctionName {
  message Signature { string name = 1; }
  Signature signature = 1;
}`;

/** Fields and list items in one node, or in a graph or function apart from its nodes. */
const MAX_ITEMS = 2 ** 22;
const MAX_DEPTH = 100;

/** Heap bytes for each, with what joining the nodes and reading their attributes adds. Measured on Node 20, rounded up. */
const BYTES = { node: 720, input: 200, entry: 120, message: 100, view: 150, string: 40, character: 3, number: 64 };

let loaded: { readonly protobuf: typeof Protobuf; readonly root: Protobuf.Root } | undefined;

/** Call this before the other functions here. @param user The function to name if protobufjs does not load. */
export function loadDecoder(user: string): void {
  if (loaded) return;
  const protobuf = loadProtobuf(user);
  loaded = { protobuf, root: parseSchema(protobuf, SCHEMA) };
}

export function readerOf(bytes: Uint8Array): Protobuf.Reader {
  return loaded!.protobuf.Reader.create(asBuffer(bytes));
}

/** @param what Names the message if it is too large. */
export function decodeMessage<Message>(name: string, what: string, bytes: Uint8Array): Message {
  const type = loaded!.root.lookupType(name);
  return orDamaged(() => {
    checkHeap(what, new Estimate(readerOf(bytes)).ofMessage(type, bytes.length, 0));
    return type.decode(Object.assign(readerOf(bytes), { discardUnknown: true })) as Message;
  });
}

/** Runs `read`, in which any error but ours says that the bytes are malformed. */
export function orDamaged<T>(read: () => T): T {
  try {
    return read();
  } catch (cause) {
    const { code, message } = statusOf(cause);
    if (code !== 'UNKNOWN') throw cause;
    const text = `it is damaged, or not a GraphDef (${message}). Use another copy, or freeze the model again.`;
    throw new StatusError('DATA_LOSS', text, { cause });
  }
}

/** Reads the length of a field, and gives the position of its end. */
export function endOfField(reader: Protobuf.Reader, limit: number): number {
  const end = reader.uint32() + reader.pos;
  if (end > limit) throw new Error(`the field at byte ${reader.pos} runs past the end of its message`);
  return end;
}

/** How many numbers lie from the reader's position to `end`. @param width Undefined for varints. */
export function countPacked({ buf, pos }: Protobuf.Reader, end: number, width: number | undefined): number {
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
    const isNode = type.name === 'NodeDef';
    const outer = this.#items;
    if (isNode) this.#items = 0;
    // A function's arguments become nodes.
    let bytes = isNode || type.name === 'ArgDef' ? BYTES.node : BYTES.message;
    while (this.reader.pos < end) {
      const tag = this.reader.uint32();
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
    if (type === 'string') return (name === 'input' ? BYTES.input : BYTES.string) + text;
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
