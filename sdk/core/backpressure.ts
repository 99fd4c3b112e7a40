// Bounds the work that a program can queue.
import type { Eventual } from '../base/async/future.js';
import { StatusError } from '../base/status.js';
import type { Runtime } from './runtime.js';

/** A full queue drains this far before its callers go on, so that they are not woken for every op. */
const RESUME_LOAD = 0.5;
/** Only the event loop empties the queue of an asynchronous device, so callers cannot block. Past this load, they get an error. */
const MAX_UNHELD_LOAD = 32;

export function hasRoom({ crowded }: Runtime): boolean {
  for (const device of crowded) if (device.load <= RESUME_LOAD) crowded.delete(device);
  return crowded.size === 0;
}

/** Blocks until every device has room. */
export function holdBack(runtime: Runtime): void {
  if (runtime.scheduler.blockUntil(runtime.hasRoom)) return;
  const flooded = [...runtime.crowded].find(({ load }) => load > MAX_UNHELD_LOAD);
  if (!flooded) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `Too much work is queued for ${flooded.label}, which needs the event loop to get on with it. Add await ctx.room() to the loop.`,
    { device: flooded.name },
  );
}

/** Settles when the next op would not be held back. */
export function whenRoom(runtime: Runtime): Eventual<void> {
  return runtime.scheduler.when(runtime.hasRoom);
}
