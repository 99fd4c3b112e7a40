// Runs the whole command again in a child process, which tells this one how it gets on.
import { fork, type ChildProcess } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { createInterface } from 'node:readline';
import type { Readable } from 'node:stream';

const CHILD_FLAG = 'TENSORYARD_COMMAND_CHILD';
const MESSAGE_FD = 4;
const STOPPING_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

export const isChild = process.env[CHILD_FLAG] !== undefined && process.send !== undefined;
delete process.env[CHILD_FLAG];
if (isChild) process.once('disconnect', () => process.exit(1));

/** The message has left when this returns, so it outlives a crash. */
export function tellParent(message: unknown): void {
  writeFileSync(MESSAGE_FD, `${JSON.stringify(message)}\n`);
}

export interface Child {
  readonly process: ChildProcess;
  /** Its exit status or signal, after its last message. */
  readonly ended: Promise<number | NodeJS.Signals>;
}

/**
 * @param quiet Sends its standard output to standard error. Threads and native code write straight to the descriptor, so
 * redirecting `console` would not do.
 */
export function startChild<Message>(quiet: boolean, onMessage: (message: Message) => void): Child {
  const [, script, ...args] = process.argv;
  const child = fork(script, args, {
    stdio: ['inherit', quiet ? 2 : 1, 2, 'ipc', 'pipe'],
    env: { ...process.env, [CHILD_FLAG]: '1' },
  });
  createInterface(child.stdio[MESSAGE_FD] as Readable).on('line', (line) => {
    let message: Message;
    try {
      message = JSON.parse(line) as Message;
    } catch {
      // The process ended in the middle of the line.
      return;
    }
    onMessage(message);
  });
  // A child that is stuck in a driver would never notice that its parent has gone.
  for (const signal of STOPPING_SIGNALS) {
    process.once(signal, () => {
      child.kill('SIGKILL');
      process.kill(process.pid, signal);
    });
  }
  const closed = once(child, 'close') as Promise<[number | null, NodeJS.Signals]>;
  return { process: child, ended: closed.then(([status, signal]) => status ?? signal) };
}
