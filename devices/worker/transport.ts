// What a proxy needs of the way to a device that lives elsewhere. `Channel` is the one for a thread.
// Commands and replies are plain data, so a transport may send all of them as bytes.
import type { DeviceHost, Eventually, StatusError } from '../../sdk/index.js';
import type { Reply, SendOptions } from './channel.js';

export interface CommandOptions extends Pick<SendOptions, 'op' | 'timesItself' | 'onDone' | 'bytes'> {
  /** The command must arrive as structured clone would give it. The sender gives up these buffers: move or copy them. */
  readonly transfer?: readonly ArrayBuffer[];
}

/** A queue of commands, which the other end carries out in order. */
export interface Transport {
  /** Why it takes no more commands. Those that were not done by then get a reply with an `error`. */
  readonly failure: StatusError | undefined;
  /** How full the queue is. See `PhysicalDevice.load`. */
  readonly load: number;
  /** The ticket of the last command that was sent. */
  readonly sent: number;
  /** The ticket of the last command whose `onDone` has been called. */
  readonly done: number;
  /** Called once, when the device is registered. A transport that fails tells `host.lost`. */
  attach(host: DeviceHost): void;
  /** Queues a command without blocking, and returns its ticket, counting from 1. It throws `failure`, if there is one. */
  send(command: unknown, options?: CommandOptions): number;
  /** Takes the replies that have arrived, without waiting. */
  collect(): void;
  /** What `result` gives once command `ticket` is done. */
  whenDone<T>(ticket: number, result: () => T): Eventually<T>;
  /** Blocks the calling thread until command `ticket` is done, or the transport has failed. */
  blockUntilDone(ticket: number): void;
  /** Sends a last command, and waits up to `ms` for its reply. It works without `attach`. */
  finish(command: unknown, ms?: number): Promise<Reply | undefined>;
  /** Stops the other end, whatever it is doing. */
  close(): Promise<void>;
}
