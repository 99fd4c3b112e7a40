// A traced call that a tape records: one entry on that tape for each segment, whose gradient is a graph of its own.
import { isFloat } from '../base/dtype.js';
import { StatusError } from '../base/status.js';
import type { Graph, GraphNode, GraphValue } from '../contract/graph.js';
import { disposeAll, isTraced, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import type { Cell } from '../core/storage.js';
import type { TapeNode } from '../core/tape-node.js';
import { assignedSince, cannotRunAgain } from '../core/variable-uses.js';
import { backward } from '../tape/backward.js';
import { alias, nodeOf, type Backward } from '../tape/entry.js';
import { isRecording, isWatched, record, Recording, recordingIn, type TapeLog } from '../tape/recording.js';
import { segmentsOf, type Segment } from '../tape/segments.js';
import type { GraphBuilder } from './builder.js';
import { Executable, type ExecutableOptions } from './executable.js';
import { removeDeadCode } from './passes/dead-code.js';
import { Tracer } from './tracer.js';
import { idsUsedBy } from './uses.js';

/** A float tensor or variable that the function found in its surroundings. The handle is owned, and known to no tape. */
interface Capture {
  readonly tensor: TensorHandle;
  readonly watched: boolean;
}

/** Its numbers are places among a call's tensors: the arguments, the watched captures, and then the graph's outputs. */
interface SegmentGradient {
  readonly inputs: readonly number[];
  readonly outputs: readonly number[];
  /** The values that the graph needs. */
  readonly residuals: readonly number[];
  /** From the outputs' upstream gradients and then the residuals, the inputs' gradients. */
  readonly graph?: Graph;
  executable?: Executable;
  /** The variables that the graph reads again, and that must be as the call found them. */
  readonly readAgain?: readonly Cell[];
  /** Why there is no graph. That is only an error once the gradient is asked for. */
  readonly failure?: unknown;
}

export class TapedCall {
  /** Records the function while it is traced. */
  readonly recording: Recording;
  readonly #captures = new Map<TapeNode, Capture>();
  readonly #watchedArguments: readonly boolean[];
  #standIns: readonly TensorHandle[] = [];
  #resultCount = 0;
  #gradients: readonly SegmentGradient[] = [];
  /** Results that are an argument, a capture or an earlier result, as the places of the original and of the result. */
  readonly #copies: [number, number][] = [];
  #outer: TapeLog | undefined;

  /** @param fed The call's tensor arguments. Which of them `outer` watches is part of the signature. */
  constructor(
    readonly runtime: Runtime,
    outer: TapeLog,
    fed: readonly TensorHandle[],
  ) {
    const log: TapeLog = {
      watched: new WeakSet(),
      entries: new Set(),
      spent: false,
      meet: (input) => this.#meet(input),
    };
    this.#outer = outer;
    this.#watchedArguments = fed.map((tensor) => isWatched(tensor, outer));
    this.recording = new Recording(log, false, undefined);
  }

  watch(standIns: readonly TensorHandle[]): void {
    this.#standIns = standIns;
    for (const standIn of standIns.filter((_, i) => this.#watchedArguments[i]))
      this.recording.log.watched.add(nodeOf(standIn));
  }

  /** Whether `outer` watches the same captures as the tape that this was traced under. */
  suits(outer: TapeLog): boolean {
    for (const [node, { tensor, watched }] of this.#captures) {
      using capture = alias(tensor, node);
      if (isWatched(capture, outer) !== watched) return false;
    }
    return true;
  }

  /** Traces the gradient, and returns `forward` with more outputs: what passes between segments, and the residuals. */
  traceBackward(tracer: Tracer, forward: Graph, results: readonly TensorHandle[]): Graph {
    const { builder } = tracer;
    for (const result of results) this.#meet(result);
    this.#outer = undefined;
    this.#resultCount = results.length;
    this.recording.ended = true;
    const captured = this.#watchedCaptures();
    const sources = [...this.#standIns, ...captured];
    const outputs = [...forward.outputs];
    const places = new Map(sources.map(({ node }, place) => [node, place]));
    results.forEach(({ node }, i) => {
      if (node && places.has(node)) this.#copies.push([places.get(node)!, sources.length + i]);
      else places.set(node, sources.length + i);
    });
    const segments = segmentsOf(this.recording.log, results);
    try {
      for (const value of segments.flatMap((segment) => segment.outputs))
        if (!places.has(value.node)) places.set(value.node, sources.length + outputs.push(builder.use(value)) - 1);
      const nodes = [...builder.nodes];
      const made = [...forward.inputs, ...nodes.flatMap((node) => node.outputs)];
      const values = new Map(made.map((value) => [value.id, value]));
      const kept = new Map<GraphValue, number>();
      const keep = (value: GraphValue): number => {
        if (!kept.has(value)) kept.set(value, sources.length + outputs.push(value) - 1);
        return kept.get(value)!;
      };
      const packs = new Map<number, GraphNode>();
      const placesOf = (tensors: readonly TensorHandle[]): number[] => tensors.map(({ node }) => places.get(node)!);
      this.#gradients = segments.flatMap((segment): SegmentGradient | [] => {
        const ends = { inputs: placesOf(segment.inputs), outputs: placesOf(segment.outputs), residuals: [] };
        try {
          const known = tracer.readAgain.length;
          const { graph, connected } = this.#traceGradient(tracer, segment, packs);
          const readAgain = tracer.readAgain.slice(known);
          if (connected.length === 0) return [];
          const needed = idsUsedBy(graph).flatMap((id) => values.get(id) ?? []);
          const inputs = [...graph.inputs, ...needed];
          return {
            ...ends,
            inputs: placesOf(connected),
            residuals: needed.map(keep),
            graph: { ...graph, inputs },
            readAgain,
          };
        } catch (failure) {
          return { ...ends, failure };
        }
      });
      return { ...forward, nodes, outputs };
    } finally {
      disposeAll([...captured, ...segments.flatMap((segment) => segment.outputs)]);
      for (const entry of this.recording.log.entries) entry.free();
      this.#standIns = [];
    }
  }

  compileBackward(builder: GraphBuilder, options: ExecutableOptions): void {
    for (const gradient of this.#gradients)
      gradient.executable = gradient.graph && new Executable(builder, gradient.graph, options);
  }

  /** Puts a run on the tape. Takes over the residuals among `outputs`, and returns the rest. */
  record(recording: Recording, fed: readonly TensorHandle[], outputs: readonly TensorHandle[]): TensorHandle[] {
    const captured = this.#watchedCaptures();
    const tensors = [...fed, ...captured, ...outputs];
    const start = this.runtime.variableUses.assignments;
    const at = (places: readonly number[]): TensorHandle[] => places.map((place) => tensors[place]);
    try {
      for (const segment of this.#gradients) {
        const { executable, inputs, failure, readAgain = [] } = segment;
        const gradient: Backward = (kept, _outputs, upstream) => {
          if (!executable) throw failure;
          if (assignedSince(start, readAgain).length > 0) throw cannotRunAgain();
          const given = [...(upstream as TensorHandle[]), ...kept.slice(inputs.length)];
          return this.#runBackward(executable, given).map((gradient) => () => gradient);
        };
        const made = at(segment.outputs);
        const op = { name: 'Call', device: made[0].storage.device, backward: gradient };
        const [entry] = record(recording, op, at(inputs), made, at(segment.residuals));
        if (!entry || !executable) continue;
        executable.retain();
        entry.onFree = () => executable.dispose();
      }
      for (const [original, result] of this.#copies) recording.recordCopy(tensors[original], tensors[result]);
      return outputs.slice(0, this.#resultCount);
    } catch (error) {
      disposeAll(outputs);
      throw error;
    } finally {
      disposeAll([...outputs.slice(this.#resultCount), ...captured]);
    }
  }

  dispose(): void {
    for (const { executable } of this.#gradients) executable?.dispose();
    this.#gradients = [];
    for (const entry of this.recording.log.entries) entry.free();
    disposeAll([...this.#captures.values()].map(({ tensor }) => tensor));
  }

  /** @param packs The nodes that earlier segments made to pack a group's tensor, which the builder does only once. */
  #traceGradient(
    tracer: Tracer,
    { entries, inputs: sources, outputs: targets }: Segment,
    packs: Map<number, GraphNode>,
  ): { graph: Graph; connected: TensorHandle[] } {
    const { runtime, recording } = this;
    const { builder } = tracer;
    const first = builder.nodes.length;
    const upstream = targets.map((target) => builder.addInput(target));
    let gradients: (TensorHandle | null)[] = [];
    try {
      runtime.placements.collect(() => {
        const log = { watched: recording.log.watched, entries };
        gradients = backward(runtime, log, { targets, sources, upstream, consume: false });
      });
      tracer.finish();
      const outputs = gradients.flatMap((gradient) => (gradient ? builder.use(gradient) : []));
      const own = { inputs: builder.inputs.slice(-targets.length), nodes: builder.nodes.slice(first), outputs };
      const earlier = new Set<GraphNode>();
      const borrow = (id: number): void => {
        const pack = packs.get(id);
        for (const part of pack?.inputs ?? []) borrow(part.id);
        if (pack) earlier.add(pack);
      };
      idsUsedBy(own).forEach(borrow);
      return {
        graph: removeDeadCode({ ...own, nodes: [...earlier, ...own.nodes] }),
        connected: sources.filter((_, i) => gradients[i]),
      };
    } finally {
      for (const node of builder.nodes.slice(first)) if (node.kind === 'pack') packs.set(node.outputs[0].id, node);
      disposeAll([...gradients, ...upstream]);
    }
  }

  #meet(input: TensorHandle): void {
    const { storage, dtype } = input;
    if (!this.#outer || isTraced(input) || storage.isVirtual || !isFloat(storage.cell?.dtype ?? dtype)) return;
    const node = nodeOf(input);
    const { watched } = this.recording.log;
    // What this log watches already was computed inside the function, or has been met before.
    if (this.#captures.has(node) || (watched.has(node) && dtype !== 'resource')) return;
    const capture = { tensor: input.share(), watched: isWatched(input, this.#outer) };
    this.#captures.set(node, capture);
    if (capture.watched) watched.add(node);
  }

  #watchedCaptures(): TensorHandle[] {
    return [...this.#captures].filter(([, { watched }]) => watched).map(([node, { tensor }]) => alias(tensor, node));
  }

  #runBackward(executable: Executable, inputs: readonly TensorHandle[]): TensorHandle[] {
    const { runtime } = this;
    const scope = runtime.scopes.current();
    const { tidy } = scope;
    if (runtime.executor instanceof Tracer || isRecording(recordingIn(scope))) {
      const message =
        'The gradient of a ctx.fn call is compiled, so it cannot be recorded or traced in its turn. Start the outer tape or function before that call.';
      throw new StatusError('UNIMPLEMENTED', message, { op: 'Call' });
    }
    return executable.run(inputs).map((gradient) => runtime.lifetimes.track(gradient, tidy));
  }
}
