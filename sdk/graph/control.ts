// Runs the control nodes of a graph. Predicates are read on the host, and each region is a graph of its own.
import { awakeClock } from '../base/async/deadline.js';
import { chain, Future, settleAll, type Eventual } from '../base/async/future.js';
import { throwIfAborted } from '../base/async/scheduler.js';
import { clock } from '../base/clock.js';
import { invalid, StatusError } from '../base/status.js';
import type { Graph, GraphNode } from '../contract/graph.js';
import { disposeAll, TensorHandle } from '../core/handle.js';
import { readInSteps, readValues, whenReady } from '../core/read.js';
import type { Runtime } from '../core/runtime.js';
import { Storage } from '../core/storage.js';
import { runLater } from '../dispatch/later.js';
import type { RunnablePiece } from './pieces.js';
import type { Donation } from './schedule.js';
import { allNodesOf } from './uses.js';

export interface LoopOptions {
  /** Ends the loop with CANCELLED, or DEADLINE_EXCEEDED for a timeout signal. */
  readonly signal?: AbortSignal;
  /** How long the whole loop may take. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
}

export interface ControlNode extends GraphNode {
  /** The regions before they were compiled. A branch has an entry for each output of the node. */
  readonly traced: readonly Graph[];
  readonly loop?: LoopOptions;
}

/** Among a branch's outputs, a value that only the other branch makes. */
export const ABSENT = -2;

/** A loop holds the thread for this long at a time. Then its outputs are left pending, and it goes on in later turns. */
const SLICE_MS = 50;

const NOT_TAKEN = new StatusError(
  'FAILED_PRECONDITION',
  'This tensor was made in a branch of cond that was not taken. Return it from both branches.',
);

interface Region {
  run(inputs: readonly TensorHandle[]): TensorHandle[];
  retain(): unknown;
  dispose(): void;
}

/** Yields each predicate, which it keeps, and is told its value. */
type Steps = Generator<TensorHandle, TensorHandle[], boolean>;

/** Region `k` of a node, and how to compile it. A loop's body may write over the state, if the function donates at all. */
export function regionOf<Options extends { readonly donation?: Donation }>(
  node: GraphNode,
  k: number,
  options: Options,
): [Graph, Options] {
  const region = node.regions![k];
  const state = node.name === 'While' && k === 1 ? node.outputs.keys() : [];
  const outputs = region.outputs.filter(({ id }) => id !== ABSENT);
  return [
    { ...region, outputs },
    {
      ...options,
      ...(node.name === 'Cond' && { inBranch: true }),
      donation: options.donation && { inputs: new Set(state) },
    },
  ];
}

/** The value of a bool with one element. On a group, every part must agree. */
export function truthOf(predicate: TensorHandle): Eventual<boolean> {
  if (!predicate.backing.hasParts) return chain(readValues(predicate, 'own'), (data) => data[0] !== 0);
  const truth = chain(whenReady(predicate), () => {
    const truths = predicate.contents!.filter(({ shape }) => !shape.includes(0)).map(truthOf);
    return chain(settleAll(truths), () => {
      const values = new Set(truths.map((each) => (each instanceof Future ? each.get() : each)));
      if (values.size === 1) return values.has(true);
      throw invalid(
        'The predicate differs between the components, which must all take the same path. Reduce it first, or use where.',
      );
    });
  });
  return readInSteps(predicate, truth);
}

/** A function that throws once the loop, or one around it, should stop. */
export function watchLoop(
  { options, checkLoops: checkOuter }: Runtime,
  { signal, timeoutMs = options.timeoutMs }: LoopOptions = {},
): () => void {
  const end = awakeClock() + timeoutMs;
  return () => {
    checkOuter?.();
    throwIfAborted(signal, 'whileLoop');
    if (awakeClock() < end) return;
    throw new StatusError(
      'DEADLINE_EXCEEDED',
      `whileLoop: the condition still held after ${timeoutMs} ms. Check it, or give a longer timeoutMs.`,
      { op: 'While' },
    );
  };
}

/** Loops that `run` starts also stop when `check` throws. */
export function inLoop<T>(runtime: Runtime, check: (() => void) | undefined, run: () => T): T {
  const outer = runtime.checkLoops;
  runtime.checkLoops = check;
  try {
    return run();
  } finally {
    runtime.checkLoops = outer;
  }
}

