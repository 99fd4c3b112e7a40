// The dispatching thread's side of a device that lives on another thread or in another process.
// Payloads are ids that are chosen here, so no op waits for an answer.
import { LruCache } from '../../sdk/base/lru-cache.js';
import { checkValue, option, StatusError, type DeviceHost, type StatusCode, type TensorData } from '../../sdk/index.js';
import type { CommandOptions, Reply, Transport } from './transport.js';

const MAX_ERRORS = 4096;
const MAX_UNSENT_RELEASES = 256;
/** Smaller uploads are cheaper to copy into their command than to move. */
const MAX_COPIED_BYTES = 4096;

const TRANSPORT = option.rule('an object with the methods send and finish, and a number done', (value) => {
  const { send, finish, done } = (value ?? {}) as Record<string, unknown>;
  return typeof send === 'function' && typeof finish === 'function' && typeof done === 'number';
});

/** What the other end receives. It frees the `released` ids first. The request `['release']` asks for nothing more. */
export type ProxyCommand<Request> = readonly [released: number[], request: Request | readonly ['release']];

/** A failure at the other end. It keeps its `id` wherever it spreads, so that it is reported once. */
export interface NumberedFailure {
  readonly id: number;
  readonly code: StatusCode;
  readonly message: string;
  readonly op?: string;
}

/** The `transfer` option for an upload. Strings go by structured clone, which keeps every code unit. */
export function buffersToMove(data: TensorData): ArrayBuffer[] | undefined {
  if (Array.isArray(data)) return [];
  return data.byteLength > MAX_COPIED_BYTES ? [data.buffer as ArrayBuffer] : undefined;
}

/** Numbers tensors, sends releases in batches, and keeps one error for each failure. */
export class DeviceProxy<Request> {
  readonly #transport: Transport;
  readonly #releaseOptions: CommandOptions | undefined;
  readonly #errors = new LruCache<number, StatusError>(MAX_ERRORS);
  #nextId = 1;
  #nextSlot = 0;
  #released: number[] = [];
  #isFlushScheduled = false;
  /** The ticket of the last command that does more than free something. */
  #lastWork = 0;
  #isFinished = false;

  /** @param releaseOptions For a command that carries nothing but releases. */
  constructor(transport: Transport, releaseOptions?: CommandOptions) {
    checkValue('DeviceProxy', 'the transport', transport, TRANSPORT);
    this.#transport = transport;
    this.#releaseOptions = releaseOptions;
  }

  /** The first of `count` consecutive new ids. They start at 1, and are never reused. */
  newIds(count: number): number {
    return (this.#nextId += count) - count;
  }

  /** A number under which the other end keeps a call. See `CallMemo`. */
  newSlot(): number {
    return this.#nextSlot++;
  }

  /** Sends a request, along with the releases so far, and returns its ticket. */
  send(request: Request, options?: CommandOptions): number {
    return (this.#lastWork = this.#send(request, options));
  }

  /** Sends a request that only frees something. A lost device needs none. */
  sendCleanup(request: Request | readonly ['release'], options?: CommandOptions): void {
    if (!this.#transport.failure) this.#send(request, options);
  }

  /** Whether any request from `send` is not done yet. */
  hasWorkLeft(): boolean {
    this.#transport.collect?.();
    return this.#transport.done < this.#lastWork;
  }

  /** The id goes with the next request, or in a command of its own once the calling code has returned. */
  release(id: number): void {
    if (this.#transport.failure || this.#isFinished) return;
    if (this.#released.push(id) >= MAX_UNSENT_RELEASES) return this.#flush();
    if (this.#isFlushScheduled) return;
    this.#isFlushScheduled = true;
    queueMicrotask(this.#flushWhenScheduled);
  }

  /** Sends the last request, and waits up to `ms` for its reply. */
  finish(request: Request, ms?: number): Promise<Reply | undefined> {
    this.#isFinished = true;
    return this.#transport.finish([this.#released.splice(0), request] satisfies ProxyCommand<Request>, ms);
  }

  /** The same error each time for one failure, labelled by the device's `host` if it has one. */
  errorFor({ id, code, message, op }: NumberedFailure, host: DeviceHost | undefined, hook: string): StatusError {
    const known = this.#errors.get(id);
    if (known) return known;
    const error = new StatusError(code, message);
    return this.#errors.set(id, host?.label(error, hook, op) ?? error);
  }

  /** Makes `error` the one that `errorFor` gives for a failure. */
  setError({ id }: NumberedFailure, error: StatusError): void {
    this.#errors.set(id, error);
  }

  #send(request: unknown, options: CommandOptions | undefined): number {
    const ticket = this.#transport.send([this.#released, request] satisfies ProxyCommand<unknown>, options);
    if (this.#released.length > 0) this.#released = [];
    return ticket;
  }

  #flush(): void {
    if (this.#released.length > 0) this.sendCleanup(['release'], this.#releaseOptions);
  }

  readonly #flushWhenScheduled = (): void => {
    this.#isFlushScheduled = false;
    this.#flush();
  };
}
