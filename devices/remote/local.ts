// A cluster of TensorFlow servers on this machine, which end with the process that started them.
import { spawn, type ChildProcessWithoutNullStreams } from 'node:child_process';
import { once } from 'node:events';
import { createServer, type AddressInfo, type Socket } from 'node:net';
import { fileURLToPath } from 'node:url';
import { setDeadline } from '../../kit/index.js';
import { checkOptions, checkValue, option, StatusError } from '../../sdk/index.js';
import { threadModule } from '../worker/index.js';

export interface LocalClusterOptions {
  /** A Python that has TensorFlow. Default: `TENSORYARD_TF_PYTHON`, else `python3`. */
  readonly python?: string;
  /** Servers in the job `worker`. Default: 2. */
  readonly tasks?: number;
  /** How long the servers may take to start. Default: two minutes. */
  readonly timeoutMs?: number;
}

export interface LocalCluster extends AsyncDisposable {
  /** For `connectCluster`. */
  readonly spec: { readonly worker: readonly string[] };
  /** The process id of each task. */
  readonly pids: readonly number[];
  /** Kills a task's server, if it still runs, and starts another at its address. */
  restart(task: number): Promise<void>;
  stop(): Promise<void>;
}

const OPTIONS = {
  python: option.rule('the path or name of a Python', (path) => typeof path === 'string' && /^[^\0]+$/.test(path)),
  tasks: option.integer(1, 64),
  timeoutMs: option.duration,
};
const LOG_TAIL = 4000;
/** Another program may take a port between our choosing it and the server's opening it. */
const ATTEMPTS = 3;

/** The path of the Python program that starts one server. */
export function serverScript(): string {
  return fileURLToPath(threadModule('#server-script'));
}

class Server {
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #ended: Promise<string>;
  readonly #python: string;
  #log = '';

  constructor(python: string, worker: readonly string[], task: number) {
    const args = [serverScript(), JSON.stringify({ worker }), 'worker', String(task), '--exit-with-stdin'];
    const env = { TF_CPP_MIN_LOG_LEVEL: '2', ...process.env, no_grpc_proxy: '127.0.0.1' };
    const child = (this.#child = spawn(python, args, { env }));
    this.#python = python;
    child.stderr.on('data', (text: Buffer) => (this.#log = (this.#log + text.toString()).slice(-LOG_TAIL)));
    child.stdout.resume();
    this.#ended = new Promise((resolve) => {
      child.on('error', ({ message }) => resolve(`cannot be run (${message})`));
      child.on('close', (code, signal) => resolve(`ended with ${signal ?? `code ${code}`}`));
    });
  }

  get pid(): number {
    return this.#child.pid!;
  }

  async started(timeoutMs: number): Promise<void> {
    const child = this.#child;
    let stopTiming!: () => void;
    const failure = await new Promise<StatusError | undefined>((resolve) => {
      const late = `${this.#python} started no server in ${timeoutMs} ms. Raise timeoutMs if it is only slow.`;
      stopTiming = setDeadline(timeoutMs, () => resolve(new StatusError('DEADLINE_EXCEEDED', late)));
      child.stdout.on('data', (text: Buffer) => text.includes('Serving /job:') && resolve(undefined));
      void this.#ended.then((how) => resolve(this.#failure(how)));
    });
    stopTiming();
    if (failure) throw failure;
    for (const handle of [child, child.stdin, child.stdout, child.stderr]) (handle as Socket).unref();
  }

  kill(): void {
    this.#child.kill('SIGKILL');
  }

  async stop(): Promise<void> {
    const child = this.#child;
    child.ref();
    this.kill();
    // A wrapper script's own child outlives the kill, and ends with its input.
    for (const stream of [child.stdin, child.stdout, child.stderr]) stream.destroy();
    await this.#ended;
  }

  #failure(how: string): StatusError {
    const python = this.#python;
    if (this.#log.includes('Could not start gRPC server'))
      return new StatusError('UNAVAILABLE', 'A TensorFlow server could not open its port: another program has it.');
    const what = this.#log.includes("No module named 'tensorflow'")
      ? 'has no TensorFlow'
      : [how, ...this.#log.trim().split('\n').slice(-1)].filter(Boolean).join(': ');
    return new StatusError(
      'FAILED_PRECONDITION',
      `${python} ${what}. Name a Python that has TensorFlow 2.19 (pip install tensorflow==2.19.1), ` +
        'by the python option or TENSORYARD_TF_PYTHON.',
    );
  }
}

async function freeAddresses(count: number): Promise<string[]> {
  const listeners = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'));
  await Promise.all(listeners.map((listener) => once(listener, 'listening')));
  const addresses = listeners.map((listener) => `127.0.0.1:${(listener.address() as AddressInfo).port}`);
  await Promise.all(listeners.map((listener) => once(listener.close(), 'close')));
  return addresses;
}

/** Starts servers on free ports. Like all stock servers they listen on every interface, without authentication. */
export async function startLocalCluster(options?: LocalClusterOptions): Promise<LocalCluster> {
  checkOptions('startLocalCluster', options, OPTIONS);
  const { python = process.env.TENSORYARD_TF_PYTHON || 'python3', tasks = 2, timeoutMs = 120_000 } = options ?? {};
  for (let attempt = 1; ; attempt++) {
    try {
      return await startAt(await freeAddresses(tasks), python, timeoutMs);
    } catch (error) {
      if ((error as StatusError).code !== 'UNAVAILABLE' || attempt === ATTEMPTS) throw error;
    }
  }
}

async function startAt(worker: readonly string[], python: string, timeoutMs: number): Promise<LocalCluster> {
  const servers = worker.map((_, task) => new Server(python, worker, task));
  let stopped = false;
  // The end of its input is enough for a running server, but a suspended one reads nothing.
  const killAll = (): void => servers.forEach((server) => server.kill());
  process.on('exit', killAll);
  const stop = async (): Promise<void> => {
    stopped = true;
    process.off('exit', killAll);
    await Promise.all(servers.map((server) => server.stop()));
  };
  try {
    await Promise.all(servers.map((server) => server.started(timeoutMs)));
  } catch (error) {
    await stop();
    throw error;
  }
  return {
    spec: Object.freeze({ worker: Object.freeze([...worker]) }),
    get pids() {
      return servers.map(({ pid }) => pid);
    },
    async restart(task) {
      checkValue('restart', 'the task', task, option.integer(0, worker.length - 1));
      const old = servers[task];
      await old.stop();
      if (stopped) throw new StatusError('FAILED_PRECONDITION', 'restart: the cluster was stopped. Start another.');
      if (servers[task] === old) servers[task] = new Server(python, worker, task);
      await servers[task].started(timeoutMs);
    },
    stop,
    [Symbol.asyncDispose]: stop,
  };
}
