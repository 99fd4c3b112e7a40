// `connectCluster`: registers the devices of TensorFlow servers in a context.
import { randomUUID } from 'node:crypto';
import { LruCache } from '../../kit/index.js';
import {
  checkOptions,
  checkValue,
  invalid,
  option,
  StatusError,
  statusOf,
  type Context,
  type DeviceHandle,
  type Operand,
  type Support,
  type Tensor,
} from '../../sdk/index.js';
import { CallsByName, type ExecuteOptions } from './by-name.js';
import { CoordinationClient, NAMESPACE, type Coordination } from './coordination.js';
import { remoteDevice, type Connection } from './device.js';
import { Link } from './link.js';
import type { Question, Settings } from './messages.js';
import { DEFAULT_TIMEOUT_MS, tasksOf, type ClusterSpec, type TaskSpec } from './spec.js';

const MAX_SUPPORT_ANSWERS = 4096;

export interface ClusterOptions {
  /** The deadline of each call. A task that misses it is lost. Default: a minute, or the context's if that is shorter. */
  readonly timeoutMs?: number;
  /** How long the servers keep the tensors of a client that has gone silent. Default: ten minutes. */
  readonly leaseMs?: number;
  /** How long to keep trying a server that is not up yet. Default: 0. */
  readonly waitMs?: number;
  /** Has the servers compile traced functions with XLA. */
  readonly xla?: boolean;
}

export interface TaskInfo {
  /** Such as `/job:worker/replica:0/task:1`. */
  readonly name: string;
  readonly address: string;
  readonly state: 'ready' | 'lost';
}

export interface Cluster extends AsyncDisposable {
  /** Every device of every task, in order. */
  readonly devices: readonly DeviceHandle[];
  readonly tasks: readonly TaskInfo[];
  /** Runs an op that the servers have and the context has no record of. It is placed like any other. */
  execute(op: string, inputs: readonly Operand[], options: ExecuteOptions): Promise<Tensor[]>;
  /** Starts the coordination service on the first task. Default `namespace`: one that no other run has. */
  coordinate(options?: { readonly namespace?: string }): Promise<Coordination>;
  /**
   * Brings lost tasks back, under the same devices. The others keep their tensors.
   * @param spec The same jobs and tasks at other addresses.
   */
  reconnect(spec?: ClusterSpec, options?: ClusterOptions): Promise<void>;
  /** Unregisters the devices. Closing the context does that too. */
  close(): Promise<void>;
}

const OPTIONS = {
  timeoutMs: option.duration,
  leaseMs: option.rule('at least 1000 milliseconds', (ms) => typeof ms === 'number' && ms >= 1000),
  waitMs: option.rule('a number of milliseconds', (ms) => typeof ms === 'number' && ms >= 0),
  xla: option.boolean,
};
const CONTEXT = option.rule('the context', (ctx) => typeof (ctx as Partial<Context> | null)?.register === 'function');
const DEFAULTS = { timeoutMs: DEFAULT_TIMEOUT_MS, leaseMs: 600_000, waitMs: 0 };

/** Each context's connections, by the names of their tasks. */
const connections = new WeakMap<Context, Map<string, Promise<RemoteCluster>>>();

const namesOf = (tasks: readonly TaskSpec[]): string =>
  tasks
    .map(({ name }) => name)
    .sort()
    .join(', ');

function settingsOf(tasks: readonly TaskSpec[], options: ClusterOptions = {}, base = DEFAULTS): Settings {
  const { timeoutMs = base.timeoutMs, leaseMs = base.leaseMs, waitMs = base.waitMs } = options;
  return { tasks, timeoutMs, leaseMs, waitMs };
}

function labelled(where: string, cause: unknown): StatusError {
  const { code, message } = statusOf(cause);
  return new StatusError(code, message.startsWith(where) ? message : `${where}: ${message}`);
}

class RemoteCluster implements Cluster {
  readonly devices: DeviceHandle[] = [];
  readonly #ctx: Context;
  readonly #connection: Connection;
  readonly #coordinations = new Map<string, CoordinationClient>();
  readonly #namespace = randomUUID();

  static async open(
    ctx: Context,
    tasks: readonly TaskSpec[],
    options: ClusterOptions | undefined,
  ): Promise<RemoteCluster> {
    // Connecting evicts other clients, so check first for a closed context and for names in use.
    ctx.detached(() => undefined);
    const taken = ctx.listDevices().find(({ name }) => tasks.some((task) => name.startsWith(`${task.name}/`)));
    if (taken) {
      const message = `${taken.name} is registered already. Close the cluster that it belongs to, or unregister it.`;
      throw new StatusError('ALREADY_EXISTS', message);
    }
    const link = new Link(settingsOf(tasks, options));
    await link.open();
    const cluster = new RemoteCluster(ctx, link, options?.xla ?? false);
    try {
      await cluster.#register();
    } catch (error) {
      await cluster.close().catch(() => link.close());
      throw error;
    }
    return cluster;
  }

