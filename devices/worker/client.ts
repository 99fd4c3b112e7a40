// Turns calls on a device into requests to the `DeviceServer` that holds it, over any transport.
import { setTimeout as sleep } from 'node:timers/promises';
import {
  awakeClock,
  buffersToMove,
  CallMemo,
  DeviceProxy,
  LruCache,
  type CommandOptions,
  type Reply,
} from '../../kit/index.js';
import {
  bytesOf,
  keyOfAttrs,
  StatusError,
  statusOf,
  type CompilerGraph,
  type Deferred,
  type DeviceHost,
  type DeviceInput,
  type DeviceOp,
  type Eventually,
  type GraphNode,
  type HostTensor,
  type ModuleKernel,
  type OpSpec,
  type Program,
  type Support,
  type TensorData,
  type TensorSpec,
} from '../../sdk/index.js';
import {
  packOp,
  plainNode,
  type Answer,
  type Call,
  type Description,
  type Extras,
  type Failure,
  type Opened,
  type Request,
  type Runner,
} from './messages.js';
import { Reads } from './reads.js';
import type { ClientTransport } from './transport.js';
import { MIN_RETURNED_BYTES, UploadBuffers } from './upload-buffers.js';

const MAX_SUPPORT_ANSWERS = 4096;
const DISPOSE_MS = 5000;
/** How long a device that is being closed waits for others to take what it has lent. */
const LOANS_MS = 2000;
/** Named in errors, but without a span. */
const COPY_OUT = { op: 'CopyOut', timesItself: true };

export class DeviceClient {
  readonly #transport: ClientTransport;
  readonly #proxy: DeviceProxy<Request>;
  readonly #calls: CallMemo<Call, Runner>;
  readonly #uploads: UploadBuffers | undefined;
  readonly #kernels = new Map<ModuleKernel, Runner>();
  readonly #support = new LruCache<string, Support>(MAX_SUPPORT_ANSWERS);
  readonly #hasIndependentCopies: boolean;
  #reads: Reads | undefined;
  #host: DeviceHost | undefined;
  #nextProgram = 0;
  /** How many payloads are on loan to other devices. */
  #loans = 0;

