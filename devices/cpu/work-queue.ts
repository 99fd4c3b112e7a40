// A work-stealing queue in shared memory, on which a CPU device's threads offer and claim chunks of work.
import type { ThreadSpans } from './commands.js';

/** A longer program runs as several jobs, one after another. */
export const MAX_JOB_NODES = 1024;
const MAX_JOB_BYTES = 4 << 20;
const MAX_ADDRESSES = 1 << 16;
/** For each thread and job. Later spans are left out of the profile. */
const MAX_SPANS = 8 * MAX_JOB_NODES;
/** Slots in a cache line. */
const LINE = 16;

/** Slots of `counters`. Those that change at different times lie in different cache lines. */
export const Slot = {
  /** Goes up whenever there is new work, and when a job ends. */
  EPOCH: 0,
  SLEEPING_HELPERS: LINE,
  LEADER_SLEEPS: LINE + 1,
  UNFINISHED_NODES: 2 * LINE,
  /** Goes up with each run of a job. */
  RUN: 3 * LINE,
  JOB_ID: 3 * LINE + 1,
  JOB_BYTES: 3 * LINE + 2,
  /** Goes up when helpers are to drop the jobs that they have cached. */
  GENERATION: 3 * LINE + 3,
  TIMING: 3 * LINE + 4,
  /** The end of the memory in use, unsigned. */
  TOP: 3 * LINE + 5,
  /** The earliest node that has failed, or `MAX_JOB_NODES`. */
  FAILED_NODE: 3 * LINE + 6,
  /** From here on, a bit for each node that has a step on offer. */
  OFFERED: 4 * LINE,
} as const;

/** Slots of each node, counted from `slotsOf(node)`. */
export const NodeSlot = {
  UNFINISHED_PREDECESSORS: 0,
  STEP: 1,
  CHUNKS: 2,
  UNFINISHED_CHUNKS: 3,
  /** From here on, each thread's share of the chunks that nobody has claimed: the first and the end, in 16 bits each. */
  SHARES: LINE,
} as const;

const FIRST_NODE = Slot.OFFERED + MAX_JOB_NODES / 32;
const SPAN_SLOTS = 1 + 3 * MAX_SPANS;

/** Only the pages that are used take memory. */
export interface WorkQueueMemory {
  readonly threads: number;
  readonly counters: Int32Array;
  readonly addresses: Uint32Array;
  readonly job: Uint8Array;
  /** For each thread, how many slots it has filled, and then a node, a start and an end for each span. */
  readonly spans: Float64Array;
}

function slotsPerNode(threads: number): number {
  return NodeSlot.SHARES + Math.ceil(threads / LINE) * LINE;
}

export function createWorkQueue(threads: number): WorkQueueMemory {
  return {
    threads,
    counters: new Int32Array(new SharedArrayBuffer(4 * (FIRST_NODE + MAX_JOB_NODES * slotsPerNode(threads)))),
    addresses: new Uint32Array(new SharedArrayBuffer(4 * MAX_ADDRESSES)),
    job: new Uint8Array(new SharedArrayBuffer(MAX_JOB_BYTES)),
    spans: new Float64Array(new SharedArrayBuffer(8 * threads * SPAN_SLOTS)),
  };
}

/** A chunk that a thread has claimed. */
export interface Claim {
  readonly node: number;
  readonly chunk: number;
}

/**
 * One thread's view of the work queue. A thread may be preempted anywhere and resume during a later job, so it claims a chunk
 * first, and only then reads what the chunk is. Nothing that describes a claimed chunk changes until it is finished.
 */
export class WorkQueue {
  readonly counters: Int32Array;
  readonly threads: number;
  readonly #nodeSlots: number;

  constructor(
    readonly memory: WorkQueueMemory,
    readonly thread: number,
  ) {
    this.counters = memory.counters;
    this.threads = memory.threads;
    this.#nodeSlots = slotsPerNode(this.threads);
  }

