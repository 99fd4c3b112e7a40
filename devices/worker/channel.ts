// The dispatching thread's end of a queue of commands, which one other thread carries out in order.
import { setTimeout as sleep } from 'node:timers/promises';
import { MessageChannel, receiveMessageOnPort, type MessagePort, type Transferable } from 'node:worker_threads';
import { awakeClock, type Reply } from '../../kit/index.js';
import { Queue, StatusError, statusOf, type Deferred, type DeviceHost, type Eventually } from '../../sdk/index.js';
import { encode } from './codec.js';
import { Ring } from './ring.js';
import { createSignals, Slot, State, waitForTicket } from './signals.js';
import { Thread, type ThreadSettings } from './thread.js';
import type { Notices, Place } from './transport.js';

export interface SendOptions {
  /** The op that it carries out, for profiles and errors. */
  readonly op?: string;
  /** No span is recorded for the command as a whole. */
  readonly timesItself?: boolean;
  /** Called on this thread, in order, once the command is done. */
  readonly onDone?: (reply: Reply | undefined) => void;
  /** Sends by structured clone, which carries shared memory and large arrays, and moves the listed buffers. */
  readonly transfer?: readonly Transferable[];
  /** Commands of other channels that it waits for. That wait counts against their deadline, not its own. */
  readonly after?: readonly (readonly [channel: Channel, ticket: number])[];
  /** Memory that the command holds until it is done. */
  readonly bytes?: number;
}

/** What a channel needs of its device's host. */
export type ChannelHost = Pick<
  DeviceHost,
  'doorbell' | 'timing' | 'timeoutMs' | 'recordSpan' | 'lost' | 'defer' | 'watch'
>;

type Message = Reply | { readonly death: string } | { readonly notice: never };

export interface ChannelOptions extends ThreadSettings {
  /** URL of a module, and the name of its function that calls `serve`. */
  readonly module: string;
  readonly name: string;
  readonly data: unknown;
  /** The channel fails after this long without progress. It can only shorten `host.timeoutMs`. */
  readonly timeoutMs?: number;
  readonly notices?: Notices;
  /** What errors call the other end. It is `process` if the thread only passes commands on to one. */
  readonly place?: Place;
}

const CAPACITY = { commands: 1024, bytes: 256 << 20 };
const MAX_RING_MESSAGE = 16 << 10;
const START_TIMEOUT_MS = 30_000;
const FINISH_MS = 5000;
const PING_MS = 1000;

export class Channel {
  /** For `waitForTicket` on other threads. */
  readonly signals = createSignals();
  /** Tickets count from 1, so 0 is always done. */
  sent = 0;
  done = 0;
  readonly place: Place;
  #host!: ChannelHost;
  #notices: Notices | undefined;
  readonly #timeoutMs: number;
  readonly #ring = new Ring(this.signals);
  readonly #settings: ThreadSettings;
  readonly #port: MessagePort;
  readonly #threads: Thread[] = [];
  readonly #inFlight = new Queue<SendOptions | undefined>();
  readonly #replies = new Queue<Reply>();
  readonly #waiters = new Map<number, (() => void)[]>();
  /** Waiters whose command is done. They may re-enter the channel, so they are not called during `collect`. */
  readonly #due: (() => void)[] = [];
  #repliesTaken = 0;
  #bytes = 0;
  #draining = false;
  #finishing = false;
  /** What was last seen of the thread, and since when. */
  #progress = { done: -1, state: 0, since: 0 };
  #pingedAt = 0;
  #deathReason: string | undefined;
  #failure: StatusError | undefined;

