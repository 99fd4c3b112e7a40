// A device's queue on its card, and how far the card has come in it.
import { Queue, StatusError } from '../../sdk/index.js';
import { isStopping } from '../worker/index.js';
import { C } from './api.js';
import { nameOfStatus, type Driver } from './driver.js';
import { NativeError, resultOf } from './native.js';

/** A position in the stream. It is reached when all that was queued before it was recorded has finished. */
export interface Mark {
  event: number | undefined;
  isReached: boolean;
  readonly whenReached: (() => void)[];
}

/** A launch blocks inside the driver, where nothing can end the wait, once about a thousand are queued. */
const BATCH = { launches: 128, work: 2 ** 38 };
const MAX_BATCHES = 4;
/** A shorter wait spins. A longer one sleeps for this share of the time so far, which bounds the delay that it adds. */
const SPIN_MS = 2;
const NAP_SHARE = 1 / 64;
const MAX_NAP_MS = 1;
const NEVER = new Int32Array(new SharedArrayBuffer(4));

const newMark = (): Mark => ({ event: undefined, isReached: false, whenReached: [] });

export class Stream {
  readonly handle: number;
  /** The mark that will follow what has been queued so far. */
  next = newMark();
  launches = 0;
  readonly #cu: Driver;
  readonly #recorded = new Queue<Mark>();
  readonly #spareEvents: number[] = [];
  readonly #batches: Mark[] = [];
  /** The share of a batch that has been queued since the last. */
  #load = 0;

  constructor(cu: Driver) {
    this.#cu = cu;
    this.handle = resultOf(cu.cuStreamCreate, C.CU_STREAM_NON_BLOCKING);
  }

  get firstUnreached(): Mark {
    return this.#recorded.first ?? this.next;
  }

  /** Counts what has just been queued, and waits if the card is too far behind. */
  pace(launches: number, work: number): void {
    this.launches += launches;
    this.#load += Math.min(launches / BATCH.launches, 1) + work / BATCH.work;
    if (this.#load < 1) return;
    this.#load = 0;
    if (this.#batches.push(this.record()) > MAX_BATCHES) this.wait(this.#batches.shift()!);
  }

  record(): Mark {
    const mark = this.next;
    const event = this.#spareEvents.pop() ?? resultOf(this.#cu.cuEventCreate, C.CU_EVENT_DISABLE_TIMING);
    this.#cu.cuEventRecord(event, this.handle);
    mark.event = event;
    this.#recorded.push(mark);
    this.next = newMark();
    return mark;
  }

  /**
   * Blocks until the card has reached `mark`. It polls, since a thread that waits inside the driver cannot be stopped.
   * @param givesUp Default: when the thread is being stopped.
   */
  wait(mark: Mark, givesUp: (waitedMs: number) => boolean = isStopping): void {
    if (mark === this.next) this.record();
    for (const start = performance.now(); !mark.isReached;) {
      if (this.#pollOldestMark()) continue;
      const waited = performance.now() - start;
      if (waited < SPIN_MS) continue;
      if (givesUp(waited)) throw new StatusError('CANCELLED', 'the device was closed.');
      Atomics.wait(NEVER, 0, 0, Math.min(waited * NAP_SHARE, MAX_NAP_MS));
    }
  }

  finish(givesUp?: (waitedMs: number) => boolean): void {
    this.wait(this.next, givesUp);
  }

  /** The error that has ruined the context, if one has. Every call then returns it. */
  get fatalError(): string | undefined {
    const status = this.#cu.raw.cuStreamQuery(this.handle);
    return status === 0 || status === C.CUDA_ERROR_NOT_READY ? undefined : nameOfStatus(this.#cu, status);
  }

  /** It must have finished. */
  close(): void {
    for (const event of this.#spareEvents) this.#cu.raw.cuEventDestroy_v2(event);
    this.#cu.raw.cuStreamDestroy_v2(this.handle);
  }

  #pollOldestMark(): boolean {
    const mark = this.#recorded.first!;
    const status = this.#cu.raw.cuEventQuery(mark.event);
    if (status === C.CUDA_ERROR_NOT_READY) return false;
    if (status !== 0) throw new NativeError('INTERNAL', `cuEventQuery failed with ${nameOfStatus(this.#cu, status)}.`);
    this.#recorded.shift();
    this.#spareEvents.push(mark.event!);
    mark.isReached = true;
    for (const callback of mark.whenReached.splice(0)) callback();
    return true;
  }
}
