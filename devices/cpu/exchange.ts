// Copies and all-reduce between CPU devices. Their threads read each other's memory, and sleep on each other's tickets.
import {
  bytesOf,
  bytesPerElement,
  sizeOf,
  type Collective,
  type DeviceInput,
  type Eventually,
  type Reduction,
  type TensorSpec,
} from '../../sdk/index.js';
import type { CollectiveOffer } from '../../sdk/plugin.js';
import { REDUCE_BLOCK_BYTES, reductionKernel } from './peers.js';
import { releaseAll, type CpuBuffer, type CpuStorage } from './storage.js';

/** A buffer that is ready and no larger than this is copied on the calling thread. */
const MAX_INLINE_COPY_BYTES = 1 << 20;
/** Below this, slicing the work takes more commands than it saves time. */
const MIN_SLICED_BYTES = 128 << 10;
/** Slices start at multiples of this many elements, which keeps them aligned. */
const SLICE_STEP = 64;

export function copyFrom(storage: CpuStorage, input: DeviceInput<CpuBuffer>): Eventually<CpuBuffer> {
  const { dtype, shape, payload: source } = input;
  const peer = source.storage;
  const bytes = bytesOf(input);
  peer.queue.collect();
  source.throwIfFailed();
  if (!source.block || (source.ticket <= peer.queue.done && bytes <= MAX_INLINE_COPY_BYTES)) {
    return storage.copyIn({ dtype, shape, data: peer.read(source, input) });
  }
  const from = storage.queue.sourceOf(source);
  const copy = storage.allocate(bytes);
  storage.queue.submit(['copy', from, copy.block!.address, bytes], { op: 'Copy', reads: [source], writes: [copy] });
  return copy;
}

/** Offers large all-reduces. The offer is immediate, since it queues commands on every device. */
export function collective(
  request: Collective,
  piece: TensorSpec,
  devices: readonly string[],
): CollectiveOffer<CpuBuffer> | undefined {
  if (request.kind !== 'allReduce' || devices.length < 2 || bytesOf(piece) < MIN_SLICED_BYTES) return undefined;
  if (!reductionKernel(request.reduction, piece.dtype, devices.length)) return undefined;
  return { immediate: true, run: (pieces) => allReduce(pieces, request.reduction) };
}

/** Each device reduces its own slice of all the pieces, and then fetches the others' slices. */
function allReduce(pieces: readonly DeviceInput<CpuBuffer>[], reduction: Reduction): CpuBuffer[] {
  const [{ dtype, shape }] = pieces;
  const bytes = bytesOf(pieces[0]);
  const sources = pieces.map(({ payload }) => payload);
  const width = bytesPerElement(dtype);
  const edge = (k: number): number =>
    Math.min(sizeOf(shape), Math.ceil((sizeOf(shape) * k) / pieces.length / SLICE_STEP) * SLICE_STEP);
  const results: CpuBuffer[] = [];
  const workspaces: CpuBuffer[] = [];
  try {
    for (const { storage } of sources) {
      results.push(storage.allocate(bytes));
      workspaces.push(storage.allocate(REDUCE_BLOCK_BYTES * pieces.length));
    }
    const reduced = results.map((result, k) => {
      const { queue } = result;
      const offset = edge(k) * width;
      const from = sources.map((source) => queue.sourceOf(source, offset));
      const command = [
        'reduce',
        reduction,
        dtype,
        from,
        result.block!.address + offset,
        edge(k + 1) - edge(k),
        workspaces[k].block!.address,
      ] as const;
      queue.submit(command, { op: 'AllReduce', reads: sources, writes: [result, workspaces[k]] });
      return { ticket: result.ticket, outcome: result.outcome };
    });
    results.forEach((result, k) => {
      const { queue } = result;
      results.forEach((other, j) => {
        if (j === k) return;
        const offset = edge(j) * width;
        const command = [
          'copy',
          queue.sourceOf(other, offset, reduced[j].ticket),
          result.block!.address + offset,
          edge(j + 1) * width - offset,
        ] as const;
        // It waits for the other's reduction only, and not for the copies that have been queued into `other` since.
        queue.submit(command, { op: 'AllReduce', reads: [other], writes: [result], dependsOn: [result, reduced[j]] });
      });
    });
    return results;
  } catch (error) {
    releaseAll(results);
    throw error;
  } finally {
    releaseAll(workspaces);
  }
}
