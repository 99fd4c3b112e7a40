// Keeps one device's calls in program order while some of them have to wait.
import { chain, Future, settleAll, type Eventual } from './future.js';
import { Queue } from './queue.js';
import type { Scheduler } from './scheduler.js';

interface Job {
  /** The futures that must settle first. */
  readonly after: Future<unknown>[];
  readonly call: () => unknown;
  readonly result: Future<unknown>;
  readonly bytes: number;
}

const CAPACITY = { jobs: 4096, bytes: 256 << 20 };

/**
 * A queue of calls. The first job blocks the others until its inputs are ready, which cannot deadlock as long as
 * those come from jobs that are already queued. A custom device's job queues more jobs when it runs, so its result is
 * `openEnded`: a physical device's job that needs such a result is only queued once that has settled.
 */
export class Lane {
  /** No call is waiting or outstanding, so the next may run at once. */
  idle = true;
  readonly #jobs = new Queue<Job>();
  /** Work included since the last `runLast`, and a future for all that was included before it. */
  readonly #unfinished = new Set<Future<unknown>>();
  #earlier: Eventual<void> = undefined;
  #waiting = 0;
  #holds = 0;
  #calling = false;
  #bytes = 0;
  #waitingForHead = false;

  constructor(
    readonly scheduler: Scheduler,
    readonly isCustom: boolean,
  ) {}

  get awaitsPromise(): boolean {
    return this.#holds > 0;
  }

  /** How full it is. Above 1, callers are held back. */
  get load(): number {
    return Math.max(this.#waiting / CAPACITY.jobs, this.#bytes / CAPACITY.bytes);
  }

  /**
   * Runs `call` after all earlier calls, once every future in `after` has settled.
   * @param bytes Host memory that the call holds until it runs.
   */
  run<T>(after: readonly Future<unknown>[], call: () => Eventual<T>, bytes = 0): Eventual<T> {
    if (this.idle && after.length === 0) return call();
    const result = new Future<T>(this.scheduler);
    result.openEnded = this.isCustom || after.some((future) => future.openEnded && future.state === 'pending');
    this.#waiting++;
    this.#bytes += bytes;
    this.#enqueue({ after: [...after], call, result, bytes }, 0);
    return result;
  }

  /** Counts `work` as unfinished until it settles. It holds up no call. */
  include(work: Future<unknown>): void {
    this.#unfinished.add(work);
    work.whenSettled(() => this.#unfinished.delete(work));
  }

  /** Like `run`, but also after all the work that has been included so far. */
  runLast<T>(call: () => Eventual<T>): Eventual<T> {
    if (this.#earlier instanceof Future && this.#earlier.state !== 'pending') this.#earlier = undefined;
    if (this.#unfinished.size > 0) this.#earlier = settleAll([this.#earlier, ...this.#unfinished]);
    this.#unfinished.clear();
    return chain(this.#earlier, () => this.run([], call));
  }

  /** No later call starts until `future` has settled. */
  hold(future: Future<unknown>): void {
    this.idle = false;
    this.#holds++;
    future.whenSettled(() => {
      this.#holds--;
      this.#wake();
    });
  }

  #enqueue(job: Job, from: number): void {
    for (let i = from; i < job.after.length && !this.isCustom; i++) {
      const future = job.after[i];
      if (future.openEnded && future.state === 'pending') return future.whenSettled(() => this.#enqueue(job, i + 1));
    }
    this.#jobs.push(job);
    if (this.idle) this.#wake();
    this.idle = false;
  }

  /** The next job starts only after the last one's inputs and unwanted outputs have been released. */
  #wake(): void {
    this.scheduler.postLast(() => this.#runNext());
  }

  #runNext(): void {
    if (this.#holds > 0 || this.#calling || this.#waitingForHead) return;
    const job = this.#jobs.first;
    if (!job) return void (this.idle = true);
    while (job.after.length > 0 && job.after.at(-1)!.state !== 'pending') job.after.pop();
    const awaited = job.after.at(-1);
    if (awaited) {
      this.#waitingForHead = true;
      return awaited.whenSettled(() => {
        this.#waitingForHead = false;
        this.#wake();
      });
    }
    this.#jobs.shift();
    this.#waiting--;
    this.#bytes -= job.bytes;
    this.#calling = true;
    job.result.follow(job.call);
    this.#calling = false;
    this.#wake();
  }
}
