// A cluster's jobs and tasks, and their names.
import { invalid, option, show } from '../../sdk/index.js';

/** For each job, the `host:port` of each of its tasks. */
export type ClusterSpec = Readonly<Record<string, readonly string[]>>;

export interface TaskSpec {
  readonly job: string;
  readonly index: number;
  readonly address: string;
  /** Such as `/job:worker/replica:0/task:1`. */
  readonly name: string;
}

export const DEFAULT_TIMEOUT_MS = 60_000;

const JOB = /^[A-Za-z]\w*$/;
const ADDRESS = /^(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})$/;
const MAX_TIMER_MS = 2 ** 31 - 1;

function isAddress(address: unknown): boolean {
  const port = typeof address === 'string' ? Number(ADDRESS.exec(address)?.[1]) : NaN;
  return port >= 1 && port <= 65535;
}

/** The tasks of a checked cluster. The first is the leader of collectives and of coordination. */
export function tasksOf(where: string, spec: ClusterSpec): TaskSpec[] {
  const form = "Give each job's addresses, as in { worker: ['host0:2222', 'host1:2222'] }.";
  if (!option.object.accepts(spec) || Object.keys(spec).length === 0)
    throw invalid(`${where}: the cluster is ${spec === undefined ? 'missing' : show(spec)}. ${form}`);
  const tasks = Object.entries(spec).flatMap(([job, addresses]) => {
    if (!JOB.test(job) || job === 'localhost')
      throw invalid(`${where}: a job is named ${show(job)}. Give a name like worker; localhost is this process's.`);
    if (!option.listOf(option.rule('', isAddress)).accepts(addresses))
      throw invalid(`${where}: job ${job} is ${show(addresses)}. ${form}`);
    return addresses.map((address, index) => ({ job, index, address, name: `/job:${job}/replica:0/task:${index}` }));
  });
  const seen = new Set<string>();
  for (const { address } of tasks) {
    if (seen.has(address)) throw invalid(`${where}: ${address} is listed twice. Give each task a server of its own.`);
    seen.add(address);
  }
  return tasks;
}

/** By job, in order. */
export function jobsOf(tasks: readonly TaskSpec[]): Map<string, TaskSpec[]> {
  const jobs = new Map<string, TaskSpec[]>();
  for (const task of tasks) (jobs.get(task.job) ?? jobs.set(task.job, []).get(task.job)!).push(task);
  return jobs;
}

export function describeTask({ name, address }: TaskSpec): string {
  return `task ${name} (${address})`;
}

/** A timer that is set for longer fires at once. */
export function timerMs(ms: number): number {
  return Math.min(Math.ceil(ms), MAX_TIMER_MS);
}
