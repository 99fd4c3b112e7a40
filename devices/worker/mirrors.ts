// Makes room on a full device by moving mirrors, its cached copies of other devices' tensors, to host memory.
// They cannot simply be dropped: commands that read one may be queued already, and get it copied back. The values are
// freed once the dispatching thread has released them. Those that an optimizer keeps for `recover` move in the same way.
import {
  copyOf,
  isThenable,
  statusOf,
  type DeviceHost,
  type Eventually,
  type HostTensor,
  type PhysicalDevice,
  type TensorSpec,
} from '../../sdk/index.js';

/** A payload, with the number of ids and loans that refer to it. */
export interface CountedPayload {
  payload: unknown;
  refs: number;
}

export class Mirrors {
  /** The dispatching thread has yet to hear that it should drop the mirrors. */
  isFull = false;
  readonly #resident = new Map<CountedPayload, TensorSpec>();
  readonly #evicted = new Map<object | undefined, HostTensor>();

  /** @param release Frees a payload, and never throws. */
  constructor(
    readonly device: PhysicalDevice,
    readonly host: DeviceHost,
    readonly release: (payload: unknown) => void,
  ) {}

  add(entry: CountedPayload, { dtype, shape }: TensorSpec): void {
    if (!this.#evicted.has(entry)) this.#resident.set(entry, { dtype, shape });
  }

  /** It is no longer to be moved off the device. */
  forget(entry: CountedPayload): void {
    this.#resident.delete(entry);
  }

  /** Frees a payload that nothing refers to any more, or its copy in host memory if it was evicted. */
  free(entry: CountedPayload): void {
    this.#resident.delete(entry);
    if (!this.#evicted.delete(entry)) this.release(entry.payload);
  }

  /** Its values, if it is off the device. */
  evicted(entry: CountedPayload): HostTensor | undefined {
    return this.#evicted.get(entry);
  }

  /**
   * Calls `make` with `inputs` on the device. If that is full, moves the other mirrors off it and tries once more,
   * unless the first try may have written over an input.
   */
  withRoom<T>(
    inputs: readonly (object | undefined)[],
    make: () => Eventually<T>,
    donation?: { readonly isTaken: boolean },
  ): Eventually<T> {
    if (this.#resident.size === 0 && this.#evicted.size === 0) return make();
    const attempt = (): Eventually<T> =>
      inputs.some((input) => this.#evicted.has(input)) ? this.#restore(inputs).then(make) : make();
    const retry = async (thrown: unknown): Promise<T> => {
      if (statusOf(thrown).code !== 'RESOURCE_EXHAUSTED' || !(await this.#evictAllBut(inputs)) || donation?.isTaken)
        throw thrown;
      return attempt();
    };
    try {
      const result = attempt();
      return isThenable(result) ? Promise.resolve(result).catch(retry) : result;
    } catch (thrown) {
      return retry(thrown);
    }
  }

  async #restore(inputs: readonly (object | undefined)[]): Promise<void> {
    for (const entry of inputs as readonly CountedPayload[]) {
      const tensor = this.#evicted.get(entry);
      if (!tensor) continue;
      entry.payload = await this.device.copyIn({ ...tensor, data: copyOf(tensor.dtype, tensor.data) }, this.host);
      this.#evicted.delete(entry);
      this.add(entry, tensor);
    }
  }

  /** Whether it has moved any. */
  async #evictAllBut(inputs: readonly (object | undefined)[]): Promise<boolean> {
    const spared = new Set(inputs);
    const before = this.#evicted.size;
    for (const [entry, spec] of this.#resident) {
      // A mirror with several references is also an op's result, or is on loan.
      if (spared.has(entry) || entry.refs > 1) continue;
      try {
        const data = copyOf(spec.dtype, await this.device.copyOut(entry.payload, spec, this.host));
        this.#evicted.set(entry, { ...spec, data });
      } catch {
        // It stays on the device. A later read of it gets the same failure.
        continue;
      }
      this.#resident.delete(entry);
      this.release(entry.payload);
      entry.payload = undefined;
      this.isFull = true;
    }
    return this.#evicted.size > before;
  }
}
