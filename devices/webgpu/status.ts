// Lists the adapters from another process: Dawn writes straight to standard error, and a bad driver can crash it.
import { execFile } from 'node:child_process';
import { threadModule } from '../worker/index.js';
import type { WebgpuStatus } from './options.js';

const TIMEOUT_MS = 30_000;
/** Drivers may write to standard output too. */
const MARK = 'webgpu-status:';
const SCRIPT = `import(process.argv[1]).then(async ({ findStatus }) => console.log('\\n${MARK}' + JSON.stringify(await findStatus())))`;

/** The adapters that `webgpuDevice` can open; or if there are none, the reason and the remedy. It opens no device. */
export function webgpuStatus(): Promise<WebgpuStatus> {
  const args = ['--eval', SCRIPT, threadModule('#webgpu-thread')];
  return new Promise((resolve) => {
    execFile(process.execPath, args, { timeout: TIMEOUT_MS, killSignal: 'SIGKILL' }, (error, stdout, stderr) => {
      const line = stdout.split('\n').find((each) => each.startsWith(MARK));
      const failure = error?.killed ? `took over ${TIMEOUT_MS} ms` : `ended with ${error?.signal ?? error?.code}`;
      const status = line
        ? (JSON.parse(line.slice(MARK.length)) as WebgpuStatus)
        : { adapters: [], reason: `Looking for WebGPU adapters ${failure}. Check the driver of your GPU.` };
      const said = /^(?:Warning|Error): (.*)/m.exec(stderr)?.[1];
      resolve(status.reason && said ? { ...status, reason: `${status.reason}\nDawn says: ${said}` } : status);
    });
  });
}
