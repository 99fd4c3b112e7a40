// A compiled graph. Its first runs launch its nodes one by one, and later ones replay them as one CUDA graph.
// A graph has its addresses fixed, so it works in the device's scratch memory. Inputs that have been seen to move are
// copied there first, and outputs are copied out; constants and unchanged weights are read where they are, and a
// donated input that keeps its address is updated where it is.
import type { Plan } from '../../kit/index.js';
import type { CompilerGraph, DeviceOp } from '../../sdk/index.js';
import { capture } from './capture.js';
import { COPY_MANY, copyMany } from './copy-many.js';
import type { CudaTensor, Engine, Issue } from './engine.js';
import { dependenciesOf, layOut, Values, type Layout } from './layout.js';
import { isOutOfMemory } from './memory.js';
import { NativeError } from './native.js';
import type { KernelSource } from './print.js';
import type { TaskNode } from './tasks.js';

/** Two runs show which inputs change their address. */
const RUNS_BEFORE_CAPTURE = 2;
const MIN_LAUNCHES = 4;
/** Copying this much takes about as long as a launch. */
const BYTES_PER_LAUNCH = 2 << 20;
/** How many nodes apart two may be and still overlap. More holds more memory. */
const OVERLAP = 6;
/** Another thread can invalidate a capture, and memory can be short for a while. */
const MAX_FAILURES = 3;

interface Replay {
  readonly layout: Layout;
  readonly scratch: number;
  readonly graph: number;
}

export interface ReplayCounts {
  totalCaptures: number;
  totalReplays: number;
}

export class CudaProgram {
  readonly #engine: Engine;
  readonly #counts: ReplayCounts;
  readonly #nodes: readonly TaskNode[];
  readonly #sources: readonly KernelSource[];
  readonly #checked: readonly Plan[];
  readonly #overwrites: Plan['overwrites'];
  readonly #values: Values;
  readonly #layout: Layout;
  readonly #launches: number;
  readonly #work: number;
  /** The inputs that keep their address from run to run, with that address. */
  #fixed: Map<number, number> | undefined;
  /** For each input that is written over: its last address, and for how many runs it has had that. */
  readonly #stays = new Map<number, { address: number; runs: number }>();
  #replay: Replay | undefined;
  #runs = 0;
  #failures = 0;

  constructor(engine: Engine, graph: CompilerGraph, counts: ReplayCounts) {
    this.#engine = engine;
    this.#counts = counts;
    const planned = engine.tasks.ofGraph(graph);
    this.#nodes = planned.nodes;
    this.#overwrites = planned.overwrites;
    for (const input of planned.overwrites) if (input !== undefined) this.#stays.set(input, { address: 0, runs: 0 });
    const tasks = this.#nodes.map(({ task }) => task);
    const values = (this.#values = new Values(graph, planned));
    this.#layout = layOut(values, new Set([...values.inputIds, ...values.resultIds]), 0);
    this.#checked = tasks.flatMap(({ check }) => check ?? []);
    this.#launches = tasks.reduce((total, { launches }) => total + launches, 0);
    this.#work = tasks.reduce((total, { work }) => total + work, 0);
    const copies = this.#launches >= MIN_LAUNCHES || this.#stays.size > 0;
    const sources = [...tasks.flatMap((task) => task.sources), ...(copies ? [COPY_MANY] : [])];
    this.#sources = [...new Map(sources.map((source) => [source.name, source])).values()];
  }

  run(op: DeviceOp<CudaTensor>): CudaTensor[] {
    this.#engine.kernels.load(this.#sources);
    const issue: Issue = (inputs, outputs, faults) => {
      const results = [...outputs, ...faults];
      this.#noteAddresses(inputs);
      const replay = this.#runs++ < RUNS_BEFORE_CAPTURE || this.#engine.host.timing ? undefined : this.#prepareReplay();
      if (replay) this.#launchGraph(replay, inputs, results);
      else this.#launchNodes(inputs, results);
    };
    return this.#engine.produce(op, this.#checked, issue, this.#overwrites);
  }

  /** The driver keeps a graph that is under way until it is done. */
  forgetReplay(): void {
    if (this.#replay) this.#engine.cu.raw.cuGraphExecDestroy(this.#replay.graph);
    this.#replay = undefined;
  }

  #noteAddresses(inputs: readonly number[]): void {
    const { inputIds } = this.#values;
    const fixed = (this.#fixed ??= new Map(inputIds.map((id, i) => [id, inputs[i]])));
    inputIds.forEach((id, i) => fixed.get(id) !== inputs[i] && fixed.delete(id) && this.forgetReplay());
    // A cache moves when it is made anew, and then stays. It must not be copied in and out from then on.
    for (const [i, stay] of this.#stays) {
      stay.runs = stay.address === inputs[i] ? stay.runs + 1 : 1;
      stay.address = inputs[i];
      if (stay.runs <= RUNS_BEFORE_CAPTURE || fixed.has(inputIds[i])) continue;
      fixed.set(inputIds[i], inputs[i]);
      this.forgetReplay();
    }
  }

  #addressesOf(node: number, { offsets }: Layout, scratch: number, outside: ReadonlyMap<number, number>): number[] {
    return this.#values.slots[node].map((id) =>
      offsets.has(id) ? scratch + offsets.get(id)! : (outside.get(id) ?? 0),
    );
  }

