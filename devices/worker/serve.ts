// The other thread's end of a channel.
import { receiveMessageOnPort, type MessagePort, type Transferable } from 'node:worker_threads';
import type { Reply } from '../../kit/index.js';
import { clock, isThenable, StatusError, statusOf } from '../../sdk/index.js';
import { decode } from './codec.js';
import { Ring } from './ring.js';
import { reached, ringDoorbell, Slot, spinWhile, State } from './signals.js';
import type { ThreadTask } from './thread.js';

/** The thread's own timers and promises get a turn at least this often. */
export const TURN_MS = 5;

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
  /** The same, for as long as this gives true. */
  readonly isBusy?: () => boolean;
  /** The buffers in a reply that are to be moved rather than copied. */
  readonly transferOf?: (value: never) => readonly Transferable[] | undefined;
}

/**
 * Carries out commands in order, from the next turn of the event loop on.
 * @param handle What it returns, unless undefined, or throws is the reply. A promise holds up later commands.
 */
export function serve(task: ThreadTask, handle: (command: never) => unknown, options: ServeOptions = {}): Server {
  const end = new ServingEnd(task);
  // A fault in the loop itself is an unhandled rejection, which ends the thread.
  setImmediate(() => void loop(end, handle, options));
  return { ring: () => end.ring(), notify: (notice, transfer) => end.notify(notice, transfer) };
}

/** Takes a channel's commands in order, and sends back what becomes of them. */
export class ServingEnd implements Server {
  readonly signals: Int32Array;
  readonly #port: MessagePort;
  readonly #commands: Ring;
  #doorbell: Int32Array | undefined;

  constructor({ signals, port, data }: ThreadTask) {
    this.signals = signals;
    this.#port = port!;
    this.#commands = new Ring(signals, (data as { ring: SharedArrayBuffer }).ring);
    Atomics.compareExchange(signals, Slot.STATE, State.STARTING, State.RUNNING);
  }

  get isDead(): boolean {
    return this.signals[Slot.STATE] === State.DEAD;
  }

  has(ticket: number): boolean {
    return reached(Atomics.load(this.signals, Slot.SENT), ticket);
  }

  /** Leaves the thread to its event loop until command `ticket` may have come. Undefined if it has. */
  sleep(ticket: number): Promise<unknown> | undefined {
    const { signals } = this;
    const waiting = Atomics.waitAsync(signals, Slot.SENT, (ticket - 1) | 0);
    if (!waiting.async) return undefined;
    // The sender of the previous command may have cleared the flag late, when this thread was not yet asleep.
    Atomics.store(signals, Slot.SLEEPING, 1);
    if (this.has(ticket)) Atomics.notify(signals, Slot.SENT);
    return waiting.value;
  }

  /** The command as it came by the port, or else what `read` makes of its bytes, which must not be undefined. */
  take(ticket: number, read: (bytes: Uint8Array) => unknown): unknown {
    // The channel posts the doorbell before its first command.
    this.#doorbell ??= receiveMessageOnPort(this.#port)!.message as Int32Array;
    return this.#commands.read(ticket, read) ?? receiveMessageOnPort(this.#port)!.message;
  }

  /** A reply must be posted before its command is marked done. */
  post(message: Reply | { readonly notice: unknown }, transfer?: readonly Transferable[]): void {
    this.#port.postMessage(message, transfer);
    Atomics.add(this.signals, Slot.REPLIES, 1);
  }

  /** All commands up to `ticket` are done. */
  markDone(ticket: number): void {
    const { signals } = this;
    Atomics.store(signals, Slot.DONE, ticket);
    if (Atomics.load(signals, Slot.WAITING_THREADS) > 0) Atomics.notify(signals, Slot.DONE);
    const wanted =
      Atomics.load(signals, Slot.WAKE_WANTED) === 1 && reached(ticket, Atomics.load(signals, Slot.WAKE_AT));
    if (wanted && Atomics.exchange(signals, Slot.WAKE_WANTED, 0) === 1) this.ring();
  }

  notify(notice: unknown, transfer?: readonly Transferable[]): void {
    this.post({ notice }, transfer);
    this.ring();
  }

  ring(): void {
    if (this.#doorbell) ringDoorbell(this.#doorbell);
  }
}

export function errorReply(ticket: number, thrown: unknown): Reply {
  return { ticket, error: { ...statusOf(thrown), op: thrown instanceof StatusError ? thrown.op : undefined } };
}

async function loop(
  end: ServingEnd,
  handle: (command: never) => unknown,
  { hasSockets = false, isBusy, transferOf }: ServeOptions,
): Promise<void> {
  const { signals } = end;
  let turnEnd = performance.now() + TURN_MS;
  for (let ticket = 1; ; ticket++) {
    while (!end.has(ticket)) {
      const sleeping = waitBriefly(signals, ticket - 1, hasSockets || isBusy?.() === true)
        ? undefined
        : end.sleep(ticket);
      if (!sleeping) continue;
      await sleeping;
      turnEnd = performance.now() + TURN_MS;
    }
    if (end.isDead) return;
    const command = end.take(ticket, decode) as never;
    const start = signals[Slot.TIMING] === 1 ? clock() : undefined;
    try {
      let value = handle(command);
      if (isThenable(value)) value = await value;
      // The channel fails this command along with the device, so a reply would report it twice.
      if (end.isDead) return;
      if (value !== undefined || start !== undefined)
        end.post(
          { ticket, value, span: start === undefined ? undefined : [start, clock()] },
          transferOf?.(value as never),
        );
    } catch (thrown) {
      end.post(errorReply(ticket, thrown));
    }
    end.markDone(ticket);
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
