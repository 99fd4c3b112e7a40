// Holds back `terminate()` of a program's own worker while a device's thread is in native code that cannot be stopped.
// Node then stops each thread's children at once and without notice, but only after that thread has left native code
// itself. So a guard thread stands between the two, and blocks in a write to a pipe whenever the device's thread asks.
import { execFileSync } from 'node:child_process';
import { constants, mkdtempSync, openSync, readSync, rmSync, writeSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parentPort, Worker } from 'node:worker_threads';
import { ThreadReservation } from './address-space.js';
import { threadModule, type ThreadTask } from './thread.js';

/** More than a pipe holds, so the write does not return before the device's thread has read it. */
const WRITE_BYTES = 2 << 20;
const POLL_MS = 0.05;
const HOLD = 'hold';
const GUARDED_THREAD = `
  const { parentPort, workerData: { entry, task } } = require('node:worker_threads');
  parentPort.on('message', () => {});
  import(entry).then((module) => module.default(task)).then((started) => parentPort.postMessage({ started }));`;

/** The two ends of a named pipe. Undefined on a system that makes none. */
function openPipe(): { readonly reader: number; readonly writer: number } | undefined {
  let folder: string | undefined;
  try {
    const path = join((folder = mkdtempSync(join(tmpdir(), 'tensoryard-'))), 'guard');
    execFileSync('mkfifo', [path], { stdio: 'ignore' });
    return { reader: openSync(path, constants.O_RDONLY | constants.O_NONBLOCK), writer: openSync(path, 'w') };
  } catch {
    return undefined;
  } finally {
    if (folder) rmSync(folder, { recursive: true });
  }
}

/**
 * Makes this thread the guard of a new one, which does `task`. Its result, its errors and its end become this one's.
 * Undefined if there can be no guard.
 */
export function startGuarded(task: ThreadTask): Promise<unknown> | undefined {
  const pipe = process.platform === 'win32' ? undefined : openPipe();
  if (!pipe) return undefined;
  // Throws if the address space has no room for the second thread.
  new ThreadReservation().ended();
  const thread = new Worker(GUARDED_THREAD, {
    eval: true,
    workerData: { entry: threadModule('#thread'), task: { ...task, guard: pipe.reader } },
    transferList: task.port ? [task.port] : [],
  });
  const bytes = new Uint8Array(WRITE_BYTES);
  // With no listener for it, an error of that thread is thrown on this one.
  thread.on('exit', (code) => process.exit(code));
  return new Promise((resolve) => {
    thread.on('message', (message: typeof HOLD | { started: unknown }) => {
      if (message !== HOLD) return resolve(message.started);
      for (let at = 0; at < WRITE_BYTES;) at += writeSync(pipe.writer, bytes, at);
    });
  });
}

/** On the guarded thread: a function that calls its `work` while the guard is blocked. */
export function guardedBy(reader: number): <T>(work: () => T) => T {
  const buffer = new Uint8Array(64 << 10);
  const never = new Int32Array(new SharedArrayBuffer(4));
  let unread = 0;
  // It polls: a blocking read could not be ended if the guard had been stopped first.
  const readUntil = (left: number): void => {
    while (unread > left) {
      try {
        unread -= readSync(reader, buffer, 0, Math.min(buffer.length, unread - left), null);
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== 'EAGAIN') throw error;
        Atomics.wait(never, 0, 0, POLL_MS);
      }
    }
  };
  process.on('exit', () => readUntil(0));
  return (work) => {
    if (unread > 0) return work();
    unread = WRITE_BYTES;
    parentPort!.postMessage(HOLD);
    // The first byte shows that the write has begun.
    readUntil(WRITE_BYTES - 1);
    try {
      return work();
    } finally {
      readUntil(0);
    }
  };
}
