// Locks for native libraries that crash when two threads open or close them at once.
import { setTimeout as sleep } from 'node:timers/promises';
import { getEnvironmentData, setEnvironmentData } from 'node:worker_threads';
import { awakeClock } from '../../kit/index.js';

/** After this long the lock counts as abandoned, as when the program has terminated the thread that held it. */
const MAX_HOLD_MS = 30_000;
const Slot = { HOLDER: 0, LAST_TOKEN: 1 } as const;

/** The lock of this name. All installed copies of the package share it, and so do all threads started from now on. */
export function processLock(name: string): SharedArrayBuffer {
  const key = `tensoryard.lock.${name}`;
  if (!getEnvironmentData(key)) setEnvironmentData(key, new SharedArrayBuffer(8));
  return getEnvironmentData(key) as SharedArrayBuffer;
}

/** Without a lock, or with a free one, `work` starts before this returns. */
export async function withLock<T>(lock: SharedArrayBuffer | undefined, work: () => Promise<T>): Promise<T> {
  if (!lock) return work();
  const slots = new Int32Array(lock);
  const token = Atomics.add(slots, Slot.LAST_TOKEN, 1) + 1;
  for (let seen = 0, since = 0; ; await sleep(2)) {
    const expected = awakeClock() - since > MAX_HOLD_MS ? seen : 0;
    const holder = Atomics.compareExchange(slots, Slot.HOLDER, expected, token);
    if (holder === expected) break;
    if (holder !== seen) [seen, since] = [holder, awakeClock()];
  }
  try {
    return await work();
  } finally {
    Atomics.compareExchange(slots, Slot.HOLDER, token, 0);
  }
}
