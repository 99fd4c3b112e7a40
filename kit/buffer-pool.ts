// Keeps a device's buffers for reuse. Its queue runs in order, so a freed buffer can go to the next op at once.
import { StatusError } from '../sdk/index.js';

const MIN_BYTES = 256;
const MAX_IDLE_BUFFERS = 4096;
/** Idle buffers may take this much, or as much as was ever in use at once. */
const MIN_IDLE_BYTES = 64 << 20;

export interface PoolRules<Block> {
  /** The largest buffer that the device can have. */
  readonly maxBytes: number;
  /** For all buffers together, idle ones too. */
  readonly limit: number;
  destroy(block: Block): void;
}

/** The device makes the buffers: when `reuse` has none, it calls `makeRoom`, allocates, and calls `add`. */
export class BufferPool<Block extends { readonly bytes: number }> {
  usedBytes = 0;
  idleBytes = 0;
  /** Buffers added so far. */
  made = 0;
  #peakBytes = 0;
  readonly #rules: PoolRules<Block>;
  /** Both are in the order of freeing. */
  readonly #idle = new Set<Block>();
  readonly #bySize = new Map<number, Block[]>();

  constructor(rules: PoolRules<Block>) {
    this.#rules = rules;
  }

  /** An idle buffer: the one freed last, or with `accepts` the one freed first, if it is accepted. */
  reuse(bytes: number, accepts?: (block: Block) => boolean): Block | undefined {
    if (bytes > this.#rules.maxBytes) return undefined;
    const blocks = this.#bySize.get(this.#sizeFor(bytes));
    if (!blocks?.length || (accepts && !accepts(blocks[0]))) return undefined;
    const block = blocks.at(accepts ? 0 : -1)!;
    this.take(block);
    return block;
  }

  /** Takes this very buffer, if it is idle. */
  take(block: Block): boolean {
    if (!this.#idle.delete(block)) return false;
    const blocks = this.#bySize.get(block.bytes)!;
    blocks.splice(blocks.lastIndexOf(block), 1);
    this.idleBytes -= block.bytes;
    this.#use(block);
    return true;
  }

  /** Sees that a new buffer keeps within the limit, and gives the size to allocate. Undefined if it cannot. */
  makeRoom(needed: number): number | undefined {
    const bytes = this.#sizeFor(needed);
    const left = this.#rules.limit - this.usedBytes - bytes;
    if (left < 0) return undefined;
    this.trim(left);
    return bytes;
  }

  /** Counts a new buffer as in use. */
  add(block: Block): Block {
    this.made++;
    return this.#use(block);
  }

  free(block: Block): void {
    this.usedBytes -= block.bytes;
    this.idleBytes += block.bytes;
    this.#idle.add(block);
    const blocks = this.#bySize.get(block.bytes);
    if (blocks) blocks.push(block);
    else this.#bySize.set(block.bytes, [block]);
    this.trim(Math.max(MIN_IDLE_BYTES, this.#peakBytes));
  }

  /** Destroys the buffers that have been idle longest, until the rest take `bytes` at most. */
  trim(bytes: number): void {
    while (this.idleBytes > bytes || this.#idle.size > MAX_IDLE_BUFFERS) {
      const [oldest] = this.#idle;
      this.#idle.delete(oldest);
      this.#bySize.get(oldest.bytes)!.shift();
      this.idleBytes -= oldest.bytes;
      this.#rules.destroy(oldest);
    }
  }

  /** The error for a buffer that cannot be had. */
  exhausted(needed: number, why = `memoryLimit is ${this.#rules.limit}`): StatusError {
    const message = `there is no room for ${this.#sizeFor(needed)} bytes beside the ${this.usedBytes} in use (${why}). Dispose of tensors, or use ctx.tidy.`;
    return new StatusError('RESOURCE_EXHAUSTED', message);
  }

  #use(block: Block): Block {
    this.usedBytes += block.bytes;
    this.#peakBytes = Math.max(this.#peakBytes, this.usedBytes);
    return block;
  }

  /** Eight sizes to each doubling, so that like tensors share buffers and an eighth at most is wasted. */
  #sizeFor(bytes: number): number {
    const step = bytes < 8 * MIN_BYTES ? MIN_BYTES : 2 ** (Math.floor(Math.log2(bytes)) - 3);
    return Math.min(Math.max(1, Math.ceil(bytes / step)) * step, this.#rules.maxBytes);
  }
}
