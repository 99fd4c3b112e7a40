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

/** A payload, with the number of ids that stand for it. */
export interface Held {
  payload: unknown;
  ids: number;
}

export class Mirrors {
  /** The dispatching thread has yet to hear that it should drop the mirrors. */
  isFull = false;
  readonly #resident = new Map<Held, TensorSpec>();
  readonly #evicted = new Map<object | undefined, HostTensor>();

  /** @param release Frees a payload, and never throws. */
  constructor(
    readonly device: PhysicalDevice,
    readonly host: DeviceHost,
    readonly release: (payload: unknown) => void,
  ) {}

  add(held: Held, { dtype, shape }: TensorSpec): void {
    if (!this.#evicted.has(held)) this.#resident.set(held, { dtype, shape });
  }

  /** Frees what is left of a payload that no id stands for any more. */
  free(held: Held): void {
    this.#resident.delete(held);
    if (!this.#evicted.delete(held)) this.release(held.payload);
  }

  /** Its values, if it is off the device. */
  evicted(held: Held): HostTensor | undefined {
    return this.#evicted.get(held);
  }

  /** Calls `make` with `inputs` on the device. If that is full, moves the other mirrors off it and tries once more. */
  withRoom<T>(inputs: readonly (object | undefined)[], make: () => Eventually<T>): Eventually<T> {
    if (this.#resident.size === 0 && this.#evicted.size === 0) return make();
    const attempt = (): Eventually<T> =>
      inputs.some((input) => this.#evicted.has(input)) ? this.#restore(inputs).then(make) : make();
    const retry = async (thrown: unknown): Promise<T> => {
      if (statusOf(thrown).code !== 'RESOURCE_EXHAUSTED' || !(await this.#evictAllBut(inputs))) throw thrown;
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
    for (const held of inputs as readonly Held[]) {
      const tensor = this.#evicted.get(held);
      if (!tensor) continue;
      held.payload = await this.device.copyIn({ ...tensor, data: copyOf(tensor.dtype, tensor.data) }, this.host);
      this.#evicted.delete(held);
      this.add(held, tensor);
    }
  }

  /** Whether it has moved any. */
  async #evictAllBut(inputs: readonly (object | undefined)[]): Promise<boolean> {
    const spared = new Set(inputs);
    const before = this.#evicted.size;
    for (const [held, spec] of this.#resident) {
      // With more ids than one, it is also an op's result.
      if (spared.has(held) || held.ids > 1) continue;
      try {
        const data = copyOf(spec.dtype, await this.device.copyOut(held.payload, spec, this.host));
        this.#evicted.set(held, { ...spec, data });
      } catch {
        // It stays, and whatever needs its values meets the failure.
        continue;
      }
      this.#resident.delete(held);
      this.release(held.payload);
      held.payload = undefined;
      this.isFull = true;
    }
    return this.#evicted.size > before;
  }
}
