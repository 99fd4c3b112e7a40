// The tasks that a leader's coordination service was set up for. Asked for the state of any other, the leader crashes.
import { StatusError } from '../../sdk/index.js';
import { describeTask, type TaskSpec } from './spec.js';
import type { GrpcTransport } from './transport.js';

/** Indexed by TensorFlow's CoordinatedTaskState enum. */
export const STATES = ['disconnected', 'disconnected', 'disconnected', 'connected', 'error'] as const;

/** A server keeps its first list of tasks until it restarts, and no call returns it. So we store a copy under this key. */
const KEY = 'tensoryard-roster';

export function encodeTask({ job, index }: TaskSpec): object {
  return { job_name: job, task_id: index };
}

/** Stores the list of tasks on the leader, unless it has one already. */
export async function writeRoster(leader: GrpcTransport, tasks: readonly TaskSpec[], timeoutMs: number): Promise<void> {
  const kv = { key: KEY, value: Buffer.from(tasks.map(({ name }) => name).join()) };
  await leader.call('InsertKeyValue', { kv }, timeoutMs).catch((error: StatusError) => {
    if (error.code !== 'ALREADY_EXISTS') throw error;
  });
}

/** Throws unless the leader's service is running, and knows all of `tasks`. */
export async function readRoster(
  leader: GrpcTransport,
  tasks: readonly TaskSpec[],
  timeoutMs: number,
  signal?: AbortSignal,
): Promise<void> {
  const { kv } = await leader.call('TryGetKeyValue', { key: KEY }, timeoutMs, signal).catch((error: StatusError) => {
    throw error.code === 'NOT_FOUND' || isServiceDisabled(error) ? notStarted(tasks[0]) : error;
  });
  const known = Buffer.from(kv.value).toString().split(',');
  const unknown = tasks.find(({ name }) => !known.includes(name));
  if (!unknown) return;
  throw new StatusError(
    'FAILED_PRECONDITION',
    `the coordination service was set up without ${unknown.name}. Restart the servers to change its tasks.`,
  );
}

export function isServiceDisabled({ message }: StatusError): boolean {
  return message.includes('Coordination service is not enabled');
}

export function notStarted(leader: TaskSpec): StatusError {
  return new StatusError(
    'FAILED_PRECONDITION',
    `${describeTask(leader)} runs no coordination service. The cluster's client starts it with coordinate(), and again with reconnect().`,
  );
}
