// The real device's payloads, by the ids that the dispatching thread has given them.
import { FailureTracker, knownFailure, SUCCEEDED, type Outcome, type Tracked } from '../../kit/index.js';
import { show, StatusError, type Eventually, type HostTensor } from '../../sdk/index.js';
import type { Donation } from './donation.js';
import { attempt, andThen, type Failures } from './failures.js';
import type { Answer, Failure } from './messages.js';
import type { CountedPayload, Mirrors } from './mirrors.js';

/** A tensor. It has the outcome of the call that made it, and no payload if that call failed. */
export interface Entry extends CountedPayload, Tracked<Failure> {}

export class TensorTable {
  readonly #entries = new Map<number, Entry>();
  readonly #tracker: FailureTracker<Failure>;

  constructor(
    readonly mirrors: Mirrors,
    readonly failures: Failures,
  ) {
    this.#tracker = new FailureTracker(failures);
  }

  get(id: number): Entry | undefined {
    return this.#entries.get(id);
  }

  /** Stores the payloads that `make` returns under the ids from `first` on. On failure it poisons them, and gives false. */
  produce(
    hook: string,
    op: string,
    first: number,
    count: number,
    inputs: readonly (Entry | undefined)[],
    make: () => Eventually<readonly unknown[]>,
    donation?: Donation,
  ): Eventually<boolean> {
    if (knownFailure(inputs)) return this.#poison(first, count, this.#tracker.combine(inputs));
    const store = (payloads: readonly unknown[]): void => {
      // It may hold other values now, of another dtype, so it is no longer the mirror that it was.
      if (donation) for (const entry of donation.entries) this.mirrors.forget(entry);
      const known = [...inputs];
      const entries = (Array.isArray(payloads) ? payloads : []).map((payload: unknown) => {
        const shared = known.find((entry) => entry && Object.is(entry.payload, payload));
        const entry = shared ?? { payload, refs: 0, outcome: SUCCEEDED };
        entry.refs++;
        known.push(entry);
        return entry;
      });
      if (Array.isArray(payloads) && entries.length === count)
        return entries.forEach((entry, i) => this.#entries.set(first + i, entry));
      for (const entry of entries) this.drop(entry);
      throw new StatusError(
        'INTERNAL',
        `it returned ${show(payloads)}, but ${op} needs an array with one item per output (${count}).`,
      );
    };
    return attempt(
      () => andThen(this.mirrors.withRoom(inputs, make, donation), store),
      () => true,
      (thrown) => {
        const outcome = this.#tracker.start();
        outcome.fail(op, thrown, hook);
        return this.#poison(first, count, outcome);
      },
    );
  }

  withPayload(
    hook: string,
    id: number,
    use: (payload: unknown) => unknown,
    useEvicted: (mirror: HostTensor) => unknown,
  ): Eventually<Answer> {
    const entry = this.#entries.get(id)!;
    const { failure } = entry.outcome;
    if (failure) return { failure };
    const evicted = this.mirrors.evicted(entry);
    return this.failures.answer(hook, undefined, () => (evicted ? useEvicted(evicted) : use(entry.payload)));
  }

  release(id: number): void {
    const entry = this.#entries.get(id);
    this.#entries.delete(id);
    if (entry && !entry.outcome.failure) this.drop(entry);
  }

  drop(entry: CountedPayload): void {
    if (--entry.refs === 0) this.mirrors.free(entry);
  }

  #poison(first: number, count: number, outcome: Outcome<Failure>): false {
    const entry = { payload: undefined, refs: count, outcome };
    for (let i = 0; i < count; i++) this.#entries.set(first + i, entry);
    return false;
  }
}
