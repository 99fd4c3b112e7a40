// Keeps within `ulimit -v`. V8 aborts the process if it cannot reserve a thread's heap, so that is checked beforehand.
import { readFileSync } from 'node:fs';
import { StatusError } from '../../sdk/index.js';

const MIB = 2 ** 20;
/** A thread's code range, heap, stack and malloc arena. Node 20 on x64 takes 595 MiB. */
const THREAD_START_BYTES = 640 * MIB;
/** What a running thread may yet take, such as OpenBLAS's buffer of 128 MiB. */
const THREAD_GROWTH_BYTES = 192 * MIB;
/** The same for the calling thread. */
const OWN_GROWTH_BYTES = 128 * MIB;

/** Bytes set aside for threads, but not yet part of the size of the process. */
let setAside = 0;

function numberIn(file: string, pattern: RegExp): number {
  try {
    // Every start comes here. Node reads UTF-8 natively, which takes 0.15 ms where another encoding first takes 0.7.
    return Number(pattern.exec(readFileSync(`/proc/self/${file}`, 'utf8'))?.[1]);
  } catch {
    return NaN;
  }
}

/** Bytes that the process may still map. Only Linux tells. */
function unmapped(): number {
  const limit = numberIn('limits', /^Max address space +(\d+)/m);
  const left = limit && limit - 1024 * numberIn('status', /^VmSize:\s+(\d+)/m);
  return Number.isNaN(left) ? Infinity : left;
}

function checkRoom(what: string, bytes: number, left: number): void {
  const missing = bytes + setAside + OWN_GROWTH_BYTES - left;
  if (missing <= 0) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `the limit on virtual memory (ulimit -v) is ${Math.ceil(missing / MIB)} MiB too low for ${what}. Raise it, or close unused contexts.`,
  );
}

/**
 * Calls `reserve`, which maps up to `bytes` or else throws, unless that would leave too little for the threads.
 * @param what Names it in the error.
 */
export function reserveAddressSpace<T>(what: string, bytes: number, reserve: () => T): T {
  const left = unmapped();
  if (left >= bytes) {
    checkRoom(what, bytes, left);
    return reserve();
  }
  // It may need less, or get the collector to free some.
  const reserved = reserve();
  checkRoom(what, 0, unmapped());
  return reserved;
}

/** Address space that is set aside for one thread. */
export class ThreadReservation {
  #bytes = THREAD_START_BYTES + THREAD_GROWTH_BYTES;

  /** Throws RESOURCE_EXHAUSTED if there is not enough. */
  constructor() {
    checkRoom('another thread', this.#bytes, unmapped());
    setAside += this.#bytes;
  }

  started(): void {
    this.#lowerTo(THREAD_GROWTH_BYTES);
  }

  ended(): void {
    this.#lowerTo(0);
  }

  #lowerTo(bytes: number): void {
    setAside -= Math.max(0, this.#bytes - bytes);
    this.#bytes = Math.min(this.#bytes, bytes);
  }
}
