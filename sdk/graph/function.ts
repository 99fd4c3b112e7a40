// `ctx.fn`: a function that is traced once for each kind of call, and from then on runs as a graph.
import { isThenable } from '../async/future.js';
import { admit } from '../dispatch/dispatcher.js';
import type { Explanation } from '../dispatch/explain.js';
import { tidy } from '../dispatch/scope.js';
import { checkOptions, checkValue, option } from '../options.js';
import type { Runtime } from '../runtime.js';
import { invalid, StatusError } from '../status.js';
import { alias } from '../tape/entry.js';
import { isRecording } from '../tape/recording.js';
import { checkTensor, disposeAll, type TensorHandle } from '../values/handle.js';
import { isTensor } from '../values/tensor.js';
import { Executable } from './executable.js';
import type { GraphInput } from './graph.js';
import type { PrintableGraph } from './print.js';
import { checkResult, isFed, mapLeaves, Signatures } from './structure.js';
import { Tracer } from './tracer.js';

export interface FunctionOptions {
  /** Graphs kept; the one used longest ago goes first. Default: 32. */
  readonly maxGraphs?: number;
}

export interface TracedFunction<Args extends unknown[], Result> extends Disposable {
  (...args: Args): Result;
  /** The graph for these arguments in this scope. It traces if need be, and runs nothing. */
  graph(...args: Args): PrintableGraph;
  /** How many times the function has been traced. */
  readonly traces: number;
  /** Frees the graphs and the tensors that they have captured. The next call traces again. */
  dispose(): void;
}

/** Stands in a result for one of the graph's outputs. */
class Output {
  constructor(readonly index: number) {}
}

interface Trace {
  readonly executable: Executable;
  readonly result: unknown;
  /** For observers, who would otherwise hear of no op. */
  readonly placements: readonly Explanation[];
  readonly once: boolean;
}

/** Traces in a row, with no call in between that found its graph, before the program is warned. */
const SUSPICIOUS_TRACES = 16;

const finalizer = new FinalizationRegistry<Map<string, Trace>>(clear);

function clear(cache: Map<string, Trace>): void {
  for (const { executable } of cache.values()) executable.dispose();
  cache.clear();
}

export function createFunction<Args extends unknown[], Result>(
  runtime: Runtime,
  f: (...args: Args) => Result,
  options?: FunctionOptions,
): TracedFunction<Args, Result> {
  checkValue('fn', 'the function', f, option.function);
  checkOptions('fn', options, { maxGraphs: option.integer(1, 65536) });
  const { maxGraphs = 32 } = options ?? {};
  const signatures = new Signatures(runtime);
  const cache = new Map<string, Trace>();
  let { epoch } = runtime;
  let traces = 0;
  let tracesInARow = 0;

  const find = (args: Args): { key: string; trace: Trace; tensors: TensorHandle[] } => {
    if (epoch !== runtime.epoch) clear(cache);
    epoch = runtime.epoch;
    const { request, copyPolicy } = runtime.scopes.current();
    const { key: signature, tensors } = signatures.of(args);
    const key = `${request?.text} ${copyPolicy} ${signature}`;
    let trace = cache.get(key);
    if (cache.delete(key)) tracesInARow = 0;
    if (!trace) {
      traces++;
      if (++tracesInARow === SUSPICIOUS_TRACES) runtime.options.onWarning(retraceWarning(f.name));
      trace = traceCall(runtime, f, args, tensors);
    }
    cache.set(key, trace);
    for (const [oldest, { executable }] of cache) {
      if (cache.size <= maxGraphs) break;
      cache.delete(oldest);
      executable.dispose();
    }
    return { key, trace, tensors };
  };

  const call = (...args: Args): Result => {
    admit(runtime);
    const { recording, dryRun, tidy: owner } = runtime.scopes.current();
    if (runtime.tracer || dryRun || isRecording(recording)) return callInPlace(runtime, f, args);
    const { key, trace, tensors } = find(args);
    // While it runs, a device's code may call this function again, and must not evict it.
    cache.delete(key);
    let outputs: TensorHandle[];
    try {
      outputs = runtime.trail.replay(trace.placements, () => trace.executable.run(tensors));
    } finally {
      if (trace.once || cache.has(key)) trace.executable.dispose();
      else cache.set(key, trace);
    }
    for (const output of outputs) runtime.lifetimes.track(output, owner);
    return mapLeaves(trace.result, (leaf) => (leaf instanceof Output ? outputs[leaf.index] : leaf)) as Result;
  };

  const graph = (...args: Args): PrintableGraph => {
    admit(runtime);
    if (runtime.tracer)
      throw new StatusError('FAILED_PRECONDITION', 'graph: another function is being traced. Ask outside it.');
    return find(args).trace.executable.graph;
  };
  const dispose = (): void => clear(cache);
  finalizer.register(signatures, cache);
  return Object.defineProperties(Object.assign(call, { graph, dispose, [Symbol.dispose]: dispose }), {
    traces: { get: () => traces },
    name: { value: f.name },
  }) as TracedFunction<Args, Result>;
}

