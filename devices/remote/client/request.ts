// Writes an EnqueueRequest. Ops and releases come by the ten thousand, so their few varying fields are written here.
// Measured on Node 20 and an AMD EPYC, a request of 1,024 additions and as many releases takes 0.39 ms of CPU time this
// way. protobufjs 8.8 takes 1.6 ms, or 1.1 ms with the names and attributes encoded beforehand. The server is idle
// meanwhile, and with protobufjs the benchmark's row `remote` costs the client 40 to 48 ms of CPU time, against 34 ms.
import * as wire from '../../../formats/tensorflow/index.js';
import type { HostTensor } from '../../../sdk/index.js';
import { codecOf } from '../schema.js';
import type { Value } from './queue-item.js';

/** A field's number and wire type, as one byte. */
const Tag = {
  QUEUE: 0x1a,
  DECREF: 0x0a,
  OPERATION: 0x12,
  ID: 0x08,
  INPUT: 0x52,
  HANDLE: 0x0a,
  OUTPUT: 0x10,
  DTYPE: 0x28,
};
/** An op with this id sends its outputs back, and the server keeps nothing. */
export const FETCH = -1;
const FETCH_ID = Uint8Array.of(...Array<number>(9).fill(0xff), 0x01);
const PART_BYTES = 16 << 10;

/** An operation's name, attributes and device. */
export function encodeHead(name: string, attrs: wire.AttrMap, device: string): Uint8Array {
  return codecOf('Operation').encode({ name, attrs, device });
}

/** An input that travels with its operation. */
export function encodeInline(tensor: HostTensor): Uint8Array {
  return codecOf('Operation').encode({ op_inputs: [{ tensor: wire.encodeTensor(tensor) }] });
}

/** The part of a handle that says where its tensor is. */
export function encodePlace(device: string): Uint8Array {
  return codecOf('RemoteTensorHandle').encode({ device, op_device: device });
}

function varintSize(value: number): number {
  return value < 0x80 ? 1 : value < 0x4000 ? 2 : value < 0x200000 ? 3 : value < 0x10000000 ? 4 : 5;
}

/** Of a field with a one-byte tag, whose content takes `size` bytes. */
function fieldSize(size: number): number {
  return 1 + varintSize(size) + size;
}

function idsSize({ origin, index }: Value): number {
  return 2 + varintSize(origin!.id) + varintSize(index);
}

function handleSize(value: Value): number {
  return idsSize(value) + value.queue.place.length + 2;
}

export class RequestWriter {
  readonly #parts: Uint8Array[];
  #buffer = Buffer.allocUnsafe(1024);
  #at = 0;

  constructor(context: wire.Int64) {
    this.#parts = [codecOf('EnqueueRequest').encode({ context_id: context })];
  }

  operation(id: number, head: Uint8Array, inputs: readonly (Value | Uint8Array)[]): void {
    let size = 1 + (id === FETCH ? FETCH_ID.length : varintSize(id)) + head.length;
    for (const input of inputs)
      size += input instanceof Uint8Array ? input.length : fieldSize(fieldSize(handleSize(input)));
    this.#open(Tag.OPERATION, size);
    this.#buffer[this.#at++] = Tag.ID;
    if (id === FETCH) this.#bytes(FETCH_ID);
    else this.#varint(id);
    this.#bytes(head);
    for (const input of inputs) {
      if (input instanceof Uint8Array) this.#bytes(input);
      else this.#handle(input);
    }
  }

  release(value: Value): void {
    this.#open(Tag.DECREF, idsSize(value));
    this.#ids(value);
  }

  /** Any other QueueItem. */
  item(item: object): void {
    this.#flush();
    this.#parts.push(codecOf('EnqueueRequest').encode({ queue: [item] }));
  }

  finish(): Buffer {
    return Buffer.concat([...this.#parts, this.#buffer.subarray(0, this.#at)]);
  }

  #flush(): void {
    if (this.#at > 0) this.#parts.push(this.#buffer.subarray(0, this.#at));
    this.#buffer = this.#buffer.subarray(this.#at);
    this.#at = 0;
  }

  #open(tag: number, size: number): void {
    const total = fieldSize(fieldSize(size));
    if (this.#at + total > this.#buffer.length) {
      this.#flush();
      this.#buffer = Buffer.allocUnsafe(total + PART_BYTES);
    }
    this.#field(Tag.QUEUE, fieldSize(size));
    this.#field(tag, size);
  }

  #handle(value: Value): void {
    const size = handleSize(value);
    this.#field(Tag.INPUT, fieldSize(size));
    this.#field(Tag.HANDLE, size);
    this.#ids(value);
    this.#bytes(value.queue.place);
    this.#field(Tag.DTYPE, wire.encodeType(value.dtype));
  }

  #ids({ origin, index }: Value): void {
    this.#field(Tag.ID, origin!.id);
    this.#field(Tag.OUTPUT, index);
  }

  #field(tag: number, value: number): void {
    this.#buffer[this.#at++] = tag;
    this.#varint(value);
  }

  #varint(value: number): void {
    for (; value >= 0x80; value >>>= 7) this.#buffer[this.#at++] = value | 0x80;
    this.#buffer[this.#at++] = value;
  }

  #bytes(bytes: Uint8Array): void {
    this.#buffer.set(bytes, this.#at);
    this.#at += bytes.length;
  }
}
