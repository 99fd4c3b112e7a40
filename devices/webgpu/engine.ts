// An open GPU: its tensors, and the ops on them.
import { FailureTracker, knownFailure, reusedPayloads, type Outcome, type Tracked } from '../../kit/index.js';
import {
  bytesOf,
  clock,
  sizeOf,
  StatusError,
  viewOf,
  type DeviceHost,
  type DeviceOp,
  type HostTensor,
  type NumericData,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { Usage } from './dawn.js';
import { bytesOn, type Job } from './job.js';
import type { OpenAdapter } from './options.js';
import { Pipelines } from './pipelines.js';
import { Pool, type Block } from './pool.js';
import { lostError, Queue } from './queue.js';

/** Rather than end a batch early to reuse a buffer, an upload this small takes another. */
const SMALL_UPLOAD_BYTES = 64 << 10;
/** About as many operations as a slow adapter of each kind does in some tens of milliseconds. */
const BATCH_WORK = { software: 2 ** 28, hardware: 2 ** 33 };
/** How many earlier buffers a job remembers for each output. A variable's values rotate through a few. */
const MAX_EARLIER_BLOCKS = 4;

export interface GpuTensor extends Tracked {
  readonly block: Block;
  /** It gets another when it is written over. */
  outcome: Outcome;
}

export class Engine {
  /** Desktop systems reset a GPU that takes two seconds over one submission. */
  readonly maxPassWork: number;
  readonly host: DeviceHost;
  readonly #failures: FailureTracker;
  readonly #pipelines: Pipelines;
  readonly #queue: Queue;
  readonly #pool: Pool;
  /** Buffers that can be mapped, for downloads. */
  readonly #readers: Pool;
  #isEnding = false;

  constructor(device: GPUDevice, host: DeviceHost, { maxTensorBytes: maxBytes, software }: OpenAdapter, limit: number) {
    const maxWork = software ? BATCH_WORK.software : BATCH_WORK.hardware;
    this.maxPassWork = 8 * maxWork;
    this.host = host;
    this.#failures = new FailureTracker(host);
    this.#pipelines = new Pipelines(device);
    const queue = (this.#queue = new Queue(device, this.#pipelines, maxWork, this.#failures));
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
      totalBindGroups: this.#pipelines.bound,
      totalDispatches: this.#queue.dispatches,
      totalSubmissions: this.#queue.submissions,
    };
  }

  async copyIn(tensor: HostTensor): Promise<GpuTensor> {
    const [queue, pool, bytes] = [this.#queue, this.#pool, bytesOn(tensor)];
    await queue.backlog;
    let block = pool.reuse(bytes, ({ batch }) => batch < queue.submissions);
    if (!block && bytes > SMALL_UPLOAD_BYTES && (block = pool.reuse(bytes))) queue.submit();
    block ??= await pool.make(bytes);
    return { block, outcome: queue.write(block, wordsOf(tensor)).outcome };
  }

  async copyOut(tensor: GpuTensor, spec: TensorSpec): Promise<TensorData> {
    const bytes = bytesOn(spec);
    const reader = this.#readers.reuse(bytes) ?? (await this.#readers.make(bytes));
    const { buffer } = reader;
    try {
      const copied = this.#queue.copy('CopyOut', tensor.block, reader, bytes);
      this.#queue.submit();
      const failure = await buffer.mapAsync(Usage.MAP_READ).then(() => undefined, lostError);
      await this.ready({ outcome: this.#failures.combine([tensor, copied]) });
      if (failure) throw failure;
      const mapped = buffer.getMappedRange();
      if (spec.dtype === 'bool') return new Uint8Array(new Uint32Array(mapped, 0, bytes / 4));
      return viewOf(spec.dtype, mapped.slice(0, bytesOf(spec)), 0, sizeOf(spec.shape));
    } finally {
      if (buffer.mapState === 'mapped') buffer.unmap();
      this.#readers.free(reader);
    }
  }

  ready(tensor: Tracked): Promise<void> {
    this.#queue.submit();
    return this.#failures.ready(tensor);
  }

  /** Queues a job, and gives its outputs. */
  async run(job: Job, op: DeviceOp<GpuTensor>): Promise<GpuTensor[]> {
    const [queue, pool, host, pipelines] = [this.#queue, this.#pool, this.host, this.#pipelines];
    const inputs = op.inputs.map(({ payload }): GpuTensor | undefined => payload);
    const reused = reusedPayloads(op, job.overwrites);
    // The buffers of earlier runs are claimed first, or the allocations below could take them.
    const made = job.buffers.map(({ earlier }, i) => reused[i]?.block ?? earlier.find((block) => pool.take(block)));

    let name = job.ops.length === 1 ? job.ops[0].plan.call.name : 'Call';
    try {
      for (let i = 0; i < made.length; i++) {
        if (made[i]) continue;
        const { bytes, earlier } = job.buffers[i];
        made[i] = pool.reuse(bytes) ?? (await pool.make(bytes));
        if (earlier.unshift(made[i]!) > MAX_EARLIER_BLOCKS) earlier.pop();
      }
      const failure = knownFailure(inputs);
      if (failure) throw failure;
      const dependencies: (Tracked | undefined)[] = [...inputs];
      const blocks = [...inputs.map((input) => input?.block), ...made] as Block[];
      for (const [output, input] of job.overwrites.entries()) {
        if (input === undefined || reused[output]) continue;
        dependencies.push(queue.copy(name, blocks[input], made[output]!, job.buffers[output].bytes));
      }
      for (const { plan, label, passes } of job.ops) {
        name = plan.call.name;
        let start: number | undefined;
        // Under a profiler each op has the GPU to itself, and is timed until it is done.
        if (host.timing) {
          for (const pass of passes) if (!pipelines.prepared.has(pass)) await pipelines.prepare(pass);
          start = await queue.finish().then(clock);
        }
        for (const pass of passes) {
          if (queue.backlog) await queue.backlog;
          if (this.#isEnding) throw new StatusError('CANCELLED', 'the device was closed.');
          queue.run(plan, pass, pipelines.prepared.get(pass) ?? (await pipelines.prepare(pass)), blocks, dependencies);
        }
        if (start !== undefined)
          host.recordSpan({ op: label, thread: 'GPU', start, end: await queue.finish().then(clock) });
      }
      const outcome = this.#failures.combine(dependencies);
      return Array.from({ length: job.outputs }, (_, i) => {
        const block = made[i]!;
        made[i] = undefined;
        return reused[i] ? Object.assign(reused[i], { outcome }) : { block, outcome };
      });
    } catch (thrown) {
      // The label names the node of a graph that failed.
      throw thrown instanceof StatusError && thrown.hook ? thrown : host.label(thrown, 'execute', name);
    } finally {
      made.forEach((block, i) => block && !reused[i] && pool.free(block));
    }
  }

  release({ block }: GpuTensor): void {
    this.#pool.free(block);
  }

  /** Stops queuing, even in the middle of a graph. */
  refuseMore(): void {
    this.#isEnding = true;
  }

  finish(): Promise<void> {
    return this.#queue.finish();
  }

  clearCaches(): Promise<void> {
    this.#pipelines.pipelines.clear();
    this.#pipelines.forgetBindGroups();
    return this.#freeIdleBuffers();
  }

  #freeIdleBuffers(): Promise<void> {
    this.#pool.trim(0);
    this.#readers.trim(0);
    return this.#queue.reclaim();
  }
}

/** The values as the GPU holds them, in whole words. */
function wordsOf({ dtype, data }: HostTensor): NumericData | Uint32Array {
  if (dtype === 'bool') return new Uint32Array(data as Uint8Array);
  const { buffer, byteOffset, byteLength } = data as NumericData;
  if (byteLength % 4 === 0) return data as NumericData;
  const padded = new Uint8Array(4 * Math.ceil(byteLength / 4));
  padded.set(new Uint8Array(buffer, byteOffset, byteLength));
  return padded;
}
