// Deadlines for a device that never answers, whether it waits or loops.
import { createContext, Script } from 'node:vm';
import { setDeadline } from '../../kit/index.js';
import { StatusError } from '../../sdk/index.js';

const CALL = new Script('call()');
const LATE_MS = 250;

/** Stops code that holds the thread for too long. */
export class Watchdog {
  /** Set once it has had to stop something, which may have left any state half changed. */
  fired: StatusError | undefined;
  /** It fired well after the deadline. The process was probably suspended, which does not pause Node's timer. */
  firedLate = false;
  readonly #sandbox = createContext({}) as { call?: () => unknown };
  #running = false;

  constructor(readonly timeoutMs: number) {}

  /** Each outermost call starts a thread, at some 0.1 ms, so callers put several steps in one. */
  run<T>(call: () => T): T {
    if (this.#running) return call();
    this.#running = true;
    this.#sandbox.call = call;
    const start = performance.now();
    try {
      return CALL.runInContext(this.#sandbox, { timeout: Math.ceil(this.timeoutMs), displayErrors: false }) as T;
    } catch (thrown) {
      if ((thrown as { code?: unknown } | null)?.code !== 'ERR_SCRIPT_EXECUTION_TIMEOUT') throw thrown;
      this.firedLate = performance.now() - start > this.timeoutMs + LATE_MS;
      const message = `a call held the thread for ${this.timeoutMs} ms and was stopped. Look for an endless loop.`;
      throw (this.fired = new StatusError('DEADLINE_EXCEEDED', message));
    } finally {
      this.#running = false;
    }
  }
}

/** Settles as `work` does, or with DEADLINE_EXCEEDED. */
export async function within<T>(timeoutMs: number, what: string, work: T | PromiseLike<T>): Promise<T> {
  let cancel!: () => void;
  const message = `${what} did not end within ${timeoutMs} ms. If the device is only slow, raise timeoutMs.`;
  const late = new Promise<never>((_, reject) => {
    cancel = setDeadline(timeoutMs, () => reject(new StatusError('DEADLINE_EXCEEDED', message)));
  });
  try {
    return await Promise.race([work, late]);
  } finally {
    cancel();
  }
}
