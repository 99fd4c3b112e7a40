// What the dispatching thread's ids stand for on a hosted device.
import { FailureTracker, knownFailure, SUCCEEDED, type Outcome, type Tracked } from '../../kit/index.js';
import { show, StatusError, type Eventually, type HostTensor } from '../../sdk/index.js';
import { attempt, then, type Failures } from './failures.js';
import type { Answer, Failure } from './messages.js';
import type { Held, Mirrors } from './mirrors.js';

/** Its outcome is that of the call which made it. If that has failed, it has no payload. */
export interface Slot extends Held, Tracked<Failure> {}

export class Slots {
  readonly #slots = new Map<number, Slot>();
  readonly #tracker: FailureTracker<Failure>;

  constructor(
    readonly mirrors: Mirrors,
    readonly failures: Failures,
  ) {
    this.#tracker = new FailureTracker(failures);
  }

  get(id: number): Slot | undefined {
    return this.#slots.get(id);
  }

  /** Gives ids from `first` on the payloads that `make` returns, and says whether it has. Otherwise they are poisoned. */
  produce(
    hook: string,
    op: string,
    first: number,
    count: number,
    inputs: readonly (Slot | undefined)[],
    make: () => Eventually<readonly unknown[]>,
  ): Eventually<boolean> {
    if (knownFailure(inputs)) return this.#poison(first, count, this.#tracker.combine(inputs));
    const store = (payloads: readonly unknown[]): void => {
      const known = [...inputs];
      const slots = (Array.isArray(payloads) ? payloads : []).map((payload: unknown) => {
        const shared = known.find((slot) => slot && Object.is(slot.payload, payload));
        const slot = shared ?? { payload, ids: 0, outcome: SUCCEEDED };
        slot.ids++;
        known.push(slot);
        return slot;
      });
      if (Array.isArray(payloads) && slots.length === count)
        return slots.forEach((slot, i) => this.#slots.set(first + i, slot));
      for (const slot of slots) this.drop(slot);
      throw new StatusError(
        'INTERNAL',
        `it returned ${show(payloads)}, but ${op} needs an array with one item per output (${count}).`,
      );
    };
    return attempt(
      () => then(this.mirrors.withRoom(inputs, make), store),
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
    const slot = this.#slots.get(id)!;
    const { failure } = slot.outcome;
    if (failure) return { failure };
    const evicted = this.mirrors.evicted(slot);
    return this.failures.answer(hook, undefined, () => (evicted ? useEvicted(evicted) : use(slot.payload)));
  }

  release(id: number): void {
    const slot = this.#slots.get(id);
    this.#slots.delete(id);
    if (slot && !slot.outcome.failure) this.drop(slot);
  }

  drop(held: Held): void {
    if (--held.ids === 0) this.mirrors.free(held);
  }

  #poison(first: number, count: number, outcome: Outcome<Failure>): false {
    const slot = { payload: undefined, ids: count, outcome };
    for (let i = 0; i < count; i++) this.#slots.set(first + i, slot);
    return false;
  }
}
