// What a `DeviceClient` needs of a transport, beyond what its proxy does. None of it takes shared memory or ports.
import type { Transport } from '../../kit/index.js';
import type { DeviceHost, Eventually, StatusError } from '../../sdk/index.js';

/** Where a device runs, as errors say it. */
export type Place = 'thread' | 'process';

/** For a thread whose work outlasts its commands: takes the messages that it sends with `notify`, at any time. */
export interface Notices {
  take(notice: never): void;
  /** Whether one is still to come. After `listen`, blocking waits go on for as long. */
  areAwaited(): boolean;
  /** A command that does nothing, by which a silent thread shows that it lives. */
  readonly ping: unknown;
}

export interface ClientTransport extends Required<Transport> {
  readonly place: Place;
  /** How long the other end may go without progress. */
  readonly timeoutMs: number;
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
  /** Takes notices, also during blocking waits, until none is awaited. */
  listen(notices: Notices): void;
  /** Throws for a value of the program's that would not arrive as it is. Without it, `send` throws for those. */
  checkSendable?(value: unknown): void;
  /** Reports the device lost, and stops the other end. */
  fail(reason: StatusError): void;
  /** Stops the other end, whatever it is doing. */
  close(): Promise<void>;
}
