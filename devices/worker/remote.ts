// Turns calls on a worker device into commands for its thread.
import { setTimeout as sleep } from 'node:timers/promises';
import {
  awakeClock,
  bytesOf,
  keyOfAttrs,
  StatusError,
  statusOf,
  type DeviceHost,
  type DeviceInput,
  type DeviceOp,
  type Eventually,
  type Graph,
  type GraphNode,
  type HostTensor,
  type ModuleKernel,
  type OpSpec,
  type Program,
  type Support,
} from '../../sdk/index.js';
import type { Channel, Reply, SendOptions } from './channel.js';
import {
  packOp,
  plainGraph,
  plainNode,
  type Answer,
  type Command,
  type Description,
  type Failure,
  type Request,
  type Runner,
  type Timed,
} from './messages.js';
import { MIN_RETURNED_BYTES, UploadBuffers } from './upload-buffers.js';

const HOUSEKEEPING = new Set<Request[0]>(['release', 'forget', 'reclaim', 'mayEvict']);
const MAX_REMEMBERED = 4096;
const MAX_UNSENT_RELEASES = 256;
const DISPOSE_MS = 5000;
/** How long a device that is being closed waits for others to take what it has lent. */
const LOANS_MS = 2000;
/** Larger uploads are moved rather than copied through the ring. */
const MAX_RING_UPLOAD_BYTES = 4096;

export class Remote {
  readonly #channel: Channel;
  #host: DeviceHost | undefined;
  /** The device records its own spans, so its commands get none. */
  readonly #timesItself: boolean;
  readonly #uploads: UploadBuffers | undefined;
  #nextPayload = 1;
  #nextProgram = 0;
  /** The ticket of the last command that does more than free something. */
  #lastWork = 0;
  /** Payloads that it has lent, and not yet been told to reclaim. */
  #loans = 0;
  #released: number[] = [];
  #flushScheduled = false;
  /** By op name, the last call that was sent in full. */
  readonly #forms = new Map<
    string,
    { readonly form: number; outputs: unknown; runner: Runner | undefined; readonly options: SendOptions }
  >();
  readonly #kernels = new Map<ModuleKernel, Runner>();
  readonly #support = new Map<string, Support>();
  readonly #errors = new Map<number, StatusError>();

  constructor(channel: Channel, { timesItself, separateMemory }: Description) {
    this.#timesItself = timesItself;
    this.#uploads = separateMemory ? new UploadBuffers() : undefined;
    this.#channel = channel;
  }

