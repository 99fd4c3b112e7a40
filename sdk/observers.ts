// Functions that are told of events. One that throws or rejects gets a warning, and disturbs nothing else.
import { onRejection } from './async/future.js';
import type { Reentry } from './reentry.js';
import { statusOf } from './status.js';

export class Observers<Event extends { readonly op: string }> {
  /** Whether anyone listens. Events are only worth making if so. */
  any = false;
  readonly #entries = new Set<{ readonly observer: (event: Event) => unknown }>();

  /** @param onChange Told of `any` whenever an observer comes or goes. */
  constructor(
    readonly reentry: Reentry,
    readonly warn: (message: string) => void,
    readonly onChange?: (any: boolean) => void,
  ) {}

  /** Returns the function that stops it. */
  add(observer: (event: Event) => void): () => void {
    const entry = { observer };
    this.#entries.add(entry);
    this.#update();
    return () => {
      this.#entries.delete(entry);
      this.#update();
    };
  }

  #update(): void {
    this.any = this.#entries.size > 0;
    this.onChange?.(this.any);
  }

  tell(event: Event): void {
    const warn = (thrown: unknown): void => this.warn(`An observer failed on ${event.op}: ${statusOf(thrown).message}`);
    for (const { observer } of [...this.#entries]) {
      this.reentry.enter();
      try {
        onRejection(observer(event), warn);
      } catch (thrown) {
        warn(thrown);
      } finally {
        this.reentry.leave();
      }
    }
  }
}

/** Milliseconds on a clock that all threads share. */
export function clock(): number {
  return Number(process.hrtime.bigint()) / 1e6;
}