  slotsOf(node: number): number {
    return FIRST_NODE + node * this.#nodeSlots;
  }

  /**
   * Publishes a step as `chunks` chunks, which are divided into one share for each thread.
   * Each thread's share is the same part of every step, so it mostly reads what it wrote itself, from its own cache.
   * The step may be over before this returns.
   */
  offer(node: number, step: number, chunks: number): void {
    const { counters, threads } = this;
    const at = this.slotsOf(node);
    counters[at + NodeSlot.STEP] = step;
    counters[at + NodeSlot.CHUNKS] = counters[at + NodeSlot.UNFINISHED_CHUNKS] = chunks;
    Atomics.or(counters, Slot.OFFERED + (node >> 5), 1 << (node & 31));
    // Steps that are too small for all threads go to different ones.
    const rotation = chunks < threads ? node : 0;
    for (let share = 0, first = 0; first < chunks; share++) {
      const end = Math.ceil(((share + 1) * chunks) / threads);
      if (end > first)
        Atomics.store(counters, at + NodeSlot.SHARES + ((share + rotation) % threads), (first << 16) | end);
      first = end;
    }
  }

  /** Takes the first chunk of this thread's own shares, or else steals the last of another's. Earlier nodes come first. */
  claim(): Claim | undefined {
    return this.#claimAmong(1) ?? this.#claimAmong(this.threads);
  }

  /** Counts a chunk as finished, and returns whether it was the step's last. */
  finishChunk(node: number): boolean {
    if (Atomics.sub(this.counters, this.slotsOf(node) + NodeSlot.UNFINISHED_CHUNKS, 1) > 1) return false;
    Atomics.and(this.counters, Slot.OFFERED + (node >> 5), ~(1 << (node & 31)));
    return true;
  }

  /** Consecutive work on the same node is merged into one span. */
  recordSpan(node: number, start: number, end: number): void {
    const { spans } = this.memory;
    const first = this.thread * SPAN_SLOTS;
    const last = first + spans[first];
    if (last > first && spans[last - 2] === node) spans[last] = end;
    else if (spans[first] < 3 * MAX_SPANS) {
      spans.set([node, start, end], last + 1);
      spans[first] += 3;
    }
  }

  /** All threads' spans since the last call, once the job has ended. A profile counts each node by its longest. */
  takeSpans(labelOf: (node: number) => string): ThreadSpans {
    const { spans } = this.memory;
    const taken: { node: number; thread: number; start: number; end: number }[] = [];
    for (let thread = 0, first = 0; thread < this.threads; thread++, first += SPAN_SLOTS) {
      for (let at = first + 1; at < first + spans[first]; at += 3)
        taken.push({ node: spans[at], thread, start: spans[at + 1], end: spans[at + 2] });
      spans[first] = 0;
    }
    taken.sort((a, b) => a.node - b.node || b.end - b.start - (a.end - a.start));
    return taken.map(({ node, thread, start, end }, i) => [
      thread,
      start,
      end,
      labelOf(node),
      node === taken[i - 1]?.node,
    ]);
  }

  /** @param shares How many threads' shares to try, starting with this thread's own. */
  #claimAmong(shares: number): Claim | undefined {
    const { counters, threads, thread } = this;
    for (let word = 0; word < MAX_JOB_NODES / 32; word++) {
      for (let bits = counters[Slot.OFFERED + word]; bits !== 0; bits &= bits - 1) {
        const node = 32 * word + 31 - Math.clz32(bits & -bits);
        const at = this.slotsOf(node) + NodeSlot.SHARES;
        for (let other = 0; other < shares; other++) {
          const slot = at + ((thread + other) % threads);
          for (let share = counters[slot]; share >> 16 < (share & 0xffff);) {
            const found = Atomics.compareExchange(counters, slot, share, other === 0 ? share + 0x10000 : share - 1);
            if (found === share) return { node, chunk: other === 0 ? share >> 16 : (share & 0xffff) - 1 };
            share = found;
          }
        }
      }
    }
    return undefined;
  }
}
