// Runs a job on all of a CPU device's threads.
//
// A node starts when its predecessors have finished, and its steps follow one another. Whichever thread finishes the
// last chunk of a step offers the next, so no thread directs the others, and none waits for one that has claimed nothing.
import { clock } from '../../sdk/index.js';
import { WorkQueue, MAX_JOB_NODES, NodeSlot, Slot, type WorkQueueMemory, type Claim } from './work-queue.js';
import { SpinWaiter } from './spin-wait.js';
import { Job } from './job.js';
import { MIN_CHUNK_NS, type KernelStep } from './kernel.js';
import type { Machine } from './machine.js';

// Several chunks for each thread even out threads that start late or run slowly, if each is long enough to repay its set-up.
const MAX_CHUNKS_PER_THREAD = 4;
const MIN_EXTRA_CHUNK_NS = 25_000;
/** An extra chunk is at least this many times as long as its step's `rangeCost`. */
const MIN_WORK_PER_SET_UP = 30;
/** One sleeping thread is woken for each this much work. */
const WAKE_NS = 25_000;
/** An empty step before a node's first. The thread that claims it plans the node. */
const START = -1;
const NONE = -1;
/** Helpers drop all their cached jobs once programs of this many nodes in all have been disposed. */
const MAX_FORGOTTEN_NODES = 4096;

function chunksFor(cost: number, threads: number, { rangeCost = 0 }: KernelStep): number {
  const shortest = Math.max(MIN_EXTRA_CHUNK_NS, MIN_WORK_PER_SET_UP * rangeCost);
  const each = Math.min(MAX_CHUNKS_PER_THREAD, Math.floor(cost / threads / shortest));
  return each > 1 ? each * threads : Math.min(threads, Math.floor(cost / MIN_CHUNK_NS));
}

/** One thread's part. Thread 0 is the leader, which calls `run`. The others call `help`. */
export class Scheduler {
  readonly workQueue: WorkQueue;
  readonly #counters: Int32Array;
  readonly #waiter: SpinWaiter;
  #job: Job | undefined;
  #forgottenNodes = 0;

  constructor(
    readonly machine: Machine,
    memory: WorkQueueMemory,
    thread: number,
  ) {
    this.workQueue = new WorkQueue(memory, thread);
    this.#counters = memory.counters;
    this.#waiter = new SpinWaiter(this.workQueue);
  }

  /** Whether the work queue has room for it. */
  fits(job: Job, addresses: readonly number[]): boolean {
    const { memory } = this.workQueue;
    return job.bytes.length <= memory.job.length && addresses.length <= memory.addresses.length;
  }

  /**
   * Returns the earliest node that failed, if any did. All nodes before it have run, and its inputs are as they were.
   * @param top The end of the memory in use.
   */
  run(job: Job, addresses: readonly number[], top: number, timing: boolean): number | undefined {
    const counters = this.#counters;
    this.#publish(job, addresses, top, timing);
    job.begin(addresses);
    this.#proceed(this.#offerAllButFirst(this.#countPredecessors(job)), 0);
    for (;;) {
      const epoch = Atomics.load(counters, Slot.EPOCH);
      if (Atomics.load(counters, Slot.UNFINISHED_NODES) === 0) break;
      const claim = this.workQueue.claim();
      if (claim) this.#runChunk(claim);
      else this.#waiter.wait(epoch);
    }
    return counters[Slot.FAILED_NODE] < MAX_JOB_NODES ? counters[Slot.FAILED_NODE] : undefined;
  }

  /** The job will not run again. */
  forget(job: Job): void {
    this.#forgottenNodes += job.nodes.length;
    if (this.#forgottenNodes < MAX_FORGOTTEN_NODES) return;
    this.#forgottenNodes = 0;
    this.#counters[Slot.GENERATION]++;
  }

  /** Helps for as long as the thread lives. */
  async help(): Promise<never> {
    const counters = this.#counters;
    const { memory } = this.workQueue;
    const jobs = new Map<number, Job>();
    for (let run = 0, generation = 0; ;) {
      const epoch = Atomics.load(counters, Slot.EPOCH);
      const claim = this.workQueue.claim();
      if (!claim) {
        this.#waiter.wait(epoch);
        continue;
      }
      if (run !== counters[Slot.RUN]) {
        run = counters[Slot.RUN];
        if (generation !== counters[Slot.GENERATION]) jobs.clear();
        generation = counters[Slot.GENERATION];
        let job = jobs.get(counters[Slot.JOB_ID]);
        if (!job) {
          job = Job.fromBytes(memory.job.slice(0, counters[Slot.JOB_BYTES]), this.machine);
          try {
            await job.load();
            if (job.id !== 0) jobs.set(job.id, job);
          } catch {
            // The nodes that need the module fail as they are planned.
          }
        }
        this.machine.bufferTo(counters[Slot.TOP] >>> 0);
        job.begin(memory.addresses);
        this.#job = job;
      }
      this.#runChunk(claim);
    }
  }

  #publish(job: Job, addresses: readonly number[], top: number, timing: boolean): void {
    const counters = this.#counters;
    const { memory } = this.workQueue;
    if (job !== this.#job) memory.job.set(job.bytes);
    this.#job = job;
    memory.addresses.set(addresses);
    counters[Slot.RUN]++;
    counters[Slot.JOB_ID] = job.id;
    counters[Slot.JOB_BYTES] = job.bytes.length;
    counters[Slot.TOP] = top;
    counters[Slot.TIMING] = timing ? 1 : 0;
    counters[Slot.FAILED_NODE] = MAX_JOB_NODES;
    counters[Slot.UNFINISHED_NODES] = job.nodes.length;
  }

  /** Writes each node's number of predecessors on the work queue, and returns the nodes that have none. */
  #countPredecessors({ successors }: Job): number[] {
    const counts = new Int32Array(successors.length);
    for (const later of successors) for (const node of later) counts[node]++;
    const ready: number[] = [];
    counts.forEach((count, node) => {
      if (count === 0) ready.push(node);
      else this.#counters[this.workQueue.slotsOf(node) + NodeSlot.UNFINISHED_PREDECESSORS] = count;
    });
    return ready;
  }