  /** Starts the thread. Commands can be sent as soon as `attach` has been called. */
  constructor({ module, name, data, timeoutMs, notices, place = 'thread', ...settings }: ChannelOptions) {
    const { port1, port2 } = new MessageChannel();
    this.#timeoutMs = timeoutMs ?? Infinity;
    this.#settings = settings;
    this.place = place;
    this.#port = port1;
    this.#notices = notices;
    const task = { module, name, data: { ring: this.#ring.buffer, data }, signals: this.signals, port: port2 };
    this.#threads.push(new Thread(task, (why) => this.#fail(why), settings));
    // Notices also arrive while nobody waits for them.
    if (notices) port1.on('message', (message: Message) => this.#take(message)).unref();
  }

  /** What the thread's function returned. */
  get started(): Promise<unknown> {
    return this.#threads[0].started;
  }

  attach(host: ChannelHost): this {
    if (this.#failure) throw this.#failure;
    this.#host = host;
    this.#port.postMessage(host.doorbell);
    return this;
  }

  /** Why it takes no more commands. */
  get failure(): StatusError | undefined {
    return this.#failure;
  }

  /** How long the other end may go without progress. */
  get timeoutMs(): number {
    return Math.min(this.#timeoutMs, this.#host.timeoutMs);
  }

  /** How full the queue is. See `PhysicalDevice.load`. */
  get load(): number {
    return Math.max((this.sent - this.done) / CAPACITY.commands, this.#bytes / CAPACITY.bytes);
  }

  /** Starts a thread that helps the first, if there is address space for it. The channel fails if either dies. */
  addThread(module: string, name: string, data: unknown): void {
    const task = { module, name, data, signals: this.signals };
    try {
      this.#threads.push(new Thread(task, (why) => this.#fail(why), this.#settings));
    } catch (error) {
      if (statusOf(error).code !== 'RESOURCE_EXHAUSTED') throw error;
    }
  }

  /** Queues a command without ever blocking, and returns its ticket. */
  send(command: unknown, options?: SendOptions): number {
    if (this.#failure) throw this.#failure;
    const ticket = this.sent + 1;
    const message = options?.transfer ? undefined : encode(command);
    if (!message || message.length > MAX_RING_MESSAGE || !this.#ring.write(ticket, message)) {
      this.#port.postMessage(command, options?.transfer);
    }
    this.sent = ticket;
    this.#inFlight.push(options);
    this.#bytes += options?.bytes ?? 0;
    this.signals[Slot.TIMING] = this.#host?.timing ? 1 : 0;
    Atomics.store(this.signals, Slot.SENT, ticket);
    if (Atomics.compareExchange(this.signals, Slot.SLEEPING, 1, 0) === 1) Atomics.notify(this.signals, Slot.SENT);
    if (!this.#draining && this.#host && this.load > 1) {
      this.#draining = true;
      this.#host.watch(this.#poll);
    }
    return ticket;
  }

  /** Calls `onDone` for the commands that have been done, up to ticket `last`. It never waits. */
  collect(last = this.sent): void {
    if (this.done >= last) return;
    const done = Math.min(last, this.done + ((Atomics.load(this.signals, Slot.DONE) - this.done) | 0));
    if (Atomics.load(this.signals, Slot.REPLIES) !== (this.#repliesTaken | 0)) this.#readPort();
    while (this.done < done) {
      const ticket = this.done + 1;
      this.#retire(this.#replies.first?.ticket === ticket ? this.#replies.shift() : undefined);
    }
  }

  /** What `result` gives once command `ticket` is done: at once, if it already is. */
  whenDone<T>(ticket: number, result: () => T): Eventually<T> {
    if (ticket > this.done) this.collect();
    if (ticket <= this.done) return result();
    const deferred: Deferred<T> = this.#host.defer();
    const waiters = this.#waiters.get(ticket) ?? [];
    this.#waiters.set(ticket, waiters);
    waiters.push(() => {
      try {
        deferred.resolve(result());
      } catch (error) {
        deferred.reject(error);
      }
    });
    this.#host.watch(this.#poll);
    return deferred;
  }

  /** Takes notices, also during blocking waits, until none is awaited. */
  listen(notices = this.#notices): void {
    this.#notices = notices;
    this.#host.watch(this.#pollNotices);
  }

  /** Blocks until the channel fails or `holds` gives true. It is checked as notices arrive. */
  blockUntil(holds: () => boolean): void {
    const { doorbell } = this.#host;
    for (let rings; (rings = Atomics.load(doorbell, 0)), this.#pollNotices() && !holds();)
      Atomics.wait(doorbell, 0, rings, 100);
  }

  /** Blocks until command `ticket` is done. That cannot deadlock, since the thread never waits for this one. */
  blockUntilDone(ticket: number): void {
    for (this.collect(); this.done < ticket && this.#checkHealth(); this.collect())
      waitForTicket(this.signals, ticket, 100);
  }

  /** Sends a last command, and waits up to `ms` for it. It needs no host, so it serves a device that is being closed. */
  async finish(command: unknown, ms = FINISH_MS): Promise<Reply | undefined> {
    let reply: Reply | undefined;
    this.#finishing = true;
    if (!this.#host) this.#port.postMessage(new Int32Array(new SharedArrayBuffer(4)));
    const ticket = this.send(command, { onDone: (given) => (reply = given) });
    const end = awakeClock() + ms;
    for (this.collect(); this.done < ticket && awakeClock() < end; this.collect()) await sleep(1);
    return reply;
  }

  /** Reports the device lost, and stops the threads. */
  fail(reason: StatusError): void {
    this.#fail(reason);
  }

  /** Ends the threads, wherever they are. */
  async close(): Promise<void> {
    this.#abandon(new StatusError('CANCELLED', 'The device was closed.'));
    await Promise.all(this.#threads.map((thread) => thread.stop()));
  }

  readonly #poll = (): boolean => {
    // Ask to be woken first, and only then check for progress. In the other order, a command that finished between
    // the two would wake nobody.
    for (let wanted; (wanted = this.#nextTicketToWakeAt()) !== undefined;) {
      Atomics.store(this.signals, Slot.WAKE_AT, wanted);
      Atomics.store(this.signals, Slot.WAKE_WANTED, 1);
      this.collect();
      if (this.done < wanted && this.#due.length === 0) return this.#checkHealth();
    }
    Atomics.store(this.signals, Slot.WAKE_WANTED, 0);
    return false;
  };

  readonly #pollNotices = (): boolean => {
    const notices = this.#notices!;
    if (this.#failure) return false;
    if (Atomics.load(this.signals, Slot.REPLIES) !== (this.#repliesTaken | 0)) this.#readPort();
    this.collect();
    if (!notices.areAwaited()) return false;
    if (this.done === this.sent && performance.now() - this.#pingedAt > PING_MS) {
      this.#pingedAt = performance.now();
      this.send(notices.ping);
    }
    const isHealthy = this.#checkHealth();
    // An idle thread is not stuck, so the deadline starts again with the next command.
    if (this.done === this.sent) this.#progress.done = -1;
    return isHealthy;
  };

  #callDue(): void {
    while (this.#due.length > 0) for (const waiter of this.#due.splice(0)) waiter();
  }

  /** The ticket at which this thread next needs to be woken, if any. */
  #nextTicketToWakeAt(): number | undefined {
    this.#callDue();
    this.#draining &&= this.load > 0.5;
    let wanted = this.#draining ? this.done + Math.ceil((this.sent - this.done) / 2) : undefined;
    // With many waiters, being woken for every command is cheaper than finding the earliest.
    if (this.#waiters.size > 16) return this.done + 1;
    for (const ticket of this.#waiters.keys()) wanted = Math.min(wanted ?? ticket, ticket);
    return wanted;
  }

  #checkHealth(): boolean {
    const state = Atomics.load(this.signals, Slot.STATE);
    const now = awakeClock();
    const awaited = this.#inFlight.first?.after?.find(
      ([channel, ticket]) => (channel.collect(ticket), channel.done < ticket),
    )?.[0];
    if (awaited) awaited.#checkHealth();
    if (awaited || this.#progress.done !== this.done || this.#progress.state !== state)
      this.#progress = { done: this.done, state, since: now };
    const limit = state === State.STARTING ? START_TIMEOUT_MS : this.timeoutMs;
    if (state === State.DEAD) this.#fail('its thread ended.');
    else if (now - this.#progress.since > limit) {
      const what =
        state === State.STARTING
          ? `did not start in ${limit} ms.`
          : `did not finish ${this.#runningOp() ?? 'a command'} in ${limit} ms${this.place === 'process' ? ', so it was killed by SIGKILL' : ''}. If its ops take that long, raise timeoutMs.`;
      this.#fail(new StatusError('DEADLINE_EXCEEDED', `its ${this.place} ${what}`));
    }
    return !this.#failure;
  }

  #runningOp(): string | undefined {
    const ahead = this.place === 'process' ? (Atomics.load(this.signals, Slot.RUNNING) - this.done - 1) | 0 : 0;
    return this.#inFlight.at(Math.max(ahead, 0))?.op;
  }

  #readPort(): void {
    for (let received; (received = receiveMessageOnPort(this.#port));) this.#take(received.message as Message);
  }

  #take(message: Message): void {
    if ('death' in message) return void (this.#deathReason = message.death);
    this.#repliesTaken++;
    if ('notice' in message) this.#notices!.take(message.notice);
    else this.#replies.push(message);
  }

  #retire(reply: Reply | undefined): void {
    const options = this.#inFlight.shift();
    const ticket = ++this.done;
    this.#bytes -= options?.bytes ?? 0;
    if (reply?.span && options?.op && !options.timesItself)
      this.#host.recordSpan({ op: options.op, thread: 'thread 0', start: reply.span[0], end: reply.span[1] });
    if (options?.after) for (const [channel, awaited] of options.after) channel.collect(awaited);
    options?.onDone?.(reply);
    const waiters = this.#waiters.size > 0 ? this.#waiters.get(ticket) : undefined;
    if (!waiters) return;
    this.#waiters.delete(ticket);
    for (const waiter of waiters) this.#due.push(waiter);
  }

  #fail(reason: string | StatusError): void {
    if (this.#failure) return;
    this.collect();
    this.#readPort();
    const why = this.#deathReason ?? reason;
    const during = this.#runningOp();
    const blamed = typeof why === 'string' && during ? `${why} (It was running ${during}.)` : why;
    // A device that is being closed is not reported lost: `host.lost` would return the reason for closing instead.
    const lost = this.#finishing ? undefined : this.#host?.lost(blamed);
    this.#abandon(lost ?? new StatusError('UNAVAILABLE', `The device is lost: ${String(why)}`));
    for (const thread of this.#threads) void thread.stop();
  }

  #abandon(failure: StatusError): void {
    if (this.#failure) return;
    this.#failure = failure;
    Atomics.store(this.signals, Slot.STATE, State.DEAD);
    this.#port.close();
    while (this.done < this.sent) this.#retire({ ticket: this.done + 1, error: failure });
    this.#callDue();
  }
}
