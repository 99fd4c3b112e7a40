// Runs npm and other programs for the scripts beside this file.
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

const LIMIT_MS = 600_000;

/** What an outer npm has put into the environment would steer an inner one back to this folder. */
const env = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !/^(FORCE_COLOR|npm_(package|config_(local_)?prefix))/.test(name)),
);

/** The program's standard output. If it fails, the error holds all that it printed. */
export async function run(cwd, file, args, extraEnv) {
  try {
    const options = { cwd, env: { ...env, ...extraEnv }, timeout: LIMIT_MS, maxBuffer: 1 << 26 };
    return (await promisify(execFile)(file, args, options)).stdout;
  } catch (cause) {
    throw new Error(`${cause.message}${cause.stdout ?? ''}`, { cause });
  }
}

export const node = (cwd, ...args) => run(cwd, process.execPath, args);

/** Under `npm run`, the same npm; that also works where `npm` is a batch file. */
export const npm = (cwd, ...args) =>
  process.env.npm_execpath ? node(cwd, process.env.npm_execpath, ...args) : run(cwd, 'npm', args);
