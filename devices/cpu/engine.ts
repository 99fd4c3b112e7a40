// Runs single ops for a CPU device: a small one on the dispatching thread, and any other by a command to its threads.
import {
  bytesOf,
  clock,
  runReference,
  type DeviceHost,
  type DeviceOp,
  type Eventually,
  type ModuleKernel,
  type OpRecord,
  type OpSpec,
  type TensorSpec,
} from '../../sdk/index.js';
import type { CommandQueue } from './command-queue.js';
import { packCall, type Command } from './commands.js';
import {
  MAX_INLINE_NS,
  MIN_SPLIT_NS,
  sharedRecordOf,
  type CpuKernel,
  type KernelCall,
  type Shortcut,
} from './kernel.js';
import { kernelFor } from './select.js';
import { releaseAll, type CpuBuffer, type CpuStorage } from './storage.js';
import { threadedPartOf } from './threaded-kernel.js';

/** For each output, the position of the donated input that it may be written over. */
type Donors = readonly (number | undefined)[];

/** The kernel chosen for a call. Without one, the call runs its reference kernel on the dispatching thread. */
interface Choice {
  readonly outputs: readonly TensorSpec[];
  readonly record: OpRecord;
  readonly kernel: CpuKernel | undefined;
  readonly cost: number;
  readonly workspaceBytes: number;
  /** Looked up when the call is first repeated; null if the kernel has none. */
  shortcut: Shortcut | null | undefined;
}

export class Engine {
  readonly host: DeviceHost;
  readonly queue: CommandQueue;
  /** By op, for its last call. */
  readonly #choices = new Map<string, Choice>();
  #latest: Choice | undefined;

  constructor(readonly storage: CpuStorage) {
    this.host = storage.host;
    this.queue = storage.queue;
  }

  execute(op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const choice = this.#choose(op);
    if (!choice.kernel) return this.#runInJavaScript(choice.record, op);
    this.queue.collect();
    // What a plugin's code costs is unknown, so it is never run inline.
    return this.queue.isIdle && choice.cost <= MAX_INLINE_NS && !choice.record.source
      ? this.#runInline(choice, op)
      : this.#runQueued(choice, op);
  }