  private constructor(ctx: Context, link: Link, xla: boolean) {
    this.#ctx = ctx;
    const kernels = new LruCache<string, Support>(MAX_SUPPORT_ANSWERS);
    this.#connection = { link, xla, byName: new CallsByName(), family: Symbol('cluster'), kernels, calls: [] };
    link.onClose = () => this.#coordinations.forEach((coordination) => coordination.close());
  }

  get isClosed(): boolean {
    return this.#connection.link.closing !== undefined;
  }

  get tasks(): TaskInfo[] {
    const { settings, losses } = this.#connection.link;
    return settings.tasks.map(({ name, address }, k) => ({ name, address, state: losses.has(k) ? 'lost' : 'ready' }));
  }

  async execute(op: string, inputs: readonly Operand[], options: ExecuteOptions): Promise<Tensor[]> {
    this.#checkOpen('execute');
    return this.#connection.byName.execute(this.#ctx, op, inputs, options);
  }

  async coordinate(options?: { readonly namespace?: string }): Promise<Coordination> {
    checkOptions('coordinate', options, { namespace: NAMESPACE });
    await this.#ask('coordinate', ['coordinate']);
    const { namespace = this.#namespace } = options ?? {};
    const { tasks, timeoutMs } = this.#connection.link.settings;
    const client = this.#coordinations.get(namespace) ?? new CoordinationClient(namespace, tasks, timeoutMs);
    this.#coordinations.set(namespace, client);
    client.follow(tasks, timeoutMs);
    return client;
  }

  async reconnect(spec?: ClusterSpec, options?: ClusterOptions): Promise<void> {
    checkOptions('reconnect', options, OPTIONS);
    const { link, kernels } = this.#connection;
    const given = spec === undefined ? link.settings.tasks : tasksOf('reconnect', spec);
    if (namesOf(given) !== namesOf(link.settings.tasks))
      throw invalid(
        `reconnect: the cluster had the tasks ${namesOf(link.settings.tasks)}. To change them, close it and connect anew.`,
      );
    // The jobs may come in another order.
    const tasks = link.settings.tasks.map(({ name }) => given.find((task) => task.name === name)!);
    const settings = settingsOf(tasks, options, link.settings);
    await this.#ask('reconnect', ['reconnect', settings]);
    link.settings = settings;
    this.#connection.xla = options?.xla ?? this.#connection.xla;
    kernels.clear();
    for (const coordination of this.#coordinations.values()) coordination.follow(tasks, settings.timeoutMs);
    await this.#register();
  }

  async close(): Promise<void> {
    const { link } = this.#connection;
    if (link.hosts.size > 0) await this.#ctx.unregister([...link.hosts.values()].map(({ name }) => name));
    await link.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Registers the devices that are not registered: all at first, and later any that the program has unregistered. */
  async #register(): Promise<void> {
    const { link } = this.#connection;
    for (const device of link.devices.keys())
      if (!link.hosts.has(device))
        this.devices[device] = await this.#ctx.register(remoteDevice(this.#connection, device));
  }

  #checkOpen(method: string): void {
    if (this.isClosed)
      throw new StatusError('FAILED_PRECONDITION', `${method}: the cluster was closed. Call connectCluster again.`);
  }

  async #ask(method: string, question: Question): Promise<void> {
    this.#checkOpen(method);
    const { link } = this.#connection;
    try {
      await link.ask(link.hosts.keys().next().value!, question);
    } catch (error) {
      throw labelled(method, error);
    }
  }
}

/**
 * Registers every device of every task, and evicts any other client of those servers. If the context is connected to
 * these tasks already, it reconnects.
 */
export async function connectCluster(ctx: Context, spec: ClusterSpec, options?: ClusterOptions): Promise<Cluster> {
  const where = 'connectCluster';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  const tasks = tasksOf(where, spec);
  checkOptions(where, options, OPTIONS);
  const known = connections.get(ctx) ?? new Map<string, Promise<RemoteCluster>>();
  const connect = async (earlier?: RemoteCluster): Promise<RemoteCluster> => {
    if (!earlier || earlier.isClosed) return RemoteCluster.open(ctx, tasks, options);
    await earlier.reconnect(spec, options);
    return earlier;
  };
  const last = known.get(namesOf(tasks));
  const next = last ? last.then(connect, () => connect()) : connect();
  // A reconnection that fails leaves the connection as it was.
  const current = next.catch((error: Error) => last ?? Promise.reject(error));
  current.catch(() => undefined);
  connections.set(ctx, known.set(namesOf(tasks), current));
  return next.catch((error: unknown) => Promise.reject(labelled(where, error)));
}
