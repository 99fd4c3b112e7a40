// Makes room on a device that is full. Mirrors, and the values that an optimizer keeps for `recover`, move to the
// client's memory, and go back when an op needs them.
import { bytesOf, sizeOf } from '../../../sdk/index.js';
import { Figure } from '../messages.js';
import type { DeviceQueue } from './queue.js';
import type { QueueItem, Value } from './queue-item.js';
import { download, upload } from './transfers.js';

/** The share of what a full device held that it is kept under from then on. The rest is for what kernels use inside. */
const SAFE_SHARE = 7 / 8;

export const bytesOfAll = (values: readonly Value[]): number => values.reduce((sum, value) => sum + bytesOf(value), 0);

/** Nothing but its id refers to it, so no item on any queue will look for it on the server. */
const isIdle = ({ mayEvict, isThere, refs }: Value): boolean => mayEvict && isThere && refs === 1;

const isEvictable = (value: Value): boolean => isIdle(value) && value.dtype !== 'string' && bytesOf(value) > 0;

/** TensorFlow's allocator waits ten seconds before it refuses. So after one refusal, values are evicted ahead of need. */
export class Evictor {
  /** While evictions are under way, the item that waits for them. */
  waiting: QueueItem | undefined;
  #limit = Infinity;

  constructor(readonly queue: DeviceQueue) {}

  /** The bytes that the device's tensors may grow by. */
  get room(): number {
    return this.#limit === Infinity ? Infinity : this.#limit - bytesOfAll([...this.queue.values]);
  }

  get canEvict(): boolean {
    if (!this.waiting) for (const value of this.queue.values) if (isEvictable(value)) return true;
    return false;
  }

  /** The device could not hold all of `values`. */
  lowerLimit(values: readonly Value[]): void {
    this.#limit = Math.min(this.#limit, bytesOfAll(values) * SAFE_SHARE);
  }

  /** For an op that evictions could not help, which says nothing of the room that other ops have. */
  forgetLimit(): void {
    this.#limit = Infinity;
  }

  /** Starts the evictions that give `bytes` of room to `item`, the next in the queue. False if it starts none. */
  makeRoomFor(item: QueueItem, bytes = bytesOfAll(item.outputs)): boolean {
    const { queue } = this;
    let excess = bytes - this.room;
    const values: Value[] = [];
    // Oldest first, since those are the least likely to be used again.
    for (const value of queue.values) {
      if (excess <= 0 || this.waiting) break;
      if (!isEvictable(value)) continue;
      values.push(value);
      excess -= bytesOf(value);
    }
    if (values.length === 0) return false;
    this.waiting = item;
    void Promise.all(queue.addFirst(() => values.map(evict))).then(() => {
      this.waiting = undefined;
      queue.wake();
    });
    return true;
  }
}

/** Queues the whole download before it returns. The value stays where it is if that fails, or if it is used meanwhile. */
async function evict(value: Value): Promise<void> {
  const data = await download(value, sizeOf(value.shape)).catch(() => undefined);
  // Otherwise the op that needs the room would be retried for ever.
  if (!data) value.mayEvict = false;
  if (!isIdle(value)) return;
  value.isThere = false;
  value.evicted = data;
  value.queue.discard(value);
  value.queue.figures[Figure.totalEvictions]++;
}

/** Releases an evicted value, and gives one to take its place. That keeps the elements too, in case its upload fails. */
export function restore(value: Value): Value {
  const { queue, dtype, shape, evicted } = value;
  const restored = Object.assign(upload(queue, { dtype, shape, data: evicted! }), { mayEvict: true, evicted });
  restored.outcome.whenSettled((failure) => {
    if (!failure) restored.evicted = undefined;
  });
  value.release();
  return restored;
}
