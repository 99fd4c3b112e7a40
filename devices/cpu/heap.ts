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
/** Blocks of the smallest size have the first page to themselves, so that a scalar does not split the room for a large tensor. */
const SCALAR_BYTES = PAGE_BYTES;

/** Exact sizes up to 112 bytes, then four bins for each doubling. */
function binOf(size: number): number {
  const units = size / ALIGNMENT;
  if (units < 8) return units;
  const shift = 29 - Math.clz32(units);
  return shift * 4 + (units >>> shift);
}

/** The most that a heap which begins at `start` can hold. */
export function capacityOf(start: number, limit: number): number {
  return Math.min(limit, MAX_PAGES * PAGE_BYTES - SLACK - SCALAR_BYTES - start);
}

/** Freed blocks are kept in bins by size, since programs repeat their sizes, and are merged only when none fits. */
export class Heap {
  /** The end of what has been handed out. */
  top: number;
  /** The most that `usedBytes` has been. */
  peakBytes = 0;
  readonly #bins = Array.from({ length: BINS }, (): Block[] => []);
  /** Free blocks of the first page, the longest free first. */
  readonly #scalars: Block[] = [];
  #scalarsMade = 0;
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
    this.top = start + SCALAR_BYTES;
    this.#memory = memory;
    this.#capacity = memory.buffer.byteLength;
  }

  get maxBytes(): number {
    return capacityOf(this.start, this.limit);
  }

  get usedBytes(): number {
    return this.reservedBytes - this.#freeBytes - this.#scalars.length * ALIGNMENT;
  }

  get reservedBytes(): number {
    return this.top - this.start - SCALAR_BYTES + this.#scalarsMade * ALIGNMENT;
  }

  /**
   * @param done The last command known to be done.
   * @param isWrittenNow The block is to be written at once, rather than by a command queued after all others.
   */
  allocate(bytes: number, done: number, isWrittenNow: boolean): Block {
    const size = Math.max(ALIGNMENT, Math.ceil(bytes / ALIGNMENT) * ALIGNMENT);
    const usableUpTo = isWrittenNow ? done : Infinity;
    const room = this.maxBytes - this.usedBytes;
    const block =
      size > room
        ? undefined
        : (size === ALIGNMENT && this.#takeScalar(usableUpTo)) || this.#find(size, done, usableUpTo);
    if (!block) {
      const why = size > room ? '' : ` ${room} are free, but not in one piece.`;
      throw new StatusError('RESOURCE_EXHAUSTED', `no room for ${bytes} bytes in its ${this.maxBytes}.${why}`);
    }
    this.peakBytes = Math.max(this.peakBytes, this.usedBytes);
    return block;
  }

  #takeScalar(usableUpTo: number): Block | undefined {
    const free = this.#scalars;
    if (free.length > 0 && free[free.length - 1].lastUse <= usableUpTo) return free.pop();
    if (free.length > 0 && free[0].lastUse <= usableUpTo) return free.shift();
    if (this.#scalarsMade * ALIGNMENT === SCALAR_BYTES) return undefined;
    return { address: this.start + this.#scalarsMade++ * ALIGNMENT, size: ALIGNMENT, lastUse: 0 };
  }

  #find(size: number, done: number, usableUpTo: number): Block | undefined {
    const end = this.start + SCALAR_BYTES + this.maxBytes;
    let block = this.#take(size, usableUpTo, PROBES_PER_BIN);
    if (block) return block;
    const lastResort = this.top + size > end;
    // Merging sorts all free blocks. That cost is amortised over the frees since the last merge, or over a large tensor.
    const due =
      this.#freedSinceMerge > 0 && (this.#freedSinceMerge * 8 >= this.#freeCount || size >= this.#freeCount * 256);
    if (lastResort || (due && this.#freeBytes * 2 >= size)) {
      this.#merge(done, usableUpTo);
      block = this.#take(size, usableUpTo, Infinity);
    }
    if (block || this.top + size > end) return block;
    this.#growTo(this.top + size + SLACK);
    this.top += size;
    return { address: this.top - size, size, lastUse: 0 };
  }

  free(block: Block): void {
    if (block.address < this.start + SCALAR_BYTES) return void this.#scalars.push(block);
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
        if (block.size - size > Math.min(size / 8, MAX_SPARE) || this.usedBytes > this.maxBytes) {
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
