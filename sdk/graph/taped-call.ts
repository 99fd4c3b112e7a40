// A traced call that a tape records: one entry on that tape, whose gradient is a graph of its own.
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

export class TapedCall {
  /** Records the function while it is traced. */
  readonly recording: Recording;
  readonly #captures = new Map<TapeNode, Capture>();
  readonly #watchedArguments: readonly boolean[];
  #standIns: readonly TensorHandle[] = [];
  #resultCount = 0;
  #backwardGraph: Graph | undefined;
  #backward: Executable | undefined;
  /** For each argument and watched capture, its place among the backward graph's outputs, or -1. */
  #places: readonly number[] = [];
  /** Why there is no gradient. That is only an error once one is asked for. */
  #failure: unknown;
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
    const { runtime, recording } = this;
    const { builder } = tracer;
    for (const result of results) this.#meet(result);
    this.#outer = undefined;
    this.#resultCount = results.length;
    recording.ended = true;
    const captured = this.#watchedCaptures();
    const upstream = results.map((result) => builder.addInput(result));
    let gradients: (TensorHandle | null)[] = [];
    try {
      runtime.trail.collect(() => {
        gradients = backward(runtime, recording.log, {
          targets: results,
          sources: [...this.#standIns, ...captured],
          upstream,
          consume: true,
        });
      });
      tracer.finish();
      const connected = gradients.filter((gradient) => gradient !== null);
      this.#places = gradients.map((gradient) => connected.indexOf(gradient!));
      const outputs = connected.map((gradient) => builder.use(gradient));
      const graph = removeDeadCode({
        inputs: builder.inputs.slice(forward.inputs.length),
        nodes: builder.nodes.slice(forward.nodes.length),
        outputs,
      });
      const used = new Set([...graph.nodes.flatMap(({ inputs }) => inputs), ...outputs].map(({ id }) => id));
      const residuals = [...forward.inputs, ...forward.nodes.flatMap((node) => node.outputs)].filter(({ id }) =>
        used.has(id),
      );
      this.#backwardGraph = { ...graph, inputs: [...graph.inputs, ...residuals] };
      return { ...forward, outputs: [...forward.outputs, ...residuals] };
    } catch (error) {
      this.#failure = error;
      return forward;
    } finally {
      disposeAll([...gradients, ...upstream, ...captured]);
      for (const entry of recording.log.entries) entry.free();
      this.#standIns = [];
    }
  }

  compileBackward(builder: GraphBuilder): void {
    this.#backward = this.#backwardGraph && new Executable(builder, this.#backwardGraph);
  }

  /** Puts a run on the tape. Takes over the residuals among `outputs`, and returns the rest. */
  record(recording: Recording, fed: readonly TensorHandle[], outputs: readonly TensorHandle[]): TensorHandle[] {
    const results = outputs.slice(0, this.#resultCount);
    const residuals = outputs.slice(this.#resultCount);
    const captured = this.#watchedCaptures();
    const sources = [...fed, ...captured];
    const executable = this.#backward?.retain();
    const gradient: Backward = (kept, _outputs, upstream) => {
      if (!executable) throw this.#failure;
      const gradients = this.#runBackward(executable, [...(upstream as TensorHandle[]), ...kept.slice(sources.length)]);
      return this.#places.map((place) => (place < 0 ? null : () => gradients[place]));
    };
    const op = { name: 'Call', device: this.runtime.devices.host, backward: gradient };
    const [entry] = record(recording, op, sources, results, residuals);
    if (entry) entry.onFree = () => executable?.dispose();
    else executable?.dispose();
    disposeAll([...residuals, ...captured]);
    return results;
  }

  dispose(): void {
    this.#backward?.dispose();
    this.#backward = undefined;
    for (const entry of this.recording.log.entries) entry.free();
    disposeAll([...this.#captures.values()].map(({ tensor }) => tensor));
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
