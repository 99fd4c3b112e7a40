// `cond` and `whileLoop`: branches and loops that depend on a tensor's value, and mean the same eagerly and in `ctx.fn`.
import { checkOptions, checkValue, option } from '../base/options.js';
import { formatSpec, sizeOf } from '../base/shape.js';
import { invalid, show } from '../base/status.js';
import { isTensor, isVariable, type Tensor, type Variable } from '../contract/tensor.js';
import { checkTensor, disposeAll, isTraced, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy } from '../core/scope.js';
import { beforeWork } from '../dispatch/dispatcher.js';
import { inLoop, truthOf, watchLoop, type LoopOptions } from './control.js';
import { callInPlace } from './function.js';
import { isContainer, tensorsOf, withTensors } from './structure.js';
import { traceCond, traceWhile } from './trace-control.js';
import { Tracer } from './tracer.js';

/** A bool with one element. */
export type Predicate = Tensor | Variable | boolean;

/** `given`, with its keys in the order of `like`. Throws unless they differ in nothing but their tensors' values. */
function matching<T>(rule: string, like: T, given: unknown, path = 'the value'): T {
  if (isTensor(like) && isTensor(given) ? formatSpec(like) === formatSpec(given) : Object.is(like, given))
    return given as T;
  if (
    isContainer(like) &&
    isContainer(given) &&
    Array.isArray(like) === Array.isArray(given) &&
    Object.keys(like).sort().join() === Object.keys(given).sort().join()
  ) {
    const entries = Object.keys(like).map(
      (key) => [key, matching(rule, like[key], given[key], `${path}[${show(key)}]`)] as const,
    );
    return (Array.isArray(like) ? entries.map(([, item]) => item) : Object.fromEntries(entries)) as T;
  }
  const [was, is] = [like, given].map((value) => (isTensor(value) ? formatSpec(value) : show(value)));
  throw invalid(
    `${rule}, but ${path} is ${was} and then ${is}. Keep the structure, dtypes and shapes, and put what changes in tensors.`,
  );
}

/** The result belongs to the current `tidy`, or is borrowed. */
function checkPredicate(where: string, runtime: Runtime, given: unknown): TensorHandle {
  const value = typeof given === 'boolean' ? runtime.context.tensor(given) : isVariable(given) ? given.read() : given;
  if (isTensor(value) && value.dtype === 'bool' && sizeOf(value.shape) === 1) return checkTensor(runtime, value, where);
  throw invalid(
    `${where}: the predicate is ${isTensor(value) ? formatSpec(value) : show(value)}. Give one bool, such as less(i, n); all and any reduce several.`,
  );
}

function read(where: string, predicate: TensorHandle): boolean {
  const { scheduler, failures } = predicate.runtime;
  try {
    return scheduler.block(truthOf(predicate), `${where}, outside ctx.fn,`);
  } catch (error) {
    failures.observe(error);
    throw error;
  }
}

/** The result of `ifTrue` or of `ifFalse`. In `ctx.fn` both are traced, and must give the same structure, dtypes and shapes. */
export function cond<T>(predicate: Predicate, ifTrue: () => T, ifFalse: () => T): T {
  checkValue('cond', 'the first branch', ifTrue, option.function);
  checkValue('cond', 'the second branch', ifFalse, option.function);
  if (typeof predicate === 'boolean') return predicate ? ifTrue() : ifFalse();
  checkValue(
    'cond',
    'the predicate',
    predicate,
    option.rule('a bool tensor', (value) => isTensor(value) || isVariable(value)),
  );
  const { runtime } = (isVariable(predicate) ? predicate.handle : predicate) as TensorHandle;
  beforeWork(runtime);
  return tidy(runtime, {}, () => {
    const { executor } = runtime;
    const flag = checkPredicate('cond', runtime, predicate);
    const call = (branch: () => T): T => callInPlace(runtime, branch, [], 'cond');
    if (!(executor instanceof Tracer)) return call(read('cond', flag) ? ifTrue : ifFalse);
    const known = isTraced(flag) ? undefined : flag.storage.sureValues;
    if (known) return call(known[0] ? ifTrue : ifFalse);
    let first!: T;
    const branches = [
      () => tensorsOf((first = call(ifTrue))),
      () => tensorsOf(matching('cond: the branches must agree', first, call(ifFalse))),
    ];
    const outputs = traceCond(executor, flag, branches);
    return withTensors(first, outputs);
  });
}

/** Replaces `state`, which is tensors in arrays and plain objects, by `body(state)` while `condition(state)` holds. */
export function whileLoop<State>(
  condition: (state: State) => Predicate,
  body: (state: State) => State,
  state: State,
  options?: LoopOptions,
): State {
  const where = 'whileLoop';
  checkValue(where, 'the condition', condition, option.function);
  checkValue(where, 'the body', body, option.function);
  checkOptions(where, options, { signal: option.signal, timeoutMs: option.duration });
  const runtime = tensorsOf(state).at(0)?.runtime;
  if (!runtime)
    throw invalid(
      `${where}: the state is ${show(state)}, which holds no tensor. Make the counter and the rest with ctx.tensor.`,
    );
  beforeWork(runtime);
  const test = (now: State): TensorHandle =>
    checkPredicate(where, runtime, callInPlace(runtime, condition, [now], where));
  const step = (now: State): State =>
    matching(
      `${where}: the body must give a state like the one that it gets`,
      state,
      callInPlace(runtime, body, [withTensors(state, tensorsOf(now))], where),
    );
  return tidy(runtime, {}, () => {
    const { executor } = runtime;
    let now = callInPlace(runtime, () => state, [], where);
    if (executor instanceof Tracer) {
      const outputs = traceWhile(
        executor,
        (tensors) => [test(withTensors(state, tensors))],
        (tensors) => tensorsOf(step(withTensors(state, tensors))),
        tensorsOf(now),
        options,
      );
      return withTensors(state, outputs);
    }
    const check = watchLoop(runtime, options);
    inLoop(runtime, check, () => {
      while (tidy(runtime, {}, () => read(where, test(now)))) {
        check();
        const next = step(now);
        disposeAll(tensorsOf(now));
        now = next;
      }
    });
    return now;
  });
}
