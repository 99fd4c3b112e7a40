// Makes GPU buffers, and keeps them for reuse.
import { BufferPool } from '../../kit/index.js';
import { StatusError } from '../../sdk/index.js';
import { catchErrors } from './dawn.js';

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
  freeIdle(): Promise<unknown>;
}

export class Pool extends BufferPool<Block> {
  readonly #device: GPUDevice;
  readonly #rules: Rules;

  constructor(device: GPUDevice, rules: Rules) {
    super({ ...rules, destroy: ({ batch, buffer }) => (rules.submit(batch), buffer.destroy()) });
    this.#device = device;
    this.#rules = rules;
  }

  /** The driver's answer is awaited, so that a failure is that of one op and not of the batch that it is in. */
  async make(needed: number): Promise<Block> {
    const { maxBytes } = this.#rules;
    if (needed > maxBytes) {
      const message = `it needs a buffer of ${needed} bytes, and the adapter binds at most ${maxBytes}. Split the tensor, or keep it on a CPU device.`;
      throw new StatusError('RESOURCE_EXHAUSTED', message);
    }
    const bytes = this.makeRoom(needed);
    if (bytes === undefined) throw this.exhausted(needed);
    let made = await this.#create(bytes);
    if (made instanceof StatusError) {
      await this.#rules.freeIdle();
      made = await this.#create(bytes);
    }
    if (made instanceof StatusError) throw this.exhausted(needed, made.message.split('\n')[0]);
    return this.add({ id: this.made, buffer: made, bytes, batch: -1 });
  }

  async #create(size: number): Promise<GPUBuffer | StatusError> {
    const caught = catchErrors(this.#device);
    const buffer = this.#device.createBuffer({ size, usage: this.#rules.usage });
    return (await caught()) ?? buffer;
  }
}
