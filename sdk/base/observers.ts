// Functions that are told of events. One that throws or rejects gets a warning, and disturbs nothing else.
import { AsyncLocalStorage } from 'node:async_hooks';
import { isThenable, onRejection } from './async/future.js';
import type { Reentry } from './reentry.js';
import { statusOf } from './status.js';

/** The most events that asynchronous observers may cause in reply to one. They use no stack, so depth cannot bound them. */
const MAX_ECHOES = 10_000;

interface Entry<Event> {
  readonly observer: (event: Event) => unknown;
  /** It has returned a promise before. */
  isAsync: boolean;
}

/** What has followed from one event, while any observer is still at work on it. */
interface Echoes {
  count: number;
  running: number;
}

export class Observers<Event extends { readonly op: string }> {
  /** Whether anyone listens. Events are only worth making if so. */
  any = false;
  readonly #entries = new Set<Entry<Event>>();
  // Made on first use: on Node 20 each enabled storage slows every `await` in the process.
  #echoes: AsyncLocalStorage<Echoes> | undefined;

  /** @param onChange Told of `any` whenever an observer comes or goes. */
  constructor(
    readonly reentry: Reentry,
    readonly warn: (message: string) => void,
    readonly onChange?: (any: boolean) => void,
  ) {}

  /** Returns the function that stops it. */
  add(observer: (event: Event) => void): () => void {
    const entry = { observer, isAsync: false };
    this.#entries.add(entry);
    this.#update();
    return () => {
      this.#entries.delete(entry);
      this.#update();
    };
  }

  #update(): void {
    this.any = this.#entries.size > 0;
    if (!this.any) this.#echoes?.disable();
    this.onChange?.(this.any);
  }

  tell(event: Event): void {
    const warn = (thrown: unknown): void => this.warn(`An observer failed on ${event.op}: ${statusOf(thrown).message}`);
    for (const entry of [...this.#entries]) {
      this.reentry.enter();
      try {
        const { observer, isAsync } = entry;
        const result = isAsync ? this.#tellAsync(observer, event) : observer(event);
        entry.isAsync ||= isThenable(result);
        onRejection(result, warn);
      } catch (thrown) {
        warn(thrown);
      } finally {
        this.reentry.leave();
      }
    }
  }

  async #tellAsync(observer: (event: Event) => unknown, event: Event): Promise<void> {
    const storage = (this.#echoes ??= new AsyncLocalStorage());
    const cause = storage.getStore();
    const echoes = cause?.running ? cause : { count: 0, running: 0 };
    if (++echoes.count > MAX_ECHOES) {
      if (echoes.count > MAX_ECHOES + 1) return;
      throw new Error(`its own ops have come back to it ${MAX_ECHOES} times, so it is told of no more of them.`);
    }
    echoes.running++;
    try {
      await storage.run(echoes, observer, event);
    } finally {
      echoes.running--;
    }
  }
}
