// Prints a command's result as text or as JSON.
import { StatusError } from '../index.js';
import { isChild, startChild, tellParent } from './child.js';

/** For bad arguments or settings. Status 1 is for a device that fails its checks. */
export const EXIT_MISTAKE = 2;

/** JSON is worked out in another process, so that nothing that a plugin prints gets into it. */
export async function print<T>(
  json: boolean | undefined,
  work: () => Promise<T>,
  format: (result: T) => string,
): Promise<void> {
  if (!json) return console.log(format(await work()));
  if (isChild) return tellParent(await work());
  const ending = await startChild(true, (result) => console.log(JSON.stringify(result, null, 2))).ended;
  if (typeof ending === 'string') throw new StatusError('ABORTED', `The command was ended by ${ending}.`);
  process.exitCode = ending;
}

/** Rows of cells as aligned columns. */
export function table(rows: readonly (readonly string[])[]): string {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column].length)));
  const line = (row: readonly string[]): string => row.map((cell, column) => cell.padEnd(widths[column] + 2)).join('');
  return rows.map((row) => line(row).trimEnd()).join('\n');
}
