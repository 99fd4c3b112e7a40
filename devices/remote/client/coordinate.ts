// Starts the coordination service on the leader, and has each server register with it.
import { setTimeout as sleep } from 'node:timers/promises';
import * as wire from '../../../formats/tensorflow/index.js';
import { awakeClock } from '../../../kit/index.js';
import { StatusError } from '../../../sdk/index.js';
import { encodeTask, isServiceDisabled, readRoster, STATES, writeRoster } from '../roster.js';
import { describeTask, jobsOf } from '../spec.js';
import { allEnded, errorOn, type Contexts } from './contexts.js';

/** A server sends a heartbeat twice in this time. */
const HEARTBEAT_TIMEOUT_MS = 10_000;
const RETRY_MS = 100;

/** The service and the servers' parts in it outlive the context that asks for them. No other context may exist meanwhile. */
export async function startCoordination(contexts: Contexts): Promise<void> {
  const { tasks, timeoutMs } = contexts.settings;
  const [leader] = contexts.transports;
  const jobs = jobsOf(tasks);
  const coordination_config = {
    service_type: 'standalone',
    service_leader: tasks[0].name,
    enable_health_check: true,
    cluster_register_timeout_in_ms: Math.ceil(Math.min(timeoutMs / 2, HEARTBEAT_TIMEOUT_MS)),
    heartbeat_timeout_in_ms: Math.ceil(Math.min(timeoutMs, HEARTBEAT_TIMEOUT_MS)),
    // A death crashes the leader if the list has a job that the cluster lacks and none is recoverable.
    coordinated_job_list: [...jobs].map(([name, { length }]) => ({ name, num_tasks: length })),
    recoverable_jobs: [...jobs.keys()],
    allow_new_incarnation_to_reconnect: true,
  };
  const ask = <T>(call: Promise<T>): Promise<T> =>
    call.catch((error: StatusError) => {
      if (!isServiceDisabled(error)) throw errorOn(tasks[0], error, timeoutMs);
      throw new StatusError(
        'FAILED_PRECONDITION',
        `${describeTask(tasks[0])} cannot lead, since it has been coordinated by another task. List that one first, or restart the servers.`,
      );
    });
  await contexts.createAndClose(0, { coordination_config });
  await ask(writeRoster(leader, tasks, timeoutMs));
  await readRoster(leader, tasks, timeoutMs);

  // A server that has outlived its leader takes a heartbeat to notice, and then a while to reach the new one.
  const end = awakeClock() + timeoutMs + HEARTBEAT_TIMEOUT_MS;
  const join = async (k: number): Promise<void> => {
    const source_task = encodeTask(tasks[k]);
    // The leader refuses a restarted server for as long as it remembers the one before.
    const { incarnation } = contexts.devices.find(({ name }) => name.startsWith(`${tasks[k].name}/`))!;
    const kv = { key: `tensoryard-joined/${k}/${wire.fromInt64(incarnation)}`, value: Buffer.from('yes') };
    if (k > 0)
      await leader
        .call('InsertKeyValue', { kv }, timeoutMs)
        .then(() => leader.call('ResetTask', { source_task }, timeoutMs))
        .catch(() => undefined);
    for (; awakeClock() < end && !contexts.overdue.has(k); await sleep(RETRY_MS)) {
      try {
        await contexts.createAndClose(k, { coordination_config });
        const { task_state } = await ask(leader.call('GetTaskState', { source_task: [source_task] }, timeoutMs));
        if (STATES[task_state[0].state] === 'connected') return;
      } catch (error) {
        // It insists on resetting its old registration, so the new leader is given one.
        if ((error as StatusError).message.includes('already disconnected'))
          await ask(leader.call('RegisterTask', { incarnation: 1, source_task }, timeoutMs));
      }
    }
    throw new StatusError(
      'DEADLINE_EXCEEDED',
      `${describeTask(tasks[k])} did not join the coordination service. Restart it.`,
    );
  };
  await allEnded(tasks.map((_, k) => join(k)));
}
