// Copies between the host and the card. They pass through pinned memory, so the card moves one piece while the thread
// prepares the next, and an upload does not wait for the work before it.
import { C } from './api.js';
import type { Driver } from './driver.js';
import { resultOf, withKoffi } from './native.js';
import type { Mark, Stream } from './stream.js';

/** Small enough to stay in the processor's cache on its way. */
const SEGMENT_BYTES = 2 << 20;
const SEGMENTS = 4;
const ALIGNMENT = 64;

/** Host memory that the card can reach, under the same address. */
export function allocatePinned(cu: Driver, bytes: number): { address: number; buffer: ArrayBuffer } {
  const address = resultOf(cu.cuMemHostAlloc, bytes, C.CU_MEMHOSTALLOC_DEVICEMAP);
  return { address, buffer: withKoffi((koffi) => koffi.view(BigInt(address), bytes)) };
}

export class Staging {
  uploadedBytes = 0;
  downloadedBytes = 0;
  readonly #cu: Driver;
  readonly #stream: Stream;
  readonly #address: number;
  readonly #bytes: Uint8Array;
  /** For each segment, where in the stream its last copy is done. */
  readonly #marks: (Mark | undefined)[] = [];
  #segment = 0;
  #used = 0;

  constructor(cu: Driver, stream: Stream) {
    const { address, buffer } = allocatePinned(cu, SEGMENTS * SEGMENT_BYTES);
    this.#cu = cu;
    this.#stream = stream;
    this.#address = address;
    this.#bytes = new Uint8Array(buffer);
  }

  upload(to: number, bytes: Uint8Array): void {
    for (let done = 0; done < bytes.length; done += SEGMENT_BYTES) {
      const piece = bytes.subarray(done, done + SEGMENT_BYTES);
      const at = this.#take(piece.length);
      this.#bytes.set(piece, at);
      this.#cu.cuMemcpyHtoDAsync_v2(to + done, this.#address + at, piece.length, this.#stream.handle);
      this.#marks[this.#segment] = piece.length === SEGMENT_BYTES ? this.#stream.record() : this.#stream.next;
      this.#stream.pace(1, 0);
    }
    this.uploadedBytes += bytes.length;
  }

  download(from: number, bytes: Uint8Array): void {
    let finishLast: (() => void) | undefined;
    for (let done = 0; done < bytes.length; done += SEGMENT_BYTES) {
      const length = Math.min(SEGMENT_BYTES, bytes.length - done);
      const at = this.#take(length);
      this.#cu.cuMemcpyDtoHAsync_v2(this.#address + at, from + done, length, this.#stream.handle);
      const mark = (this.#marks[this.#segment] = this.#stream.record());
      finishLast?.();
      finishLast = () => {
        this.#stream.wait(mark);
        bytes.set(this.#bytes.subarray(at, at + length), done);
      };
    }
    finishLast?.();
    this.downloadedBytes += bytes.length;
  }

  close(): void {
    this.#cu.raw.cuMemFreeHost(this.#address);
  }

  /** The offset of room that no copy is using. */
  #take(bytes: number): number {
    if (this.#used + bytes > SEGMENT_BYTES) {
      this.#segment = (this.#segment + 1) % SEGMENTS;
      this.#used = 0;
      const last = this.#marks[this.#segment];
      if (last) this.#stream.wait(last);
    }
    const at = this.#segment * SEGMENT_BYTES + this.#used;
    this.#used += Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
    return at;
  }
}
