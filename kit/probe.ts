// Looks for hardware in another process, since drivers write straight to standard error, and a bad one can crash.
import { execFile } from 'node:child_process';
import { checkOptions, option } from '../sdk/index.js';

export interface ProbeOptions {
  /** The `file:` URL of a JavaScript module. */
  readonly module: string | URL;
  /** Its function to call, with no arguments. The result goes as JSON. Default: `default`. */
  readonly export?: string;
  /** The process is killed after this long. Default: 30 seconds. */
  readonly timeoutMs?: number;
}

export interface ProbeOutcome<Result> {
  /** Undefined if the function gave none. */
  readonly result: Result | undefined;
  /** How the process ended, such as "ended with SIGSEGV" or "took over 30000 ms". It explains a missing result. */
  readonly ending: string;
  readonly stderr: string;
}

const OPTIONS = {
  module: option.required(
    option.rule('a file: URL', (url) => (typeof url === 'string' || url instanceof URL) && isFileUrl(String(url))),
  ),
  export: option.string,
  timeoutMs: option.integer(1, 2 ** 31 - 1),
};
/** Drivers may write to standard output too. */
const MARK = 'tensoryard-probe:';
const SCRIPT = `const [url, name] = JSON.parse(process.argv[1]);
import(url).then(async (module) => console.log('\\n${MARK}' + JSON.stringify({ result: await module[name]() })))`;

const isFileUrl = (url: string): boolean => url.startsWith('file:') && URL.canParse(url);

function resultIn(stdout: string): unknown {
  const line = stdout.split('\n').find((each) => each.startsWith(MARK));
  try {
    return line && (JSON.parse(line.slice(MARK.length)) as { result: unknown }).result;
  } catch {
    // The process ended in the middle of the line.
    return undefined;
  }
}

/** Calls a module's function in a new Node process, and waits for that to end. Its failure never rejects the promise. */
export function probeInProcess<Result>(options: ProbeOptions): Promise<ProbeOutcome<Result>> {
  checkOptions('probeInProcess', options, OPTIONS);
  const { module, export: name = 'default', timeoutMs = 30_000 } = options;
  const args = ['--eval', SCRIPT, JSON.stringify([String(module), name])];
  return new Promise((resolve) => {
    execFile(process.execPath, args, { timeout: timeoutMs, killSignal: 'SIGKILL' }, (error, stdout, stderr) => {
      const ending = error?.killed ? `took over ${timeoutMs} ms` : `ended with ${error?.signal ?? error?.code ?? 0}`;
      resolve({ result: resultIn(stdout) as Result | undefined, ending, stderr });
    });
  });
}
