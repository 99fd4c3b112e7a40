// What the dispatching thread's ids stand for on a hosted device.
import { show, StatusError, type Eventually, type HostTensor } from '../../sdk/index.js';
import { then, type Failures } from './failures.js';
import type { Answer, Failure } from './messages.js';
import type { Held, Mirrors } from './mirrors.js';

/** A payload, or the failure that left an id without one. */
export type Slot = (Held & { readonly failure?: undefined }) | { readonly failure: Failure };

export class Slots {
  readonly #slots = new Map<number, Slot>();

  constructor(
    readonly mirrors: Mirrors,
    readonly failures: Failures,
  ) {}

  get(id: number): Slot | undefined {
    return this.#slots.get(id);
  }

  set(id: number, slot: Slot): void {
    this.#slots.set(id, slot);
  }

  /** Gives ids from `first` on the payloads that `make` returns, or its failure. */
  produce(
    hook: string,
    op: string | undefined,
    first: number,
    count: number,
    inputs: readonly (Slot | undefined)[],
    make: () => Eventually<readonly unknown[]>,
  ): Eventually<Answer> {
    const store = (payloads: readonly unknown[]): void => {
      const known = [...inputs];
      const slots = (Array.isArray(payloads) ? payloads : []).map((payload: unknown) => {
        const shared = known.find((slot) => slot && !slot.failure && Object.is(slot.payload, payload));
        const slot = shared && !shared.failure ? shared : { payload, ids: 0 };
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
    return then(
      this.failures.answer(hook, op, () => then(this.mirrors.withRoom(inputs, make), store)),
      (answer) => {
        if (answer?.failure) for (let i = 0; i < count; i++) this.#slots.set(first + i, answer);
        return answer;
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
    if (slot.failure) return slot;
    const evicted = this.mirrors.evicted(slot);
    return this.failures.answer(hook, undefined, () => (evicted ? useEvicted(evicted) : use(slot.payload)));
  }

  release(id: number): void {
    const slot = this.#slots.get(id);
    this.#slots.delete(id);
    if (slot && !slot.failure) this.drop(slot);
  }

  drop(held: Held): void {
    if (--held.ids === 0) this.mirrors.free(held);
  }
}
