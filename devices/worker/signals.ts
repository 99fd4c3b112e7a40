// The counters that a channel's two threads share, and how each waits on them.

// Each writer has a cache line (16 slots) of its own.
export const Slot = {
  /** Commands sent. Like all counts here, it wraps at 32 bits. */
  SENT: 0,
  /** Ring bytes written. */
  WRITTEN: 1,
  /** If `WAKE_WANTED` is set, the serving thread rings the doorbell once this many commands are done. */
  WAKE_AT: 2,
  WAKE_WANTED: 3,
  /** Commands are to be timed. */
  TIMING: 4,
  /** Commands done. */
  DONE: 16,
  /** Ring bytes read. */
  READ: 17,
  /** Replies and notices posted on the port. */
  REPLIES: 18,
  /** The serving thread is waiting on `SENT`, and must be notified. */
  SLEEPING: 19,
  /** If commands are reported done in batches: the ticket of one that has lately been started. */
  RUNNING: 20,
  STATE: 32,
  /** How many other threads sleep on `DONE`. */
  WAITING_THREADS: 33,
} as const;

export const State = { STARTING: 0, RUNNING: 1, DEAD: 2 } as const;

export function createSignals(): Int32Array {
  return new Int32Array(new SharedArrayBuffer(48 * 4));
}

/** Whether the wrapping `count` has come to `ticket`. */
export function reached(count: number, ticket: number): boolean {
  return ((count - ticket) | 0) >= 0;
}

export function ringDoorbell(doorbell: Int32Array): void {
  Atomics.add(doorbell, 0, 1);
  Atomics.notify(doorbell, 0);
}

/** Waking a sleeper costs some 50 us. A longer spin than this starves the other threads when cores are few. */
const SPIN_MS = 0.03;

/** Spins briefly while the slot holds `value`, and says whether it changed. */
export function spinWhile(counters: Int32Array, slot: number, value: number): boolean {
  for (const end = performance.now() + SPIN_MS; performance.now() < end;) {
    for (let i = 0; i < 32; i++) if (Atomics.load(counters, slot) !== value) return true;
  }
  return false;
}

/** Blocks until another channel's thread has done command `ticket`. False if it dies or `ms` pass first. */
export function waitForTicket(signals: Int32Array, ticket: number, ms = Infinity): boolean {
  const end = performance.now() + ms;
  for (let done; !reached((done = Atomics.load(signals, Slot.DONE)), ticket);) {
    if (Atomics.load(signals, Slot.STATE) === State.DEAD || performance.now() >= end) return false;
    if (spinWhile(signals, Slot.DONE, done)) continue;
    Atomics.add(signals, Slot.WAITING_THREADS, 1);
    Atomics.wait(signals, Slot.DONE, done, 100);
    Atomics.sub(signals, Slot.WAITING_THREADS, 1);
  }
  return true;
}
