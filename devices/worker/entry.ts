// The first code on every thread.
import { statusOf } from '../../sdk/index.js';
import { ringDoorbell, Slot, State } from './signals.js';
import type { ThreadTask } from './thread.js';

/** Returns as soon as the thread is set up, because a running task keeps the process alive. */
export default async function start(task: ThreadTask): Promise<void> {
  // A blocked dispatching thread gets no events, so death is told through shared memory and the port.
  const die = (why: string): void => {
    if (Atomics.load(task.signals, Slot.STATE) === State.DEAD) return;
    task.port?.postMessage({ death: why });
    Atomics.store(task.signals, Slot.STATE, State.DEAD);
    ringDoorbell(task.doorbell);
  };
  process.on('uncaughtExceptionMonitor', (error) => die(`its thread failed: ${statusOf(error).message}`));
  process.on('exit', (code) => die(`its thread exited with code ${code}.`));
  try {
    const module = (await import(task.module)) as Record<string, (task: ThreadTask) => unknown>;
    await module[task.name](task);
  } catch (error) {
    die(`its thread could not start: ${statusOf(error).message}`);
    throw error;
  }
}
