// A result that is not there yet. Unlike a promise's, its callbacks also run while the thread is blocked.
import type { Scheduler } from './scheduler.js';

/** A result that a device completes later, from a `watch` poll. Blocking reads can wait for it. */
export interface Deferred<T> extends PromiseLike<T> {
  resolve(value: T): void;
  reject(error: unknown): void;
}

export type Eventual<T> = T | Future<T>;

export class Future<T> implements Deferred<T> {
  state: 'pending' | 'resolved' | 'rejected' = 'pending';
  /** It may depend on calls that have not entered a lane yet. See `Lane`. */
  openEnded = false;
  #outcome: unknown;
  #callbacks: (() => void)[] = [];

  constructor(readonly scheduler: Scheduler) {}

  resolve(value: T): void {
    this.#settle('resolved', value);
  }

  reject(error: unknown): void {
    this.#settle('rejected', error);
  }

  /** The outcome of a settled future: returns its value or throws its error. */
  get(): T {
    if (this.state === 'rejected') throw this.#outcome;
    return this.#outcome as T;
  }

  /** The callback runs from the scheduler's queue, never from inside this call. */
  whenSettled(callback: () => void): void {
    if (this.state === 'pending') this.#callbacks.push(callback);
    else this.scheduler.post(callback);
  }

  /** Takes the outcome of `compute`, which may throw or give another future. */
  follow(compute: () => Eventual<T>): void {
    try {
      const result = compute();
      if (!(result instanceof Future)) this.resolve(result);
      else if (result.state === 'pending') result.whenSettled(() => this.follow(() => result.get()));
      else this.resolve(result.get());
    } catch (error) {
      this.reject(error);
    }
  }

  /** A future for what `next` makes of this one, once it has settled either way. */
  after<U>(next: () => Eventual<U>): Future<U> {
    const result = new Future<U>(this.scheduler);
    result.openEnded = this.openEnded;
    this.whenSettled(() => result.follow(next));
    return result;
  }

  then<A = T, B = never>(
    onValue?: ((value: T) => A | PromiseLike<A>) | null,
    onError?: ((error: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    return this.scheduler.wait(this).then(onValue, onError);
  }

  #settle(state: 'resolved' | 'rejected', outcome: unknown): void {
    if (this.state !== 'pending') return;
    this.state = state;
    this.#outcome = outcome;
    for (const callback of this.#callbacks.splice(0)) this.scheduler.post(callback);
  }
}

/** Applies `next` to the value: at once if it is there. */
export function chain<T, U>(value: Eventual<T>, next: (value: T) => Eventual<U>): Eventual<U> {
  return value instanceof Future ? value.after(() => next(value.get())) : next(value);
}

/** `try { ... } catch { ... }` for work that may finish later. */
export function recover<T>(compute: () => Eventual<T>, handle: (error: unknown) => Eventual<T>): Eventual<T> {
  try {
    const result = compute();
    return result instanceof Future ? result.after(() => recover(() => result.get(), handle)) : result;
  } catch (error) {
    return handle(error);
  }
}

/** `try { ... } finally { ... }` for work that may finish later. */
export function ensure<T>(compute: () => Eventual<T>, cleanUp: () => void): Eventual<T> {
  let result: Eventual<T> | undefined;
  try {
    result = compute();
  } finally {
    if (!(result instanceof Future)) cleanUp();
  }
  if (!(result instanceof Future)) return result;
  const future = result;
  return future.after(() => {
    cleanUp();
    return future.get();
  });
}

/** Settles once all have, with the first failure in their order if there is one. */
export function settleAll(values: readonly Eventual<unknown>[]): Eventual<void> {
  const futures = values.filter((value) => value instanceof Future);
  if (futures.length === 0) return;
  const result = new Future<void>(futures[0].scheduler);
  result.openEnded = futures.some((future) => future.openEnded);
  let left = futures.length;
  for (const future of futures) {
    future.whenSettled(() => {
      if (--left === 0) result.follow(() => futures.forEach((each) => void each.get()));
    });
  }
  return result;
}

export function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as PromiseLike<unknown> | null | undefined)?.then === 'function';
}

/** For what a hook returns when nobody awaits it: a promise that rejects unheard would end the process. */
export function onRejection(result: unknown, handle: (thrown: unknown) => void): void {
  if (!isThenable(result)) return;
  // `handle` may fail in its turn, as when the program's `onWarning` throws.
  Promise.resolve(result).catch(handle).catch(console.warn);
}
