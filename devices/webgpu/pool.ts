// Keeps GPU buffers for reuse. The queue runs in order, so a freed buffer can go to the next op at once.
import { StatusError } from '../../sdk/index.js';
import { catchErrors } from './dawn.js';

const MIN_BYTES = 256;
const MAX_IDLE_BUFFERS = 4096;
/** Idle buffers may take this much, or as much as was ever in use at once. */
const MIN_IDLE_BYTES = 64 << 20;

export interface Block {
  readonly id: number;
  readonly buffer: GPUBuffer;
  readonly bytes: number;
  /** The number of the last batch that used it. */
  batch: number;
}

interface Rules {
  readonly usage: number;
  readonly maxBytes: number;
  readonly limit: number;
  /** Submits the batch with this number, if that is still open. A buffer must outlive the submission that names it. */
  submit(batch: number): void;
  /** Gives all idle buffers back to the driver, those of other pools too. */
  makeRoom(): Promise<unknown>;
}

export class Pool {
  usedBytes = 0;
  idleBytes = 0;
  made = 0;
  #peakBytes = 0;
  readonly #device: GPUDevice;
  readonly #rules: Rules;
  /** Both are in the order of freeing. */
  readonly #idle = new Set<Block>();
  readonly #bySize = new Map<number, Block[]>();

  constructor(device: GPUDevice, rules: Rules) {
    this.#device = device;
    this.#rules = rules;
  }

  /** An idle buffer: the one freed last, or else the one freed first if no batch from `before` on has used it. */
  reuse(bytes: number, before?: number): Block | undefined {
    if (bytes > this.#rules.maxBytes) return undefined;
    const blocks = this.#bySize.get(this.#sizeFor(bytes));
    if (!blocks?.length || (before !== undefined && blocks[0].batch >= before)) return undefined;
    const block = before === undefined ? blocks.pop()! : blocks.shift()!;
    this.#idle.delete(block);
    this.idleBytes -= block.bytes;
    return this.#use(block);
  }

  /** The driver's answer is awaited, so that a failure is that of one op and not of the batch that it is in. */
  async make(needed: number): Promise<Block> {
    const { maxBytes, limit } = this.#rules;
    if (needed > maxBytes) {
      const message = `it needs a buffer of ${needed} bytes, and the adapter binds at most ${maxBytes}. Split the tensor, or keep it on a CPU device.`;
      throw new StatusError('RESOURCE_EXHAUSTED', message);
    }
    const bytes = this.#sizeFor(needed);
    if (this.usedBytes + bytes > limit) throw this.#exhausted(bytes, `memoryLimit is ${limit}`);
    this.trim(limit - this.usedBytes - bytes);
    let made = await this.#create(bytes);
    if (made instanceof StatusError) {
      await this.#rules.makeRoom();
      made = await this.#create(bytes);
    }
    if (made instanceof StatusError) throw this.#exhausted(bytes, made.message.split('\n')[0]);
    return this.#use({ id: this.made++, buffer: made, bytes, batch: -1 });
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
      this.#rules.submit(oldest.batch);
      oldest.buffer.destroy();
    }
  }

  #use(block: Block): Block {
    this.usedBytes += block.bytes;
    this.#peakBytes = Math.max(this.#peakBytes, this.usedBytes);
    return block;
  }

  /** Eight sizes to each doubling, so that like tensors share buffers and an eighth at most is wasted. */
  #sizeFor(bytes: number): number {
    const step = Math.max(MIN_BYTES, 2 ** (28 - Math.clz32(bytes)));
    return Math.min(Math.max(1, Math.ceil(bytes / step)) * step, this.#rules.maxBytes);
  }

  async #create(size: number): Promise<GPUBuffer | StatusError> {
    const caught = catchErrors(this.#device);
    const buffer = this.#device.createBuffer({ size, usage: this.#rules.usage });
    return (await caught()) ?? buffer;
  }

  #exhausted(bytes: number, why: string): StatusError {
    const message = `there is no room for ${bytes} bytes beside the ${this.usedBytes} in use (${why}). Dispose of tensors, or use ctx.tidy.`;
    return new StatusError('RESOURCE_EXHAUSTED', message);
  }
}
