// A broken connection ends a call for the client alone. The server may never get it, or may still be running it.
import { setTimeout as sleep } from 'node:timers/promises';
import { awakeClock } from '../../../kit/index.js';
import { Interrupted } from '../transport.js';

/** How long a task may be out of reach before it is lost. */
const OUTAGE_MS = 5000;
export const RETRY_MS = 50;
/** How many times work is sent without an answer, while its task is alive, before it fails. */
export const MAX_TRIES = 8;

/** Makes a call that does no harm if it arrives twice, again and again while the connection is broken. */
export async function retryIfInterrupted<T>(timeoutMs: number, call: () => Promise<T>): Promise<T> {
  for (let end; ; await sleep(RETRY_MS)) {
    try {
      return await call();
    } catch (error) {
      if (!(error instanceof Interrupted) || (end !== undefined && awakeClock() >= end)) throw error;
      end ??= awakeClock() + Math.min(timeoutMs, OUTAGE_MS);
    }
  }
}