  #runChunk({ node, chunk }: Claim): void {
    const at = this.workQueue.slotsOf(node);
    const step = this.#counters[at + NodeSlot.STEP];
    const chunks = this.#counters[at + NodeSlot.CHUNKS];
    if (step !== START && this.#mayRun(node)) {
      const start = this.#startSpan();
      try {
        const work = this.#job!.stepsOf(node)[step];
        work.run(Math.floor((work.units * chunk) / chunks), Math.floor((work.units * (chunk + 1)) / chunks));
      } catch {
        this.#fail(node);
      }
      this.#endSpan(node, start);
    }
    if (this.workQueue.finishChunk(node)) this.#proceed(node, step + 1);
  }

  /** Goes on from a step of a node, and through the nodes that this makes ready, up to a step that is worth sharing. */
  #proceed(node: number, step: number): void {
    for (; node !== NONE && this.#runOrOffer(node, step); step = 0) node = this.#finish(node);
  }

  /** Runs the node's steps from `step` on, and says whether it is over. If not, one of them is on offer. */
  #runOrOffer(node: number, step: number): boolean {
    if (!this.#mayRun(node)) return true;
    const { cost } = this.#job!.nodes[node];

    const start = this.#startSpan();
    let chunks = 0;
    try {
      for (const steps = this.#job!.stepsOf(node); step < steps.length; step++) {
        chunks = Math.min(chunksFor(cost, this.workQueue.threads, steps[step]), Math.floor(steps[step].units));
        if (chunks > 1) break;
        steps[step].run(0, steps[step].units);
      }
    } catch {
      this.#fail(node);
    }
    this.#endSpan(node, start);
    if (!(chunks > 1)) return true;
    this.workQueue.offer(node, step, chunks);
    this.#waiter.notify(Math.min(chunks, Math.floor(cost / WAKE_NS)) - 1);
    return false;
  }

  /** Marks a node as finished, offers the nodes that it makes ready, and returns the one that this thread keeps. */
  #finish(node: number): number {
    const counters = this.#counters;
    const ready = this.#job!.successors[node].filter(
      (later) => Atomics.sub(counters, this.workQueue.slotsOf(later) + NodeSlot.UNFINISHED_PREDECESSORS, 1) === 1,
    );
    const next = this.#offerAllButFirst(ready);
    if (Atomics.sub(counters, Slot.UNFINISHED_NODES, 1) === 1) this.#waiter.notifyJobEnded();
    return next;
  }

  #offerAllButFirst(ready: readonly number[]): number {
    let threadsToWake = 0;
    for (let i = 1; i < ready.length; i++) {
      threadsToWake += Math.min(1, this.#job!.nodes[ready[i]].cost / WAKE_NS);
      this.workQueue.offer(ready[i], START, 1);
    }
    if (ready.length > 1) this.#waiter.notify(Math.floor(threadsToWake));
    return ready.length > 0 ? ready[0] : NONE;
  }

  /** Nodes before a failed one still run, so that the failure that is reported never depends on timing. */
  #mayRun(node: number): boolean {
    return node < Atomics.load(this.#counters, Slot.FAILED_NODE);
  }

  #fail(node: number): void {
    for (let failed; node < (failed = Atomics.load(this.#counters, Slot.FAILED_NODE));)
      Atomics.compareExchange(this.#counters, Slot.FAILED_NODE, failed, node);
  }

  #startSpan(): number {
    return this.#counters[Slot.TIMING] === 1 ? clock() : 0;
  }

  #endSpan(node: number, start: number): void {
    if (start !== 0) this.workQueue.recordSpan(node, start, clock());
  }
}
