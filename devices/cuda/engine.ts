// An open card: its tensors, and the ops on them.
import {
  allocate,
  bytesOf,
  clock,
  sizeOf,
  type DeviceHost,
  type DeviceOp,
  type HostTensor,
  type NumericData,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import {
  donatedInputs,
  FailureTracker,
  knownFailure,
  reusedPayloads,
  type Outcome,
  type Plan,
  type Tracked,
} from '../../kit/index.js';
import { Checks } from './checks.js';
import type { Compiler } from './compiler.js';
import { copyMany } from './copy-many.js';
import type { Driver } from './driver.js';
import { Kernels } from './kernels.js';
import { Memory, type Block } from './memory.js';
import type { CudaCard, CudaOptions } from './options.js';
import { Staging } from './staging.js';
import { Stream, type Mark } from './stream.js';
import { Tasks } from './tasks.js';

/** Its mark and outcome change when it is written over. */
export interface CudaTensor extends Tracked {
  readonly block: Block;
  /** Where in the stream it has been computed. */
  mark: Mark;
  outcome: Outcome;
}

/** Queues work that fills the outputs. An input that is read from host memory has the address 0. */
export type Issue = (inputs: number[], outputs: number[], faults: readonly number[]) => void;

const NONE: readonly never[] = [];

const bytesIn = ({ buffer, byteOffset, byteLength }: NumericData): Uint8Array =>
  new Uint8Array(buffer, byteOffset, byteLength);

export class Engine {
  readonly stream: Stream;
  readonly memory: Memory;
  readonly kernels: Kernels;
  readonly tasks: Tasks;
  readonly staging: Staging;
  readonly checks: Checks;
  readonly captureStreams: number[] = [];
  readonly #failures: FailureTracker;

  constructor(
    readonly cu: Driver,
    compiler: Compiler,
    readonly host: DeviceHost,
    card: CudaCard,
    { math, memoryLimit = Infinity }: CudaOptions,
  ) {
    this.stream = new Stream(cu);
    this.memory = new Memory(cu, this.stream, memoryLimit);
    this.kernels = new Kernels(cu, compiler);
    this.tasks = new Tasks(cu, this.kernels, host, {
      allowsTf32: math === 'tf32',
      capability: Number(card.computeCapability),
    });
    this.staging = new Staging(cu, this.stream);
    this.#failures = new FailureTracker(host);
    this.checks = new Checks(cu, this.stream, this.#failures);
  }

  copyIn(tensor: HostTensor): CudaTensor {
    const upload: Issue = (_, [address]) => this.staging.upload(address, bytesIn(tensor.data as NumericData));
    return this.produce({ inputs: NONE, outputs: [tensor] }, NONE, upload)[0];
  }

  copyOut(tensor: CudaTensor, { dtype, shape }: TensorSpec): TensorData {
    const data = allocate(dtype, sizeOf(shape)) as NumericData;
    this.staging.download(tensor.block.address, bytesIn(data));
    this.checks.waitFor(tensor);
    return data;
  }

  ready(tensor: CudaTensor): void {
    this.stream.wait(tensor.mark);
    this.checks.waitFor(tensor);
  }

  execute(op: DeviceOp<CudaTensor>): CudaTensor[] {
    const { memory, stream } = this;
    const task = this.tasks.ofOp(op, donatedInputs(op));
    this.kernels.load(task.sources);
    const issue: Issue = (addresses, outputs, faults) => {
      const temporaries: Block[] = [];
      try {
        addresses.push(...outputs);
        for (const bytes of task.temporaries) temporaries.push(memory.allocate(bytes));
        for (const { address } of temporaries) addresses.push(address);
        addresses.push(...faults);
        this.timed(op.name, () => task.issue(addresses, stream.handle));
        stream.pace(task.launches, task.work);
      } finally {
        for (const block of temporaries) memory.free(block);
      }
    };
    return this.produce(op, task.check ? [task.check] : NONE, issue, task.overwrites);
  }

  /**
   * The tensors that `issue` fills. They fail if an input does, or one of the `checked` plans.
   * @param overwrites For each output, the input that `issue` writes it over. If that is not donated, `issue` gets a
   *   copy of it, for which `COPY_MANY` must be loaded.
   */
  produce(
    op: Pick<DeviceOp<CudaTensor>, 'inputs' | 'outputs'>,
    checked: readonly Plan[],
    issue: Issue,
    overwrites: Plan['overwrites'] = NONE,
  ): CudaTensor[] {
    const { memory, stream } = this;
    const sources = op.inputs.map(({ payload }): CudaTensor | undefined => payload);
    const failure = knownFailure(sources);
    if (failure) throw failure;
    const reused = reusedPayloads(op, overwrites);
    let outcome: Outcome | undefined;
    const blocks: Block[] = [];
    try {
      op.outputs.forEach((output, i) => blocks.push(reused[i]?.block ?? memory.allocate(bytesOf(output))));
      const inputs = sources.map((source) => source?.block.address ?? 0);
      const outputs = blocks.map(({ address }) => address);
      const copies = overwrites.flatMap((input, i) => {
        if (input === undefined || reused[i]) return [];
        const from = inputs[input];
        return { from, to: (inputs[input] = outputs[i]), bytes: bytesOf(op.outputs[i]) };
      });
      if (copies.length > 0) copyMany(this.kernels, copies, stream.handle);
      if (checked.length === 0) issue(inputs, outputs, NONE);
      else outcome = this.checks.around(checked, sources, (faults) => issue(inputs, outputs, faults));
    } catch (error) {
      blocks.forEach((block, i) => reused[i] || memory.free(block));
      throw error;
    }
    outcome ??= this.#failures.combine(sources);
    const mark = stream.next;
    return blocks.map((block, i) =>
      reused[i] ? Object.assign(reused[i], { mark, outcome }) : { block, mark, outcome },
    );
  }

  /** Under a profiler each op has the card to itself, and is timed until it is done. */
  timed(label: string, issue: () => void): void {
    if (!this.host.timing) return issue();
    this.stream.finish();
    const start = clock();
    issue();
    this.stream.finish();
    this.host.recordSpan({ op: label, thread: 'GPU', start, end: clock() });
  }

  /** The stream must have finished. */
  close(): void {
    for (const part of [this.tasks, this.kernels, this.staging, this.checks, this.memory, this.stream]) part.close();
    for (const stream of this.captureStreams) this.cu.raw.cuStreamDestroy_v2(stream);
  }
}
