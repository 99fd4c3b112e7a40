// Runs a function once on stand-ins, and makes something that can be run of what it did.
import { isThenable, onRejection } from '../base/async/future.js';
import { LIMITS } from '../base/limits.js';
import { invalid, StatusError } from '../base/status.js';
import type { Explanation } from '../contract/explanation.js';
import type { Graph } from '../contract/graph.js';
import { isTensor } from '../contract/tensor.js';
import type { CallHook } from '../core/executor.js';
import { checkTensor, disposeAll, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import type { Cell } from '../core/storage.js';
import { assignedSince, type VariableUses } from '../core/variable-uses.js';
import { Executable, type ExecutableOptions } from './executable.js';
import { checkResult, isFed, mapLeaves } from './structure.js';
import type { TapedCall } from './taped-call.js';
import { Tracer } from './tracer.js';
import { allNodesOf } from './uses.js';

/** Stands in a result for one of the graph's outputs. */
class Output {
  constructor(readonly index: number) {}
}

export class Trace {
  /** Its outputs are the function's, and then those that only the gradient needs. */
  readonly executable: Executable;
  /** For observers, who would otherwise hear of no op. */
  readonly placements: readonly Explanation[];
  /** It made variables, and holds their first assignments. */
  readonly once: boolean;
  readonly #hooks: readonly CallHook[];
  readonly #written: readonly TensorHandle[];
  readonly #uses: VariableUses;
  readonly #read = new Set<Cell>();
  readonly #assigned: readonly Cell[];
  #result: unknown;

  /** @param taped Set if a tape is recording the call. */
  constructor(
    runtime: Runtime,
    f: (...args: never[]) => unknown,
    args: readonly unknown[],
    tensors: readonly TensorHandle[],
    readonly taped: TapedCall | undefined,
    readonly options: ExecutableOptions,
  ) {
    const tracer = new Tracer(runtime);
    const { builder } = tracer;
    const standIns = new Map<unknown, TensorHandle>();
    const uses = (this.#uses = runtime.variableUses);
    const start = uses.assignments;
    let graph!: Graph;
    let placements!: Trace['placements'];
    runtime.executor = tracer;
    try {
      // It returns nothing, which `tidy` would search for tensors.
      tidy(runtime, { recorder: taped?.recording }, () => {
        const results: TensorHandle[] = [];
        placements = runtime.placements.collect(() => {
          for (const tensor of tensors) standIns.set(tensor, builder.addInput(tensor));
          taped?.watch([...standIns.values()]);
          const fed = args.map((arg) => mapLeaves(arg, (leaf) => (isFed(leaf) ? standIns.get(leaf) : leaf)));
          const returned = uses.collect(this.#read, () => callNested(runtime, f, fed as never[]));
          checkNotAsync(returned);
          this.#result = mapLeaves(returned, (leaf) => {
            if (!isTensor(leaf)) return (checkResult(leaf), leaf);
            return new Output(results.push(checkTensor(runtime, leaf, 'ctx.fn: a result')) - 1);
          });
        });
        tracer.finish();
        const outputs = results.map((result) => builder.use(result));
        graph = { inputs: [...builder.inputs], nodes: [...builder.nodes], outputs };
        if (taped) graph = taped.traceBackward(tracer, graph, results);
      });
    } catch (error) {
      tracer.abandon();
      taped?.dispose();
      throw error;
    } finally {
      runtime.executor = runtime.eager;
      disposeAll([...standIns.values()]);
      builder.close();
    }
    this.placements = placements;
    this.once = tracer.madeVariables;
    this.#assigned = assignedSince(start, builder.variables);
    this.#hooks = [...tracer.hooks.values()];
    this.#written = (this.#hooks.length > 0 ? allNodesOf(graph) : [])
      .filter(({ kind, name }) => kind === 'variable' && name === 'AssignVariableOp')
      .map(({ inputs }) => builder.constants.get(inputs[0].id)!.unowned());
    try {
      this.executable = runtime.placements.replay([], () => new Executable(builder, graph, options));
      runtime.placements.replay([], () => taped?.compileBackward(builder, options));
    } catch (error) {
      this.dispose();
      throw error;
    } finally {
      disposeAll([...builder.constants.values()]);
    }
  }

  /** Whether the function would still be traced to this graph. */
  get isCurrent(): boolean {
    return this.#hooks.every((hook) => hook.holds?.() ?? true);
  }

  /** Borrows the inputs, and hands over the outputs. */
  run(inputs: readonly TensorHandle[]): TensorHandle[] {
    for (const cell of this.#read) this.#uses.noteRead(cell);
    for (const cell of this.#assigned) this.#uses.noteAssignment(cell);
    return this.#runInHooks(inputs, 0);
  }

  #runInHooks(inputs: readonly TensorHandle[], hooked: number): TensorHandle[] {
    if (hooked === this.#hooks.length) return this.executable.run(inputs);
    return this.#hooks[hooked].around(
      () => this.#runInHooks(inputs, hooked + 1),
      this.#written,
      this.options.donation !== undefined,
    );
  }

  /** The function's result, with `outputs` in it. */
  resultOf(outputs: readonly TensorHandle[]): unknown {
    return mapLeaves(this.#result, (leaf) => (leaf instanceof Output ? outputs[leaf.index] : leaf));
  }

  dispose(): void {
    this.executable?.dispose();
    this.taped?.dispose();
  }
}

/** Calls a traced function's own code, which may call others, or itself for ever. */
export function callNested<Args extends unknown[], Result>(
  runtime: Runtime,
  f: (...args: Args) => Result,
  args: Args,
): Result {
  if (runtime.functionDepth >= LIMITS.functionDepth) {
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `ctx.fn: traced functions call one another over ${LIMITS.functionDepth} deep. A recursion must end by JavaScript values, since a trace has no tensor's.`,
    );
  }
  runtime.functionDepth++;
  try {
    return f(...args);
  } finally {
    runtime.functionDepth--;
  }
}

export function checkNotAsync(result: unknown, where = 'ctx.fn'): void {
  if (!isThenable(result)) return;
  // The error below says more than whatever the rest of the function fails with.
  onRejection(result, () => undefined);
  throw invalid(`${where}: the function returned a promise. Tracing cannot wait, so await outside it.`);
}
