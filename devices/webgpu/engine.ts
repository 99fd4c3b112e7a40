// An open GPU: its tensors, and the ops on them.
import {
  clock,
  sizeOf,
  StatusError,
  viewOf,
  type DeviceHost,
  type HostTensor,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { Usage } from './dawn.js';
import type { OpenAdapter } from './options.js';
import { Pipelines } from './pipelines.js';
import { Pool, type Block } from './pool.js';
import { lostError, Queue, type Doubt, type Task } from './queue.js';

/** Rather than end a batch early to reuse a buffer, an upload this small takes another. */
const SMALL_UPLOAD_BYTES = 64 << 10;
/** Rough operations that take some tens of milliseconds on a slow adapter of each kind. */
const BATCH_WORK = { software: 2 ** 28, hardware: 2 ** 33 };

export interface GpuTensor {
  readonly block: Block;
  /** All that its values depend on and that is not yet known to have gone well, the earliest first. */
  readonly doubts: readonly Doubt[];
}

const bytesOn = ({ shape }: TensorSpec): number => 4 * sizeOf(shape);

function doubtsOf(inputs: readonly (GpuTensor | undefined)[]): Set<Doubt> {
  const open = new Set<Doubt>();
  for (const input of inputs) {
    for (const doubt of input?.doubts ?? []) {
      if (doubt.error) throw doubt.error;
      if (doubt.error === undefined) open.add(doubt);
    }
  }
  return open;
}

export class Engine {
  readonly #host: DeviceHost;
  readonly #pipelines: Pipelines;
  readonly #queue: Queue;
  readonly #pool: Pool;
  /** Buffers that the host can map. */
  readonly #readers: Pool;
  #isEnding = false;

  constructor(device: GPUDevice, host: DeviceHost, { maxTensorBytes: maxBytes, software }: OpenAdapter, limit: number) {
    const maxWork = software ? BATCH_WORK.software : BATCH_WORK.hardware;
    this.#host = host;
    this.#pipelines = new Pipelines(device);
    const queue = (this.#queue = new Queue(device, this.#pipelines, maxWork, (op, error) => host.fail(op, error)));
    const rules = {
      maxBytes,
      submit: (batch: number) => (batch === queue.submissions ? queue.submit() : undefined),
      freeIdle: () => this.#freeIdleBuffers(),
    };
    this.#pool = new Pool(device, { ...rules, limit, usage: Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST });
    this.#readers = new Pool(device, { ...rules, limit: Infinity, usage: Usage.MAP_READ | Usage.COPY_DST });
  }

  get figures(): Record<string, number> {
    return {
      bufferBytes: this.#pool.usedBytes,
      idleBytes: this.#pool.idleBytes + this.#readers.idleBytes,
      totalBuffers: this.#pool.made,
      pipelines: this.#pipelines.pipelines.size,
      totalPipelines: this.#pipelines.compiled,
      totalDispatches: this.#queue.dispatches,
      totalSubmissions: this.#queue.submissions,
    };
  }

  async copyIn(tensor: HostTensor): Promise<GpuTensor> {
    const [queue, pool, bytes] = [this.#queue, this.#pool, bytesOn(tensor)];
    await queue.crowded;
    let block = pool.reuse(bytes, ({ batch }) => batch < queue.submissions);
    if (!block && bytes > SMALL_UPLOAD_BYTES && (block = pool.reuse(bytes))) queue.submit();
    block ??= await pool.make(bytes);
    const data = tensor.dtype === 'bool' ? new Uint32Array(tensor.data as Uint8Array) : (tensor.data as Float32Array);
    return { block, doubts: [queue.write(block, data)] };
  }

  async copyOut(tensor: GpuTensor, spec: TensorSpec): Promise<TensorData> {
    const bytes = bytesOn(spec);
    const reader = this.#readers.reuse(bytes) ?? (await this.#readers.make(bytes));
    const { buffer } = reader;
    try {
      const copied = this.#queue.copy(tensor.block, reader, bytes);
      this.#queue.submit();
      const failure = await buffer.mapAsync(Usage.MAP_READ).then(() => undefined, lostError);
      await this.ready({ ...tensor, doubts: [...tensor.doubts, copied] });
      if (failure) throw failure;
      const mapped = buffer.getMappedRange();
      if (spec.dtype === 'bool') return new Uint8Array(new Uint32Array(mapped, 0, bytes / 4));
      return viewOf(spec.dtype, mapped.slice(0, bytes), 0, bytes / 4);
    } finally {
      if (buffer.mapState === 'mapped') buffer.unmap();
      this.#readers.free(reader);
    }
  }

  async ready({ doubts }: GpuTensor): Promise<void> {
    this.#queue.submit();
    for (const doubt of doubts) {
      await doubt.settled;
      if (doubt.error) throw doubt.error;
    }
  }

  /**
   * Queues an op, and gives its outputs.
   * @param inputs Undefined for a host input.
   * @param label Its name in a profile.
   */
  async run(task: Task, inputs: readonly (GpuTensor | undefined)[], label = task.plan.call.name): Promise<GpuTensor[]> {
    const { plan, passes } = task;
    const [queue, pool, host] = [this.#queue, this.#pool, this.#host];
    const { name, outputs } = plan.call;
    const made: Block[] = [];
    try {
      await queue.crowded;
      if (this.#isEnding) throw new StatusError('CANCELLED', 'the device was closed.');
      for (const bytes of [...outputs.map(bytesOn), ...plan.temporaries])
        made.push(pool.reuse(bytes) ?? (await pool.make(bytes)));
      const pipelines: GPUComputePipeline[] = [];
      for (const pass of passes)
        pipelines.push(this.#pipelines.pipelines.get(pass.source) ?? (await this.#pipelines.compile(pass)));
      // Under a profiler each op has the GPU to itself, and is timed until it is done.
      const start = host.timing ? await queue.finish().then(clock) : undefined;
      const doubts = doubtsOf(inputs);
      const blocks = [...inputs.map((input) => input?.block as Block), ...made];
      for (const doubt of queue.run(task, pipelines, blocks, [...doubts])) doubts.add(doubt);
      if (start !== undefined)
        host.recordSpan({ op: label, thread: 'GPU', start, end: await queue.finish().then(clock) });
      return made.splice(0, outputs.length).map((block) => ({ block, doubts: [...doubts] }));
    } catch (thrown) {
      // In a graph, this is what names the node.
      throw thrown instanceof StatusError && thrown.hook ? thrown : host.label(thrown, 'execute', name);
    } finally {
      for (const block of made) pool.free(block);
    }
  }

  release({ block }: GpuTensor): void {
    this.#pool.free(block);
  }

  /** The rest of a graph that is under way is not queued. */
  refuseMore(): void {
    this.#isEnding = true;
  }

  finish(): Promise<void> {
    return this.#queue.finish();
  }

  clearCaches(): Promise<void> {
    this.#pipelines.pipelines.clear();
    this.#pipelines.bindGroups.clear();
    return this.#freeIdleBuffers();
  }

  #freeIdleBuffers(): Promise<void> {
    this.#pool.trim(0);
    this.#readers.trim(0);
    return this.#queue.reclaim();
  }
}
