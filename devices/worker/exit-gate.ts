// Holds up the end of a thread that is in native code, or has native work in flight: stopping it then aborts Node.
import { setTimeout as sleep } from 'node:timers/promises';
import { awakeClock } from '../../kit/index.js';

const Slot = { CLOSING: 0, BUSY: 1 } as const;
/** How long an exiting process waits for a busy thread. Unlike `Thread.stop`, it cannot try again later. */
const EXIT_WAIT_MS = 30_000;

const gates = new Set<ExitGate>();
let isListening = false;

/** The parent thread's side of the gate. The device's thread calls `joinExitGate`. */
export class ExitGate {
  readonly slots = new Int32Array(new SharedArrayBuffer(8));

  constructor() {
    // Node stops the threads only after this event, however the process ends.
    if (!isListening) process.on('exit', () => [...gates].reverse().forEach((gate) => gate.#closeAndBlock()));
    isListening = true;
    gates.add(this);
  }

  /** Asks the thread to finish what it must, and says whether it can be stopped at once. */
  close(): boolean {
    Atomics.store(this.slots, Slot.CLOSING, 1);
    Atomics.notify(this.slots, Slot.CLOSING);
    return !this.#isBusy();
  }

  /** Whether the thread can be stopped within `ms`. Only a wait with a limit keeps the process alive. */
  async whenIdle(ms = Infinity): Promise<boolean> {
    const [pause, ref] = ms === Infinity ? [50, false] : [1, true];
    for (const end = awakeClock() + ms; this.#isBusy() && awakeClock() < end;) await sleep(pause, 0, { ref });
    return !this.#isBusy();
  }

  /** The thread has ended. */
  forget(): void {
    gates.delete(this);
  }

  #isBusy(): boolean {
    return gates.has(this) && Atomics.load(this.slots, Slot.BUSY) > 0;
  }

  #closeAndBlock(): void {
    this.close();
    const end = awakeClock() + EXIT_WAIT_MS;
    for (let busy; (busy = Atomics.load(this.slots, Slot.BUSY)) > 0 && awakeClock() < end;)
      Atomics.wait(this.slots, Slot.BUSY, busy, 100);
  }
}

type WithGuard = <T>(work: () => T) => T;

let own: { readonly slots: Int32Array; readonly stopServing: () => void; readonly withGuard?: WithGuard } | undefined;
const drains: (() => unknown)[] = [];
let drained: Promise<unknown> | undefined;

export function joinExitGate(slots: Int32Array, stopServing: () => void, withGuard?: WithGuard): void {
  own = { slots, stopServing, withGuard };
  process.on('exit', () => leave(slots, Atomics.load(slots, Slot.BUSY)));
}

/** On a device's thread: whether it has been asked to end. A blocking wait should then give up. */
export function isStopping(): boolean {
  return own !== undefined && Atomics.load(own.slots, Slot.CLOSING) === 1;
}

function leave(slots: Int32Array, holds = 1): void {
  Atomics.sub(slots, Slot.BUSY, holds);
  Atomics.notify(slots, Slot.BUSY);
}

function leaveAndPark(slots: Int32Array): never {
  leave(slots);
  for (;;) Atomics.wait(slots, Slot.CLOSING, 1);
}

/** Keeps a device's thread from being stopped during `work`. If the thread is ending already, this never returns. */
export function uninterrupted<T>(work: () => T): T {
  if (!own) return work();
  const { slots, withGuard } = own;
  // A thread with drains is waited for in any case, and must stay free to run them.
  if (Atomics.add(slots, Slot.BUSY, 1) === 0 && Atomics.load(slots, Slot.CLOSING) === 1) leaveAndPark(slots);
  try {
    return withGuard ? withGuard(work) : work();
  } finally {
    leave(slots);
  }
}

/**
 * On a device's thread: from now on, whatever is to end the thread first calls `drain` and awaits it. Commands stop
 * before that, though one may still be under way. Elsewhere this does nothing.
 */
export function beforeStop(drain: () => unknown): void {
  if (!own) return;
  const { slots } = own;
  if (drains.length === 0) {
    uninterrupted(() => Atomics.add(slots, Slot.BUSY, 1));
    process.on('uncaughtException', () => void endThread());
    const closing = Atomics.waitAsync(slots, Slot.CLOSING, 0).value;
    void Promise.resolve(closing)
      .then(runDrains)
      .then(() => leaveAndPark(slots));
  }
  drains.push(drain);
}

function runDrains(): Promise<unknown> {
  own?.stopServing();
  return (drained ??= Promise.allSettled(drains.map(async (drain) => await drain())));
}

/** Ends this thread, once it has drained. */
export async function endThread(): Promise<void> {
  await runDrains();
  process.exit(1);
}
