// Allocation inside a device's memory. Only the dispatching thread does it, as it queues each op.
import { StatusError } from '../../sdk/index.js';
import { MAX_PAGES, PAGE_BYTES } from './machine.js';

export interface Block {
  readonly address: number;
  size: number;
  /** The last queued command that touches it. Later commands may reuse it at once, but this thread may not. */
  lastUse: number;
}

const ALIGNMENT = 16;
/** Kernels may read this far past a tensor. */
const SLACK = 64;
const BINS = 112;
/** How many blocks of a bin are tried before the next bin. */
const PROBES_PER_BIN = 8;
/** A block that is a little too large is given whole, so that it comes back whole. This bounds what that wastes. */
const MAX_SPARE = 1 << 20;

/** Exact sizes up to 112 bytes, then four bins for each doubling. */
function binOf(size: number): number {
  const units = size / ALIGNMENT;
  if (units < 8) return units;
  const shift = 29 - Math.clz32(units);
  return shift * 4 + (units >>> shift);
}

/** Freed blocks are kept in bins by size, since programs repeat their sizes, and are merged only when none fits. */
export class Heap {
  /** The end of what has been handed out. */
  top: number;
  /** The most that `usedBytes` has been. */
  peakBytes = 0;
  readonly #bins = Array.from({ length: BINS }, (): Block[] => []);
  #memory: WebAssembly.Memory | undefined;
  #capacity: number;
  #freeCount = 0;
  #freeBytes = 0;
  #freedSinceMerge = 0;

  constructor(
    memory: WebAssembly.Memory,
    readonly start: number,
    readonly limit: number,
  ) {
    this.top = start;
    this.#memory = memory;
    this.#capacity = memory.buffer.byteLength;
  }

  get maxBytes(): number {
    return Math.min(this.limit, MAX_PAGES * PAGE_BYTES - SLACK - this.start);
  }

  get usedBytes(): number {
    return this.top - this.start - this.#freeBytes;
  }

  /**
   * @param done The last command known to be done.
   * @param isWrittenNow The block is to be written at once, rather than by a command queued after all others.
   */
  allocate(bytes: number, done: number, isWrittenNow: boolean): Block {
    const block = this.#find(bytes, done, isWrittenNow);
    this.peakBytes = Math.max(this.peakBytes, this.usedBytes);
    return block;
  }

  #find(bytes: number, done: number, isWrittenNow: boolean): Block {
    const size = Math.max(ALIGNMENT, Math.ceil(bytes / ALIGNMENT) * ALIGNMENT);
    const usableUpTo = isWrittenNow ? done : Infinity;
    const end = this.start + this.maxBytes;
    let block = size <= end ? this.#take(size, usableUpTo, PROBES_PER_BIN) : undefined;
    if (block) return block;
    const lastResort = this.top + size > end;
    // Merging sorts all free blocks. That cost is amortised over the frees since the last merge, or over a large tensor.
    const due =
      this.#freedSinceMerge > 0 && (this.#freedSinceMerge * 8 >= this.#freeCount || size >= this.#freeCount * 256);
    if (size <= end && (lastResort || (due && this.#freeBytes * 2 >= size))) {
      this.#merge(done, usableUpTo);
      block = this.#take(size, usableUpTo, Infinity);
    }
    if (block) return block;
    if (this.top + size > end)
      throw new StatusError('RESOURCE_EXHAUSTED', `no room for ${bytes} bytes in its ${end - this.start}.`);
    this.#growTo(this.top + size + SLACK);
    this.top += size;
    return { address: this.top - size, size, lastUse: 0 };
  }

  free(block: Block): void {
    this.#freedSinceMerge++;
    this.#put(block);
  }

  /** Lets go of the memory. Blocks may still be freed. */
  close(): void {
    this.#memory = undefined;
  }

  #put(block: Block): void {
    this.#bins[binOf(block.size)].push(block);
    this.#freeCount++;
    this.#freeBytes += block.size;
  }

  #take(size: number, usableUpTo: number, maxProbes: number): Block | undefined {
    for (let bin = binOf(size); bin < BINS && this.#freeCount > 0; bin++) {
      const blocks = this.#bins[bin];
      for (let probe = 0; probe < blocks.length && probe < maxProbes; probe++) {
        // The newest are warm in the cache, but if those are still in use, the oldest are likeliest to be free.
        const i = probe % 2 === 0 ? blocks.length - 1 - probe / 2 : (probe - 1) / 2;
        const block = blocks[i];
        if (block.size < size || block.lastUse > usableUpTo) continue;
        const last = blocks.pop()!;
        if (last !== block) blocks[i] = last;
        this.#freeCount--;
        this.#freeBytes -= block.size;
        if (block.size - size > Math.min(size / 8, MAX_SPARE)) {
          this.#put({ address: block.address + size, size: block.size - size, lastUse: block.lastUse });
          block.size = size;
        }
        return block;
      }
    }
    return undefined;
  }

  #merge(done: number, usableUpTo: number): void {
    const merged: Block[] = [];
    for (const block of this.#bins.flatMap((blocks) => blocks.splice(0)).sort((a, b) => a.address - b.address)) {
      const last = merged.at(-1);
      if (
        last &&
        last.address + last.size === block.address &&
        last.lastUse > usableUpTo === block.lastUse > usableUpTo
      ) {
        last.size += block.size;
        last.lastUse = Math.max(last.lastUse, block.lastUse);
      } else merged.push(block);
    }
    const last = merged.at(-1);
    if (last && last.address + last.size === this.top && last.lastUse <= done) this.top = merged.pop()!.address;
    this.#freeCount = this.#freeBytes = this.#freedSinceMerge = 0;
    for (const block of merged) this.#put(block);
  }

  #growTo(end: number): void {
    if (end <= this.#capacity) return;
    // Pages cost nothing until they are touched, while each growth interrupts every thread.
    const pages = Math.min(MAX_PAGES, Math.ceil(Math.max(end, this.#capacity * 2) / PAGE_BYTES));
    try {
      this.#memory!.grow(pages - this.#capacity / PAGE_BYTES);
    } catch (cause) {
      throw new StatusError(
        'RESOURCE_EXHAUSTED',
        `the system would not grow its memory to ${pages * PAGE_BYTES} bytes.`,
        { cause },
      );
    }
    this.#capacity = pages * PAGE_BYTES;
  }
}
