// Time for deadlines. It stands still while the process does, as under Ctrl-Z, `docker pause` or a debugger.
import { clock } from '../clock.js';

/** A waiting thread reads the clock at least this often. */
export const TICK_MS = 100;
/** A longer gap between two readings means that the thread was suspended or busy, so it counts for no more than this. */
const MAX_GAP_MS = 1.5 * TICK_MS;

let lastLook: number | undefined;
let awake = 0;

/** Milliseconds that this thread has been awake. It keeps up with real time if it is read every 100 ms. */
export function awakeClock(): number {
  const now = clock();
  awake += Math.min(now - (lastLook ?? now), MAX_GAP_MS);
  lastLook = now;
  return awake;
}

/** Like `setTimeout`, on `awakeClock` and for any `ms` up to Infinity. Returns the function that cancels it. */
export function setDeadline(ms: number, expire: () => void): () => void {
  const end = awakeClock() + ms;
  const look = (): void => {
    const left = end - awakeClock();
    if (left > 0) timer = setTimeout(look, Math.min(left, TICK_MS));
    else expire();
  };
  let timer = setTimeout(look, Math.min(ms, TICK_MS));
  return () => clearTimeout(timer);
}
