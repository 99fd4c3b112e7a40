// What a call leaves on a server when it fails: finding out how far it got, and freeing what nobody will use.
import { setTimeout as sleep } from 'node:timers/promises';
import type { StatusError } from '../../../sdk/index.js';
import { timerMs } from '../spec.js';
import { retryIfInterrupted, RETRY_MS } from './interruptions.js';
import type { DeviceQueue } from './queue.js';
import { encodeHead, FETCH, RequestWriter } from './request.js';
import { Value } from './queue-item.js';

/** Gives false if the server lacks a tensor that the request names. */
async function attempt(queue: DeviceQueue, writer: RequestWriter): Promise<boolean> {
  const { timeoutMs } = queue.task;
  try {
    await retryIfInterrupted(timeoutMs, () => queue.call(writer, timeoutMs));
    return true;
  } catch (error) {
    if ((error as StatusError).message.includes('Unable to find the relevant tensor')) return false;
    // The op has found its input, and only had no room for its result.
    if ((error as StatusError).code === 'RESOURCE_EXHAUSTED') return true;
    throw error;
  }
}

/** How many of a call's outputs the server has made so far. It makes them in order, so bisection finds that. */
export async function countMade(queue: DeviceQueue, outputs: readonly Value[]): Promise<number> {
  const { context } = queue.task.shared;
  let [made, limit] = [0, outputs.length];
  while (made < limit) {
    const middle = (made + limit) >> 1;
    const writer = new RequestWriter(context);
    writer.operation(FETCH, encodeHead('Rank', {}, queue.name), [outputs[middle]]);
    if (await attempt(queue, writer)) made = middle + 1;
    else limit = middle;
  }
  return made;
}

/**
 * Frees `values`, which another call may be freeing in the same order. Whichever call finds one missing stops there,
 * and the other goes on.
 */
function free(queue: DeviceQueue, values: readonly Value[]): Promise<unknown> {
  const writer = new RequestWriter(queue.task.shared.context);
  for (const value of values) writer.release(value);
  return attempt(queue, writer);
}

/** The server may yet read or write these, so their ids must never stand for other tensors. */
export function retire(values: readonly Value[]): void {
  for (const { origin } of values) origin!.isRetired = true;
}

/**
 * Clears up after a call that the server may still be running, in the background: frees what the call was to free, and its
 * `outputs` as they appear. What takes longer than a call may, stays until the context ends.
 */
export function freeOrphans(queue: DeviceQueue, garbage: readonly Value[], outputs: readonly Value[]): void {
  const { task } = queue;
  const { context } = task.shared;
  // Items that are sent again give their outputs new ids.
  const orphans = outputs.map(({ dtype, shape, origin, index }) =>
    Object.assign(new Value(queue, dtype, shape), { origin, index }),
  );
  const clear = async (): Promise<void> => {
    if (garbage.length > 0) await free(queue, garbage);
    for (let wait = RETRY_MS; orphans.length > 0 && wait < 2 * task.timeoutMs; wait *= 2) {
      await sleep(timerMs(wait));
      if (task.loss || task.shared.context !== context) return;
      if (task.shared.isPaused) continue;
      const made = orphans.splice(0, await countMade(queue, orphans));
      if (made.length > 0 && task.shared.context === context) await free(queue, made);
    }
  };
  // If the task has failed, its heartbeat says so.
  clear().catch(() => undefined);
}
