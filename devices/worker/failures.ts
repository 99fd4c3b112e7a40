// Turns what the real device throws into failures that can cross to the dispatching thread.
import { onRejection } from '../../kit/index.js';
import { isThenable, StatusError, statusOf, type Eventually } from '../../sdk/index.js';
import type { Answer, Failure } from './messages.js';

export class Failures {
  /** Failures to send with the next answer. The context then keeps them for `sync`, as it does for any device. */
  readonly unsent: Failure[] = [];
  readonly #labelled = new WeakMap<object, Failure>();
  #count = 0;

  /** For a call that the dispatching thread waits for: its value, or its failure. */
  answer(hook: string, op: string | undefined, call: () => unknown): Eventually<Answer> {
    return attempt<unknown, Answer>(
      call,
      (value) => (value === undefined ? undefined : { value }),
      (thrown) => ({ failure: this.#describe(op, thrown, hook) }),
    );
  }

  /** Reports a failure that nobody waits for. `op` is empty if the member that failed runs no op. */
  fail(op: string, thrown: unknown, hook = 'execute'): Failure {
    const failure = this.#describe(op || undefined, thrown, hook);
    this.unsent.push(failure);
    return failure;
  }

  /** For a member that should return nothing: reports it if it returns a promise that rejects. */
  unawaited(hook: string, result: unknown): void {
    if (result) onRejection(result, (thrown) => void this.fail('', thrown, hook));
  }

  /** An error from `host.fail` is one failure however often it is thrown. */
  #describe(op: string | undefined, thrown: unknown, hook: string): Failure {
    const describe = (): Failure => ({ ...statusOf(thrown), id: ++this.#count, hook, op });
    if (!isLabelled(thrown)) return describe();
    if (!this.#labelled.has(thrown))
      this.#labelled.set(thrown, { ...describe(), hook: thrown.hook!, op: thrown.op ?? op });
    return this.#labelled.get(thrown)!;
  }
}

export function isLabelled(thrown: unknown): thrown is StatusError {
  return thrown instanceof StatusError && thrown.hook !== undefined;
}

export function andThen<T, U>(value: Eventually<T>, next: (value: T) => Eventually<U>): Eventually<U> {
  return isThenable(value) ? Promise.resolve(value).then(next) : next(value);
}

/** Like a promise's `then`, but at once if `call` returns no promise. `succeed` must not throw. */
export function attempt<T, U>(
  call: () => Eventually<T>,
  succeed: (value: T) => U,
  fail: (thrown: unknown) => U,
): Eventually<U> {
  try {
    const result = call();
    return isThenable(result) ? Promise.resolve(result).then(succeed, fail) : succeed(result);
  } catch (thrown) {
    return fail(thrown);
  }
}
