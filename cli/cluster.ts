// `tensoryard cluster`: starts TensorFlow servers on this machine.
import { InvalidArgumentError, type Command } from 'commander';
import type { LocalClusterOptions } from '../devices/remote/index.js';
import { StatusError } from '../index.js';

const WARNING =
  'warning: the servers listen on all interfaces, with no authentication. Whoever can reach their ports can run code as you.';
const WATCH_MS = 250;

function parseCount(text: string): number {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= 64) return Number(text);
  throw new InvalidArgumentError('Give a whole number from 1 to 64.');
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

async function serve({ script, ...options }: LocalClusterOptions & { readonly script?: boolean }): Promise<void> {
  const { serverScript, startLocalCluster } = await import('../devices/remote/index.js');
  if (script) return console.log(serverScript());
  console.error(WARNING);
  await using cluster = await startLocalCluster(options);
  const { spec, pids } = cluster;
  const stopped = new Promise<void>((resolve, reject) => {
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, () => resolve());
    const ended = new Set<number>();
    setInterval(() => {
      for (const [task, pid] of pids.entries()) {
        if (ended.has(task) || isRunning(pid)) continue;
        ended.add(task);
        console.error(`/job:worker/task:${task} has ended.`);
      }
      if (ended.size === pids.length) reject(new StatusError('UNAVAILABLE', 'Every server has ended.'));
    }, WATCH_MS);
  });
  spec.worker.forEach((address, task) =>
    console.error(`/job:worker/task:${task} is at ${address}, as process ${pids[task]}.`),
  );
  console.error('Give these addresses to connectCluster, and press Ctrl-C to stop the servers:');
  console.log(spec.worker.join());
  await stopped;
}

export function addClusterCommand(program: Command): void {
  program
    .command('cluster')
    .description('start TensorFlow servers on this machine, and print their addresses; they have no authentication')
    .option('--tasks <count>', 'how many servers (default: 2)', parseCount)
    .option('--python <path>', 'a Python with TensorFlow (default: $TENSORYARD_TF_PYTHON, else python3)')
    .option('--script', 'only print the path of the Python program that starts one server')
    .action(serve);
}
