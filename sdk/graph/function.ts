// `ctx.fn`: a function that is traced once for each kind of call, and from then on runs as a graph.
import { LruCache } from '../base/lru-cache.js';
import { checkOptions, checkValue, isObject, option } from '../base/options.js';
import { invalid, printable, show } from '../base/status.js';
import type { FunctionOptions, PrintableGraph, TracedFunction } from '../contract/graph.js';
import { isTensor } from '../contract/tensor.js';
import { checkTensor, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import { beforeWork } from '../dispatch/dispatcher.js';
import { alias } from '../tape/entry.js';
import { activeLogs, isWatched, recordingIn, type TapeLog } from '../tape/recording.js';
import { mapLeaves, Signatures } from './structure.js';
import { TapedCall } from './taped-call.js';
import { callNested, checkNotAsync, Trace } from './trace.js';
import { Tracer } from './tracer.js';

/** Traces in a row, with no call in between that found its graph, before the program is warned. */
const SUSPICIOUS_TRACES = 16;

const DONATE = option.rule(
  "true, or a list of arguments' positions and keys, such as [0, 'cache']",
  (value) =>
    typeof value === 'boolean' ||
    (Array.isArray(value) && value.every((name) => typeof name === 'string' || (Number.isInteger(name) && name >= 0))),
);

const finalizer = new FinalizationRegistry<LruCache<string, Trace>>((cache) => cache.clear());

/** Not a closure of `createFunction`: the finalizer holds the cache, which must not keep the function alive. */
const disposeTrace = (trace: Trace): void => trace.dispose();

export function createFunction<Args extends unknown[], Result>(
  runtime: Runtime,
  f: (...args: Args) => Result,
  options?: FunctionOptions,
): TracedFunction<Args, Result> {
  checkValue('fn', 'the function', f, option.function);
  checkOptions('fn', options, { maxGraphs: option.integer(1, 65536), fuse: option.boolean, donate: DONATE });
  const { maxGraphs = 32, fuse = true, donate = false } = options ?? {};
  const signatures = new Signatures(runtime);
  const cache = new LruCache<string, Trace>(maxGraphs, disposeTrace);
  let { epoch } = runtime;
  let traces = 0;
  let tracesInARow = 0;

  const find = (args: Args, tape?: TapeLog): { key: string; trace: Trace; tensors: TensorHandle[] } => {
    if (epoch !== runtime.epoch) cache.clear();
    epoch = runtime.epoch;
    const { request, copyPolicy } = runtime.scopes.current();
    const { key: signature, tensors } = signatures.of(args);
    const watched = tape ? `taped ${tensors.map((tensor) => isWatched(tensor, tape)).join()}` : '';
    const key = `${request?.text} ${copyPolicy} ${signature} ${watched}`;
    let trace = cache.get(key);
    if (trace && (!trace.isCurrent || (tape && !trace.taped!.suits(tape)))) {
      cache.delete(key);
      trace = void trace.dispose();
    }
    if (trace) tracesInARow = 0;
    else {
      traces++;
      if (++tracesInARow === SUSPICIOUS_TRACES) runtime.options.onWarning(retraceWarning(f.name));
      // A tape keeps the inputs and the variables' old values.
      const donation =
        donate && !tape ? { inputs: donatedInputs(donate === true ? [] : donate, args, tensors) } : undefined;
      trace = new Trace(runtime, f, args, tensors, tape && new TapedCall(runtime, tape, tensors), {
        fuses: fuse,
        donation,
      });
      cache.set(key, trace);
    }
    return { key, trace, tensors };
  };

  const call = (...args: Args): Result => {
    beforeWork(runtime);
    const scope = runtime.scopes.current();
    const { dryRun, interceptor, tidy: owner } = scope;
    const recording = recordingIn(scope);
    const tapes = recording ? activeLogs(recording) : [];
    if (runtime.executor instanceof Tracer || dryRun || interceptor || tapes.length > 1)
      return callInPlace(runtime, f, args);
    const { key, trace, tensors } = find(args, tapes[0]);
    // While it runs, a device's code may call this function again, and must not evict it.
    cache.delete(key);
    try {
      let outputs = runtime.placements.replay(trace.placements, () => trace.run(tensors));
      if (trace.taped) outputs = trace.taped.record(recording!, tensors, outputs);
      for (const output of outputs) runtime.lifetimes.track(output, owner);
      return trace.resultOf(outputs) as Result;
    } finally {
      if (trace.once || cache.has(key)) trace.dispose();
      else cache.set(key, trace);
    }
  };

  const graph = (...args: Args): PrintableGraph => {
    beforeWork(runtime);
    runtime.executor.requireEager('graph: another function is being traced. Ask outside it.');
    return find(args).trace.executable.graph;
  };
  const dispose = (): void => cache.clear();
  finalizer.register(signatures, cache);
  return Object.defineProperties(Object.assign(call, { graph, dispose, [Symbol.dispose]: dispose }), {
    traces: { get: () => traces },
    name: { value: f.name },
  }) as TracedFunction<Args, Result>;
}

/** The positions among `tensors` of those inside the arguments that `names` pick. */
function donatedInputs(
  names: readonly (number | string)[],
  args: readonly unknown[],
  tensors: readonly TensorHandle[],
): Set<number> {
  const picked = names.flatMap((name) => {
    const holders = (typeof name === 'number' ? [args] : args.filter(isObject)).filter((holder) =>
      Object.hasOwn(holder, name),
    );
    if (holders.length === 0)
      throw invalid(
        `ctx.fn: donate names ${show(name)}, but the call has no such argument. Give a position, or a key of an object argument.`,
      );
    return holders.map((holder) => (holder as Record<string, unknown>)[name]);
  });
  const donated = new Set<unknown>();
  mapLeaves(picked, (leaf) => donated.add(leaf));
  return new Set([...tensors.keys()].filter((i) => donated.has(tensors[i])));
}

function retraceWarning(name: string): string {
  return (
    `ctx.fn has traced ${printable(String(name)) || 'a function'} ${SUSPICIOUS_TRACES} times in a row, which is slow. ` +
    `Pass changing numbers as tensors, keep shapes the same, and make variables outside the function. ` +
    `For an optimizer's changing learningRate, use its learningRateFor(variable).`
  );
}

/** Op by op, for an outer trace or for nested tapes, which may differentiate twice. As from a graph, each result is a new handle and all else is freed. */
export function callInPlace<Args extends unknown[], Result>(
  runtime: Runtime,
  f: (...args: Args) => Result,
  args: Args,
  where = 'ctx.fn',
): Result {
  return tidy(runtime, {}, () => {
    const result = callNested(runtime, f, args);
    checkNotAsync(result, where);
    const renew = (leaf: unknown): TensorHandle =>
      runtime.lifetimes.track(alias(checkTensor(runtime, leaf, `${where}: a result`)), runtime.scopes.current().tidy);
    return mapLeaves(result, (leaf) => (isTensor(leaf) ? renew(leaf) : leaf)) as Result;
  });
}