  constructor(transport: ClientTransport, { timesItself, separateMemory, independentCopies }: Description) {
    const onDone = this.#noteFailure;
    this.#transport = transport;
    this.#proxy = new DeviceProxy(transport, { onDone });
    this.#calls = new CallMemo<Call, Runner>(this.#proxy, {
      describe: (op, runner) => [packOp(op), runner, op.fusion],
      optionsFor: (op) => ({ op, timesItself, onDone }),
      donates: true,
    });
    this.#uploads = separateMemory ? new UploadBuffers() : undefined;
    this.#hasIndependentCopies = independentCopies;
  }

  open(host: DeviceHost): Eventually<Opened> {
    if (this.#host)
      throw new StatusError(
        'FAILED_PRECONDITION',
        `it was registered before. Call ${this.#transport.place === 'process' ? 'processDevice' : 'workerDevice'} again for each registration.`,
      );
    this.#host = host;
    this.#transport.attach(host);
    if (this.#hasIndependentCopies)
      this.#reads = new Reads(this.#transport, host, (value) => this.#read({ ticket: 0, value }));
    return this.ask(['open', host.name, host.timeoutMs]);
  }

  supports(op: OpSpec): Support {
    return this.#askOnce('supports', op, () => this.askNow(['supports', packOp(op)]));
  }

  compiles(node: GraphNode): boolean {
    const ask = (): boolean => this.askNow(['compiles', plainNode(node)], []);
    // Answers about fused expressions are not remembered, since they have no cheap key.
    return this.#askOnce(node.fusion ? undefined : 'compiles', node, ask) === true;
  }

  /** Remembers the answers, since asking blocks until all that is queued has run. */
  #askOnce(question: string | undefined, op: OpSpec, ask: () => Support): Support {
    const specs = [...op.inputs, ...op.outputs].map(
      (spec: OpSpec['inputs'][number]) => `${spec.dtype} ${spec.shape.join()} ${spec.value?.join()}`,
    );
    const key = `${question} ${op.name} ${keyOfAttrs(op.attrs)} ${specs.join(';')}`;
    if (this.#support.has(key)) return this.#support.get(key);
    // On a lost device the op is let through, to fail as all its ops do.
    if (this.#transport.failure) return true;
    let support: Support;
    try {
      support = ask();
    } catch (error) {
      if (this.#transport.failure) return true;
      throw error;
    }
    return question ? this.#support.set(key, support) : support;
  }

  /** The result is still pending when this returns, so the caller meets a failure in one way however soon it comes. */
  compile(graph: CompilerGraph): Deferred<Program<number> | string | undefined> {
    const runner: Runner = ['program', this.#nextProgram++];
    const program: Program<number> = {
      run: (op) => this.run(op, runner),
      dispose: () => this.#proxy.sendCleanup(['forget', runner[1]], { onDone: this.#noteFailure }),
    };
    const compiled = this.#host!.defer<Program<number> | string | undefined>();
    const onDone = (reply: Reply | undefined): void => {
      try {
        const outcome = this.#read<true | string | undefined>(reply);
        compiled.resolve(outcome === true ? program : outcome);
      } catch (error) {
        compiled.reject(error);
      }
    };
    const ticket = this.#proxy.send(['compile', runner[1], graph], {
      op: 'compile',
      timesItself: true,
      transfer: [],
      onDone,
    });
    this.#host!.watch(() => (void this.#transport.whenDone(ticket, () => undefined), false));
    return compiled;
  }

  /** Tells the other end that a plugin's op has taken the name of a standard one. */
  forgetRecord(op: string): void {
    this.#support.clear();
    this.#proxy.sendCleanup(['forgetRecord', op]);
  }

  run(op: DeviceOp<number>, runner?: Runner): number[] {
    return this.#calls.run(op, runner);
  }

  copyIn(tensor: HostTensor & { readonly mirror?: true }): number {
    const { dtype, shape, mirror } = tensor;
    const id = this.#proxy.newIds(1);
    const bytes = bytesOf(tensor);
    // Collecting replies brings back the buffers of finished uploads.
    if (this.#uploads && bytes >= MIN_RETURNED_BYTES) this.#transport.collect();
    const data = this.#uploads?.copy(tensor) ?? tensor.data;
    this.#proxy.send(['copyIn', id, { dtype, shape, data, mirror }], {
      op: 'CopyIn',
      transfer: buffersToMove(data),
      bytes,
      onDone: this.#noteUpload,
    });
    return id;
  }

  copyOut(id: number, { dtype, shape }: TensorSpec): Eventually<TensorData> {
    if (!this.#reads) return this.ask(['copyOut', id, dtype, shape], COPY_OUT);
    const options = { ...COPY_OUT, onDone: this.#noteFailure };
    return this.#reads.start((read) => this.#proxy.send(['copyOut', id, dtype, shape, read], options));
  }

  /** Has `source` lend a payload, this device borrow it, and `source` reclaim it. Neither thread waits for the other. */
  copyFrom(source: DeviceClient, { dtype, shape, payload }: DeviceInput<number>): Eventually<number> {
    return source.ask(['lend', payload], undefined, (loan) => {
      const id = this.#proxy.newIds(1);
      source.#loans++;
      const reclaim = (reply: Reply | undefined): void => {
        source.#loans--;
        const answer = reply?.value as Answer;
        const receipt = answer?.failure ? undefined : answer?.value;
        source.#proxy.sendCleanup(['reclaim', payload, receipt], { transfer: [], onDone: source.#noteFailure });
      };
      if (this.#transport.failure) reclaim(undefined);
      let reply: Reply | undefined;
      const onDone = (given: Reply | undefined): void => this.#noteFailure((reply = given));
      const ticket = this.#proxy.send(['borrow', id, loan, { dtype, shape }], { op: 'CopyFrom', transfer: [], onDone });
      void this.#transport.whenDone(ticket, () => reclaim(reply));
      return id;
    });
  }

  mayEvict(values: readonly DeviceInput<number>[]): void {
    this.#proxy.sendCleanup(['mayEvict', values.map(({ payload, dtype, shape }) => [payload, dtype, shape])]);
  }

  release(id: number): void {
    this.#proxy.release(id);
  }

  /** @param use Turns the answer into the result, as soon as it comes. */
  ask<T>(request: Request, options?: CommandOptions, use = (value: unknown): T => value as T): Eventually<T> {
    let reply: Reply | undefined;
    const onDone = (given: Reply | undefined): void => {
      reply = given;
      this.#takeExtras(given);
      options?.onDone?.(given);
    };
    const ticket = this.#proxy.send(request, { ...options, onDone });
    return this.#transport.whenDone(ticket, () => use(this.#valueOf(reply)));
  }

  askNow<T>(request: Request, transfer?: CommandOptions['transfer']): T {
    let reply: Reply | undefined;
    this.#transport.blockUntilDone(this.#proxy.send(request, { transfer, onDone: (given) => (reply = given) }));
    return this.#read(reply);
  }

  async callMethod(name: string, args: unknown[]): Promise<unknown> {
    try {
      this.#transport.checkSendable?.(args);
      return await this.ask(['method', name, args], { op: name, timesItself: true, transfer: [] });
    } catch (cause) {
      if (cause instanceof StatusError) throw cause;
      throw new StatusError(
        'INVALID_ARGUMENT',
        `${name}: its arguments cannot be sent to a ${this.#transport.place}: ${statusOf(cause).message}`,
        { cause },
      );
    }
  }

  /** Lets the device dispose of itself, if it gets to that soon enough, and ends its thread. */
  async close(host: DeviceHost | undefined): Promise<void> {
    const transport = this.#transport;
    if (this.#host && this.#host !== host) return;
    try {
      if (transport.failure) return;
      // Calls that are still outstanding have already outlasted the deadline of `close`.
      const isStuck = this.#proxy.hasWorkLeft() || this.#reads?.areAwaited() === true;
      // A device cannot free memory that another may still be reading.
      for (const end = awakeClock() + LOANS_MS; !isStuck && this.#loans > 0 && awakeClock() < end;) await sleep(1);
      if (transport.failure) return;
      // A `reclaim` may still be sent after this command, so `sent` will not tell its ticket later.
      const ticket = transport.sent + 1;
      const reply = await this.#proxy.finish(['dispose'], isStuck ? 0 : DISPOSE_MS);
      if (isStuck) return;
      if (transport.done < ticket)
        throw new StatusError(
          'DEADLINE_EXCEEDED',
          `it did not end within ${DISPOSE_MS} ms, so its ${transport.place} was stopped.`,
        );
      this.#valueOf(reply);
    } finally {
      await transport.close();
    }
  }

  /** Has the thread load a plugin's kernel, if it has not yet. */
  load(kernel: ModuleKernel): Runner {
    if (!this.#kernels.has(kernel)) {
      this.#proxy.send(['load', this.#kernels.size, kernel.source, kernel.hook], { transfer: [] });
      this.#kernels.set(kernel, ['kernel', this.#kernels.size]);
    }
    return this.#kernels.get(kernel)!;
  }

  #takeExtras(reply: Reply | undefined): void {
    const extras = reply?.value as Extras | undefined;
    if (extras?.spans) for (const span of extras.spans) this.#host!.recordSpan(span);
    if (extras?.failures) for (const failure of extras.failures) this.#report(failure);
    if (extras?.isFull) this.#host!.dropMirrors();
  }

  readonly #noteUpload = (reply: Reply | undefined): void => {
    this.#noteFailure(reply);
    const answer = reply?.value as Answer;
    for (const buffer of (!answer?.failure && answer?.moved) || []) this.#uploads!.takeBack(buffer);
  };

  readonly #noteFailure = (reply: Reply | undefined): void => {
    this.#takeExtras(reply);
    const failure = (reply?.value as Answer)?.failure;
    if (failure) this.#report(failure);
    // The device is lost, and with it work that nobody may ever read.
    else if (reply?.error)
      this.#host!.fail('execute', this.#transport.failure ?? new StatusError(reply.error.code, reply.error.message));
  };

  #report(failure: Failure): void {
    this.#host!.fail(failure.op ?? failure.hook, this.#errorFor(failure));
  }

  #read<T>(reply: Reply | undefined): T {
    this.#takeExtras(reply);
    return this.#valueOf(reply);
  }

  #valueOf<T>(reply: Reply | undefined): T {
    if (reply?.error) throw this.#transport.failure ?? new StatusError(reply.error.code, reply.error.message);
    const answer = reply?.value as Answer<T>;
    if (answer?.failure) throw this.#errorFor(answer.failure);
    return answer?.value as T;
  }

  #errorFor(failure: Failure): StatusError {
    return this.#proxy.errorFor(failure, this.#host, failure.hook);
  }
}
