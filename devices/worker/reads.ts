// The reads under way on a device with `independentCopies`. Their answers overtake the replies to commands, or lag behind them.
import { awakeClock } from '../../kit/index.js';
import { StatusError, type Deferred, type DeviceHost, type TensorData } from '../../sdk/index.js';
import type { Command, ReadNotice } from './messages.js';
import type { ClientTransport, Notices } from './transport.js';

export class Reads implements Notices {
  readonly ping: Command = [[], ['ping']];
  readonly #pending = new Map<number, { readonly ticket: number; readonly data: Deferred<TensorData> }>();
  #count = 0;
  /** Since when the oldest read has been with the device. */
  #since: number | undefined;

  /** @param valuesOf Gives the values in an answer, or throws its failure. */
  constructor(
    readonly transport: ClientTransport,
    readonly host: DeviceHost,
    readonly valuesOf: (answer: ReadNotice[1]) => TensorData,
  ) {}

  /** @param send Sends the request under this number, and gives its ticket. */
  start(send: (read: number) => number): Deferred<TensorData> {
    const read = ++this.#count;
    const data = this.host.defer<TensorData>();
    this.#pending.set(read, { ticket: send(read), data });
    this.transport.listen(this);
    this.host.watch(this.#enforceDeadline);
    return data;
  }

  areAwaited(): boolean {
    return this.#pending.size > 0;
  }

  take([read, answer]: ReadNotice): void {
    const { data } = this.#pending.get(read)!;
    if (this.#pending.keys().next().value === read) this.#since = undefined;
    this.#pending.delete(read);
    try {
      data.resolve(this.valuesOf(answer));
    } catch (error) {
      data.reject(error);
    }
  }

  /** The transport's own deadline covers a read only until the device has started it. */
  readonly #enforceDeadline = (): boolean => {
    const { transport } = this;
    const [oldest] = this.#pending.values();
    if (!oldest || transport.failure) return false;
    if (transport.done < oldest.ticket) return true;
    if (awakeClock() - (this.#since ??= awakeClock()) <= transport.timeoutMs) return true;
    const message = `its ${transport.place} did not finish CopyOut in ${transport.timeoutMs} ms. If its copies take that long, raise timeoutMs.`;
    transport.fail(new StatusError('DEADLINE_EXCEEDED', message));
    return false;
  };
}
