// The contexts that hold this client's tensors on the servers. Two must never overlap on one server: when the older
// ends, the next collective in the newer crashes it.
import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import * as wire from '../../../formats/tensorflow/index.js';
import { awakeClock } from '../../../kit/index.js';
import { invalid, StatusError } from '../../../sdk/index.js';
import type { Settings } from '../messages.js';
import type { DeviceAttributes } from '../schema.js';
import { describeTask, jobsOf, type TaskSpec } from '../spec.js';
import { Interrupted, Overdue, type GrpcTransport } from '../transport.js';
import { MAX_TRIES, retryIfInterrupted, RETRY_MS } from './interruptions.js';
import { diagnose, mayMeanLoss } from './task.js';

/** How many times to look for a context whose making was interrupted, before it is asked for again. */
const LOOKS = 20;

/** Clear of the small ids, and never negative to a server that reads it as signed. */
export function newContextId(): wire.Int64 {
  return wire.toInt64((randomBytes(8).readBigUInt64LE() >> 2n) | (1n << 62n));
}

/** An error of a call on `task` that names it. */
export function errorOn(task: TaskSpec, error: StatusError, ms: number): StatusError {
  if (!mayMeanLoss(error))
    return new StatusError(error.code, `${describeTask(task)} refused: ${error.message.split('\n')[0]}`);
  const { code, message } = diagnose(task, error, ms);
  return new StatusError(code, `${message}.`);
}

/** All the results; or, once all have ended, the first failure. */
export async function allEnded<T>(promises: readonly Promise<T>[]): Promise<T[]> {
  await Promise.allSettled(promises);
  return Promise.all(promises);
}

/** Each task's devices. It changes nothing on the servers. */
export function findDevices(
  settings: Settings,
  transports: readonly GrpcTransport[],
): Promise<(readonly DeviceAttributes[])[]> {
  const { tasks, timeoutMs, waitMs } = settings;
  const end = awakeClock() + waitMs;
  const find = async (task: TaskSpec, k: number): Promise<readonly DeviceAttributes[]> => {
    for (;;) {
      let devices;
      try {
        devices = (await transports[k].call('GetStatus', {}, timeoutMs)).device_attributes;
      } catch (thrown) {
        const { code, message } = errorOn(task, thrown as StatusError, timeoutMs);
        if (code === 'UNAVAILABLE' && awakeClock() < end) {
          await sleep(RETRY_MS);
          continue;
        }
        throw new StatusError(
          code,
          `${message} Start a TensorFlow server there; waitMs waits for one that is starting.`,
        );
      }
      if (devices.length > 0 && devices.every(({ name }) => name.startsWith(`${task.name}/`))) return devices;
      const found = devices[0]?.name.replace(/\/device:.*/, '') ?? 'no task';
      throw invalid(
        `${task.address} is listed as ${task.name}, but its server was started as ${found}. List the jobs and tasks as the servers have them.`,
      );
    }
  };
  return Promise.all(tasks.map(find));
}

export class Contexts {
  /** By task, a call that went unanswered. It may yet leave a context there. */
  readonly overdue = new Map<number, StatusError>();

  constructor(
    readonly settings: Settings,
    readonly transports: readonly GrpcTransport[],
    readonly devices: readonly DeviceAttributes[],
  ) {}

  /** Variables with a name outlive it, which is how tensors pass to the next. */
  async create(k: number, id: wire.Int64): Promise<void> {
    await this.#create(k, id, { collective_group_leader: this.settings.tasks[0].name }, false);
  }

  /** Ends every context on the task, whoever made it. Asking for that along with the real context is not enough. */
  evict(k: number): Promise<void> {
    return this.createAndClose(k, {}, true);
  }

  /** Makes a context only for its side effects on the server, and closes it. */
  async createAndClose(k: number, experimental: object, clear = false): Promise<void> {
    const id = newContextId();
    await this.#create(k, id, experimental, clear);
    await this.close(k, id);
  }

  close(k: number, id: wire.Int64): Promise<void> {
    return this.#onTask(k, () => this.#callWithRetry(k, 'CloseContext', id));
  }

  #create(k: number, id: wire.Int64, experimental: object, clear: boolean): Promise<void> {
    const { tasks, leaseMs } = this.settings;
    const job = [...jobsOf(tasks)].map(([name, members]) => ({
      name,
      tasks: { ...members.map(({ address }) => address) },
    }));
    const request = {
      server_def: {
        cluster: { job },
        job_name: tasks[k].job,
        task_index: tasks[k].index,
        protocol: 'grpc',
        default_session_config: { experimental },
      },
      keep_alive_secs: Math.min(Math.ceil(leaseMs / 1000), 2 ** 31),
      cluster_device_attributes: this.devices,
      context_id: id,
      clear_existing_contexts: clear,
    };
    return this.#onTask(k, async () => {
      for (let tries = 1; ; tries++) {
        try {
          return await this.transports[k].call('CreateContext', request, this.settings.timeoutMs);
        } catch (error) {
          if (!(error instanceof Interrupted) || tries === MAX_TRIES) throw error;
          if (await this.#appears(k, id)) return;
        }
      }
    });
  }

  /** Asking twice for a context could make two that overlap, so the first request gets time to take effect. */
  async #appears(k: number, id: wire.Int64): Promise<boolean> {
    for (let looks = 0; looks < LOOKS; looks++, await sleep(RETRY_MS)) {
      try {
        await this.#callWithRetry(k, 'KeepAlive', id);
        return true;
      } catch (error) {
        if (!(error as StatusError).message.includes('context_id')) throw error;
      }
    }
    return false;
  }

  #callWithRetry(k: number, method: 'KeepAlive' | 'CloseContext', id: wire.Int64): Promise<unknown> {
    const { timeoutMs } = this.settings;
    return retryIfInterrupted(timeoutMs, () => this.transports[k].call(method, { context_id: id }, timeoutMs));
  }

  async #onTask(k: number, work: () => Promise<unknown>): Promise<void> {
    const { tasks, timeoutMs } = this.settings;
    try {
      await work();
    } catch (error) {
      if (error instanceof Overdue) this.overdue.set(k, error);
      throw errorOn(tasks[k], error as StatusError, timeoutMs);
    }
  }
}
