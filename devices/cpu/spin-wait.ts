// How a CPU device's threads wait for work, and wake each other.
import { availableParallelism } from 'node:os';
import { Slot, type WorkQueue } from './work-queue.js';

// Waking a thread takes as long as running a small node, so one with its own core spins through the gaps between nodes,
// and through the shorter gap before a command that is already queued.
const SPIN_IN_JOB_MS = 2;
const SPIN_BETWEEN_JOBS_MS = 0.3;
/** When threads compete for cores, spinning keeps out the one that is being waited for. */
const CONTENDED_SPIN_MS = 0.03;
/** A gap this long between two readings of the clock means preemption. The thread then spins less for a while. */
const PREEMPTED_MS = 1;
const CONTENDED_FOR_MS = 30;

export class SpinWaiter {
  readonly #counters: Int32Array;
  readonly #isLeader: boolean;
  #contendedUntil: number;

  constructor({ counters, thread, threads }: WorkQueue) {
    this.#counters = counters;
    this.#isLeader = thread === 0;
    this.#contendedUntil = threads > availableParallelism() ? Infinity : 0;
  }

  /** Spins until the epoch differs from `epoch`. If that takes too long, it sleeps until another thread wakes it. */
  wait(epoch: number): void {
    const counters = this.#counters;
    if (this.#spin(epoch)) return;
    if (this.#isLeader) {
      Atomics.store(counters, Slot.LEADER_SLEEPS, 1);
      if (Atomics.load(counters, Slot.EPOCH) === epoch) Atomics.wait(counters, Slot.LEADER_SLEEPS, 1);
      Atomics.store(counters, Slot.LEADER_SLEEPS, 0);
    } else {
      Atomics.add(counters, Slot.SLEEPING_HELPERS, 1);
      Atomics.wait(counters, Slot.EPOCH, epoch);
      Atomics.sub(counters, Slot.SLEEPING_HELPERS, 1);
    }
  }

  /** Ends the wait of every spinning thread, and wakes up to `count` sleeping ones. */
  notify(count: number): void {
    const counters = this.#counters;
    Atomics.add(counters, Slot.EPOCH, 1);
    if (count > 0 && this.#wakeLeader()) count--;
    if (count > 0 && Atomics.load(counters, Slot.SLEEPING_HELPERS) > 0) Atomics.notify(counters, Slot.EPOCH, count);
  }

  notifyJobEnded(): void {
    this.notify(0);
    this.#wakeLeader();
  }

  #wakeLeader(): boolean {
    const counters = this.#counters;
    if (Atomics.load(counters, Slot.LEADER_SLEEPS) === 0 || Atomics.exchange(counters, Slot.LEADER_SLEEPS, 0) === 0)
      return false;
    Atomics.notify(counters, Slot.LEADER_SLEEPS);
    return true;
  }

  #spin(epoch: number): boolean {
    const counters = this.#counters;
    const start = performance.now();
    const inJob = counters[Slot.UNFINISHED_NODES] > 0;
    const limit = start < this.#contendedUntil ? CONTENDED_SPIN_MS : inJob ? SPIN_IN_JOB_MS : SPIN_BETWEEN_JOBS_MS;
    for (let now = start, hasChanged = false; now - start < limit;) {
      for (let i = 0; i < 64 && !hasChanged; i++) hasChanged = Atomics.load(counters, Slot.EPOCH) !== epoch;
      const before = now;
      now = performance.now();
      if (now - before > PREEMPTED_MS) this.#contendedUntil = Math.max(this.#contendedUntil, now + CONTENDED_FOR_MS);
      if (hasChanged) return true;
    }
    return false;
  }
}