  runModuleKernel(op: DeviceOp<CpuBuffer>, kernel: ModuleKernel): CpuBuffer[] | undefined {
    if (hasStrings(op)) return undefined;
    const { source, hook } = kernel;
    const record = this.host.record(op.name)!;
    const threaded = threadedPartOf(kernel.code);
    if (!threaded)
      return this.#submit(record, op, 0, undefined, hook, (call) => ['kernel', this.queue.loadCode(source), call]);
    const choice = {
      outputs: op.outputs,
      record,
      kernel: threaded,
      cost: threaded.cost(op),
      workspaceBytes: threaded.workspace?.(op) ?? 0,
      shortcut: null,
    };
    this.queue.collect();
    if (choice.cost <= MAX_INLINE_NS && this.queue.isIdle) return this.#runInline(choice, op);
    const outputs = this.#submit(record, op, choice.workspaceBytes, undefined, hook, (call) => [
      'threaded',
      source,
      call,
    ]);
    if (choice.cost >= MIN_SPLIT_NS) this.queue.startHelpers();
    return outputs;
  }

  /**
   * Allocates the op's outputs, and returns them once `use` has filled them or queued the command that will.
   * If `workspaceBytes` is not 0, `use` gets a workspace after the outputs.
   */
  withBuffers(
    op: DeviceOp<CpuBuffer>,
    workspaceBytes: number,
    donors: Donors | undefined,
    use: (buffers: readonly CpuBuffer[]) => void,
  ): CpuBuffer[] {
    const buffers = this.#allocateFor(op, workspaceBytes, donors);
    try {
      use(buffers);
    } catch (error) {
      releaseNew(op, buffers);
      throw error;
    }
    return this.#withoutWorkspace(op, buffers);
  }

  async close(): Promise<void> {
    await this.storage.close();
    // Shortcuts refer to the memory.
    this.#choices.clear();
    this.#latest = undefined;
  }

  /** Whether it ran this call last, of all those of its op. The SDK then gives the same `outputs`. */
  repeats(op: OpSpec): boolean {
    if (this.#latest?.record.name !== op.name) this.#latest = this.#choices.get(op.name);
    return this.#latest?.outputs === op.outputs;
  }

  #choose(op: DeviceOp<CpuBuffer>): Choice {
    if (this.repeats(op)) {
      const last = this.#latest!;
      if (last.shortcut === undefined)
        last.shortcut = (last.cost <= MAX_INLINE_NS && last.kernel?.shortcut?.(op, this.storage.machine)) || null;
      return last;
    }
    const shared = sharedRecordOf(this.host, op.name);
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
    if (shared) this.#choices.set(op.name, (this.#latest = choice));
    return choice;
  }

  #runInline({ record, kernel, workspaceBytes, shortcut }: Choice, op: DeviceOp<CpuBuffer>): CpuBuffer[] {
    const { inputs } = op;
    const start = this.host.timing ? clock() : 0;
    const buffers = this.#allocateFor(op, workspaceBytes, donorsFor(kernel!, op));
    try {
      if (shortcut)
        shortcut(
          buffers[0].block!.address,
          inputs[0].payload.block!.address,
          inputs[inputs.length - 1].payload.block!.address,
        );
      else for (const step of kernel!.plan(locate(record, op, buffers), this.storage.machine)) step.run(0, step.units);
    } catch (error) {
      releaseNew(op, buffers);
      throw error;
    }
    if (start !== 0) this.host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
    return this.#withoutWorkspace(op, buffers);
  }

  #runQueued({ record, kernel, workspaceBytes, cost }: Choice, op: DeviceOp<CpuBuffer>): CpuBuffer[] {
    const { source } = record;
    const outputs = this.#submit(record, op, workspaceBytes, donorsFor(kernel!, op), undefined, (call) =>
      source ? ['op', this.queue.loadCode(source), call] : call,
    );
    if (!source && cost >= MIN_SPLIT_NS) this.queue.startHelpers();
    return outputs;
  }

  #submit(
    record: OpRecord,
    op: DeviceOp<CpuBuffer>,
    workspaceBytes: number,
    donors: Donors | undefined,
    hook: string | undefined,
    wrap: (call: ReturnType<typeof packCall>) => Command,
  ): CpuBuffer[] {
    return this.withBuffers(op, workspaceBytes, donors, (buffers) => {
      const reads = op.inputs.flatMap(({ payload }) => payload ?? []);
      this.queue.submit(wrap(packCall(locate(record, op, buffers), this.storage.heap.top)), {
        op: op.name,
        hook,
        reads,
        writes: [...buffers],
      });
    });
  }

  /** The outputs, and then the workspace if there is one. Throws the poison of an input that is known to have failed. */
  #allocateFor(op: DeviceOp<CpuBuffer>, workspaceBytes: number, donors: Donors | undefined): CpuBuffer[] {
    const { inputs, outputs } = op;
    for (let i = 0; i < inputs.length; i++) inputs[i].payload?.throwIfFailed();
    const buffers = new Array<CpuBuffer>(outputs.length);
    try {
      // This device's own commands run in order, but another's may read a donated input at any time.
      if (donors) this.queue.collectReaders();
      for (let i = 0; i < outputs.length; i++) {
        const donor = donors?.[i] === undefined ? undefined : inputs[donors[i]!].payload;
        buffers[i] = donor && !donor.hasReaders ? donor : this.storage.allocate(bytesOf(outputs[i]));
        if (donor) this.storage.packed.forget(donor);
      }
      if (workspaceBytes > 0) buffers.push(this.storage.allocate(workspaceBytes));
      return buffers;
    } catch (error) {
      releaseNew(op, buffers);
      throw error;
    }
  }

  #withoutWorkspace(op: DeviceOp<CpuBuffer>, buffers: CpuBuffer[]): CpuBuffer[] {
    if (buffers.length > op.outputs.length) buffers.pop()!.release();
    return buffers;
  }

  /** Strings and closures cannot be shared with other threads, so such an op runs here once its inputs are ready. */
  #runInJavaScript(record: OpRecord, op: DeviceOp<CpuBuffer>): Eventually<CpuBuffer[]> {
    const ticket = op.inputs.reduce((last, { payload }) => Math.max(last, payload?.ticket ?? 0), 0);
    return this.queue.when(ticket, () => {
      const start = clock();
      const results = runReference(
        record,
        op,
        op.inputs.map((input) => input.value ?? this.storage.read(input.payload, input)),
      );
      if (this.host.timing) this.host.recordSpan({ op: op.name, thread: 'main', start, end: clock() });
      const outputs: CpuBuffer[] = [];
      try {
        results.forEach((data, i) => outputs.push(this.storage.write(op.outputs[i], data)));
        return outputs;
      } catch (error) {
        releaseAll(outputs);
        throw error;
      }
    });
  }
}

function donorsFor(kernel: CpuKernel, op: DeviceOp<CpuBuffer>): Donors | undefined {
  for (let i = 0; i < op.inputs.length; i++) if (op.inputs[i].donated && kernel.overwrites?.(op, i)) return [i];
  return undefined;
}

/** After a failure, a donated input is still the SDK's to release. */
function releaseNew({ inputs }: DeviceOp<CpuBuffer>, buffers: readonly CpuBuffer[]): void {
  const given = new Set(inputs.map(({ payload }) => payload));
  releaseAll(buffers.filter((buffer) => !given.has(buffer)));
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
