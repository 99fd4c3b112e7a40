// The dispatching thread's one queue, and every way of waiting on it.
import { clock } from '../clock.js';
import { show, StatusError } from '../status.js';
import { onAbort } from './abort.js';
import { awakeClock, TICK_MS } from './deadline.js';
import { Future, type Eventual } from './future.js';
import { Queue } from './queue.js';

/** Collects what other threads have finished, and says whether more is awaited. */
export type Poll = () => boolean;

/** Sleeping and waking costs some 50 us, so a blocking wait spins for about this long first. */
const SPIN_MS = 0.02;

export class Scheduler {
  /** Other threads add one to it and notify it when they finish something that is awaited. */
  readonly doorbell = new Int32Array(new SharedArrayBuffer(4));
  readonly #tasks = new Queue<() => void>();
  readonly #lastTasks = new Queue<() => void>();
  readonly #polls = new Set<Poll>();
  /** For each outstanding promise, what to do once its time is up. */
  readonly #deadlines = new Set<{ at: number; expire: () => void }>();
  readonly #conditions = new Map<() => boolean, Future<void>>();
  readonly #turns = new Set<Future<void>>();
  #pollAgain = false;
  #pumpScheduled = false;
  #listening = false;
  #waiters = 0;
  #ticker: NodeJS.Timeout | undefined;

  /** @param apart Runs waiting work apart from whatever the thread was in the middle of. */
  constructor(readonly apart: (tasks: () => void) => void) {}

  /** Whether `advance` might find something to do. */
  get busy(): boolean {
    return this.#polls.size > 0 || this.#tasks.length > 0 || this.#lastTasks.length > 0;
  }

  post(task: () => void): void {
    this.#tasks.push(task);
    this.#schedulePump();
  }

  /** Runs `task` once all that has been posted, and all that follows from that, has run. */
  postLast(task: () => void): void {
    this.#lastTasks.push(task);
    this.#schedulePump();
  }

  /** Calls `poll` whenever the doorbell rings or a tick passes, until it returns false. */
  watch(poll: Poll): void {
    this.#polls.add(poll);
    this.#pollAgain = true;
    this.#schedulePump();
  }

