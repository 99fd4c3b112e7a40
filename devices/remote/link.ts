// The dispatching thread's end of a connection: it sends orders to the client's thread, and acts on its notices.
import { StatusError, statusOf, type Deferred, type DeviceHost, type HostTensor } from '../../sdk/index.js';
import { Channel, threadModule, type ChannelHost, type SendOptions } from '../worker/index.js';
import {
  Figure,
  figuresOf,
  type Command,
  type DeviceDescription,
  type Failure,
  type Notice,
  type Order,
  type Question,
  type Settings,
  type Started,
} from './messages.js';

/** For each device. Deep enough that the server never waits for the program. */
const ROOM = { ops: 16_384, bytes: 256 << 20 };
const MAX_UNSENT_RELEASES = 256;
const MAX_REMEMBERED = 4096;
/** Larger uploads are moved rather than copied through the ring. */
const MAX_RING_UPLOAD_BYTES = 4096;
/** The thread waits for no server, so this is only for its own failure. */
const THREAD_TIMEOUT_MS = 60_000;

type Settler<T> = Pick<Deferred<T>, 'resolve' | 'reject'>;

export class Link {
  devices: readonly DeviceDescription[] = [];
  figures: readonly Float64Array[] = [];
  /** Of the devices that are registered, by position. */
  readonly hosts = new Map<number, DeviceHost>();
  /** Why each lost task is lost, by position. */
  readonly losses = new Map<number, Failure>();
  closing: Promise<void> | undefined;
  onClose: (() => void) | undefined;
  readonly #channel: Channel;
  readonly #questions = new Map<number, Settler<unknown>>();
  readonly #errors = new Map<number, StatusError>();
  readonly #polls = new Set<() => boolean>();
  /** The deadline that each device's task was last given. */
  #timeouts: number[] = [];
  #isAttached = false;
  #isDraining = false;
  #nextId = 1;
  #released: number[] = [];
  #flushScheduled = false;

