// The dispatching thread's side of one CPU device: its memory, and whether an op runs here or on its threads.
import {
  bytesOf,
  clock,
  copyOf,
  runReference,
  sizeOf,
  type DeviceHost,
  type DeviceOp,
  type Eventually,
  type HostTensor,
  type ModuleKernel,
  type OpRecord,
  type OpSpec,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { CpuBuffer } from './buffer.js';
import { packCall, SHARED_RECORDS, type Command } from './commands.js';
import { Crew, scratchOf } from './crew.js';
import { Heap } from './heap.js';
import { MIN_SPLIT_NS, type CpuKernel, type KernelCall, type Shortcut } from './kernel.js';
import { Machine, PAGE_BYTES } from './machine.js';
import { promptCollector, returnMemory, takeMemory } from './memory-pool.js';
import { kernelFor } from './select.js';
import { threadedPartOf } from './threaded-kernel.js';

/** Queueing an op and waking for its result costs about this much, so a shorter one runs on the calling thread. */
export const MAX_INLINE_NS = 60_000;

/** A closed device that has used less is not worth a collection of the program's heap. */
const MIN_COLLECTED_BYTES = 16 << 20;

/** What is decided for a call. Without a kernel, it runs in JavaScript. */
interface Choice {
  readonly outputs: readonly TensorSpec[];
  readonly record: OpRecord;
  readonly kernel: CpuKernel | undefined;
  readonly cost: number;
  readonly workspaceBytes: number;
  /** Looked for when the call comes again; null if the kernel has none. */
  shortcut: Shortcut | null | undefined;
}

export class Engine {
  readonly crew: Crew;
  #machine: Machine | undefined;
  readonly #heap: Heap;
  /** By op, for its last call. */
  readonly #choices = new Map<string, Choice>();

  constructor(
    readonly host: DeviceHost,
    threads: number,
    memoryLimit: number,
  ) {
    const start = scratchOf(threads + 1);
    const memory = takeMemory(start + PAGE_BYTES);
    this.crew = new Crew(host, memory, threads);
    this.#machine = new Machine(memory, scratchOf(threads));
    this.#heap = new Heap(memory, start, memoryLimit);
  }

  get machine(): Machine {
    return this.#machine!;
  }

  /** The end of the memory in use. */
  get top(): number {
    return this.#heap.top;
  }

  get figures(): Record<string, number> {
    return { usedBytes: this.#heap.usedBytes, reservedBytes: this.#heap.top - this.#heap.start };
  }

  execute(op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const choice = this.#choose(op);
    if (!choice.kernel) return this.#runInJavaScript(choice.record, op);
    const idle = this.crew.isIdle();
    // What a plugin's code costs is unknown, so it is never run here.
    return idle && choice.cost <= MAX_INLINE_NS && !choice.record.source
      ? this.#runHere(choice, op)
      : this.#runThere(choice, op);
  }

  runModuleKernel(op: DeviceOp<CpuBuffer>, kernel: ModuleKernel): CpuBuffer[] | undefined {
    if (hasStrings(op)) return undefined;
    const { source, hook } = kernel;
    const record = this.host.record(op.name)!;
    const threaded = threadedPartOf(kernel.code);
    if (!threaded) return this.#queue(record, op, 0, hook, (call) => ['kernel', this.crew.codeOf(source), call]);
    const choice = {
      outputs: op.outputs,
      record,
      kernel: threaded,
      cost: threaded.cost(op),
      workspaceBytes: threaded.workspace?.(op) ?? 0,
      shortcut: null,
    };
    if (choice.cost <= MAX_INLINE_NS && this.crew.isIdle()) return this.#runHere(choice, op);
    const outputs = this.#queue(record, op, choice.workspaceBytes, hook, (call) => ['threaded', source, call]);
    if (choice.cost >= MIN_SPLIT_NS) this.crew.startHelpers();
    return outputs;
  }

  /** The op's outputs, once `use` has filled them or queued what will. It also gets a workspace, last, if that has bytes. */
  withBuffers(
    op: DeviceOp<CpuBuffer>,
    workspaceBytes: number,
    use: (buffers: readonly CpuBuffer[]) => void,
  ): CpuBuffer[] {
    const buffers = this.#allocateFor(op, workspaceBytes);
    try {
      use(buffers);
    } catch (error) {
      this.#releaseAll(buffers);
      throw error;
    }
    return this.#withoutWorkspace(op, buffers);
  }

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
        else void this.crew.when(this.crew.sent, tryAgain);
      } catch (error) {
        later.reject(error);
      }
    };
    void this.crew.when(this.crew.sent, tryAgain);
    return later;
  }

  /** The values of a buffer that is ready: a view, not a copy. */
  read({ block, strings, error }: CpuBuffer, { dtype, shape }: TensorSpec): TensorData {
    if (error) throw error;
    return strings ?? this.machine.view(dtype, block!.address, sizeOf(shape));
  }

  /** @param forNow It is to be written at once, rather than by the next command. */
  allocate(bytes: number, forNow = false): CpuBuffer {
    this.crew.isRead();
    return new CpuBuffer(this, this.#heap.allocate(bytes, this.crew.done, forNow));
  }

  release(buffer: CpuBuffer): void {
    if (--buffer.holds === 0 && buffer.block) this.#heap.free(buffer.block);
  }

  /** Lost tensors, handles and compiled functions still lead here, so nothing here may lead to the memory. */
  async close(): Promise<void> {
    await this.crew.close();
    if (!this.crew.isRead()) returnMemory(this.machine.memory);
    if (this.machine.memory.buffer.byteLength - this.#heap.start > MIN_COLLECTED_BYTES) promptCollector();
    this.crew.leave();
    this.#heap.close();
    this.#choices.clear();
    this.#machine = undefined;
  }

  /** The SDK gives a call that repeats the last one of its op the same `outputs`. */
  #choose(op: DeviceOp<CpuBuffer>): Choice {
    const last = this.#choices.get(op.name);
    if (last?.outputs === op.outputs) {
      if (last.shortcut === undefined)
        last.shortcut = (last.cost <= MAX_INLINE_NS && last.kernel?.shortcut?.(op, this.machine)) || null;
      return last;
    }
    const shared = SHARED_RECORDS.get(op.name);
    const record = shared ?? this.host.record(op.name)!;
    const kernel = (shared ?? record.source) && !hasStrings(op) ? kernelFor(record, op) : undefined;
    const choice = {
      outputs: op.outputs,
      record,
      kernel,
      cost: kernel?.cost(op) ?? 0,
      workspaceBytes: kernel?.workspace?.(op) ?? 0,
      shortcut: undefined,
    };
    if (shared) this.#choices.set(op.name, choice);
    return choice;
  }

  #runHere({ record, kernel, workspaceBytes, shortcut }: Choice, op: DeviceOp<CpuBuffer>): CpuBuffer[] {
    const { inputs } = op;
    const start = this.host.timing ? clock() : 0;
    const buffers = this.#allocateFor(op, workspaceBytes);
    try {
      if (shortcut)
        shortcut(
          buffers[0].block!.address,
          inputs[0].payload.block!.address,
          inputs[inputs.length - 1].payload.block!.address,
        );
      else for (const step of kernel!.plan(locate(record, op, buffers), this.machine)) step.run(0, step.units);
    } catch (error) {
      this.#releaseAll(buffers);
      throw error;
    }
    if (start !== 0) this.host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
    return this.#withoutWorkspace(op, buffers);
  }

  #runThere({ record, workspaceBytes, cost }: Choice, op: DeviceOp<CpuBuffer>): CpuBuffer[] {
    const { source } = record;
    const outputs = this.#queue(record, op, workspaceBytes, undefined, (call) =>
      source ? ['op', this.crew.codeOf(source), call] : call,
    );
    if (!source && cost >= MIN_SPLIT_NS) this.crew.startHelpers();
    return outputs;
  }

  #queue(
    record: OpRecord,
    op: DeviceOp<CpuBuffer>,
    workspaceBytes: number,
    hook: string | undefined,
    wrap: (call: ReturnType<typeof packCall>) => Command,
  ): CpuBuffer[] {
    return this.withBuffers(op, workspaceBytes, (buffers) => {
      const reads = op.inputs.flatMap(({ payload }) => payload ?? []);
      this.crew.queue(wrap(packCall(locate(record, op, buffers), this.top)), {
        op: op.name,
        hook,
        reads,
        writes: [...buffers],
      });
    });
  }

  /** The outputs, and then the workspace if there is one. Throws the poison of an input that is known to have failed. */
  #allocateFor({ inputs, outputs }: DeviceOp<CpuBuffer>, workspaceBytes: number): CpuBuffer[] {
    for (let i = 0; i < inputs.length; i++) if (inputs[i].payload?.error) throw inputs[i].payload.error!;
    const buffers = new Array<CpuBuffer>(outputs.length);
    try {
      for (let i = 0; i < outputs.length; i++) buffers[i] = this.allocate(bytesOf(outputs[i]));
      if (workspaceBytes > 0) buffers.push(this.allocate(workspaceBytes));
      return buffers;
    } catch (error) {
      this.#releaseAll(buffers);
      throw error;
    }
  }

  #withoutWorkspace(op: DeviceOp<CpuBuffer>, buffers: CpuBuffer[]): CpuBuffer[] {
    if (buffers.length > op.outputs.length) this.release(buffers.pop()!);
    return buffers;
  }

  #releaseAll(buffers: readonly CpuBuffer[]): void {
    buffers.forEach((buffer) => this.release(buffer));
  }

  /** Undefined if there is no room yet, but blocks that queued commands still use may make some. */
  #tryWrite(spec: TensorSpec, data: TensorData): CpuBuffer | undefined {
    const wasIdle = this.crew.isIdle();
    try {
      return this.#write(spec, data);
    } catch (error) {
      if (wasIdle) throw error;
      return undefined;
    }
  }

  #write(spec: TensorSpec, data: TensorData): CpuBuffer {
    if (Array.isArray(data)) return new CpuBuffer(this, undefined, data.slice());
    this.crew.isIdle();
    const buffer = this.allocate(bytesOf(spec), true);
    (this.read(buffer, spec) as Float32Array).set(data as Float32Array);
    return buffer;
  }

  /** Strings and closures cannot be shared with other threads, so such an op runs here once its inputs are ready. */
  #runInJavaScript(record: OpRecord, op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const ticket = op.inputs.reduce((last, { payload }) => Math.max(last, payload?.ticket ?? 0), 0);
    return this.crew.when(ticket, () => {
      const start = clock();
      const results = runReference(
        record,
        op,
        op.inputs.map((input) => input.value ?? this.read(input.payload, input)),
      );
      if (this.host.timing) this.host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
      const outputs: CpuBuffer[] = [];
      try {
        results.forEach((data, i) => outputs.push(this.#write(op.outputs[i], data)));
        return outputs;
      } catch (error) {
        this.#releaseAll(outputs);
        throw error;
      }
    });
  }
}

export function hasStrings({ inputs, outputs }: OpSpec): boolean {
  for (let i = 0; i < inputs.length; i++) if (inputs[i].dtype === 'string') return true;
  for (let i = 0; i < outputs.length; i++) if (outputs[i].dtype === 'string') return true;
  return false;
}

/** @param buffers The outputs, and then the workspace if there is one. */
function locate(
  record: OpRecord,
  { name, attrs, inputs, outputs }: DeviceOp<CpuBuffer>,
  buffers: readonly CpuBuffer[],
): KernelCall {
  return {
    name,
    record,
    attrs,
    inputs: inputs.map(({ dtype, shape, payload, value }) => ({
      dtype,
      shape,
      address: value ? 0 : payload.block!.address,
      value,
    })),
    outputs: outputs.map(({ dtype, shape }, i) => ({
      dtype,
      shape,
      address: buffers[i].block!.address,
      value: undefined,
    })),
    workspace: buffers[outputs.length]?.block!.address ?? 0,
  };
}
