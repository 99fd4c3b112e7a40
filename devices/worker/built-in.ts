// Helpers for the built-in GPU devices: starting one on a thread, and probing for its hardware in another process.
import { execFile } from 'node:child_process';
import { StatusError, type PhysicalDevice } from '../../sdk/index.js';
import { workerDevice, type WorkerOptions } from './device.js';
import { threadModule } from './thread.js';

const TIMEOUT_MS = 30_000;
/** Drivers may write to standard output too. */
const MARK = 'tensoryard-status:';
const SCRIPT = `import(process.argv[1]).then(async ({ findStatus }) => console.log('\\n${MARK}' + JSON.stringify(await findStatus())))`;

/** @internal `workerDevice` for one of this package's modules, with errors that name `factory` instead. */
export function builtInWorkerDevice<Methods>(
  factory: string,
  thread: string,
  options: Omit<WorkerOptions, 'module'>,
): Promise<PhysicalDevice<number, Methods>> {
  const module = threadModule(thread);
  return (workerDevice({ ...options, module }) as Promise<PhysicalDevice<number, never>>).catch(
    (cause: StatusError) => {
      const why = cause.message.replace(`workerDevice: ${module} `, '').replace('made no device: ', '');
      const message = `${factory}: ${why.startsWith(`${factory} `) ? why.slice(factory.length + 1) : why}`;
      throw new StatusError(cause.code, message, { hook: cause.hook, cause });
    },
  );
}

/**
 * @internal What the module's `findStatus` gives, or else how it failed. It runs in another process, since drivers
 * write straight to standard error, and a bad one can crash.
 */
export function statusFromProcess<Status>(
  thread: string,
): Promise<{ status?: Status; failure: string; stderr: string }> {
  const args = ['--eval', SCRIPT, threadModule(thread)];
  return new Promise((resolve) => {
    execFile(process.execPath, args, { timeout: TIMEOUT_MS, killSignal: 'SIGKILL' }, (error, stdout, stderr) => {
      const line = stdout.split('\n').find((each) => each.startsWith(MARK));
      const failure = error?.killed ? `took over ${TIMEOUT_MS} ms` : `ended with ${error?.signal ?? error?.code}`;
      resolve({ status: line ? (JSON.parse(line.slice(MARK.length)) as Status) : undefined, failure, stderr });
    });
  });
}
