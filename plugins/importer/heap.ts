// V8 aborts the process when its heap is full or an array is too long, so sizes that come from a file are checked first.
import { getHeapStatistics } from 'node:v8';
import { StatusError } from '../../sdk/index.js';

const MIB = 2 ** 20;
/** The stated limit includes the space for new objects, and V8 gives up some way short of the rest. */
const USABLE_SHARE = 0.85;
/** As measured on Node 20 and 26. */
const YOUNG_BYTES = (process.versions.node.startsWith('20.') ? 48 : 96) * MIB;
/** Half the length at which an array can no longer grow. */
const MAX_ARRAY_LENGTH = 2 ** 26;
/** A number, its place in an array, and a copy or two of that. */
const NUMBER_BYTES = 40;

/** Throws unless the JavaScript heap can take `bytes` more. */
export function checkHeap(what: string, bytes: number): void {
  const { heap_size_limit: limit, used_heap_size: used } = getHeapStatistics();
  const room = Math.max((limit - YOUNG_BYTES) * USABLE_SHARE - used, 4096);
  if (bytes <= room) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `${what} would take about ${Math.ceil(bytes / MIB)} MiB of the JavaScript heap, which has ${Math.floor(room / MIB)} MiB to spare. ` +
      "Raise Node's --max-old-space-size, or split the model.",
  );
}

/** Throws unless a JavaScript array of `length` can be made. */
export function checkArray(what: string, length: number, itemBytes = NUMBER_BYTES): void {
  if (length > MAX_ARRAY_LENGTH) {
    const message = `${what} would be a list of ${length}, over the limit of ${MAX_ARRAY_LENGTH}. Work in pieces.`;
    throw new StatusError('RESOURCE_EXHAUSTED', message);
  }
  // Most arrays are shapes and axes, too short to be worth a look at the heap.
  if (length > 1024) checkHeap(what, length * itemBytes);
}
