// One server: its connection, its lease, and deciding that it is lost.
import type * as wire from '../../../formats/tensorflow/index.js';
import type { StatusCode, StatusError } from '../../../sdk/index.js';
import type { Failure, Notice } from '../messages.js';
import { describeTask, timerMs, type TaskSpec } from '../spec.js';
import { grpcTransport, Interrupted, Overdue, type GrpcTransport } from '../transport.js';
import { retryIfInterrupted } from './interruptions.js';
import type { DeviceQueue } from './queue.js';
import type { OpIds } from './queue-item.js';

/** What the tasks of one connection share. */
export interface Shared {
  readonly ids: OpIds;
  /** The first is the leader. */
  readonly tasks: readonly Task[];
  /** The id of their contexts. */
  readonly context: wire.Int64;
  /** No call may start, since the contexts are being replaced. */
  readonly isPaused: boolean;
  notify(notice: Notice): void;
  /** Has each queue look at its next item again. */
  wake(): void;
  /** Replaces the contexts, which keeps the tensors. The queues go on when that has ended, either way. */
  renewLater(): void;
}

/** The codes with which a call ends when its task, or its context there, is gone. An op may fail with them too. */
const LOSS_CODES: readonly StatusCode[] = [
  'UNAVAILABLE',
  'ABORTED',
  'CANCELLED',
  'DEADLINE_EXCEEDED',
  'INTERNAL',
  'UNKNOWN',
];
/** How long a task has to answer a probe, after a call on it has timed out. */
const PROBE_MS = 2000;
const MAX_HEARTBEAT_MS = 5000;

let failures = 0;

export function newFailure(fields: Omit<Failure, 'id'>): Failure {
  return { ...fields, id: ++failures };
}

export function mayMeanLoss({ code }: StatusError): boolean {
  return LOSS_CODES.includes(code);
}

/** Why a task is taken for lost, after a call on it ended with `error`. */
export function diagnose(
  spec: TaskSpec,
  { code, message }: StatusError,
  ms: number,
): Pick<Failure, 'code' | 'message'> {
  const task = describeTask(spec);
  if (code === 'DEADLINE_EXCEEDED') return { code, message: `${task} did not answer within ${ms} ms` };
  const detail = message.split('\n')[0].replace(/\.? *$/, '');
  return {
    code: 'UNAVAILABLE',
    message: /context_id/.test(message)
      ? `${task} no longer knows this client: it was restarted, another client connected, or the lease ran out`
      : `${task} cannot be reached (${detail})`,
  };
}

/** After `error`, probes each of `tasks` and loses those that are gone. After a missed deadline the probes are short. */
export function checkAll(tasks: readonly Task[], { code }: StatusError): Promise<unknown> {
  return Promise.all(tasks.map((task) => task.check(code === 'DEADLINE_EXCEEDED' ? task.probeMs : task.timeoutMs)));
}

export class Task {
  readonly queues: DeviceQueue[] = [];
  /** What its tensors fail with, while it is lost. */
  loss: Failure | undefined;
  /** Called when it is lost. */
  readonly lossListeners = new Set<() => void>();
  #heartbeat: NodeJS.Timeout | undefined;

  constructor(
    readonly shared: Shared,
    readonly position: number,
    public spec: TaskSpec,
    public transport: GrpcTransport,
    public timeoutMs: number,
  ) {}

  get probeMs(): number {
    return Math.min(this.timeoutMs, PROBE_MS);
  }

  /** Keeps the lease, and notices a death while there is no work. */
  startHeartbeat(leaseMs: number): void {
    this.stopHeartbeat();
    let isOut = false;
    const beat = (): void => {
      if (isOut) return;
      isOut = true;
      void this.#beat(Math.min(leaseMs, this.timeoutMs) / 4).then(() => (isOut = false));
    };
    this.#heartbeat = setInterval(beat, timerMs(Math.min(MAX_HEARTBEAT_MS, leaseMs / 4, this.timeoutMs / 2)));
  }

  stopHeartbeat(): void {
    clearInterval(this.#heartbeat);
    this.#heartbeat = undefined;
  }

  /** Loses the task unless it answers, and still has its context. A broken connection is given time to mend. */
  async check(ms = this.timeoutMs): Promise<void> {
    const heartbeat = this.#heartbeat;
    if (!heartbeat) return;
    try {
      await retryIfInterrupted(this.timeoutMs, () => this.#ping(this.transport, ms));
    } catch (error) {
      if (this.#heartbeat === heartbeat) this.lose(diagnose(this.spec, error as StatusError, ms));
    }
  }

  #ping(transport: GrpcTransport, ms: number): Promise<unknown> {
    return transport.call('KeepAlive', { context_id: this.shared.context }, ms);
  }

  /** One failed heartbeat does not lose the task: it is checked again. */
  async #beat(ms: number): Promise<void> {
    const heartbeat = this.#heartbeat;
    try {
      await this.#ping(this.transport, ms);
    } catch (error) {
      if (this.#heartbeat !== heartbeat) return;
      await (error instanceof Overdue ? this.#redial(this.timeoutMs - ms) : this.check());
    }
  }

  /** A connection can go silent, as when a firewall forgets it. If only a new one answers, that takes its place. */
  async #redial(ms: number): Promise<void> {
    const { transport: old, timeoutMs } = this;
    const heartbeat = this.#heartbeat;
    const fresh = grpcTransport(this.spec.address);
    try {
      await retryIfInterrupted(timeoutMs, () => this.#ping(fresh, ms));
      const isSilent = await this.#ping(old, this.probeMs).then(
        () => false,
        (error) => error instanceof Overdue,
      );
      if (!isSilent || this.#heartbeat !== heartbeat) return;
      this.transport = fresh;
      old.close(new Interrupted('the connection went silent'));
    } catch (error) {
      if (this.#heartbeat === heartbeat) this.lose(diagnose(this.spec, error as StatusError, timeoutMs));
    } finally {
      if (this.transport !== fresh) fresh.close();
    }
  }

  lose({ code, message }: Pick<Failure, 'code' | 'message'>): void {
    if (this.loss) return;
    this.stopHeartbeat();
    const busy = this.queues.find((queue) => queue.firstOp !== undefined);
    const { position: device, firstOp: op } = busy ?? this.queues[0];
    const during = op === undefined ? '' : `, with ${op} the first op that had not ended`;
    const remedy =
      code === 'DEADLINE_EXCEEDED' ? 'If its ops take that long, raise timeoutMs. Once it answers' : 'Once it is up';
    const text = `${message}${during}. Its tensors were lost. ${remedy}, call reconnect() on the cluster.`;
    const failure = newFailure({ code, message: text, device, op });
    this.loss = failure;
    this.shared.notify(['lost', this.position, failure]);
    this.transport.close();
    for (const queue of this.queues) queue.lose(failure);
    for (const listener of this.lossListeners) listener();
    this.shared.wake();
  }

  /** It has a context again. Its old tensors stay lost, and their failure is reworded to say that. */
  recover(): void {
    if (!this.loss) return;
    const message =
      `the tensor was lost with ${describeTask(this.spec)}, or depends on one that was. The task has been ` +
      'reconnected since: compute the tensor again, or restore it from a checkpoint.';
    Object.assign(this.loss, newFailure({ code: 'UNAVAILABLE', message, device: this.loss.device, op: undefined }));
    this.loss = undefined;
    this.shared.notify(['recovered', this.position]);
  }
}
