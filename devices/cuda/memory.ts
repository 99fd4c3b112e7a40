// The card's memory, as one device uses it.
import { BufferPool } from '../../kit/index.js';
import { statusOf } from '../../sdk/index.js';
import type { Driver } from './driver.js';
import { resultOf } from './native.js';
import type { Stream } from './stream.js';

export interface Block {
  readonly address: number;
  readonly bytes: number;
}

export class Memory {
  readonly pool: BufferPool<Block>;
  readonly #cu: Driver;
  readonly #all = new Set<Block>();
  /** Holds the intermediate values of whichever graph runs. It stays in place between runs, for their replays. */
  #scratch: Block | undefined;

  constructor(cu: Driver, stream: Stream, limit: number) {
    this.#cu = cu;
    const destroy = (block: Block): void => {
      stream.finish();
      this.#all.delete(block);
      cu.cuMemFree_v2(block.address);
    };
    this.pool = new BufferPool({ maxBytes: Infinity, limit, destroy });
  }

  get scratchBytes(): number {
    return this.#scratch?.bytes ?? 0;
  }

  allocate(bytes: number): Block {
    const idle = this.pool.reuse(bytes);
    if (idle) return idle;
    try {
      return this.#make(bytes);
    } catch (error) {
      if (!isOutOfMemory(error)) throw error;
      this.freeIdle();
      return this.#make(bytes);
    }
  }

  free(block: Block): void {
    this.pool.free(block);
  }

  /** The address of at least `bytes` of scratch memory. It is valid until the next call of this or of `allocate`. */
  scratch(bytes: number): number {
    if (bytes > this.scratchBytes) {
      this.#freeScratch();
      this.#scratch = this.allocate(bytes);
    }
    return this.#scratch?.address ?? 0;
  }

  freeIdle(): void {
    this.#freeScratch();
    this.pool.trim(0);
  }

  /** Nothing may be using any of it. */
  close(): void {
    for (const { address } of this.#all) this.#cu.raw.cuMemFree_v2(address);
  }

  #freeScratch(): void {
    if (this.#scratch) this.pool.free(this.#scratch);
    this.#scratch = undefined;
  }

  #make(needed: number): Block {
    const bytes = this.pool.makeRoom(needed);
    if (bytes === undefined) throw this.pool.exhausted(needed);
    try {
      const block = { address: resultOf(this.#cu.cuMemAlloc_v2, bytes), bytes };
      this.#all.add(block);
      return this.pool.add(block);
    } catch (error) {
      throw isOutOfMemory(error) ? this.pool.exhausted(needed, 'the card is full') : error;
    }
  }
}

export const isOutOfMemory = (error: unknown): boolean => statusOf(error).code === 'RESOURCE_EXHAUSTED';
