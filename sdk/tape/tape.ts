// The gradient tape.
import { isFloat } from '../base/dtype.js';
import { StructureBudget } from '../base/limits.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import { invalid, StatusError } from '../base/status.js';
import type { GradientOptions, Source, Tape, TapeOptions } from '../contract/tape.js';
import { isVariable, type Tensor } from '../contract/tensor.js';
import type { Executor } from '../core/executor.js';
import { checkTensor, type TensorHandle } from '../core/handle.js';
import type { Runtime } from '../core/runtime.js';
import { tidy, untilSettled } from '../core/scope.js';
import { dispatch } from '../dispatch/dispatcher.js';
import { layOutLike } from '../dispatch/layouts.js';
import { backward, checkGradient } from './backward.js';
import { nodeOf } from './entry.js';
import { Recording, recordingIn, type TapeLog } from './recording.js';

export class GradientTape implements Tape {
  readonly #runtime: Runtime;
  readonly #persistent: boolean;
  /** The executor at the time that it was made: the eager one, or a tracer. */
  readonly #executor: Executor;
  readonly #log: TapeLog = { watched: new WeakSet(), entries: new Set(), spent: false };

  constructor(runtime: Runtime, options?: TapeOptions) {
    checkOptions('tape', options, { persistent: option.boolean });
    this.#runtime = runtime;
    this.#executor = runtime.executor;
    this.#persistent = options?.persistent ?? false;
  }

  watch(...sources: readonly (Source | readonly Source[])[]): void {
    this.#checkLive('watch');
    for (const tensor of this.#handles(
      sources.flatMap((each) => listOf('watch', each)),
      'watch',
    )) {
      if (isFloat(tensor.storage.cell?.dtype ?? tensor.dtype)) this.#log.watched.add(nodeOf(tensor));
    }
  }

  record<T>(fn: () => T): T {
    this.#checkLive('record');
    return this.#block('record', false, fn);
  }

  pause<T>(fn: () => T): T {
    this.#checkTrace('pause');
    return this.#block('pause', true, fn);
  }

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
      const isOnMesh = inputs.some(({ backing }) => backing.hasLayouts);
      const laidOut = isOnMesh
        ? this.pause(() => layOutLike(gradients, inputs, 'complete', 'the gradients'))
        : gradients;
      return laidOut.map((gradient, i) => gradient ?? (options?.unconnected === 'zero' ? zerosFor(inputs[i]) : null));
    });
    runtime.scopes.current().interceptor?.expose(gradients.filter((gradient) => gradient !== null));
    return Array.isArray(sources) ? results : results[0];
  }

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
    const recording = new Recording(this.#log, paused, recordingIn(scopes.current()));
    return untilSettled(
      () => scopes.within({ recorder: recording }, fn),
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
    const { executor } = this.#runtime;
    if (executor === this.#executor) return;
    executor.requireEager(
      `${what}: this tape is from outside ctx.fn, whose graph cannot act on it. Use it around the call, or make a tape inside.`,
    );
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

export function zerosFor(source: TensorHandle): TensorHandle {
  const { runtime, storage } = source;
  const [value] =
    source.dtype === 'resource' ? dispatch(runtime, 'ReadVariableOp', [source], undefined, storage.device) : [source];
  return dispatch(runtime, 'ZerosLike', [value], undefined, storage.device)[0];
}
