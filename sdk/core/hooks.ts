// Runs a device's code safely: it labels what that throws, and gives each promise that it returns a deadline.
import { types } from 'node:util';
import { Future, isThenable, onRejection, recover, type Eventual } from '../base/async/future.js';
import { show, StatusError, statusOf } from '../base/status.js';
import type { Eventually } from '../contract/device.js';
import type { Driver } from './driver.js';

export const unchanged = <T>(value: T): T => value;

export class Hooks {
  readonly #driver: Driver;
  readonly #outstanding = new Set<Future<unknown>>();

  constructor(driver: Driver) {
    this.#driver = driver;
  }

  /** Fails the calls that have yet to answer. */
  abandon(error: StatusError): void {
    for (const future of this.#outstanding) future.reject(error);
    this.#outstanding.clear();
  }

  /** Calls a member that may return a promise. */
  call<T>(hook: string, member: () => Eventually<T>, op?: string): Eventual<T> {
    return this.callAndCheck(hook, op, member, unchanged);
  }

  /** Calls a member that answers at once. */
  ask<T>(hook: string, member: () => T, op?: string): T {
    return this.atOnce(hook, this.invoke(hook, member, op));
  }

  /** Calls a member whose promise, if it returns one, is the caller's to await. */
  invoke<T>(hook: string, member: () => T, op?: string): T {
    const { scopes, reentry } = this.#driver.runtime;
    reentry.enter();
    try {
      return this.#driver.isCustom ? scopes.runBare(scopes.current().copyPolicy, member) : member();
    } catch (thrown) {
      throw this.stamp(thrown, hook, op);
    } finally {
      reentry.leave();
    }
  }

  /** Keeps for `ctx.sync` the failure of a member that nobody waits for. */
  report(hook: string, thrown: unknown): void {
    this.#driver.runtime.failures.report(this.stamp(thrown, hook));
  }

  /** Frees something once every call so far has been passed to the device. A failure waits for `ctx.sync`. */
  afterCalls(hook: string, free: () => unknown): void {
    const run = (): void =>
      this.#driver.state === 'closed' ? undefined : this.unawaited(hook, this.invoke(hook, free));
    void recover(
      () => this.#driver.lane.runLast(run),
      (error) => this.#driver.runtime.failures.report(error as StatusError),
    );
  }

  /** Labels what a member threw. An error that already names its op and device is only passing through. */
  stamp(thrown: unknown, hook: string, op?: string): StatusError {
    if (this.#driver.runtime.failures.knows(thrown) || (this.#driver.failure && thrown === this.#driver.failure))
      return thrown as StatusError;
    if (thrown instanceof StatusError && thrown.hook !== undefined) return thrown;
    if (this.#driver.isCustom && thrown instanceof StatusError) {
      // A custom device's own status reaches the caller unchanged.
      if (thrown.op === undefined && Object.isExtensible(thrown))
        Object.assign(thrown, { op, device: this.#driver.name, hook });
      return thrown;
    }
    const { code, message } = statusOf(thrown);
    const text =
      op === undefined ? `${hook} failed on ${this.#driver.label}` : `${op} failed on ${this.#driver.label} (${hook})`;
    return new StatusError(code, `${text}: ${message}`, { op, device: this.#driver.name, hook, cause: thrown });
  }

  /** The error for a call on a device that is lost or closed. */
  refusal(hook: string, op?: string): StatusError {
    const { code, message } = this.#driver.failure!;
    return new StatusError(code, `${op ?? hook} cannot run: ${message}`, {
      op,
      device: this.#driver.name,
      hook,
      cause: this.#driver.failure,
    });
  }

  /** The device broke the contract. */
  fault(hook: string, op: string | undefined, returned: unknown, expected: string): StatusError {
    const message = `${hook} of ${this.#driver.label} returned ${show(returned)}, but ${expected}`;
    return new StatusError('INTERNAL', message, { op, device: this.#driver.name, hook });
  }

  /** For the result of a member that nobody waits for. */
  unawaited(hook: string, result: unknown): void {
    onRejection(result, (thrown) => this.report(hook, thrown));
  }

  /** For a member that must not return a promise. The caller refuses one as a wrong value; its rejection only warns. */
  atOnce<T>(hook: string, answer: T): T {
    if (isThenable(answer)) this.#warnOfRejection(hook, answer);
    return answer;
  }

  #warnOfRejection(hook: string, promise: PromiseLike<unknown>): void {
    // Any other `then` may be a device's method of that name.
    if (!types.isPromise(promise)) return;
    onRejection(promise, (thrown) =>
      this.#driver.runtime.options.onWarning(
        `${hook} of ${this.#driver.label} must answer at once, but returned a promise, which failed: ${statusOf(thrown).message}`,
      ),
    );
  }

  /** As `call`, with a `check` of the answer. */
  callAndCheck<T, U>(
    hook: string,
    op: string | undefined,
    member: () => Eventually<T>,
    check: (value: T) => U,
  ): Eventual<U> {
    if (this.#driver.failure) throw this.refusal(hook, op);
    return this.guard(hook, op, member, check, this.#driver.host.timeoutMs);
  }

  /** As `callAndCheck`, even on a device that is lost or closed. */
  guard<T, U>(
    hook: string,
    op: string | undefined,
    member: () => Eventually<T>,
    check: (value: T) => U,
    timeoutMs: number,
  ): Eventual<U> {
    const result = this.invoke(hook, member, op);
    return isThenable(result) ? this.awaitResult(result, hook, op, check, timeoutMs) : check(result);
  }

  /** The device gets no other call until `result` has settled, and is lost if that takes too long. */
  awaitResult<T, U>(
    result: PromiseLike<T>,
    hook: string,
    op: string | undefined,
    check: (value: T) => U,
    timeoutMs: number,
  ): Future<U> {
    const { scheduler } = this.#driver.runtime;
    const future = new Future<U>(scheduler);
    future.openEnded = this.#driver.isCustom;
    this.#outstanding.add(future);
    const settle = (outcome: () => T): void => {
      if (!this.#outstanding.delete(future)) return;
      future.follow(() => check(this.invoke(hook, outcome, op)));
    };
    if (result instanceof Future) {
      // The device has a queue of its own, which keeps the order and enforces the deadline.
      result.whenSettled(() => settle(() => result.get() as T));
      return future;
    }
    if (this.#driver.physical.independentCopies && (hook === 'copyIn' || hook === 'copyOut'))
      this.#driver.lane.include(future.after(() => undefined));
    else this.#driver.lane.hold(future);
    const what = op === undefined ? hook : `${op} (${hook})`;
    const expire = (): void => {
      const late = new StatusError(
        'DEADLINE_EXCEEDED',
        `the promise for ${what} did not settle within ${timeoutMs} ms.`,
      );
      if (this.#driver.state === 'closed') future.reject(this.stamp(late, hook));
      else this.#driver.lose(late);
    };
    future.whenSettled(scheduler.setDeadline(timeoutMs, expire));
    Promise.resolve(result).then(
      (value) => settle(() => value),
      (thrown: unknown) =>
        settle(() => {
          throw thrown;
        }),
    );
    return future;
  }
}
