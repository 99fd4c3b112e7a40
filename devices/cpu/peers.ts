// A thread's side of copies and all-reduce between CPU devices.
import { bytesPerElement, expr, isFloat, StatusError, widen, type DType, type Reduction } from '../../sdk/index.js';
import { waitForTicket } from '../worker/index.js';
import type { CopyCommand, PeerCommand, ReduceCommand, Source } from './commands.js';
import { MapKernel } from './kernels/map.js';
import { Machine } from './machine.js';
import { promptCollector } from './memory-pool.js';

/** WebAssembly sees one memory, so others' data comes over in blocks that stay in the cache. */
export const REDUCE_BLOCK_BYTES = 64 << 10;

const COMBINE = { sum: expr.add, mean: expr.add, product: expr.mul, min: expr.min, max: expr.max };

/** Combines `count` inputs in order. Narrow ones are widened, and rounded once at the end. */
export function reductionKernel(reduction: Reduction, dtype: DType, count: number): MapKernel | undefined {
  if (reduction === 'mean' && !isFloat(dtype)) return undefined;
  const total = Array.from({ length: count }, (_, i) => expr.cast(expr.input(i, dtype), widen(dtype))).reduce((a, b) =>
    COMBINE[reduction](a, b),
  );
  return MapKernel.of(expr.cast(reduction === 'mean' ? expr.div(total, count) : total, dtype));
}

export class Peers {
  readonly #peers = new Map<
    number,
    { readonly machine: Machine; readonly signals: Int32Array | undefined; readonly isSelf: boolean }
  >();

  constructor(readonly machine: Machine) {}

  add([, id, memory, signals]: PeerCommand): void {
    this.#peers.set(id, { machine: memory ? new Machine(memory, 0) : this.machine, signals, isSelf: !memory });
  }

  forget(id: number): void {
    this.#peers.delete(id);
    promptCollector();
  }

  copy([, from, to, bytes]: CopyCommand): void {
    this.#waitFor(from);
    this.#fetch(from, 0, to, bytes);
  }

  reduce([, reduction, dtype, sources, to, count, workspace]: ReduceCommand): void {
    const kernel = reductionKernel(reduction, dtype, sources.length)!;
    const width = bytesPerElement(dtype);
    for (const source of sources) this.#waitFor(source);
    this.machine.bufferTo(
      Math.max(to, ...sources.map(([peer, , address]) => (this.#peers.get(peer)!.isSelf ? address : 0))) +
        count * width,
    );
    for (let offset = 0; offset < count * width; offset += REDUCE_BLOCK_BYTES) {
      const bytes = Math.min(REDUCE_BLOCK_BYTES, count * width - offset);
      const shape = [bytes / width];
      const inputs = sources.map((source, i) => {
        if (this.#peers.get(source[0])!.isSelf) return { dtype, shape, address: source[2] + offset };
        const address = workspace + i * REDUCE_BLOCK_BYTES;
        this.#fetch(source, offset, address, bytes);
        return { dtype, shape, address };
      });
      kernel.step(this.machine, inputs, { dtype, shape, address: to + offset }).run(0, shape[0]);
    }
  }

  #waitFor([peer, ticket]: Source): void {
    const { signals } = this.#peers.get(peer)!;
    if (signals && !waitForTicket(signals, ticket))
      throw new StatusError('UNAVAILABLE', 'the device that it copies from is lost.');
  }

  #fetch([peer, , address]: Source, offset: number, to: number, bytes: number): void {
    const from = this.#peers.get(peer)!.machine.view('uint8', address + offset, bytes) as Uint8Array;
    (this.machine.view('uint8', to, bytes) as Uint8Array).set(from);
  }
}
