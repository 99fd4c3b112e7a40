// A connection to a cluster: its tasks and queues, and the making and replacing of its contexts.
import { StatusError, statusOf } from '../../../sdk/index.js';
import { FIGURES, figuresOf, type DeviceDescription, type Notice, type Settings } from '../messages.js';
import type { DeviceAttributes } from '../schema.js';
import { grpcTransport, type GrpcTransport } from '../transport.js';
import { abortAbandoned } from './collective.js';
import { allEnded, Contexts, errorOn, findDevices, newContextId } from './contexts.js';
import { startCoordination } from './coordinate.js';
import { retryIfInterrupted } from './interruptions.js';
import { DeviceQueue } from './queue.js';
import { RequestWriter } from './request.js';
import { stash, unstash } from './stash.js';
import { OpIds } from './queue-item.js';
import { Task, type Shared } from './task.js';

export interface Listener {
  notify(notice: Notice): void;
  ring(): void;
}

/** Runs `work` on each of the task's queues. An error names the task. */
function onQueues(task: Task, work: (queue: DeviceQueue) => Promise<void>): Promise<unknown> {
  return allEnded(task.queues.map(work)).catch((error: StatusError) =>
    Promise.reject(errorOn(task.spec, error, task.timeoutMs)),
  );
}

export class Session implements Shared {
  readonly ids = new OpIds();
  readonly tasks: readonly Task[];
  readonly queues: readonly DeviceQueue[];
  readonly devices: readonly DeviceDescription[];
  readonly figures: SharedArrayBuffer;
  context = newContextId();
  listener: Listener | undefined;
  #settings: Settings;
  /** The devices of all tasks. They stay the same for as long as no task is lost. */
  #attributes: readonly DeviceAttributes[];
  #isCoordinated = false;
  /** Renewals take turns. */
  #renewal: Promise<unknown> = Promise.resolve();
  #pauses = 0;

  static async open(settings: Settings): Promise<Session> {
    const transports = settings.tasks.map(({ address }) => grpcTransport(address));
    const found = await findDevices(settings, transports);
    const session = new Session(settings, transports, found);
    const contexts = new Contexts(settings, transports, found.flat());
    await allEnded(session.tasks.map((_, k) => contexts.evict(k)));
    await allEnded(session.tasks.map((_, k) => contexts.create(k, session.context)));
    for (const task of session.tasks) task.startHeartbeat(settings.leaseMs);
    return session;
  }

  private constructor(
    settings: Settings,
    transports: readonly GrpcTransport[],
    found: readonly (readonly DeviceAttributes[])[],
  ) {
    this.#settings = settings;
    this.#attributes = found.flat();
    this.tasks = settings.tasks.map((spec, k) => new Task(this, k, spec, transports[k], settings.timeoutMs));
    this.devices = found.flatMap((devices, task) =>
      devices.map(({ name, device_type: type, physical_device_desc: model }) => ({
        name,
        type,
        model: model || type,
        task,
      })),
    );
    this.figures = new SharedArrayBuffer(this.devices.length * FIGURES.length * 8);
    this.queues = this.devices.map(
      ({ name, task }, i) => new DeviceQueue(this.tasks[task], i, name, figuresOf(this.figures, i)),
    );
    for (const queue of this.queues) queue.task.queues.push(queue);
  }

  get isPaused(): boolean {
    return this.#pauses > 0;
  }

  notify(notice: Notice): void {
    this.listener!.notify(notice);
  }

  wake(): void {
    for (const queue of this.queues) if (queue.next) queue.wake();
    this.listener!.ring();
  }

  /** A collective error is sticky: every later collective fails too, until all the contexts have been replaced. */
  renewLater(): void {
    // The queues pause now, since the renewal may have to wait for its turn. If it fails, it has reported a lost task.
    this.#pauses++;
    const resume = (): void => this.#resume();
    this.#inTurn(() => this.#paused(() => this.#renewLive())).then(resume, resume);
  }

