// What a `DeviceClient` needs of a transport, beyond what its proxy does. None of it takes shared memory or ports.
import type { Transport } from '../../kit/index.js';
import type { DeviceHost, Eventually } from '../../sdk/index.js';

export interface ClientTransport extends Required<Transport> {
  /** How full the queue is. See `PhysicalDevice.load`. */
  readonly load: number;
  /** The ticket of the last command that was sent. */
  readonly sent: number;
  /** Called once, when the device is registered. A transport that fails tells `host.lost`. `finish` works without it. */
  attach(host: DeviceHost): void;
  /** What `result` gives once command `ticket` is done. */
  whenDone<T>(ticket: number, result: () => T): Eventually<T>;
  /** Blocks the calling thread until command `ticket` is done, or the transport has failed. */
  blockUntilDone(ticket: number): void;
  /** Stops the other end, whatever it is doing. */
  close(): Promise<void>;
}