  constructor(public settings: Settings) {
    const notices = { take: this.#take, areAwaited: this.#isAwaiting, ping: [[], ['ping']] satisfies Command };
    this.#channel = new Channel({ module: threadModule('#remote-thread'), name: 'connect', data: settings, notices });
  }

  async open(): Promise<void> {
    const started = await (this.#channel.started as Promise<Started>).catch((error) => ({ refusal: statusOf(error) }));
    if ('refusal' in started) {
      await this.#channel.close();
      throw new StatusError(started.refusal.code, started.refusal.message);
    }
    this.devices = started.devices;
    this.figures = started.devices.map((_, device) => figuresOf(started.figures, device));
  }

  join(device: number, host: DeviceHost): void {
    this.hosts.set(device, host);
    if (!this.#isAttached) this.#channel.attach(this.#sharedHost(host));
    this.#isAttached = true;
    const loss = this.losses.get(this.devices[device].task);
    if (loss) host.lost(new StatusError(loss.code, loss.message));
  }

  /** The connection ends with its last device. */
  leave(device: number): Promise<void> | undefined {
    this.hosts.delete(device);
    const [host] = this.hosts.values();
    if (!host) return this.close();
    // A closed device's polls are dropped.
    for (const poll of this.#polls) host.watch(poll);
  }

  close(): Promise<void> {
    const close = async (): Promise<void> => {
      this.onClose?.();
      if (!this.#channel.failure) await this.#channel.finish([[], ['close']] satisfies Command);
      await this.#channel.close();
      this.#refuseAll(new StatusError('CANCELLED', 'The connection to the cluster was closed.'));
    };
    return (this.closing ??= close());
  }

  /** The first of `count` new payloads. */
  newIds(count: number): number {
    return (this.#nextId += count) - count;
  }

  /** Work for a device. Its deadline can change as devices are built on it. */
  order(device: number, order: Order, options?: SendOptions): void {
    const timeoutMs = Math.min(this.settings.timeoutMs, this.hosts.get(device)!.timeoutMs);
    if (this.#timeouts[device] !== timeoutMs) this.send(['timeout', device, (this.#timeouts[device] = timeoutMs)]);
    this.send(order, options);
  }

  send(order: Order, options?: SendOptions): void {
    this.#channel.send([this.#released, order] satisfies Command, options);
    if (this.#released.length > 0) this.#released = [];
  }

  upload(device: number, { dtype, shape, data }: HostTensor): number {
    const id = this.newIds(1);
    // Strings go by structured clone too, which keeps every code unit.
    const isSmall = !Array.isArray(data) && data.byteLength <= MAX_RING_UPLOAD_BYTES;
    const options = Array.isArray(data)
      ? { transfer: [] }
      : { transfer: [data.buffer as ArrayBuffer], bytes: data.byteLength };
    this.order(device, ['upload', device, id, { dtype, shape, data }], isSmall ? undefined : options);
    return id;
  }

  release(id: number): void {
    if (this.#released.push(id) >= MAX_UNSENT_RELEASES) return this.#flush();
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    queueMicrotask(() => {
      this.#flushScheduled = false;
      this.#flush();
    });
  }

  ask<T>(device: number, question: Question): Deferred<T> {
    const answer = this.hosts.get(device)!.defer<T>();
    this.#put(device, question, answer);
    this.#channel.listen();
    return answer;
  }

  /** Undefined if there is no answer. */
  askNow<T>(device: number, question: Question): T | undefined {
    let answer: { readonly value: T | undefined } | undefined;
    this.#put<T>(device, question, {
      resolve: (value) => (answer = { value }),
      reject: () => (answer = { value: undefined }),
    });
    this.#channel.blockUntil(() => answer !== undefined);
    return answer?.value;
  }

  /** How full a device's queue is. */
  load(device: number): number {
    const load = this.#loadOf(device);
    if (load > 0.5 && !this.#isDraining) {
      this.#isDraining = true;
      this.#channel.listen();
    }
    return Math.max(load, this.#channel.load);
  }

  #loadOf(device: number): number {
    const figures = this.figures[device];
    return Math.max(figures[Figure.queuedOps] / ROOM.ops, figures[Figure.queuedBytes] / ROOM.bytes);
  }

  #put<T>(device: number, question: Question, settler: Settler<T>): void {
    const id = this.newIds(1);
    this.order(device, ['ask', id, question]);
    this.#questions.set(id, settler);
  }

  #flush(): void {
    if (this.#channel.failure || this.closing) this.#released = [];
    else if (this.#released.length > 0) this.send(['ping']);
  }

  readonly #isAwaiting = (): boolean => {
    this.#isDraining &&= this.devices.some((_, device) => this.#loadOf(device) > 0.5);
    return this.#isDraining || this.#questions.size > 0;
  };

  readonly #take = (notice: Notice): void => {
    switch (notice[0]) {
      case 'answer':
      case 'refusal': {
        const settler = this.#questions.get(notice[1]);
        this.#questions.delete(notice[1]);
        return notice[0] === 'answer' ? settler?.resolve(notice[2]) : settler?.reject(this.#errorFor(notice[2]));
      }
      case 'failed':
        return void this.hosts.get(notice[1].device)?.fail(notice[1].op!, this.#errorFor(notice[1]));
      case 'lost':
        return this.#lose(notice[1], notice[2]);
      case 'recovered':
        this.losses.delete(notice[1]);
        return this.#hostsOf(notice[1]).forEach(([, host]) => host.recovered());
      case 'span': {
        const [, device, op, start, end] = notice;
        return this.hosts.get(device)?.recordSpan({ op, thread: 'server', start, end });
      }
    }
  };

  #hostsOf(task: number): [number, DeviceHost][] {
    return [...this.hosts].filter(([device]) => this.devices[device].task === task);
  }

  #lose(task: number, failure: Failure): void {
    const { id, code, message, op } = failure;
    this.losses.set(task, failure);
    for (const [device, host] of this.#hostsOf(task)) {
      const error = host.lost(new StatusError(code, message));
      if (device === failure.device && op !== undefined)
        this.#remember(id, host.fail(op, Object.assign(error, { op })));
    }
  }

  #errorFor(failure: Failure | Pick<Failure, 'code' | 'message'>): StatusError {
    const plain = new StatusError(failure.code, failure.message);
    if (!('id' in failure) || failure.op === undefined) return plain;
    const known = this.#errors.get(failure.id);
    return (
      known ?? this.#remember(failure.id, this.hosts.get(failure.device)?.label(plain, 'execute', failure.op) ?? plain)
    );
  }

  #remember(id: number, error: StatusError): StatusError {
    if (this.#errors.size >= MAX_REMEMBERED) this.#errors.delete(this.#errors.keys().next().value!);
    this.#errors.set(id, error);
    return error;
  }

  #refuseAll(error: StatusError): void {
    for (const settler of this.#questions.values()) settler.reject(error);
    this.#questions.clear();
  }

  /** The channel serves all the devices, and outlives any one of them. */
  #sharedHost(first: DeviceHost): ChannelHost {
    const { hosts } = this;
    return {
      doorbell: first.doorbell,
      timeoutMs: THREAD_TIMEOUT_MS,
      get timing() {
        return hosts.values().next().value?.timing ?? false;
      },
      recordSpan: () => undefined,
      defer: () => first.defer(),
      watch: (poll) => {
        this.#polls.add(poll);
        this.hosts.values().next().value?.watch(poll);
      },
      lost: (reason) => {
        const [error = first.lost(reason)] = [...this.hosts.values()].map((host) => host.lost(reason));
        this.#refuseAll(error);
        return error;
      },
    };
  }
}
