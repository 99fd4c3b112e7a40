// TensorFlow's coordination service: a key-value store, barriers and the states of tasks. Only the leader answers.
import { checkOptions, checkValue, invalid, option, show, StatusError } from '../../sdk/index.js';
import { encodeTask, isServiceDisabled, notStarted, readRoster, STATES } from './roster.js';
import type { Method, Responses } from './schema.js';
import { DEFAULT_TIMEOUT_MS, describeTask, tasksOf, timerMs, type ClusterSpec, type TaskSpec } from './spec.js';
import { grpcTransport, type GrpcTransport } from './transport.js';

export interface CoordinationOptions {
  /** A prefix for keys and barriers, which outlive a client. It keeps one run's apart from another's. */
  readonly namespace: string;
  /** The deadline of a call that is given none. Default: a minute. */
  readonly timeoutMs?: number;
}

export interface CallOptions {
  readonly timeoutMs?: number;
  readonly signal?: AbortSignal;
}

export interface BarrierOptions extends CallOptions {
  /** The task that this call arrives as, such as `/job:worker/task:1`. */
  readonly as: string;
  /** The tasks that must arrive. Default: all. */
  readonly tasks?: readonly string[];
}

export interface TaskState {
  /** Such as `/job:worker/replica:0/task:1`. */
  readonly task: string;
  /** A task whose heartbeats have stopped is in `error`. */
  readonly state: 'connected' | 'disconnected' | 'error';
  readonly error?: string;
}

/** A key is a path such as `run/step`, and a value is text. */
export interface Coordination {
  /** For `connectCoordination` in another process. */
  readonly namespace: string;
  /** A key that has a value already is ALREADY_EXISTS, unless `overwrite` is set. */
  set(key: string, value: string, options?: CallOptions & { readonly overwrite?: boolean }): Promise<void>;
  /** Waits until the key has a value, or fails with DEADLINE_EXCEEDED. */
  get(key: string, options?: CallOptions): Promise<string>;
  tryGet(key: string, options?: CallOptions): Promise<string | undefined>;
  /** Every key below `directory`, with its value. */
  list(directory: string, options?: CallOptions): Promise<Map<string, string>>;
  /** Deletes the key and all below it. */
  delete(key: string, options?: CallOptions): Promise<void>;
  /** Waits until all the tasks have arrived. An id can be used again. */
  barrier(id: string, options: BarrierOptions): Promise<void>;
  /** Default: of all the tasks. */
  taskStates(tasks?: readonly string[], options?: CallOptions): Promise<TaskState[]>;
  /** Cancels the calls that are waiting. */
  close(): void;
}

const CALL = { timeoutMs: option.duration, signal: option.signal };
const isText = (value: unknown): value is string => typeof value === 'string' && !/\p{Surrogate}/u.test(value);
const TEXT = option.rule('a string of whole characters', isText);
// The server drops empty segments, which would make two keys one.
const PATH = option.rule(
  "a path with no empty part, such as 'run/step'",
  (key) => isText(key) && !key.split('/').includes(''),
);
export const NAMESPACE = option.rule('a name without a slash', (name) => isText(name) && /^[^/]+$/.test(name));
/** Extra time after a barrier's deadline, so that the leader can report which tasks did not arrive. */
const GRACE_MS = 2000;

export class CoordinationClient implements Coordination {
  readonly #prefix: string;
  /** How often each task has been through each barrier. */
  readonly #rounds = new Map<string, number>();
  #tasks!: readonly TaskSpec[];
  #timeoutMs!: number;
  #leader: GrpcTransport | undefined;

  constructor(
    readonly namespace: string,
    tasks: readonly TaskSpec[],
    timeoutMs: number,
  ) {
    this.#prefix = `tensoryard/${namespace}/`;
    this.follow(tasks, timeoutMs);
  }

  /** Takes the tasks' addresses after a reconnection, since the leader may have moved. */
  follow(tasks: readonly TaskSpec[], timeoutMs: number): void {
    this.#timeoutMs = timeoutMs;
    if (tasks[0].address !== this.#tasks?.[0].address || !this.#leader) {
      this.close();
      this.#leader = grpcTransport(tasks[0].address);
    }
    this.#tasks = tasks;
  }