  /** Does all that can be done without waiting. Tasks may call it again. */
  advance(): void {
    this.apart(this.#advance);
  }

  readonly #advance = (): void => {
    do {
      this.#pollAgain = false;
      for (const poll of this.#polls) if (!poll()) this.#polls.delete(poll);
      for (let task; (task = this.#tasks.shift() ?? this.#lastTasks.shift());) task();
      for (const [holds, future] of this.#conditions) if (holds() && this.#conditions.delete(holds)) future.resolve();
    } while (this.#pollAgain || this.#tasks.length > 0);
  };

  /** Settles once `holds`, which is asked after each piece of progress: once, however many wait on the same function. */
  when(holds: () => boolean): Eventual<void> {
    if (holds()) return;
    const future = this.#conditions.get(holds) ?? new Future<void>(this);
    this.#conditions.set(holds, future);
    return future;
  }

  /** Settles in the next turn of the event loop, or of a blocking wait. Long work gives way by waiting for it. */
  nextTurn(): Future<void> {
    const turn = new Future<void>(this);
    this.#turns.add(turn);
    setImmediate(() => this.#turns.delete(turn) && turn.resolve());
    return turn;
  }

  /** Blocks until `done`. Returns false, rather than hang, if only the event loop could bring that about. */
  blockUntil(done: () => boolean): boolean {
    for (;;) {
      const rings = Atomics.load(this.doorbell, 0);
      this.advance();
      if (done()) return true;
      if (this.#turns.size > 0) {
        for (const turn of this.#turns) if (this.#turns.delete(turn)) turn.resolve();
        continue;
      }
      if (this.#polls.size === 0) return false;
      const spinEnd = clock() + SPIN_MS;
      while (Atomics.load(this.doorbell, 0) === rings && clock() < spinEnd);
      Atomics.wait(this.doorbell, 0, rings, TICK_MS);
    }
  }

  /** @param what Names the wait in the error that says it cannot block. */
  block<T>(value: Eventual<T>, what: string): T {
    if (!(value instanceof Future)) return value;
    if (this.blockUntil(() => value.state !== 'pending')) return value.get();
    throw new StatusError(
      'FAILED_PRECONDITION',
      `${what} cannot block: it waits on a promise from an asynchronous device, which needs the event loop. ` +
        `Use await tensor.data() or await tensor.ready() first, or host that device on a thread with workerDevice.`,
    );
  }

  /** A promise for `value`. It keeps the process alive while a thread or a device's promise is still at work. */
  async wait<T>(value: Eventual<T>, signal?: AbortSignal): Promise<T> {
    throwIfAborted(signal);
    if (!(value instanceof Future)) return value;
    let stopListening!: () => void;
    this.#waiters++;
    this.#updateTicker();
    await new Promise<void>((resolve) => {
      value.whenSettled(resolve);
      stopListening = onAbort(signal, resolve);
    });
    stopListening();
    this.#waiters--;
    this.#updateTicker();
    if (value.state === 'pending') throwIfAborted(signal);
    return value.get();
  }

  /** Calls `expire` after `ms` of `awakeClock`, unless the returned function is called first. */
  setDeadline(ms: number, expire: () => void): () => void {
    const deadline = { at: awakeClock() + ms, expire };
    this.#deadlines.add(deadline);
    this.#updateTicker();
    return () => {
      this.#deadlines.delete(deadline);
      this.#schedulePump();
    };
  }

  /** Finishes what is queued and lets go of the event loop. */
  close(): void {
    this.#polls.clear();
    this.#deadlines.clear();
    this.#pump();
    Atomics.notify(this.doorbell, 0);
  }

  #schedulePump(): void {
    if (this.#pumpScheduled) return;
    this.#pumpScheduled = true;
    queueMicrotask(() => {
      this.#pumpScheduled = false;
      this.#pump();
    });
  }

  #pump(): void {
    const rings = Atomics.load(this.doorbell, 0);
    this.advance();
    this.#updateTicker();
    if (this.#polls.size === 0 || this.#listening) return;
    const waiting = Atomics.waitAsync(this.doorbell, 0, rings);
    if (!waiting.async) return this.#schedulePump();
    this.#listening = true;
    void waiting.value.then(() => {
      this.#listening = false;
      this.#pump();
    });
  }

  #tick(): void {
    const now = awakeClock();
    // Promises that settled while the thread was blocked get their turn before any deadline is judged.
    setImmediate(() => {
      for (const deadline of this.#deadlines) {
        if (deadline.at <= now && this.#deadlines.delete(deadline)) deadline.expire();
      }
      this.#pump();
    });
  }

  // `Atomics.waitAsync` does not keep the process alive, so the ticker does that for as long as someone waits.
  #updateTicker(): void {
    if (this.#polls.size === 0 && this.#deadlines.size === 0) {
      clearInterval(this.#ticker);
      this.#ticker = undefined;
      return;
    }
    this.#ticker ??= setInterval(() => this.#tick(), TICK_MS);
    if (this.#waiters > 0) this.#ticker.ref();
    else this.#ticker.unref();
  }
}

export function throwIfAborted(signal: AbortSignal | undefined, what = 'The wait'): void {
  if (!signal?.aborted) return;
  const cause: unknown = signal.reason;
  const { name, message } = (cause ?? {}) as Partial<Error>;
  const timedOut = name === 'TimeoutError';
  const why = typeof message === 'string' ? message : show(cause);
  throw new StatusError(timedOut ? 'DEADLINE_EXCEEDED' : 'CANCELLED', `${what} was ended by its signal: ${why}`, {
    cause,
  });
}
