// Copies of constant weights in the order that products read them. They only save time, so any of them may be dropped.
import { StatusError } from '../../sdk/index.js';
import type { Packing } from './kernel.js';
import { packedBytes } from './kernels/product.js';
import type { CpuBuffer, CpuStorage } from './storage.js';

/** No copy is made that would bring the heap beyond this share of its limit. */
const MAX_SHARE = 0.5;

export class PackedWeights {
  /** By source, and then by how the source is read. No trace or shape of another operand is in the key. */
  readonly #copies = new Map<CpuBuffer, Map<string, CpuBuffer>>();
  #hasGivenWay = false;

  constructor(readonly storage: CpuStorage) {}

  /** Queues the packing unless that was done before. The copy is good until the next allocation of a tensor. */
  of(source: CpuBuffer, packing: Packing): CpuBuffer | undefined {
    const key = `${packing.depth} ${packing.transposed}`;
    const copies = this.#copies.get(source) ?? new Map<string, CpuBuffer>();
    if (copies.has(key)) return copies.get(key);
    const { heap, queue } = this.storage;
    const bytes = packedBytes(packing);
    if (this.#hasGivenWay || heap.usedBytes + bytes > MAX_SHARE * heap.maxBytes) return undefined;
    const copy = this.#tryAllocate(bytes);
    if (!copy) return undefined;
    try {
      const command = ['pack', heap.top, source.block!.address, copy.block!.address, packing] as const;
      queue.submit(command, { op: 'packWeights', reads: [source], writes: [copy] });
    } catch (error) {
      copy.release();
      throw error;
    }
    this.#copies.set(source, copies.set(key, copy));
    return copy;
  }

  /** The source is freed, or is to be written over. */
  forget(source: CpuBuffer): void {
    if (this.#copies.size === 0) return;
    this.#copies.get(source)?.forEach((copy) => copy.release());
    this.#copies.delete(source);
  }

  /** Frees every copy, and makes no more until `clear`. Says whether there were any. */
  giveWay(): boolean {
    if (this.#copies.size === 0) return false;
    this.clear();
    return (this.#hasGivenWay = true);
  }

  clear(): void {
    for (const source of this.#copies.keys()) this.forget(source);
    this.#hasGivenWay = false;
  }

  #tryAllocate(bytes: number): CpuBuffer | undefined {
    try {
      return this.storage.allocateSpare(bytes);
    } catch (error) {
      if (!(error instanceof StatusError)) throw error;
      this.#hasGivenWay = true;
      return undefined;
    }
  }
}
