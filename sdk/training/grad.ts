// Gradients as transformations of functions, on top of the tape.
import { isThenable } from '../base/async/future.js';
import { checkValue, isObject, option } from '../base/options.js';
import { invalid, show } from '../base/status.js';
import type { CustomGradient } from '../contract/tape.js';
import { isTensor, type Tensor, type Variable } from '../contract/tensor.js';
import { contextOf } from '../ops/functions/call.js';
import { zerosLike } from '../ops/index.js';
import { floatBranches, withLeaves, type Mirror, type Tree } from './tree.js';

type Source = Tensor | Variable;
export type Loss = Tensor | Promise<Tensor>;
type WithAux = { value: Tensor; aux: unknown } | Promise<{ value: Tensor; aux: unknown }>;

/** `T`, or a promise of it if the function that was differentiated returns one. */
export type Following<Result, T> = Result extends Promise<unknown> ? Promise<T> : T;

function after<T>(value: unknown, next: (value: unknown) => T): T | Promise<T> {
  return isThenable(value) ? Promise.resolve(value).then(next) : next(value);
}

/** Records `f`, and gives what `finish` makes of its value and gradients. Every other tensor is freed. */
export function differentiate<T>(
  where: string,
  sources: readonly Source[],
  f: () => Loss,
  finish: (value: Tensor, gradients: (Tensor | null)[]) => T,
): T | Promise<T> {
  const ctx = sources[0].context;
  return ctx.tidy(
    () => {
      const tape = ctx.tape();
      for (const source of sources) tape.watch(source);
      return after(tape.record(f), (value) => {
        if (!isTensor(value)) throw invalid(`${where}: the function returned ${show(value)}. Return one tensor.`);
        return finish(value, tape.gradient([value], sources));
      });
    },
    { spareDevices: true },
  );
}

function transform(
  where: string,
  f: (...args: never) => unknown,
  pick: (value: Tensor, grad: unknown, rest: { aux?: unknown }) => unknown,
  takesAux = false,
): unknown {
  checkValue(where, 'f', f, option.function);
  return (...args: unknown[]) => {
    const sources = floatBranches(where, args[0]).map(({ leaf }) => leaf);
    const zerosFor = (source: Source) => source.context.device(source.device, () => zerosLike(source));
    const rest: { aux?: unknown } = {};
    const split = (result: unknown): unknown => {
      if (!takesAux || !isObject(result) || isTensor(result) || !('aux' in result)) return result;
      rest.aux = result.aux;
      return result.value;
    };
    return differentiate(
      where,
      sources,
      () => after(f(...(args as never)), split) as Loss,
      (value, gradients) =>
        pick(
          value,
          withLeaves(
            args[0],
            gradients.map((gradient, i) => gradient ?? zerosFor(sources[i])),
          ),
          rest,
        ),
    );
  };
}

/**
 * Turns `f` into a function that gives the gradient of the sum of its result for its first argument: a tensor, a
 * variable, or arrays and objects of them. The gradient has that structure, with zeros for what `f` does not use.
 */
export function grad<Rest extends unknown[], Result extends Loss>(
  f: (x: Source, ...rest: Rest) => Result,
): (x: Source, ...rest: Rest) => Following<Result, Tensor>;
export function grad<X extends Tree<Source>, Rest extends unknown[], Result extends Loss>(
  f: (x: X, ...rest: Rest) => Result,
): (x: X, ...rest: Rest) => Following<Result, Mirror<X, Tensor>>;
export function grad(f: (...args: never) => Loss): unknown {
  return transform('grad', f, (_, grad) => grad);
}

/** Like `grad`, but the new function gives the result of `f` too. If that is `{ value, aux }`, `aux` is passed on as it is. */
export function valueAndGrad<Rest extends unknown[], Result extends Loss>(
  f: (x: Source, ...rest: Rest) => Result,
): (x: Source, ...rest: Rest) => Following<Result, { value: Tensor; grad: Tensor }>;
export function valueAndGrad<X extends Tree<Source>, Rest extends unknown[], Result extends Loss>(
  f: (x: X, ...rest: Rest) => Result,
): (x: X, ...rest: Rest) => Following<Result, { value: Tensor; grad: Mirror<X, Tensor> }>;
export function valueAndGrad<Rest extends unknown[], Result extends WithAux>(
  f: (x: Source, ...rest: Rest) => Result,
): (x: Source, ...rest: Rest) => Following<Result, { value: Tensor; grad: Tensor; aux: Awaited<Result>['aux'] }>;
export function valueAndGrad<X extends Tree<Source>, Rest extends unknown[], Result extends WithAux>(
  f: (x: X, ...rest: Rest) => Result,
): (x: X, ...rest: Rest) => Following<Result, { value: Tensor; grad: Mirror<X, Tensor>; aux: Awaited<Result>['aux'] }>;
export function valueAndGrad(f: (...args: never) => unknown): unknown {
  return transform('valueAndGrad', f, (value, grad, rest) => ({ value, grad, ...rest }), true);
}

/** A function that runs `forward`, and whose gradient is the one that `forward` returns beside its value. */
export function customGradient<Inputs extends Tensor[], Value extends Tensor | readonly Tensor[]>(
  forward: (...inputs: Inputs) => CustomGradient<Value>,
): (...inputs: { [K in keyof Inputs]: Source }) => Value {
  checkValue('customGradient', 'forward', forward, option.function);
  return (...inputs) =>
    contextOf('customGradient', inputs).customGradient(inputs, (...tensors) => forward(...(tensors as Inputs)));
}
