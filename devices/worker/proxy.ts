// The dispatching thread's records of devices that live elsewhere: a worker device, or those of a cluster.
// Payloads are ids that are chosen here, so no op waits for an answer.
import { BoundedMap } from './bounded-map.js';
import {
  StatusError,
  type Attrs,
  type DeviceHost,
  type DeviceOp,
  type StatusCode,
  type TensorData,
} from '../../sdk/index.js';
import type { Reply } from './channel.js';
import type { CommandOptions, Transport } from './transport.js';

/** How many errors, or answers about an op's support, are remembered. */
export const MAX_REMEMBERED = 4096;
const MAX_UNSENT_RELEASES = 256;
/** Smaller uploads are cheaper to copy into their command than to move. */
const MAX_COPIED_BYTES = 4096;

/** Releases go with the next request, and are carried out before it. */
export type CommandOf<Request> = readonly [released: number[], request: Request];

/** The outputs' ids count up from `first`. Without `call`, it repeats the last call that had the same `slot`. */
export type RunRequest<Call> = readonly ['run', slot: number, inputs: number[], first: number, call?: Call];

/** A failure at the other end. It keeps its `id` wherever it spreads, so that it is reported once. */
interface NumberedFailure {
  readonly id: number;
  readonly code: StatusCode;
  readonly message: string;
  readonly op?: string;
}

/** The id of a tensor, or 0 for an input that the op reads from host memory. */
export const idOf = ({ payload }: { readonly payload: number }): number => payload ?? 0;

export function countUp(first: number, count: number): number[] {
  const ids = new Array<number>(count);
  for (let i = 0; i < count; i++) ids[i] = first + i;
  return ids;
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
  readonly #errors = new BoundedMap<number, StatusError>(MAX_REMEMBERED);
  #nextId = 1;
  #nextSlot = 0;
  #released: number[] = [];
  #isFlushScheduled = false;
  /** The ticket of the last command that does more than free something. */
  #lastWork = 0;
  #isFinished = false;

  /** @param releaseOptions For a command that carries nothing but releases. */
  constructor(transport: Transport, releaseOptions?: CommandOptions) {
    this.#transport = transport;
    this.#releaseOptions = releaseOptions;
  }

  /** The first of `count` new ids. */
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
    this.#transport.collect();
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
    return this.#transport.finish([this.#released.splice(0), request] satisfies CommandOf<Request>, ms);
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
    const ticket = this.#transport.send([this.#released, request] satisfies CommandOf<unknown>, options);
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

/** How one kind of device writes its calls. A `Variant` tells apart calls of one op that run different code. */
export interface CallFormat<Call, Variant> {
  /** All of a call but its tensors' ids. With `hasSameAttrs`, the other end has its attributes in the slot already. */
  describe(op: DeviceOp<number>, variant: Variant | undefined, hasSameAttrs: boolean): Call;
  /** Asked once for each op name. */
  optionsFor?(op: string): CommandOptions;
}

interface LastCall<Variant> {
  readonly slot: number;
  readonly options: CommandOptions | undefined;
  attrs: Attrs | undefined;
  outputs: unknown;
  variant: Variant | undefined;
}

/**
 * Sends the ops of one device. Both ends keep the last call of each op, so one that repeats it needs only its ids.
 * The dispatcher hands over the same `outputs` array for as long as the attributes, dtypes and shapes stay the same.
 */
export class CallMemo<Call, Variant = never> {
  readonly #proxy: DeviceProxy<RunRequest<Call>>;
  readonly #format: CallFormat<Call, Variant>;
  readonly #lastCalls = new Map<string, LastCall<Variant>>();

  constructor(proxy: DeviceProxy<RunRequest<Call>>, format: CallFormat<Call, Variant>) {
    this.#proxy = proxy;
    this.#format = format;
  }

  /** Returns the ids of the outputs. */
  run(op: DeviceOp<number>, variant?: Variant): number[] {
    const last = this.#lastCalls.get(op.name) ?? this.#add(op.name);
    const inputs = op.inputs.map(idOf);
    const first = this.#proxy.newIds(op.outputs.length);
    if (last.outputs === op.outputs && last.variant === variant) {
      this.#proxy.send(['run', last.slot, inputs, first], last.options);
    } else {
      const call = this.#format.describe(op, variant, last.attrs === op.attrs);
      // Only structured clone keeps the shared terms of a fused expression shared.
      const options = op.fusion ? { ...last.options, transfer: [] } : last.options;
      this.#proxy.send(['run', last.slot, inputs, first, call], options);
      last.attrs = op.attrs;
      last.outputs = op.outputs;
      last.variant = variant;
    }
    return countUp(first, op.outputs.length);
  }

  #add(name: string): LastCall<Variant> {
    const options = this.#format.optionsFor?.(name);
    const last = { slot: this.#proxy.newSlot(), options, attrs: undefined, outputs: undefined, variant: undefined };
    this.#lastCalls.set(name, last);
    return last;
  }
}
