// Gathers dispatches into batches, submits them, and finds out afterwards whether each went well.
import { FAULT, type FailureTracker, type Outcome, type Plan, type Tracked } from '../../kit/index.js';
import { bytesOf, StatusError, statusOf, type NumericData } from '../../sdk/index.js';
import { catchErrors, Usage } from './dawn.js';
import { Pace } from './pace.js';
import { Pipelines, UNIFORM_WINDOW, type Binding, type Prepared } from './pipelines.js';
import type { Block } from './pool.js';
import type { Pass } from './wgsl/print.js';

const MAX_DISPATCHES = 256;
/** The driver holds a copy of each upload until its batch is done. */
const MAX_UPLOAD_BYTES = 32 << 20;
const MAX_IN_FLIGHT = 3;
const MAX_CHECKS = 64;
/** Every adapter takes offsets that are multiples of this. */
const ALIGNMENT = 256;
const UNIFORM_BYTES = MAX_DISPATCHES * ALIGNMENT;

/** An op's check of its data, such as that indices are in range. */
interface Check extends Tracked {
  readonly plan: Plan;
}

class Batch implements Tracked {
  /** Set when it is submitted. It never rejects. */
  finished: Promise<void> | undefined;
  pass: GPUComputePassEncoder | undefined;
  /** The pipeline that is set on `pass`. */
  pipeline: GPUComputePipeline | undefined;
  readonly ops = new Set<string>();
  readonly checks: Check[] = [];
  uniformBytes = 0;
  /** Its share of the work and uploads that one batch may hold. */
  load = 0;

  constructor(
    readonly caught: ReturnType<typeof catchErrors>,
    readonly encoder: GPUCommandEncoder,
    readonly outcome: Outcome,
  ) {}

  /** Ends any compute pass, and gives the encoder for a copy or a clear. */
  outsidePass(): GPUCommandEncoder {
    this.pass?.end();
    this.pass = this.pipeline = undefined;
    return this.encoder;
  }
}

export class Queue {
  /** Batches submitted so far, which is also the number of the open one. */
  submissions = 0;
  dispatches = 0;
  readonly #device: GPUDevice;
  readonly #pipelines: Pipelines;
  readonly #maxWork: number;
  readonly #failures: FailureTracker;
  readonly #words = new Uint32Array((UNIFORM_BYTES + UNIFORM_WINDOW) / 4);
  /** Dawn reads a typed array faster than a plain one. */
  readonly #offset = new Uint32Array(1);
  /** All batches share these two buffers, since the GPU's queue orders writes and copies. */
  readonly #uniforms: GPUBuffer;
  readonly #faults: GPUBuffer;
  readonly #faultReaders: GPUBuffer[] = [];
  readonly #inFlight = new Set<Batch>();
  readonly #pace = new Pace(() => this.#inFlight.size > 0 && !this.#open);
  #open: Batch | undefined;

