// How a `DeviceProxy` reaches a device on another thread or in another process. The worker's `Channel` is one transport.
// Commands and replies are plain data, so a transport may send all of them as bytes.
import type { StatusCode, StatusError } from '../../sdk/index.js';

/** What a command's handler returned or threw. */
export interface Reply {
  readonly ticket: number;
  readonly value?: unknown;
  /** When it started and ended, if a profiler is listening. */
  readonly span?: readonly [number, number];
  readonly error?: { readonly code: StatusCode; readonly message: string; readonly op?: string };
}

/** The proxy passes these on to the transport, which may ignore all but `onDone`. */
export interface CommandOptions {
  /** The op that it carries out, for errors, and for a span unless the device `timesItself`. */
  readonly op?: string;
  readonly timesItself?: boolean;
  /** Called on the sending thread, in order, once the command is done. */
  readonly onDone?: (reply: Reply | undefined) => void;
  /** Memory that the command holds until it is done, which counts towards the device's `load`. */
  readonly bytes?: number;
  /** The command must arrive as structured clone would give it. The sender gives up these buffers: move or copy them. */
  readonly transfer?: readonly ArrayBuffer[];
}

/** A queue of commands, which the other end carries out in order. */
export interface Transport {
  /** Why it takes no more commands. Those that were not done by then get a reply with an `error`. */
  readonly failure: StatusError | undefined;
  /** The ticket of the last command whose `onDone` has been called. */
  readonly done: number;
  /** Queues a command without blocking, and returns its ticket, counting from 1. It throws `failure`, if there is one. */
  send(command: unknown, options?: CommandOptions): number;
  /** Takes the replies that have arrived, without waiting. A transport whose replies come by events needs none. */
  collect?(): void;
  /** Sends a last command, and waits up to `ms` for its reply. */
  finish(command: unknown, ms?: number): Promise<Reply | undefined>;
}
