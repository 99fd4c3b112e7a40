// Prints a command's result as text or as JSON.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { StatusError } from '../index.js';

const CHILD_FLAG = 'TENSORYARD_JSON_CHILD';
const isChild = process.env[CHILD_FLAG] !== undefined && process.send !== undefined;
delete process.env[CHILD_FLAG];
if (isChild) process.once('disconnect', () => process.exit(1));

/**
 * Runs the whole command again in a process whose output goes to standard error, and prints the result that it
 * sends. Threads and native code write straight to the descriptor, so redirecting `console` would not keep the JSON clean.
 */
async function runInChild(): Promise<void> {
  const [, script, ...args] = process.argv;
  const child = fork(script, args, { stdio: ['inherit', 2, 2, 'ipc'], env: { ...process.env, [CHILD_FLAG]: '1' } });
  child.on('message', (json: string) => console.log(json));
  const [status, signal] = (await once(child, 'close')) as [number | null, string | null];
  if (status === null) throw new StatusError('ABORTED', `The command was ended by ${signal}.`);
  process.exitCode = status;
}

/** The result of `work`; or undefined if another process has done it, whose exit status is then this one's. */
export async function print<T>(
  json: boolean | undefined,
  work: () => Promise<T>,
  format: (result: T) => string,
): Promise<T | undefined> {
  if (json && !isChild) return void (await runInChild());
  const result = await work();
  if (json) await new Promise((resolve) => process.send!(JSON.stringify(result, null, 2), resolve));
  else console.log(format(result));
  return result;
}

/** Rows of cells as aligned columns. */
export function table(rows: readonly (readonly string[])[]): string {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column].length)));
  const line = (row: readonly string[]): string => row.map((cell, column) => cell.padEnd(widths[column] + 2)).join('');
  return rows.map((row) => line(row).trimEnd()).join('\n');
}