  /** Gives the names of the device's methods. */
  open(host: DeviceHost): Eventually<string[]> {
    if (this.#host)
      throw new StatusError(
        'FAILED_PRECONDITION',
        'it was registered before. Call workerDevice again for each registration.',
      );
    this.#host = host;
    this.#channel.attach(host);
    return this.ask(['open', host.name, host.timeoutMs]);
  }

  supports(op: OpSpec): Support {
    return this.#askOnce('supports', op, () => this.askNow(['supports', packOp(op)]));
  }

  compiles(node: GraphNode): boolean {
    const ask = (): boolean => this.askNow(['compiles', plainNode(node)], []);
    // No key is cheap that tells one expression from another.
    return this.#askOnce(node.fusion ? undefined : 'compiles', node, ask) === true;
  }

  /** The first question of each kind waits for the thread, and so for all that is queued. */
  #askOnce(question: string | undefined, op: OpSpec, ask: () => Support): Support {
    const specs = [...op.inputs, ...op.outputs].map(
      (spec: OpSpec['inputs'][number]) => `${spec.dtype} ${spec.shape.join()} ${spec.value?.join()}`,
    );
    const key = `${question} ${op.name} ${keyOfAttrs(op.attrs)} ${specs.join(';')}`;
    if (this.#support.has(key)) return this.#support.get(key);
    // On a lost device the op is let through, to fail as all its ops do.
    if (this.#channel.failure) return true;
    let support: Support;
    try {
      support = ask();
    } catch (error) {
      if (this.#channel.failure) return true;
      throw error;
    }
    return question ? remember(this.#support, key, support) : support;
  }

  compile(graph: Graph): Program<number> {
    const runner: Runner = ['program', this.#nextProgram++];
    const tell = (request: Request): void => {
      if (!this.#channel.failure) this.#send(request, { transfer: [], onDone: this.#noteFailure });
    };
    tell(['compile', runner[1], plainGraph(graph)]);
    return { run: (op) => this.run(op, runner), dispose: () => tell(['forget', runner[1]]) };
  }

  run(op: DeviceOp<number>, runner?: Runner): number[] {
    const first = this.#nextPayload;
    const inputs = op.inputs.map(({ payload }) => payload ?? 0);
    let last = this.#forms.get(op.name);
    const repeats = last !== undefined && last.runner === runner && last.outputs === op.outputs;
    if (!last)
      this.#forms.set(
        op.name,
        (last = {
          form: this.#forms.size,
          outputs: undefined,
          runner,
          options: { op: op.name, timesItself: this.#timesItself, onDone: this.#noteFailure },
        }),
      );
    this.#send(
      repeats ? ['run', last.form, inputs, first] : ['run', last.form, inputs, first, packOp(op), runner, op.fusion],
      op.fusion && !repeats ? { ...last.options, transfer: [] } : last.options,
    );
    last.outputs = op.outputs;
    last.runner = runner;
    return op.outputs.map(() => this.#nextPayload++);
  }

  copyIn(tensor: HostTensor & { readonly mirror?: true }): number {
    const { dtype, shape, mirror } = tensor;
    const id = this.#nextPayload++;
    const bytes = bytesOf(tensor);
    // That brings back the buffers of finished uploads.
    if (this.#uploads && bytes >= MIN_RETURNED_BYTES) this.#channel.collect();
    const data = this.#uploads?.copy(tensor) ?? tensor.data;
    // Strings go by structured clone too, which keeps every code unit.
    const transfer = Array.isArray(data)
      ? []
      : bytes > MAX_RING_UPLOAD_BYTES
        ? [data.buffer as ArrayBuffer]
        : undefined;
    this.#send(['copyIn', id, { dtype, shape, data, mirror }], {
      op: 'CopyIn',
      transfer,
      bytes,
      onDone: this.#noteUpload,
    });
    return id;
  }

  /** Has `source` lend a payload, this device borrow it, and `source` reclaim it. Neither thread waits for the other. */
  copyFrom(source: Remote, { dtype, shape, payload }: DeviceInput<number>): Eventually<number> {
    return source.ask(['lend', payload], undefined, (loan) => {
      const id = this.#nextPayload++;
      source.#loans++;
      const reclaim = (reply: Reply | undefined): void => {
        source.#loans--;
        const answer = reply?.value as Answer;
        if (!source.#channel.failure)
          source.#send(['reclaim', payload, answer?.failure ? undefined : answer?.value], {
            transfer: [],
            onDone: source.#noteFailure,
          });
      };
      if (this.#channel.failure) reclaim(undefined);
      let reply: Reply | undefined;
      const onDone = (given: Reply | undefined): void => this.#noteFailure((reply = given));
      const ticket = this.#send(['borrow', id, loan, { dtype, shape }], { op: 'CopyFrom', transfer: [], onDone });
      void this.#channel.whenDone(ticket, () => reclaim(reply));
      return id;
    });
  }

  mayEvict(values: readonly DeviceInput<number>[]): void {
    if (!this.#channel.failure)
      this.#send(['mayEvict', values.map(({ payload, dtype, shape }) => [payload, dtype, shape])]);
  }

  release(id: number): void {
    if (this.#channel.failure) return;
    if (this.#released.push(id) >= MAX_UNSENT_RELEASES) return this.#flush();
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    queueMicrotask(() => {
      this.#flushScheduled = false;
      this.#flush();
    });
  }

  /** @param use Turns the answer into the result, as soon as it comes. */
  ask<T>(request: Request, options?: SendOptions, use = (value: unknown): T => value as T): Eventually<T> {
    let reply: Reply | undefined;
    const onDone = (given: Reply | undefined): void => {
      reply = given;
      this.#takeNews(given);
      options?.onDone?.(given);
    };
    const ticket = this.#send(request, { ...options, onDone });
    return this.#channel.whenDone(ticket, () => use(this.#valueOf(reply)));
  }

  askNow<T>(request: Request, transfer?: SendOptions['transfer']): T {
    let reply: Reply | undefined;
    this.#channel.blockUntilDone(this.#send(request, { transfer, onDone: (given) => (reply = given) }));
    this.#takeNews(reply);
    return this.#valueOf(reply);
  }

  async callMethod(name: string, args: unknown[]): Promise<unknown> {
    try {
      return await this.ask(['method', name, args], { transfer: [] });
    } catch (cause) {
      if (cause instanceof StatusError) throw cause;
      throw new StatusError(
        'INVALID_ARGUMENT',
        `${name}: its arguments cannot be sent to a thread: ${statusOf(cause).message}`,
        { cause },
      );
    }
  }

  /** Lets the device dispose of itself, if it gets to that soon enough, and ends its thread. */
  async close(host: DeviceHost | undefined): Promise<void> {
    const channel = this.#channel;
    if (this.#host && this.#host !== host) return;
    try {
      if (channel.failure) return;
      // Calls that are still outstanding have already outlasted the deadline of `close`.
      channel.collect();
      const isStuck = channel.done < this.#lastWork;
      // A device cannot free memory that another may still be reading.
      for (const end = awakeClock() + LOANS_MS; !isStuck && this.#loans > 0 && awakeClock() < end;) await sleep(1);
      if (channel.failure) return;
      // A late part of a copy may still be sent after it.
      const ticket = channel.sent + 1;
      const reply = await channel.finish([this.#released.splice(0), ['dispose']], isStuck ? 0 : DISPOSE_MS);
      if (isStuck) return;
      if (channel.done < ticket)
        throw new StatusError(
          'DEADLINE_EXCEEDED',
          `it did not end within ${DISPOSE_MS} ms, so its thread was stopped.`,
        );
      this.#valueOf(reply);
    } finally {
      await channel.close();
    }
  }

  #send(request: Request, options?: SendOptions): number {
    const command: Command = [this.#released, request];
    const ticket = this.#channel.send(command, options);
    if (!HOUSEKEEPING.has(request[0])) this.#lastWork = ticket;
    if (this.#released.length > 0) this.#released = [];
    return ticket;
  }

  #flush(): void {
    if (this.#released.length > 0 && !this.#channel.failure) this.#send(['release'], { onDone: this.#noteFailure });
  }

  /** Has the thread load a plugin's kernel, if it has not yet. */
  load(kernel: ModuleKernel): Runner {
    if (!this.#kernels.has(kernel)) {
      this.#send(['load', this.#kernels.size, kernel.source, kernel.hook], { transfer: [] });
      this.#kernels.set(kernel, ['kernel', this.#kernels.size]);
    }
    return this.#kernels.get(kernel)!;
  }

  #takeNews(reply: Reply | undefined): void {
    const news = reply?.value as Timed | undefined;
    if (news?.spans) for (const span of news.spans) this.#host!.recordSpan(span);
    if (news?.failures) for (const failure of news.failures) this.#report(failure);
    if (news?.isFull) this.#host!.dropMirrors();
  }

  readonly #noteUpload = (reply: Reply | undefined): void => {
    this.#noteFailure(reply);
    const answer = reply?.value as Answer;
    for (const buffer of (!answer?.failure && answer?.moved) || []) this.#uploads!.takeBack(buffer);
  };

  readonly #noteFailure = (reply: Reply | undefined): void => {
    this.#takeNews(reply);
    const failure = (reply?.value as Answer)?.failure;
    if (failure) this.#report(failure);
    // The device is lost, and with it work that nobody may ever read.
    else if (reply?.error)
      this.#host!.fail('execute', this.#channel.failure ?? new StatusError(reply.error.code, reply.error.message));
  };

  #report(failure: Failure): void {
    this.#host!.fail(failure.op ?? failure.hook, this.#errorFor(failure));
  }

  #valueOf<T>(reply: Reply | undefined): T {
    if (reply?.error) throw this.#channel.failure ?? new StatusError(reply.error.code, reply.error.message);
    const answer = reply?.value as Answer<T>;
    if (answer?.failure) throw this.#errorFor(answer.failure);
    return answer?.value as T;
  }

  #errorFor({ id, code, message, hook, op }: Failure): StatusError {
    return (
      this.#errors.get(id) ??
      remember(
        this.#errors,
        id,
        this.#host?.label(new StatusError(code, message), hook, op) ?? new StatusError(code, message),
      )
    );
  }
}

function remember<K, V>(map: Map<K, V>, key: K, value: V): V {
  if (map.size >= MAX_REMEMBERED) map.delete(map.keys().next().value!);
  map.set(key, value);
  return value;
}
