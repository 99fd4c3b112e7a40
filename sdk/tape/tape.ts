// The gradient tape.
import { dispatch } from '../dispatch/dispatcher.js';
import { tidy, untilSettled } from '../core/scope.js';
import { StructureBudget } from '../base/limits.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import type { Runtime } from '../core/runtime.js';
import { invalid, StatusError } from '../base/status.js';
import { isFloat } from '../base/dtype.js';
import { checkTensor, type TensorHandle } from '../core/handle.js';
import { isVariable, type Tensor, type Variable } from '../contract/tensor.js';
import { backward, checkGradient } from './backward.js';
import { nodeOf } from './entry.js';
import type { TapeLog } from './recording.js';

export interface TapeOptions {
  /** Allows more than one `gradient` call. */
  readonly persistent?: boolean;
}

export interface GradientOptions {
  /** The gradient of each target. Null, or none, stands for ones. */
  readonly upstream?: Tensor | readonly (Tensor | null)[];
  /** What a source gets if no target depends on it. Default: `null`. */
  readonly unconnected?: 'null' | 'zero';
}

type Source = Tensor | Variable;

/** Records ops on watched tensors and trainable variables. What it keeps of an op goes when that op's results do. */
export class Tape implements Disposable {
  readonly #runtime: Runtime;
  readonly #persistent: boolean;
  /** The trace that it was made in. */
  readonly #tracer: Runtime['tracer'];
  readonly #log: TapeLog = { watched: new WeakSet(), entries: new Set(), spent: false };

  /** @internal Programs call `ctx.tape()`. */
  constructor(runtime: Runtime, options?: TapeOptions) {
    checkOptions('tape', options, { persistent: option.boolean });
    this.#runtime = runtime;
    this.#tracer = runtime.tracer;
    this.#persistent = options?.persistent ?? false;
  }

  /** Records the ops that use `sources` from now on. Only floats can be watched. */
  watch(...sources: readonly (Source | readonly Source[])[]): void {
    this.#checkLive('watch');
    for (const tensor of this.#handles(
      sources.flatMap((each) => listOf('watch', each)),
      'watch',
    )) {
      if (isFloat(tensor.storage.cell?.dtype ?? tensor.dtype)) this.#log.watched.add(nodeOf(tensor));
    }
  }

  /** Records while `fn` runs, across its awaits, and returns its result. */
  record<T>(fn: () => T): T {
    this.#checkLive('record');
    return this.#block('record', false, fn);
  }

  /** Keeps what `fn` does off this tape. */
  pause<T>(fn: () => T): T {
    this.#checkTrace('pause');
    return this.#block('pause', true, fn);
  }

  /** The gradient of the sum of `targets`, for each source and on that source's device. */
  gradient(
    targets: Tensor | readonly Tensor[],
    sources: readonly Source[],
    options?: GradientOptions,
  ): (Tensor | null)[];
  gradient(targets: Tensor | readonly Tensor[], source: Source, options?: GradientOptions): Tensor | null;
  gradient(
    targets: Tensor | readonly Tensor[],
    sources: Source | readonly Source[],
    options?: GradientOptions,
  ): (Tensor | null)[] | Tensor | null {
    const runtime = this.#runtime;
    this.#checkLive('gradient');
    checkOptions('gradient', options, { upstream: option.any, unconnected: option.oneOf('null', 'zero') });
    const outputs = listOf('gradient', targets).map((target) => checkTensor(runtime, target, 'gradient: a target'));
    const inputs = this.#handles(listOf('gradient', sources), 'gradient: a source');
    const upstream = this.#upstream(outputs, options?.upstream);
    let gradients: (TensorHandle | null)[];
    try {
      const request = { targets: outputs, sources: inputs, upstream, consume: !this.#persistent };
      gradients = this.pause(() => backward(runtime, this.#log, request));
    } finally {
      if (!this.#persistent) this.dispose();
    }
    const results = tidy(runtime, {}, () => {
      for (const gradient of gradients) if (gradient) runtime.lifetimes.track(gradient, runtime.scopes.current().tidy);
      return gradients.map((gradient, i) => gradient ?? (options?.unconnected === 'zero' ? zerosFor(inputs[i]) : null));
    });
    runtime.scopes.current().interceptor?.expose(gradients.filter((gradient) => gradient !== null));
    return Array.isArray(sources) ? results : results[0];
  }

  /** Frees what the tape keeps. One that is not persistent does so at its `gradient` call. */
  dispose(): void {
    this.#log.spent = true;
    for (const entry of this.#log.entries) entry.free();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #block<T>(what: string, paused: boolean, fn: () => T): T {
    const { scopes } = this.#runtime;
    this.#runtime.checkOpen();
    checkValue(what, 'the argument', fn, option.function);
    const recording = { log: this.#log, paused, outer: scopes.current().recording, ended: false };
    return untilSettled(
      () => scopes.within({ recording }, fn),
      () => (recording.ended = true),
    );
  }

  #handles(sources: readonly Source[], where: string): TensorHandle[] {
    return sources.map((source) => checkTensor(this.#runtime, isVariable(source) ? source.handle : source, where));
  }

  #upstream(targets: readonly TensorHandle[], given: GradientOptions['upstream']): (TensorHandle | undefined)[] {
    if (given === undefined) return [];
    const upstream = listOf('gradient', given);
    if (upstream.length !== targets.length) {
      throw invalid(
        `gradient: ${upstream.length} upstream gradients were given for ${targets.length} targets. Give one for each, or null.`,
      );
    }
    return upstream.map((value, i) => {
      if (value === null) return undefined;
      const gradient = checkTensor(this.#runtime, value, `gradient: upstream ${i}`);
      checkGradient(gradient, targets[i], `gradient: upstream ${i}`);
      return gradient;
    });
  }

  #checkTrace(what: string): void {
    const { tracer } = this.#runtime;
    if (!tracer || tracer === this.#tracer) return;
    const message = `${what}: this tape is from outside ctx.fn, whose graph cannot act on it. Use it around the call, or make a tape inside.`;
    throw new StatusError('FAILED_PRECONDITION', message);
  }

  #checkLive(what: string): void {
    this.#checkTrace(what);
    if (!this.#log.spent) return;
    const why = this.#persistent
      ? 'was disposed. Make another'
      : 'was used or disposed. For several gradient calls, use ctx.tape({ persistent: true })';
    throw new StatusError('INVALID_ARGUMENT', `${what}: this tape ${why}.`);
  }
}

/** One value, or an array of them, as an array without holes. */
function listOf<T>(where: string, given: T | readonly T[]): T[] {
  if (!Array.isArray(given)) return [given as T];
  new StructureBudget(where).open(0, given.length);
  return Array.from(given as readonly T[]);
}

function zerosFor(source: TensorHandle): TensorHandle {
  const { runtime, storage } = source;
  const [value] =
    source.dtype === 'resource' ? dispatch(runtime, 'ReadVariableOp', [source], undefined, storage.device) : [source];
  return dispatch(runtime, 'ZerosLike', [value], undefined, storage.device)[0];
}
