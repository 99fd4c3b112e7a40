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
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import { CpuBuffer } from './buffer.js';
import { packCall, SHARED_RECORDS, type Command } from './commands.js';
import { Crew, scratchOf } from './crew.js';
import { Heap } from './heap.js';
import type { CpuKernel, KernelCall } from './kernel.js';
import { Machine, PAGE_BYTES } from './machine.js';
import { returnMemory, takeMemory } from './memory-pool.js';
import { kernelFor } from './select.js';
import { MIN_SPLIT_NS } from './team.js';

/** Queueing an op and waking for its result costs about this much, so a shorter one runs on the calling thread. */
const MAX_INLINE_NS = 60_000;

export class Engine {
  readonly crew: Crew;
  readonly #machine: Machine;
  readonly #heap: Heap;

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

  get figures(): Record<string, number> {
    return { usedBytes: this.#heap.usedBytes, reservedBytes: this.#heap.top - this.#heap.start };
  }

  execute(op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const shared = SHARED_RECORDS.get(op.name);
    const record = shared ?? this.host.record(op.name)!;
    if (!(shared ?? record.source) || hasStrings(op)) return this.#runInJavaScript(record, op);
    const idle = this.crew.isIdle();
    const kernel = kernelFor(record, op);
    const cost = kernel.cost(op);
    // What a plugin's code costs is unknown, so it is never run here.
    if (shared && idle && cost <= MAX_INLINE_NS) return this.#runHere(record, kernel, op);
    const outputs = this.#queue(record, op, kernel.workspace?.(op) ?? 0, undefined, (call) =>
      shared ? call : ['op', this.crew.codeOf(record.source!), call],
    );
    if (shared && cost >= MIN_SPLIT_NS) this.crew.startHelpers();
    return outputs;
  }

  runModuleKernel(op: DeviceOp<CpuBuffer>, kernel: ModuleKernel): CpuBuffer[] | undefined {
    if (hasStrings(op)) return undefined;
    return this.#queue(this.host.record(op.name)!, op, 0, kernel.hook, (call) => [
      'kernel',
      this.crew.codeOf(kernel),
      call,
    ]);
  }

  copyIn({ dtype, shape, data }: HostTensor): Eventually<CpuBuffer> {
    try {
      return this.#write({ dtype, shape }, data);
    } catch (error) {
      if (this.crew.isIdle()) throw error;
      // Blocks that queued commands still use may make room.
      const kept = copyOf(dtype, data);
      return this.crew.when(this.crew.sent, () => this.#write({ dtype, shape }, kept));
    }
  }

  /** The values of a buffer that is ready: a view, not a copy. */
  read({ block, strings, error }: CpuBuffer, { dtype, shape }: TensorSpec): TensorData {
    if (error) throw error;
    return strings ?? this.#machine.view(dtype, block!.address, sizeOf(shape));
  }

  /** @param forNow It is to be written at once, rather than by the next command. */
  allocate(bytes: number, forNow = false): CpuBuffer {
    this.crew.isRead();
    return new CpuBuffer(this, this.#heap.allocate(bytes, this.crew.done, forNow));
  }

  release(buffer: CpuBuffer): void {
    if (--buffer.holds === 0 && buffer.block) this.#heap.free(buffer.block);
  }

  async close(): Promise<void> {
    await this.crew.close();
    if (!this.crew.isRead()) returnMemory(this.#machine.memory);
  }

  #runHere(record: OpRecord, kernel: CpuKernel, op: DeviceOp<CpuBuffer>): CpuBuffer[] {
    const start = this.host.timing ? clock() : 0;
    const buffers = this.#allocateFor(op, kernel.workspace?.(op) ?? 0);
    try {
      const steps = kernel.plan(locate(record, op, buffers), this.#machine);
      for (let i = 0; i < steps.length; i++) steps[i].run(0, steps[i].units);
    } catch (error) {
      this.#releaseAll(buffers);
      throw error;
    }
    if (start !== 0) this.host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
    return this.#withoutWorkspace(op, buffers);
  }

  #queue(
    record: OpRecord,
    op: DeviceOp<CpuBuffer>,
    workspaceBytes: number,
    hook: string | undefined,
    wrap: (call: ReturnType<typeof packCall>) => Command,
  ): CpuBuffer[] {
    const buffers = this.#allocateFor(op, workspaceBytes);
    try {
      const reads = op.inputs.flatMap(({ payload }) => payload ?? []);
      this.crew.queue(wrap(packCall(locate(record, op, buffers), this.#heap.top)), {
        op: op.name,
        hook,
        reads,
        writes: [...buffers],
      });
    } catch (error) {
      this.#releaseAll(buffers);
      throw error;
    }
    return this.#withoutWorkspace(op, buffers);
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

function hasStrings({ inputs, outputs }: DeviceOp<CpuBuffer>): boolean {
  for (let i = 0; i < inputs.length; i++) if (inputs[i].dtype === 'string') return true;
  for (let i = 0; i < outputs.length; i++) if (outputs[i].dtype === 'string') return true;
  return false;
}

function locate(record: OpRecord, op: DeviceOp<CpuBuffer>, buffers: readonly CpuBuffer[]): KernelCall {
  const inputs = new Array<KernelCall['inputs'][number]>(op.inputs.length);
  for (let i = 0; i < inputs.length; i++) {
    const { dtype, shape, payload, value } = op.inputs[i];
    inputs[i] = { dtype, shape, address: value ? 0 : payload.block!.address, value };
  }
  const outputs = new Array<KernelCall['inputs'][number]>(op.outputs.length);
  for (let i = 0; i < outputs.length; i++) {
    outputs[i] = {
      dtype: op.outputs[i].dtype,
      shape: op.outputs[i].shape,
      address: buffers[i].block!.address,
      value: undefined,
    };
  }
  const workspace = buffers.length > outputs.length ? buffers[outputs.length].block!.address : 0;
  return { name: op.name, record, attrs: op.attrs, inputs, outputs, workspace };
}
