// The first code on every thread.
import { statusOf } from '../../sdk/index.js';
import { joinExitGate } from './exit-gate.js';
import { announceDeath } from './serve.js';
import type { ThreadTask } from './thread.js';

interface Start extends ThreadTask {
  readonly gate: Int32Array;
  /** True asks for a guard. On the guarded thread it is the descriptor of the guard's pipe. */
  readonly guard?: boolean | number;
}

/** Returns as soon as the thread is set up, because a running task keeps the process alive. */
export default async function start(task: Start): Promise<unknown> {
  const guarded = task.guard === true && (await import('./guard.js')).startGuarded(task);
  if (guarded) return guarded;
  const withGuard = typeof task.guard === 'number' ? (await import('./guard.js')).guardedBy(task.guard) : undefined;
  joinExitGate(task.gate, () => announceDeath(task, 'its thread is being stopped.'), withGuard);
  process.on('uncaughtExceptionMonitor', (error) =>
    announceDeath(task, `its thread failed: ${statusOf(error).message}`),
  );
  process.on('exit', (code) => announceDeath(task, `its thread exited with code ${code}.`));
  try {
    const module = (await import(task.module)) as Record<string, (task: ThreadTask) => unknown>;
    return await module[task.name](task);
  } catch (error) {
    announceDeath(task, `its thread could not start: ${statusOf(error).message}`);
    throw error;
  }
}
