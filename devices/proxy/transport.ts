// What a proxy needs of the way to a device that lives elsewhere. The worker's `Channel` is the one for a thread.
// Commands and replies are plain data, so a transport may send all of them as bytes.
import type { DeviceHost, Eventually, StatusCode, StatusError } from '../../sdk/index.js';

/** What a command's handler returned or threw. */
export interface Reply {
  readonly ticket: number;
  readonly value?: unknown;
  /** When it started and ended, if a profiler is listening. */
  readonly span?: readonly [number, number];
  readonly error?: { readonly code: StatusCode; readonly message: string; readonly op?: string };
}

export interface CommandOptions {
  /** The op that it carries out, for errors, and for a span unless the device `timesItself`. */
  readonly op?: string;
  readonly timesItself?: boolean;
  /** Called on the sending thread, in order, once the command is done. */
  readonly onDone?: (reply: Reply | undefined) => void;
  /** Memory that the command holds until it is done, which counts towards `load`. */
  readonly bytes?: number;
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