  async set(key: string, value: string, options?: CallOptions & { readonly overwrite?: boolean }): Promise<void> {
    const full = this.#key('set', key, options, { overwrite: option.boolean });
    checkValue('set', 'the value', value, TEXT);
    const request = { kv: { key: full, value: Buffer.from(value) }, allow_overwrite: options?.overwrite };
    await this.#call(`set ${show(key)}`, 'InsertKeyValue', request, options).catch((error: StatusError) => {
      if (error.code !== 'ALREADY_EXISTS') throw error;
      throw new StatusError(error.code, `set: ${show(key)} has a value already. Delete it, or pass overwrite: true.`);
    });
  }

  async get(key: string, options?: CallOptions): Promise<string> {
    const request = { key: this.#key('get', key, options) };
    return textOf((await this.#call(`get ${show(key)}`, 'GetKeyValue', request, options)).kv.value);
  }

  async tryGet(key: string, options?: CallOptions): Promise<string | undefined> {
    const request = { key: this.#key('tryGet', key, options) };
    try {
      return textOf((await this.#call(`tryGet ${show(key)}`, 'TryGetKeyValue', request, options)).kv.value);
    } catch (error) {
      if ((error as StatusError).code === 'NOT_FOUND') return undefined;
      throw error;
    }
  }

  async list(directory: string, options?: CallOptions): Promise<Map<string, string>> {
    const request = { key: this.#key('list', directory, options) };
    const { kv } = await this.#call(`list ${show(directory)}`, 'GetKeyValueDir', request, options);
    return new Map(kv.map(({ key, value }) => [key.slice(this.#prefix.length), textOf(value)]));
  }

  async delete(key: string, options?: CallOptions): Promise<void> {
    await this.#call(`delete ${show(key)}`, 'DeleteKeyValue', { key: this.#key('delete', key, options) }, options);
  }

  async barrier(id: string, options: BarrierOptions): Promise<void> {
    const rules = { as: option.required(option.string), tasks: option.listOf(option.string) };
    const full = this.#key('barrier', id, options, rules);
    const [source] = this.#find('barrier', [options.as]);
    const tasks = [...new Set(this.#find('barrier', options.tasks))];
    if (!tasks.includes(source))
      throw invalid(`barrier: ${source.name} is not among its tasks. Add it, or arrive as another.`);
    const timeoutMs = timerMs(options.timeoutMs ?? this.#timeoutMs);
    // A barrier that has been passed stays open, so each round has an id of its own.
    const round = this.#rounds.get(`${source.name} ${id}`) ?? 0;
    this.#rounds.set(`${source.name} ${id}`, round + 1);
    const request = {
      barrier_id: `${full}#${round}`,
      barrier_timeout_in_ms: timeoutMs,
      tasks: tasks.map(encodeTask),
      source_task: encodeTask(source),
    };
    await this.checkRoster(`barrier ${show(id)}`, options);
    await this.#call(`barrier ${show(id)}`, 'Barrier', request, { ...options, timeoutMs: timeoutMs + GRACE_MS });
  }

  async taskStates(names?: readonly string[], options?: CallOptions): Promise<TaskState[]> {
    if (names !== undefined) checkValue('taskStates', 'the tasks', names, option.listOf(option.string));
    checkOptions('taskStates', options, CALL);
    const tasks = this.#find('taskStates', names);
    await this.checkRoster('taskStates', options);
    const { task_state } = await this.#call(
      'taskStates',
      'GetTaskState',
      { source_task: tasks.map(encodeTask) },
      options,
    );
    return task_state.map(({ state, error_message }, k) => ({
      task: tasks[k].name,
      state: STATES[state],
      ...(STATES[state] === 'error' && { error: error_message.split('\n')[0] }),
    }));
  }

  close(): void {
    this.#leader?.close();
    this.#leader = undefined;
  }

  /** Asked each time, since the leader may have been restarted for another cluster. */
  checkRoster(what: string, options?: CallOptions): Promise<void> {
    return this.#onLeader(what, options, (leader, timeoutMs) =>
      readRoster(leader, this.#tasks, timeoutMs, options?.signal),
    );
  }

  #key(method: string, key: string, options: unknown, rules = {}): string {
    checkValue(method, method === 'barrier' ? 'the id' : 'the key', key, PATH);
    checkOptions(method, options, { ...CALL, ...rules });
    return this.#prefix + key;
  }

  #find(method: string, names: readonly string[] | undefined): readonly TaskSpec[] {
    const find = (name: string): TaskSpec => {
      const task = this.#tasks.find((each) => name === each.name || name === each.name.replace('/replica:0', ''));
      if (task) return task;
      throw invalid(
        `${method}: there is no task ${show(name)}. The tasks are ${this.#tasks.map((each) => each.name).join(', ')}.`,
      );
    };
    return names?.map(find) ?? this.#tasks;
  }

  #call<M extends Method>(what: string, method: M, request: object, options?: CallOptions): Promise<Responses[M]> {
    return this.#onLeader(what, options, (leader, timeoutMs) =>
      leader.call(method, request, timeoutMs, options?.signal),
    );
  }

  async #onLeader<T>(
    what: string,
    options: CallOptions | undefined,
    call: (leader: GrpcTransport, timeoutMs: number) => Promise<T>,
  ): Promise<T> {
    const [leader] = this.#tasks;
    const timeoutMs = options?.timeoutMs ?? this.#timeoutMs;
    if (!this.#leader)
      throw new StatusError('FAILED_PRECONDITION', `${what}: the connection was closed. Connect again.`);
    try {
      return await call(this.#leader, timeoutMs);
    } catch (thrown) {
      const { code, message } = isServiceDisabled(thrown as StatusError) ? notStarted(leader) : (thrown as StatusError);
      if (code === 'FAILED_PRECONDITION') throw new StatusError(code, `${what}: ${message}`);
      throw new StatusError(code, `${what} failed on ${describeTask(leader)}: ${message.trim()}`);
    }
  }
}

function textOf(bytes: Uint8Array): string {
  return Buffer.from(bytes).toString();
}

/** Joins the service that the cluster's client has started with `coordinate()`. It evicts nobody, and runs no ops. */
export async function connectCoordination(spec: ClusterSpec, options: CoordinationOptions): Promise<Coordination> {
  const where = 'connectCoordination';
  const tasks = tasksOf(where, spec);
  checkOptions(where, options, { namespace: option.required(NAMESPACE), timeoutMs: option.duration });
  const client = new CoordinationClient(options.namespace, tasks, options.timeoutMs ?? DEFAULT_TIMEOUT_MS);
  await client.checkRoster(where).catch((error: unknown) => {
    client.close();
    throw error;
  });
  return client;
}