function retraceWarning(name: string): string {
  return (
    `ctx.fn has traced ${name || 'a function'} ${SUSPICIOUS_TRACES} times in a row, which is slow. ` +
    `Pass changing numbers as tensors, keep shapes the same, and make variables outside the function.`
  );
}

function checkNotAsync(result: unknown): void {
  if (!isThenable(result)) return;
  // The error below says more than whatever the rest of the function fails with.
  result.then(undefined, () => undefined);
  throw invalid('ctx.fn: the function returned a promise. Tracing cannot wait, so await outside it.');
}

/** Op by op, for a tape or an outer trace to see. As from a graph, each result is a new handle and all else is freed. */
function callInPlace<Args extends unknown[], Result>(
  runtime: Runtime,
  f: (...args: Args) => Result,
  args: Args,
): Result {
  return tidy(runtime, {}, () => {
    const result = f(...args);
    checkNotAsync(result);
    const renew = (leaf: unknown): TensorHandle =>
      runtime.lifetimes.track(alias(checkTensor(runtime, leaf, 'ctx.fn: a result')), runtime.scopes.current().tidy);
    return mapLeaves(result, (leaf) => (isTensor(leaf) ? renew(leaf) : leaf)) as Result;
  });
}

function traceCall<Args extends unknown[]>(
  runtime: Runtime,
  f: (...args: Args) => unknown,
  args: Args,
  tensors: readonly TensorHandle[],
): Trace {
  const tracer = new Tracer(runtime);
  const { builder } = tracer;
  const standIns = new Map<unknown, TensorHandle>();
  const outputs: GraphInput[] = [];
  let result: unknown;
  let placements: Explanation[];
  runtime.tracer = tracer;
  try {
    placements = runtime.trail.collect(() => {
      tidy(runtime, { recording: undefined }, () => {
        for (const tensor of tensors) standIns.set(tensor, builder.addInput(tensor));
        const returned = f(...(mapLeaves(args, (leaf) => (isFed(leaf) ? standIns.get(leaf) : leaf)) as Args));
        checkNotAsync(returned);
        tracer.finish();
        result = mapLeaves(returned, (leaf) => {
          if (!isTensor(leaf)) return (checkResult(leaf), leaf);
          return new Output(outputs.push(builder.use(checkTensor(runtime, leaf, 'ctx.fn: a result'))) - 1);
        });
      });
    });
  } catch (error) {
    tracer.abandon();
    throw error;
  } finally {
    runtime.tracer = undefined;
    disposeAll([...standIns.values()]);
    builder.close();
  }
  const executable = runtime.trail.replay([], () => new Executable(builder, outputs));
  return { executable, result, placements, once: tracer.madeVariables };
}
