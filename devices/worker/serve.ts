// The other thread's end of a channel.
import { receiveMessageOnPort, type Transferable } from 'node:worker_threads';
import type { Reply } from '../../kit/index.js';
import { clock, isThenable, StatusError, statusOf } from '../../sdk/index.js';
import { decode } from './codec.js';
import { Ring } from './ring.js';
import { reached, ringDoorbell, Slot, spinWhile, State } from './signals.js';
import type { ThreadTask } from './thread.js';

/** The thread's own timers and promises get a turn at least this often. */
const TURN_MS = 5;

/** What `ChannelOptions.data` held. */
export function dataOf(task: ThreadTask): unknown {
  return (task.data as { data: unknown }).data;
}

/** A blocked dispatching thread gets no events, so it is told through shared memory and the port. */
export function announceDeath({ signals, port }: ThreadTask, why: string): void {
  if (Atomics.load(signals, Slot.STATE) === State.DEAD) return;
  port?.postMessage({ death: why });
  Atomics.store(signals, Slot.STATE, State.DEAD);
}

/** Whether a profiler is listening. */
export function isTiming({ signals }: ThreadTask): boolean {
  return signals[Slot.TIMING] === 1;
}

export interface Server {
  /** Sends a message to the channel's `notices`, at any time after the first command, and moves the listed buffers. */
  notify(notice: unknown, transfer?: readonly Transferable[]): void;
  /** Wakes the dispatching thread, to look at shared memory. */
  ring(): void;
}

export interface ServeOptions {
  /** The thread has sockets to serve, so it never sleeps outside its event loop. */
  readonly hasSockets?: boolean;
  /** The buffers in a reply that are to be moved rather than copied. */
  readonly transferOf?: (value: never) => readonly Transferable[] | undefined;
}

/**
 * Carries out commands in order, from the next turn of the event loop on.
 * @param handle What it returns, unless undefined, or throws is the reply. A promise holds up later commands.
 */
export function serve(task: ThreadTask, handle: (command: never) => unknown, options: ServeOptions = {}): Server {
  Atomics.compareExchange(task.signals, Slot.STATE, State.STARTING, State.RUNNING);
  const caller: Caller = { doorbell: undefined };
  // A fault in the loop itself is an unhandled rejection, which ends the thread.
  setImmediate(() => void loop(task, handle, caller, options));
  const ring = (): void => caller.doorbell && ringDoorbell(caller.doorbell);
  return {
    ring,
    notify(notice, transfer) {
      task.port!.postMessage({ notice }, transfer);
      Atomics.add(task.signals, Slot.REPLIES, 1);
      ring();
    },
  };
}

interface Caller {
  doorbell: Int32Array | undefined;
}

async function loop(
  { signals, port, data }: ThreadTask,
  handle: (command: never) => unknown,
  caller: Caller,
  { hasSockets = false, transferOf }: ServeOptions,
): Promise<void> {
  const ring = new Ring(signals, (data as { ring: SharedArrayBuffer }).ring);
  const reply = (message: Reply): void => {
    port!.postMessage(message, transferOf?.(message.value as never));
    Atomics.add(signals, Slot.REPLIES, 1);
  };
  let turnEnd = performance.now() + TURN_MS;
  for (let ticket = 1; ; ticket++) {
    while (!reached(Atomics.load(signals, Slot.SENT), ticket)) {
      if (waitBriefly(signals, ticket - 1, hasSockets)) continue;
      const waiting = Atomics.waitAsync(signals, Slot.SENT, (ticket - 1) | 0);
      if (!waiting.async) continue;
      // The sender of the previous command may have cleared the flag late, when this thread was not yet asleep.
      Atomics.store(signals, Slot.SLEEPING, 1);
      if (reached(Atomics.load(signals, Slot.SENT), ticket)) Atomics.notify(signals, Slot.SENT);
      await waiting.value;
      turnEnd = performance.now() + TURN_MS;
    }
    if (signals[Slot.STATE] === State.DEAD) return;
    // The channel posts the doorbell before its first command.
    const doorbell = (caller.doorbell ??= receiveMessageOnPort(port!)!.message as Int32Array);
    const command = (ring.read(ticket, decode) ?? receiveMessageOnPort(port!)!.message) as never;
    const start = signals[Slot.TIMING] === 1 ? clock() : undefined;
    try {
      let value = handle(command);
      if (isThenable(value)) value = await value;
      // The channel fails this command along with the device, so a reply would report it twice.
      if (signals[Slot.STATE] === State.DEAD) return;
      if (value !== undefined || start !== undefined)
        reply({ ticket, value, span: start === undefined ? undefined : [start, clock()] });
    } catch (thrown) {
      reply({ ticket, error: { ...statusOf(thrown), op: thrown instanceof StatusError ? thrown.op : undefined } });
    }
    Atomics.store(signals, Slot.DONE, ticket);
    if (Atomics.load(signals, Slot.WAITING_THREADS) > 0) Atomics.notify(signals, Slot.DONE);
    const wanted =
      Atomics.load(signals, Slot.WAKE_WANTED) === 1 && reached(ticket, Atomics.load(signals, Slot.WAKE_AT));
    if (wanted && Atomics.exchange(signals, Slot.WAKE_WANTED, 0) === 1) ringDoorbell(doorbell);
    if (performance.now() < turnEnd) continue;
    await new Promise(setImmediate);
    turnEnd = performance.now() + TURN_MS;
  }
}

/** Waits for another command without giving up the thread, which wakes sooner. False leaves `SLEEPING` set. */
function waitBriefly(signals: Int32Array, sent: number, spinOnly: boolean): boolean {
  if (spinWhile(signals, Slot.SENT, sent | 0)) return true;
  Atomics.store(signals, Slot.SLEEPING, 1);
  return !spinOnly && Atomics.wait(signals, Slot.SENT, sent | 0, 1) !== 'timed-out';
}
