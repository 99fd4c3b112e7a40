// Commands in shared memory, from one writer to one reader. Each is a ticket, a length and that many bytes.
import { Slot } from './signals.js';

const RING_BYTES = 1 << 20;
const HEADER_BYTES = 8;
/** Written in place of a length, it tells the reader to wrap around to the start. */
const WRAP = -1;

export class Ring {
  readonly #bytes: Uint8Array;
  readonly #words: Int32Array;

  constructor(
    readonly signals: Int32Array,
    readonly buffer = new SharedArrayBuffer(RING_BYTES),
  ) {
    this.#bytes = new Uint8Array(buffer);
    this.#words = new Int32Array(buffer);
  }

  /** False if there is no room. */
  write(ticket: number, message: Uint8Array): boolean {
    const size = sizeWithHeader(message.length);
    const written = this.signals[Slot.WRITTEN];
    let offset = written & (RING_BYTES - 1);
    const skipped = offset + size > RING_BYTES ? RING_BYTES - offset : 0;
    if (((written - Atomics.load(this.signals, Slot.READ)) | 0) + skipped + size > RING_BYTES) return false;
    if (skipped > 0) {
      this.#words[offset / 4 + 1] = WRAP;
      offset = 0;
    }
    this.#words[offset / 4] = ticket;
    this.#words[offset / 4 + 1] = message.length;
    this.#bytes.set(message, offset + HEADER_BYTES);
    Atomics.store(this.signals, Slot.WRITTEN, written + skipped + size);
    return true;
  }

  /** What `decode` makes of the message for `ticket`, or undefined if that was sent by the port. */
  read<T>(ticket: number, decode: (message: Uint8Array) => T): T | undefined {
    let read = this.signals[Slot.READ];
    if (read === Atomics.load(this.signals, Slot.WRITTEN)) return undefined;
    let offset = read & (RING_BYTES - 1);
    if (this.#words[offset / 4 + 1] === WRAP) {
      read += RING_BYTES - offset;
      offset = 0;
    }
    if (this.#words[offset / 4] !== (ticket | 0)) return undefined;
    const length = this.#words[offset / 4 + 1];
    const decoded = decode(this.#bytes.subarray(offset + HEADER_BYTES, offset + HEADER_BYTES + length));
    Atomics.store(this.signals, Slot.READ, read + sizeWithHeader(length));
    return decoded;
  }
}

function sizeWithHeader(length: number): number {
  return HEADER_BYTES + ((length + 7) & ~7);
}