  async coordinate(): Promise<void> {
    await this.#inTurn(async () => {
      if (this.#isCoordinated) return;
      await this.#paused(() => this.#renewLive(true));
    });
  }

  /** Nothing changes unless every task answers. */
  reconnect(settings: Settings): Promise<void> {
    return this.#inTurn(async () => {
      const transports = settings.tasks.map(({ address }) => grpcTransport(address));
      try {
        const found = await findDevices(settings, transports);
        const names = found.flat().map(({ name }) => name);
        if (names.join() !== this.devices.map(({ name }) => name).join())
          throw new StatusError(
            'FAILED_PRECONDITION',
            `its devices are now ${names.join(', ')}. Close the cluster, and connect anew.`,
          );
        await this.#paused(async () => {
          await Promise.all(this.tasks.map((task) => task.check()));
          this.#settings = settings;
          this.#attributes = found.flat();
          this.tasks.forEach((task, k) => {
            task.stopHeartbeat();
            const moved = settings.tasks[k].address !== task.spec.address;
            if (moved) task.lose({ code: 'UNAVAILABLE', message: `task ${task.spec.name} moved to another address` });
            task.transport.close();
            Object.assign(task, { spec: settings.tasks[k], transport: transports[k] });
          });
          await this.#renew(this.#isCoordinated);
        });
      } finally {
        for (const transport of transports)
          if (!this.tasks.some((task) => task.transport === transport)) transport.close();
      }
    });
  }

  async close(): Promise<void> {
    this.#pauses++;
    const close = async (task: Task): Promise<void> => {
      task.stopHeartbeat();
      await task.transport.call('CloseContext', { context_id: this.context }, task.probeMs);
    };
    // A context that cannot be closed ends with its lease, or with the next client.
    await Promise.allSettled(this.tasks.map(close));
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#renewal.then(work);
    this.#renewal = result.catch(() => undefined);
    return result;
  }

  async #paused(work: () => Promise<void>): Promise<void> {
    this.#pauses++;
    try {
      await Promise.all(this.queues.flatMap(({ work }) => work ?? []));
      await work();
    } finally {
      this.#resume();
    }
  }

  #resume(): void {
    this.#pauses--;
    for (const queue of this.queues) queue.wake();
  }

  async #renewLive(coordinate = false): Promise<void> {
    await Promise.all(this.tasks.map((task) => task.check()));
    const loss = this.tasks.find((task) => task.loss)?.loss;
    if (loss) throw new StatusError(loss.code, loss.message);
    await this.#renew(coordinate);
  }

  /** Replaces every context. The tasks that are not lost keep their tensors. */
  async #renew(coordinate: boolean): Promise<void> {
    const { tasks } = this;
    const settings = this.#settings;
    const contexts = new Contexts(
      settings,
      tasks.map(({ transport }) => transport),
      this.#attributes,
    );
    const kept = this.queues.flatMap(({ values }) => [...values]);
    for (const value of kept) value.refs++;
    let refusal: Error | undefined;
    // A task that fails here is lost, and does not take the others' tensors with it.
    const failed = new Set<Task>();
    const onEach = (work: (task: Task, k: number) => Promise<unknown>): Promise<unknown> =>
      Promise.all(
        tasks.map(async (task, k) => {
          if (failed.has(task)) return;
          await work(task, k).catch((error: StatusError) => {
            refusal ??= error;
            failed.add(task);
            const code = error.code === 'DEADLINE_EXCEEDED' ? error.code : 'UNAVAILABLE';
            task.lose({ code, message: error.message.replace(/\.$/, '') });
          });
        }),
      );
    await onEach(async (task, k) => {
      task.stopHeartbeat();
      if (task.loss) return Promise.all(task.queues.map(abortAbandoned)).then(() => contexts.evict(k));
      await onQueues(task, stash);
      await contexts.close(k, this.context);
    });
    if (coordinate && !refusal) {
      await startCoordination(contexts).then(
        () => (this.#isCoordinated = true),
        (error: Error) => (refusal = error),
      );
    }
    this.context = newContextId();
    await onEach(async (task, k) => {
      if (contexts.overdue.has(k)) throw errorOn(task.spec, contexts.overdue.get(k)!, settings.timeoutMs);
      await contexts.create(k, this.context);
      await onQueues(task, (queue) => this.#refill(queue));
      task.recover();
      task.startHeartbeat(settings.leaseMs);
    });
    for (const value of kept) value.release();
    if (refusal) throw new StatusError(statusOf(refusal).code, statusOf(refusal).message);
  }

  async #refill(queue: DeviceQueue): Promise<void> {
    queue.forgetContext();
    await unstash(queue);
    for (const registration of [...queue.functions.values()]) {
      const writer = new RequestWriter(this.context);
      writer.item(registration);
      await retryIfInterrupted(queue.task.timeoutMs, () => queue.call(writer, queue.task.timeoutMs));
    }
  }
}
