// A CPU device's tensors, as the dispatching thread sees them: allocation, reads, writes and release.
import { SUCCEEDED, type Outcome } from '../../kit/index.js';
import {
  bytesOf,
  copyOf,
  sizeOf,
  type DeviceHost,
  type Eventually,
  type HostTensor,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { CommandQueue, type Operand } from './command-queue.js';
import { Heap, type Block } from './heap.js';
import { Machine, PAGE_BYTES, scratchOf } from './machine.js';
import { promptCollector, returnMemory, takeMemory } from './memory-pool.js';
import { PackedWeights } from './packed-weights.js';

/** A closed device that has used less memory is not worth a garbage collection. */
const MIN_COLLECTED_BYTES = 16 << 20;

/** A CPU device's payload. */
export class CpuBuffer implements Operand {
  ticket = 0;
  outcome: Outcome = SUCCEEDED;
  /** The SDK's, and one for each command of another device that reads it. */
  #references = 1;

  /** Strings stay in JavaScript; all else has a block. */
  constructor(
    readonly storage: CpuStorage,
    readonly block: Block | undefined,
    readonly strings?: string[],
  ) {}

  get queue(): CommandQueue {
    return this.storage.queue;
  }

  /** Whether another device's command had still to read it at the last `collectReaders`. */
  get hasReaders(): boolean {
    return this.#references > 1;
  }

  /** Throws its poison, if that is known yet. */
  throwIfFailed(): void {
    if (this.outcome.failure) throw this.outcome.failure;
  }

  retain(): void {
    this.#references++;
  }

  release(): void {
    if (--this.#references !== 0 || !this.block) return;
    this.storage.heap.free(this.block);
    this.storage.packed.forget(this);
  }
}

export function releaseAll(buffers: readonly CpuBuffer[]): void {
  // A list that was being filled may have holes, which `forEach` skips.
  buffers.forEach((buffer) => buffer.release());
}

export class CpuStorage {
  readonly queue: CommandQueue;
  readonly heap: Heap;
  readonly packed = new PackedWeights(this);
  #machine: Machine | undefined;

  constructor(
    readonly host: DeviceHost,
    threads: number,
    memoryLimit: number,
  ) {
    const start = scratchOf(threads + 1);
    const memory = takeMemory(start + 2 * PAGE_BYTES);
    this.queue = new CommandQueue(host, memory, threads);
    this.heap = new Heap(memory, start, memoryLimit);
    this.#machine = new Machine(memory, scratchOf(threads));
  }

  /** The dispatching thread's view of the memory. */
  get machine(): Machine {
    return this.#machine!;
  }

  get figures(): Record<string, number> {
    const { usedBytes, peakBytes, reservedBytes } = this.heap;
    return { usedBytes, peakBytes, reservedBytes };
  }

  /** @param isWrittenNow It is to be written at once, rather than by the next command. */
  allocate(bytes: number, isWrittenNow = false): CpuBuffer {
    this.queue.collectReaders();
    try {
      return this.allocateSpare(bytes, isWrittenNow);
    } catch (error) {
      if (!this.packed.giveWay()) throw error;
      return this.allocateSpare(bytes, isWrittenNow);
    }
  }

  /** Like `allocate`, but packed weights do not give way to it. */
  allocateSpare(bytes: number, isWrittenNow = false): CpuBuffer {
    return new CpuBuffer(this, this.heap.allocate(bytes, this.queue.done, isWrittenNow));
  }

  /** The values of a buffer that is ready: a view, not a copy. */
  read(buffer: CpuBuffer, { dtype, shape }: TensorSpec): TensorData {
    buffer.throwIfFailed();
    return buffer.strings ?? this.machine.view(dtype, buffer.block!.address, sizeOf(shape));
  }

  write(spec: TensorSpec, data: TensorData): CpuBuffer {
    if (Array.isArray(data)) return new CpuBuffer(this, undefined, data.slice());
    this.queue.collect();
    const buffer = this.allocate(bytesOf(spec), true);
    (this.read(buffer, spec) as Float32Array).set(data as Float32Array);
    return buffer;
  }

  /** Like `write`, but if memory is full it waits for the queued commands, which may free some. */
  copyIn({ dtype, shape, data }: HostTensor): Eventually<CpuBuffer> {
    const spec = { dtype, shape };
    const written = this.#tryWrite(spec, data);
    if (written) return written;
    const kept = copyOf(dtype, data);
    const later = this.host.defer<CpuBuffer>();
    const tryAgain = (): void => {
      try {
        const buffer = this.#tryWrite(spec, kept);
        if (buffer) later.resolve(buffer);
        else void this.queue.when(this.queue.sent, tryAgain);
      } catch (error) {
        later.reject(error);
      }
    };
    void this.queue.when(this.queue.sent, tryAgain);
    return later;
  }

  /** Lost tensors and compiled functions may still refer to this object, so it drops every reference to the memory. */
  async close(): Promise<void> {
    const { queue, heap } = this;
    await queue.close();
    const { memory } = this.machine;
    queue.collectReaders();
    if (!queue.hasReaders) returnMemory(memory);
    if (memory.buffer.byteLength - heap.start > MIN_COLLECTED_BYTES) promptCollector();
    queue.disconnect();
    heap.close();
    this.#machine = undefined;
  }

  /** Undefined if there is no room yet, but blocks that queued commands still use may make some. */
  #tryWrite(spec: TensorSpec, data: TensorData): CpuBuffer | undefined {
    this.queue.collect();
    const wasIdle = this.queue.isIdle;
    try {
      return this.write(spec, data);
    } catch (error) {
      if (wasIdle) throw error;
      return undefined;
    }
  }
}