function* branch(
  runtime: Runtime,
  node: ControlNode,
  regions: readonly Region[],
  [predicate, ...inputs]: readonly TensorHandle[],
): Steps {
  const k = (yield predicate) ? 0 : 1;
  const made = regions[k].run(inputs).reverse();
  return node.traced[k].outputs.map(({ id, dtype, shape }) => {
    if (id !== ABSENT) return made.pop()!;
    const storage = new Storage(runtime.devices.host, 0, 'kernel');
    storage.error = NOT_TAKEN;
    return new TensorHandle(dtype, shape, storage);
  });
}

function* loop(
  check: () => void,
  node: ControlNode,
  [condition, body]: readonly Region[],
  inputs: readonly TensorHandle[],
): Steps {
  const captured = inputs.slice(node.outputs.length);
  let state = inputs.slice(0, node.outputs.length).map((input) => input.share());
  try {
    for (;;) {
      using predicate = condition.run([...state, ...captured])[0];
      if (!(yield predicate)) return state.map((each) => each.share());
      check();
      const next = body.run([...state, ...captured]);
      disposeAll(state);
      state = next;
    }
  } finally {
    disposeAll(state);
  }
}

/** One run of a control node. It keeps its inputs and regions until it has ended. */
class Run {
  results: TensorHandle[] | undefined;
  /** The predicate that the steps are waiting for. */
  answer: Eventual<boolean> = false;
  readonly #inputs: readonly TensorHandle[];
  readonly #steps: Steps;
  readonly #check: (() => void) | undefined;

  constructor(
    readonly runtime: Runtime,
    node: ControlNode,
    readonly regions: readonly Region[],
    inputs: readonly TensorHandle[],
  ) {
    this.#inputs = inputs.map((input) => input.share());
    for (const region of regions) region.retain();
    const check = node.name === 'While' ? watchLoop(runtime, node.loop) : undefined;
    this.#check = check ?? runtime.checkLoops;
    this.#steps = check ? loop(check, node, regions, this.#inputs) : branch(runtime, node, regions, this.#inputs);
  }

  /** Goes on until it ends, `until` has passed, or `wait` gives up on a predicate. */
  advance(until: number, wait: (answer: Future<boolean>) => void): void {
    try {
      do {
        const { answer } = this;
        if (answer instanceof Future && answer.state === 'pending') wait(answer);
        if (answer instanceof Future && answer.state === 'pending') return;
        const step = inLoop(this.runtime, this.#check, () =>
          this.#steps.next(answer instanceof Future ? answer.get() : answer),
        );
        if (step.done) return this.#end(step.value);
        this.answer = truthOf(step.value);
      } while (clock() < until);
    } catch (error) {
      this.#end(undefined);
      throw error;
    }
  }

  #end(results: TensorHandle[] | undefined): void {
    this.results = results;
    this.#steps.return([]);
    disposeAll(this.#inputs);
    for (const region of this.regions) region.dispose();
  }
}

export function prepareControl(runtime: Runtime, node: ControlNode, regions: readonly Region[]): RunnablePiece {
  const { scheduler, devices } = runtime;
  // Later ops would overtake its use of a variable. A custom device keeps all its calls in order, so one that waited
  // for a pending result would hold up the very ops that make it.
  const mustFinish =
    node.inputs.some(({ dtype }) => dtype === 'resource') ||
    [...node.outputs, ...node.traced.flatMap(allNodesOf)].some(({ device }) => devices.get(device).isCustom);
  const run = (inputs: readonly TensorHandle[]): readonly TensorHandle[] => {
    const started = new Run(runtime, node, regions, inputs);
    const until = mustFinish ? Infinity : clock() + SLICE_MS;
    started.advance(until, (answer) => {
      if (mustFinish) scheduler.block(answer, `${node.name}, which assigns a variable or runs on a wrapper or group,`);
      else scheduler.blockUntil(() => answer.state !== 'pending' || clock() > until);
    });
    return (
      started.results ??
      runLater(
        node.name,
        devices.get(node.device),
        finishLater(runtime, started),
        [],
        node.outputs,
        () => started.results!,
      )
    );
  };
  return { inputs: node.inputs, outputs: node.outputs, run };
}

function finishLater({ scheduler, scopes, placements }: Runtime, run: Run): Future<void> {
  const finished = new Future<void>(scheduler);
  let until = 0;
  const resume = (): void => {
    if (clock() > until) {
      return scheduler.nextTurn().whenSettled(() => {
        until = clock() + SLICE_MS;
        resume();
      });
    }
    try {
      scopes.runBare('silent', () => placements.replay([], () => run.advance(until, () => undefined)));
    } catch (error) {
      return finished.reject(error);
    }
    if (run.results) finished.resolve();
    else if (run.answer instanceof Future) run.answer.whenSettled(resume);
    else scheduler.post(resume);
  };
  resume();
  return finished;
}