  /** @param maxWork A batch ends at about this many operations, so that the GPU starts early and stops soon when asked. */
  constructor(device: GPUDevice, pipelines: Pipelines, maxWork: number, failures: FailureTracker) {
    this.#device = device;
    this.#pipelines = pipelines;
    this.#maxWork = maxWork;
    this.#failures = failures;
    this.#uniforms = device.createBuffer({ size: this.#words.byteLength, usage: Usage.UNIFORM | Usage.COPY_DST });
    this.#faults = device.createBuffer({
      size: MAX_CHECKS * ALIGNMENT,
      usage: Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST,
    });
  }

  /** What to await before queuing more, if the GPU is too far behind. */
  get backlog(): Promise<void> | undefined {
    if (this.#inFlight.size < MAX_IN_FLIGHT) return undefined;
    const [oldest] = this.#inFlight;
    return oldest.finished;
  }

  /** Queues one of the plan's passes, and adds its batch, and any check, to `dependencies`. */
  run(
    plan: Plan,
    pass: Pass,
    prepared: Prepared,
    blocks: readonly Block[],
    dependencies: (Tracked | undefined)[],
  ): void {
    const batch = this.#batch(plan.call.name, pass.uniforms.byteLength);
    if (dependencies.at(-1) !== batch) dependencies.push(batch);
    const bindings = pass.slots.map((slot) =>
      slot === FAULT.slot ? this.#addCheck(batch, plan, dependencies) : this.#use(blocks[slot]),
    );
    this.#encode(batch, pass, prepared, bindings);
    if (batch.load >= 1) this.submit();
  }

  /** The write comes before the whole of the open batch, which must therefore not have used `block`. */
  write(block: Block, data: NumericData | Uint32Array): Tracked {
    const batch = this.#batch('CopyIn', 0);
    // Dawn crashes on a view of shared memory.
    const own = data.buffer instanceof SharedArrayBuffer ? data.slice() : data;
    if (own.length > 0) this.#device.queue.writeBuffer(this.#use(block).buffer, 0, own);
    batch.load += data.byteLength / MAX_UPLOAD_BYTES;
    return batch;
  }

  copy(op: string, from: Block, to: Block, bytes: number): Tracked {
    const batch = this.#batch(op, 0);
    batch.outsidePass().copyBufferToBuffer(this.#use(from).buffer, 0, this.#use(to).buffer, 0, bytes);
    return batch;
  }

  submit(): void {
    const batch = this.#open;
    if (!batch) return;
    this.#open = undefined;
    this.submissions++;
    const { queue } = this.#device;
    const encoder = batch.outsidePass();
    let reader: GPUBuffer | undefined;
    if (batch.checks.length > 0) {
      reader =
        this.#faultReaders.pop() ??
        this.#device.createBuffer({ size: this.#faults.size, usage: Usage.MAP_READ | Usage.COPY_DST });
      encoder.copyBufferToBuffer(this.#faults, 0, reader, 0, batch.checks.length * ALIGNMENT);
    }
    if (batch.uniformBytes > 0) queue.writeBuffer(this.#uniforms, 0, this.#words, 0, batch.uniformBytes / 4);
    queue.submit([encoder.finish()]);
    batch.finished = this.#awaitResults(batch, reader, [...this.#inFlight].at(-1));
    this.#inFlight.add(batch);
    this.#pace.wake();
  }

  /** Waits for all that has been queued. */
  async finish(): Promise<void> {
    this.submit();
    for (const { finished } of [...this.#inFlight]) await finished;
  }

  /** Waits until the memory of destroyed buffers is free. Dawn frees it only after a later submission, even an empty one. */
  reclaim(): Promise<void> {
    this.#batch('Release', 0);
    return this.finish();
  }

  /** The open batch, or a new one if that has no room. */
  #batch(op: string, uniformBytes: number): Batch {
    const open = this.#open;
    if (
      open &&
      (open.uniformBytes + uniformBytes > UNIFORM_BYTES || open.load >= 1 || open.checks.length === MAX_CHECKS)
    )
      this.submit();
    if (!this.#open) {
      const batch = (this.#open = new Batch(
        catchErrors(this.#device),
        this.#device.createCommandEncoder(),
        this.#failures.start(),
      ));
      // The thread's event loop turns when its commands run out, and every few milliseconds if they do not.
      setImmediate(() => this.#open === batch && this.submit());
    }
    this.#open.ops.add(op);
    return this.#open;
  }

  #use(block: Block): Block {
    block.batch = this.submissions;
    return block;
  }

  #addCheck(batch: Batch, plan: Plan, dependencies: (Tracked | undefined)[]): Binding {
    const check = { plan, outcome: this.#failures.start(dependencies) };
    const at = batch.checks.push(check) - 1;
    dependencies.push(check);
    return { id: -1 - at, buffer: this.#faults, offset: at * ALIGNMENT, size: bytesOf(FAULT) };
  }

  #encode(
    batch: Batch,
    { access, uniforms, grid, work }: Pass,
    prepared: Prepared,
    bindings: readonly Binding[],
  ): void {
    const pass = (batch.pass ??= batch.encoder.beginComputePass());
    if (batch.pipeline !== prepared.pipeline) pass.setPipeline((batch.pipeline = prepared.pipeline));
    this.#offset[0] = batch.uniformBytes;
    pass.setBindGroup(0, this.#pipelines.bind(prepared, access, this.#uniforms, bindings), this.#offset, 0, 1);
    pass.dispatchWorkgroups(grid[0], grid[1]);
    this.#words.set(uniforms, batch.uniformBytes / 4);
    batch.uniformBytes += Math.ceil(uniforms.byteLength / ALIGNMENT) * ALIGNMENT;
    batch.load += work / this.#maxWork;
    this.dispatches++;
  }

  async #awaitResults(batch: Batch, reader: GPUBuffer | undefined, previous: Batch | undefined): Promise<void> {
    const caught = batch.caught().catch(lostError);
    const done = (reader ? reader.mapAsync(Usage.MAP_READ) : this.#device.queue.onSubmittedWorkDone()).then(
      () => undefined,
      lostError,
    );
    const [refused, broken] = await Promise.all([caught, done, previous?.finished]);
    const error = refused ?? broken;
    const ops = [...batch.ops];
    if (error) {
      // WebGPU drops the whole of a batch that has one mistake in it, which may be a bind group.
      this.#pipelines.forgetBindGroups();
      const along = ops.length > 1 ? ` (in one batch of ${ops.join(', ')})` : '';
      batch.outcome.fail(
        ops.findLast((op) => op !== 'CopyOut') ?? ops[0],
        new StatusError(error.code, error.message + along),
      );
    } else batch.outcome.succeed();
    const faults = reader && !error ? new Int32Array(reader.getMappedRange()) : undefined;
    batch.checks.forEach(({ plan, outcome }, i) => {
      const fault = faults && plan.faultOf(faults.subarray((i * ALIGNMENT) / 4));
      if (fault) outcome.fail(plan.call.name, fault);
      else outcome.succeed();
    });
    if (faults) this.#faultReaders.push((reader!.unmap(), reader!));
    else reader?.destroy();
    this.#inFlight.delete(batch);
  }
}

export function lostError(thrown: unknown): StatusError {
  return new StatusError('UNAVAILABLE', `the GPU did not answer: ${statusOf(thrown).message}`);
}
