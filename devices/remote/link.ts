// The dispatching thread's end of a connection: it sends requests to the client's thread, and acts on its notices.
import { buffersToMove, DeviceProxy, type CommandOptions } from '../../kit/index.js';
import { StatusError, statusOf, type Deferred, type DeviceHost, type HostTensor } from '../../sdk/index.js';
import { Channel, threadModule, type ChannelHost } from '../worker/index.js';
import {
  Figure,
  figuresOf,
  type Command,
  type DeviceDescription,
  type Failure,
  type Notice,
  type Request,
  type Question,
  type Settings,
  type Started,
} from './messages.js';

/** For each device. Deep enough that the server never waits for the program. */
const CAPACITY = { ops: 16_384, bytes: 256 << 20 };
/** Commands never wait for a server, so this deadline passes only if the thread itself is stuck. */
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
  readonly proxy: DeviceProxy<Request>;
  readonly #channel: Channel;
  readonly #questions = new Map<number, Settler<unknown>>();
  readonly #polls = new Set<() => boolean>();
  /** The deadline that each device's task was last given. */
  #timeouts: number[] = [];
  #isAttached = false;
  #isDraining = false;

  constructor(public settings: Settings) {
    const notices = { take: this.#onNotice, areAwaited: this.#isAwaiting, ping: [[], ['ping']] satisfies Command };
    this.#channel = new Channel({ module: threadModule('#remote-thread'), name: 'connect', data: settings, notices });
    this.proxy = new DeviceProxy(this.#channel);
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
    // The context drops the polls of a device that closes, so another device takes them over.
    for (const poll of this.#polls) host.watch(poll);
  }

  close(): Promise<void> {
    const close = async (): Promise<void> => {
      this.onClose?.();
      if (!this.#channel.failure) await this.proxy.finish(['close']);
      await this.#channel.close();
      this.#rejectQuestions(new StatusError('CANCELLED', 'The connection to the cluster was closed.'));
    };
    return (this.closing ??= close());
  }

  /** Comes before any work for a device, whose deadline can change as devices are built on it. */
  updateTimeout(device: number): void {
    const timeoutMs = Math.min(this.settings.timeoutMs, this.hosts.get(device)!.timeoutMs);
    if (this.#timeouts[device] !== timeoutMs)
      this.proxy.send(['timeout', device, (this.#timeouts[device] = timeoutMs)]);
  }

  sendWork(device: number, request: Request, options?: CommandOptions): void {
    this.updateTimeout(device);
    this.proxy.send(request, options);
  }

  upload(device: number, { dtype, shape, data, mirror }: HostTensor & { readonly mirror?: true }): number {
    const id = this.proxy.newIds(1);
    const transfer = buffersToMove(data);
    const bytes = Array.isArray(data) ? 0 : data.byteLength;
    this.sendWork(
      device,
      ['upload', device, id, { dtype, shape, data }, mirror === true],
      transfer && { transfer, bytes },
    );
    return id;
  }

  ask<T>(device: number, question: Question): Deferred<T> {
    const answer = this.hosts.get(device)!.defer<T>();
    this.#sendQuestion(device, question, answer);
    this.#channel.listen();
    return answer;
  }

  /** Blocks for the answer. Undefined if the question fails. */
  askNow<T>(device: number, question: Question): T | undefined {
    let answer: { readonly value: T | undefined } | undefined;
    this.#sendQuestion<T>(device, question, {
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
    return Math.max(figures[Figure.queuedOps] / CAPACITY.ops, figures[Figure.queuedBytes] / CAPACITY.bytes);
  }

  #sendQuestion<T>(device: number, question: Question, settler: Settler<T>): void {
    const id = this.proxy.newIds(1);
    this.sendWork(device, ['ask', id, question]);
    this.#questions.set(id, settler);
  }

  readonly #isAwaiting = (): boolean => {
    this.#isDraining &&= this.devices.some((_, device) => this.#loadOf(device) > 0.5);
    return this.#isDraining || this.#questions.size > 0;
  };

  readonly #onNotice = (notice: Notice): void => {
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
    const { code, message, op } = failure;
    this.losses.set(task, failure);
    for (const [device, host] of this.#hostsOf(task)) {
      const error = host.lost(new StatusError(code, message));
      if (device === failure.device && op !== undefined)
        this.proxy.setError(failure, host.fail(op, Object.assign(error, { op })));
    }
  }

  #errorFor(failure: Failure | Pick<Failure, 'code' | 'message'>): StatusError {
    if (!('id' in failure) || failure.op === undefined) return new StatusError(failure.code, failure.message);
    return this.proxy.errorFor(failure, this.hosts.get(failure.device), 'execute');
  }

  #rejectQuestions(error: StatusError): void {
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
        this.#rejectQuestions(error);
        return error;
      },
    };
  }
}