  #launchNodes(inputs: readonly number[], outputs: readonly number[]): void {
    const [engine, { inputIds, resultIds }] = [this.#engine, this.#values];
    const scratch = engine.memory.scratch(this.#layout.bytes);
    const outside = new Map(inputIds.map((id, i) => [id, inputs[i]]));
    resultIds.forEach((id, i) => outside.set(id, outputs[i]));
    this.#nodes.forEach(({ task, label }, node) => {
      engine.timed(label, () =>
        task.issue(this.#addressesOf(node, this.#layout, scratch, outside), engine.stream.handle),
      );
      engine.stream.pace(task.launches, task.work);
    });
  }

  #launchGraph({ layout, scratch, graph }: Replay, inputs: readonly number[], outputs: readonly number[]): void {
    const [{ cu, kernels, stream }, { inputIds, resultIds, bytes }] = [this.#engine, this.#values];
    const inside = (id: number): number => scratch + layout.offsets.get(id)!;
    const moved = inputIds.flatMap((id, i) =>
      this.#fixed!.has(id) ? [] : { from: inputs[i], to: inside(id), bytes: bytes.get(id)! },
    );
    copyMany(kernels, moved, stream.handle);
    cu.cuGraphLaunch(graph, stream.handle);
    this.#counts.totalReplays++;
    stream.pace(this.#launches, this.#work);
    const results = resultIds.flatMap((id, i) =>
      this.#fixed!.has(id) ? [] : { from: inside(id), to: outputs[i], bytes: bytes.get(id)! },
    );
    copyMany(kernels, results, stream.handle);
  }

  /** Undefined if a replay would be no faster, or cannot be captured just now. */
  #prepareReplay(): Replay | undefined {
    const [{ cu, memory, captureStreams }, values, fixed] = [this.#engine, this.#values, this.#fixed!];
    if (this.#launches < MIN_LAUNCHES || this.#failures >= MAX_FAILURES) return undefined;
    if (!this.#replay) {
      const copied = [...values.inputIds, ...values.resultIds].filter((id) => !fixed.has(id));
      const bytes = copied.reduce((total, id) => total + values.bytes.get(id)!, 0);
      if (bytes > this.#launches * BYTES_PER_LAUNCH) return undefined;
    }
    try {
      const layout = this.#replay?.layout ?? layOut(values, new Set(fixed.keys()), OVERLAP);
      const scratch = memory.scratch(layout.bytes);
      if (this.#replay?.scratch === scratch) return this.#replay;
      this.forgetReplay();
      const graph = capture(cu, captureStreams, dependenciesOf(values, layout), (node, stream) =>
        this.#nodes[node].task.issue(this.#addressesOf(node, layout, scratch, fixed), stream),
      );
      this.#counts.totalCaptures++;
      return (this.#replay = { layout, scratch, graph });
    } catch (error) {
      if (!(error instanceof NativeError) && !isOutOfMemory(error)) throw error;
      this.#failures++;
      return undefined;
    }
  }
}
