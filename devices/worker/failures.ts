// Turns what a hosted device throws into failures that can cross to the dispatching thread.
import { isThenable, onRejection, StatusError, statusOf, type Eventually } from '../../sdk/index.js';
import type { Answer, Failure } from './messages.js';

const MAX_UNREPORTED = 1000;

export class Failures {
  readonly #labelled = new WeakMap<object, Failure>();
  /** Failures that no command has answered with, until the next `sync`. */
  readonly #unreported = new Set<Failure>();
  #count = 0;

  answer(hook: string, op: string | undefined, call: () => unknown): Eventually<Answer> {
    const succeed = (value: unknown): Answer => (value === undefined ? undefined : { value });
    const fail = (thrown: unknown): Answer => ({ failure: this.of(thrown, hook, op) });
    try {
      const result = call();
      return isThenable(result) ? Promise.resolve(result).then(succeed, fail) : succeed(result);
    } catch (thrown) {
      return fail(thrown);
    }
  }

  /** An error from `host.fail` is one failure however often it is thrown. */
  of(thrown: unknown, hook: string, op: string | undefined): Failure {
    const describe = (): Failure => ({ ...statusOf(thrown), id: ++this.#count, hook, op });
    if (!isLabelled(thrown)) return describe();
    if (!this.#labelled.has(thrown))
      this.#labelled.set(thrown, { ...describe(), hook: thrown.hook!, op: thrown.op ?? op });
    return this.#labelled.get(thrown)!;
  }

  keep(failure: Failure): void {
    if (this.#unreported.size < MAX_UNREPORTED) this.#unreported.add(failure);
  }

  take(last: Failure | undefined): Failure[] {
    const failures = [...this.#unreported, ...(last ? [last] : [])];
    this.#unreported.clear();
    return failures;
  }

  unawaited(hook: string, result: unknown): void {
    if (result) onRejection(result, (thrown) => this.keep(this.of(thrown, hook, undefined)));
  }
}

export function isLabelled(thrown: unknown): thrown is StatusError {
  return thrown instanceof StatusError && thrown.hook !== undefined;
}

export function then<T, U>(value: Eventually<T>, next: (value: T) => Eventually<U>): Eventually<U> {
  return isThenable(value) ? Promise.resolve(value).then(next) : next(value);
}
