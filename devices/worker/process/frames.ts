// Messages as a stream of bytes. A frame is a kind, a length and that many bytes.
import { types } from 'node:util';
import v8 from 'node:v8';
import { decode } from '../codec.js';

const Kind = {
  /** A message as the channel's ring holds it. */
  ENCODED: 0xa1,
  /** A message in V8's format, without the contents of its typed arrays. */
  CLONED: 0xa2,
  /** The contents of one typed array of the next `CLONED` message. Apart, they need no extra copy at either end. */
  ARRAY: 0xa3,
} as const;
const HEADER_BYTES = 8;
const LENGTH_BYTES = 6;
const BATCH_BYTES = 64 << 10;
/** Node limits the length of one write, and of one array of bytes. */
const SLICE_BYTES = 64 << 20;

type ViewClass = new (buffer: ArrayBuffer) => ArrayBufferView;

/** `value` in V8's format, and its typed arrays. It throws for what cannot be cloned into another process. */
function serialize(value: unknown): { readonly bytes: Uint8Array; readonly views: readonly ArrayBufferView[] } {
  const views: ArrayBufferView[] = [];
  // The default serializer hands each typed array to `_writeHostObject`.
  const serializer = Object.assign(new v8.DefaultSerializer(), {
    _writeHostObject(view: object): void {
      if (!ArrayBuffer.isView(view)) throw new Error(`A ${view.constructor.name} could not be cloned.`);
      views.push(view);
      serializer.writeValue((view as Uint8Array)[Symbol.toStringTag]);
    },
  });
  serializer.writeHeader();
  serializer.writeValue(value);
  return { bytes: serializer.releaseBuffer(), views };
}

function deserialize(bytes: Uint8Array, buffers: readonly ArrayBuffer[]): unknown {
  let next = 0;
  const deserializer = Object.assign(new v8.Deserializer(bytes), {
    _readHostObject: (): ArrayBufferView =>
      new (globalThis as unknown as Record<string, ViewClass>)[deserializer.readValue() as string](buffers[next++]),
  });
  deserializer.readHeader();
  return deserializer.readValue();
}

/** Throws unless `value` means the same in another process. A copy of shared memory would not. */
export function checkSendable(value: unknown): void {
  if (serialize(value).views.some(({ buffer }) => types.isSharedArrayBuffer(buffer)))
    throw new Error('Shared memory does not reach another process.');
}

/** Gathers small frames, so that many go in one write. */
export class FrameWriter {
  #batch = Buffer.allocUnsafe(BATCH_BYTES);
  #start = 0;
  #end = 0;

  /** @param write May keep the bytes. */
  constructor(readonly write: (bytes: Uint8Array) => void) {}

  addEncoded(bytes: Uint8Array): void {
    this.#addHeader(Kind.ENCODED, bytes.length);
    this.#copy(bytes);
  }

  /** Large arrays are not copied, so they must not change until they are written. If it throws, it has added nothing. */
  add(message: unknown): void {
    const { bytes, views } = serialize(message);
    for (const view of views) this.#addFrame(Kind.ARRAY, view);
    this.#addFrame(Kind.CLONED, bytes);
  }

  flush(): void {
    if (this.#end > this.#start) this.write(this.#batch.subarray(this.#start, (this.#start = this.#end)));
  }

  #addFrame(kind: number, { buffer, byteOffset, byteLength }: ArrayBufferView): void {
    this.#addHeader(kind, byteLength);
    if (byteLength <= BATCH_BYTES) return this.#copy(new Uint8Array(buffer, byteOffset, byteLength));
    this.flush();
    for (let at = 0; at < byteLength; at += SLICE_BYTES)
      this.write(new Uint8Array(buffer, byteOffset + at, Math.min(SLICE_BYTES, byteLength - at)));
  }

  #addHeader(kind: number, length: number): void {
    this.#makeRoom(HEADER_BYTES);
    this.#batch.writeUInt16LE(kind, this.#end);
    this.#end = this.#batch.writeUIntLE(length, this.#end + 2, LENGTH_BYTES);
  }

  #copy(bytes: Uint8Array): void {
    this.#makeRoom(bytes.length);
    this.#batch.set(bytes, this.#end);
    this.#end += bytes.length;
  }

  #makeRoom(bytes: number): void {
    if (this.#end + bytes <= this.#batch.length) return;
    this.flush();
    this.#batch = Buffer.allocUnsafe(Math.max(bytes, BATCH_BYTES));
    this.#start = this.#end = 0;
  }
}

export class FrameReader<Message> {
  /** The start of a header that the last chunk cut short. */
  #rest: Buffer | undefined;
  /** A frame that is being filled. */
  #frame: { readonly kind: number; readonly buffer: ArrayBuffer; filled: number } | undefined;
  #arrays: ArrayBuffer[] = [];

  /** @param take Also gets the buffers of the message's typed arrays, which nothing else uses. */
  constructor(readonly take: (message: Message, buffers: readonly ArrayBuffer[]) => void) {}

  /** Takes the next bytes of the stream. It throws if they are no frames. */
  push(bytes: Buffer): void {
    const chunk = this.#rest ? Buffer.concat([this.#rest, bytes]) : bytes;
    this.#rest = undefined;
    let at = this.#frame ? this.#fill(chunk, 0) : 0;
    while (at + HEADER_BYTES <= chunk.length) {
      const kind = chunk.readUInt16LE(at);
      if (kind < Kind.ENCODED || kind > Kind.ARRAY) throw new Error('its messages are garbled');
      const length = chunk.readUIntLE(at + 2, LENGTH_BYTES);
      at += HEADER_BYTES;
      if (kind !== Kind.ARRAY && at + length <= chunk.length) {
        this.#deliver(kind, chunk.subarray(at, (at += length)));
      } else {
        this.#frame = { kind, buffer: new ArrayBuffer(length), filled: 0 };
        at = this.#fill(chunk, at);
      }
    }
    if (at < chunk.length) this.#rest = chunk.subarray(at);
  }

  /** Gives the position in `chunk` after what it has taken. */
  #fill(chunk: Buffer, at: number): number {
    const frame = this.#frame!;
    const { kind, buffer } = frame;
    const count = Math.min(chunk.length - at, buffer.byteLength - frame.filled);
    new Uint8Array(buffer, frame.filled, count).set(chunk.subarray(at, at + count));
    if ((frame.filled += count) === buffer.byteLength) {
      this.#frame = undefined;
      if (kind === Kind.ARRAY) this.#arrays.push(buffer);
      else this.#deliver(kind, new Uint8Array(buffer));
    }
    return at + count;
  }

  #deliver(kind: number, bytes: Uint8Array): void {
    if (kind === Kind.ENCODED) return this.take(decode(bytes) as Message, this.#arrays);
    const arrays = this.#arrays.splice(0);
    this.take(deserialize(bytes, arrays) as Message, arrays);
  }
}
