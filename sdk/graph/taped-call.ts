// A traced call that a tape records: one entry on that tape for each result, whose gradient is a graph of its own.
import type { Runtime } from '../runtime.js';
import { StatusError } from '../status.js';
import { backward } from '../tape/backward.js';
import { alias, nodeOf, type Backward, type TapeNode } from '../tape/entry.js';
import { isRecording, record, type Recording, type TapeLog } from '../tape/recording.js';
import { isFloat } from '../values/dtype.js';
import { disposeAll, type TensorHandle } from '../values/handle.js';
import { isTraced, type GraphBuilder } from './builder.js';
import { Executable } from './executable.js';
import type { Graph } from './graph.js';
import { removeDeadCode } from './passes/dead-code.js';
import type { Tracer } from './tracer.js';

export function isWatched({ node, storage }: Pick<TensorHandle, 'node' | 'storage'>, log: TapeLog): boolean {
  return storage.cell?.trainable === true || (node !== undefined && log.watched.has(node));
}

/** A float tensor or variable that the function found in its surroundings. The handle is owned, and known to no tape. */
interface Capture {
  readonly tensor: TensorHandle;
  readonly watched: boolean;
}

/** One result's gradient. Results are kept apart because one that is no target must add nothing, not even a zero. */
interface ResultGradient {
  readonly result: number;
  /** From the result's upstream gradient and then the residuals. */
  readonly graph?: Graph;
  executable?: Executable;
  /** The values that it needs, as places among the forward graph's outputs. */
  readonly residuals: readonly number[];
  /** For each argument and watched capture, its place among the graph's outputs, or -1. */
  readonly places: readonly number[];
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
  #gradients: readonly ResultGradient[] = [];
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
    this.recording = { log, paused: false, outer: undefined, ended: false };
  }

  watch(standIns: readonly TensorHandle[]): void {
    this.#standIns = standIns;
    for (const standIn of standIns.filter((_, i) => this.#watchedArguments[i]))
      this.recording.log.watched.add(nodeOf(standIn));
  }

  /** Whether `outer` watches the same captures as the tape that this was traced under. */
  suits(outer: TapeLog): boolean {
    for (const [node, { tensor, watched }] of this.#captures)
      if (isWatched({ node, storage: tensor.storage }, outer) !== watched) return false;
    return true;
  }

  /** Traces the gradient, and returns `forward` with more outputs: the values that the gradient needs. */
  traceBackward(tracer: Tracer, forward: Graph, results: readonly TensorHandle[]): Graph {
    for (const result of results) this.#meet(result);
    this.#outer = undefined;
    this.#resultCount = results.length;
    this.recording.ended = true;
    const captured = this.#watchedCaptures();
    const sources = [...this.#standIns, ...captured];
    const outputs = [...forward.outputs];
    this.#gradients = results.flatMap((target, result): ResultGradient[] => {
      if (!isFloat(target.dtype)) return [];
      try {
        const { graph, places } = this.#traceGradient(tracer, forward, target, sources);
        const used = new Set([...graph.nodes.flatMap(({ inputs }) => inputs), ...graph.outputs].map(({ id }) => id));
        const needed = [...forward.inputs, ...forward.nodes.flatMap((node) => node.outputs)].filter(({ id }) =>
          used.has(id),
        );
        const residuals = needed.map((value) => outputs.push(value) - 1);
        return [{ result, graph: { ...graph, inputs: [...graph.inputs, ...needed] }, residuals, places }];
      } catch (failure) {
        return [{ result, residuals: [], places: [], failure }];
      }
    });
    disposeAll(captured);
    for (const entry of this.recording.log.entries) entry.free();
    this.#standIns = [];
    return { ...forward, outputs };
  }

  compileBackward(builder: GraphBuilder, fuses: boolean): void {
    for (const gradient of this.#gradients)
      gradient.executable = gradient.graph && new Executable(builder, gradient.graph, fuses);
  }

  /** Puts a run on the tape. Takes over the residuals among `outputs`, and returns the rest. */
  record(recording: Recording, fed: readonly TensorHandle[], outputs: readonly TensorHandle[]): TensorHandle[] {
    const captured = this.#watchedCaptures();
    const sources = [...fed, ...captured];
    for (const { result, executable, residuals, places, failure } of this.#gradients) {
      if (executable && places.every((place) => place < 0)) continue;
      const gradient: Backward = (kept, _outputs, [upstream]) => {
        if (!executable) throw failure;
        const gradients = this.#runBackward(executable, [upstream as TensorHandle, ...kept.slice(sources.length)]);
        return places.map((place) => (place < 0 ? null : () => gradients[place]));
      };
      const op = { name: 'Call', device: outputs[result].storage.device, backward: gradient };
      const [entry] = record(
        recording,
        op,
        sources,
        [outputs[result]],
        residuals.map((place) => outputs[place]),
      );
      if (!entry || !executable) continue;
      executable.retain();
      entry.onFree = () => executable.dispose();
    }
    disposeAll([...outputs.slice(this.#resultCount), ...captured]);
    return outputs.slice(0, this.#resultCount);
  }

  dispose(): void {
    for (const { executable } of this.#gradients) executable?.dispose();
    this.#gradients = [];
    for (const entry of this.recording.log.entries) entry.free();
    disposeAll([...this.#captures.values()].map(({ tensor }) => tensor));
  }

  #traceGradient(
    tracer: Tracer,
    forward: Graph,
    target: TensorHandle,
    sources: readonly TensorHandle[],
  ): { graph: Graph; places: number[] } {
    const { runtime, recording } = this;
    const { builder } = tracer;
    const first = builder.nodes.length;
    using upstream = builder.addInput(target);
    let gradients: (TensorHandle | null)[] = [];
    try {
      runtime.trail.collect(() => {
        gradients = backward(runtime, recording.log, {
          targets: [target],
          sources,
          upstream: [upstream],
          consume: false,
        });
      });
      tracer.finish();
      const connected = gradients.filter((gradient) => gradient !== null);
      const outputs = connected.map((gradient) => builder.use(gradient));
      // The builder packs a group's tensor once, perhaps for an earlier result's gradient.
      const packs = builder.nodes.slice(forward.nodes.length, first).filter(({ kind }) => kind === 'pack');
      const graph = removeDeadCode({
        inputs: builder.inputs.slice(-1),
        nodes: [...packs, ...builder.nodes.slice(first)],
        outputs,
      });
      return { graph, places: gradients.map((gradient) => connected.indexOf(gradient!)) };
    } finally {
      disposeAll(gradients);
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
    const { recording, tidy } = runtime.scopes.current();
    if (runtime.tracer || isRecording(recording)) {
      const message =
        'The gradient of a ctx.fn call is compiled, so it cannot be recorded or traced in its turn. Start the outer tape or function before that call.';
      throw new StatusError('UNIMPLEMENTED', message, { op: 'Call' });
    }
    return executable.run(inputs).map((gradient) => runtime.lifetimes.track(gradient, tidy));
  }
}
