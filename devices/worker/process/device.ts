// `processDevice`: starts a child process, has it make a device, and returns the device that forwards to it.
import { fileURLToPath } from 'node:url';
import { checkOptions, invalid, option, resolveModule, statusOf, type PhysicalDevice } from '../../../sdk/index.js';
import { Channel } from '../channel.js';
import { connect, PROXY_OPTIONS, type WorkerOptions } from '../device.js';
import type { WorkerMethods } from '../forwarding.js';
import { threadModule } from '../thread.js';
import { checkSendable } from './frames.js';
import type { Launch } from './protocol.js';

export interface ProcessOptions extends Omit<WorkerOptions, 'lock' | 'guard'> {
  /** Variables to set for the child, on top of the program's own. One that is undefined is removed. */
  readonly env?: Readonly<Record<string, string | undefined>>;
}

const isVariable = ([name, value]: [string, unknown]): boolean =>
  /^[^=\0]+$/.test(name) && (value === undefined || (typeof value === 'string' && !value.includes('\0')));

const OPTIONS = {
  ...PROXY_OPTIONS,
  env: option.rule(
    'an object of strings, by the names of variables',
    (env) => typeof env === 'object' && env !== null && !Array.isArray(env) && Object.entries(env).every(isVariable),
  ),
};

/** As `workerDevice`, in a child process: a driver that crashes or hangs loses its device, and the program goes on. */
export function processDevice(options: ProcessOptions): Promise<PhysicalDevice<number, WorkerMethods>> {
  checkOptions('processDevice', options, OPTIONS);
  const { execArgv = [], env, timeoutMs } = options;
  try {
    checkSendable(options.options);
  } catch (error) {
    throw invalid(
      `The options for ${String(options.module)} cannot be sent to a process: ${statusOf(error).message} Give plain data.`,
    );
  }
  const source = resolveModule(options);
  const script = fileURLToPath(threadModule('#process-child'));
  // The program's debugging flags would have the child listen on a port.
  const NODE_OPTIONS = process.env.NODE_OPTIONS?.replace(/(^|\s)"?--inspect([-_](brk|wait))?(=\S*|"|(?=\s|$))/g, '');
  const data: Launch = { source, script, execArgv, env: { ...process.env, NODE_OPTIONS, ...env } };
  const module = threadModule('#process-relay');
  const channel = new Channel({ module, name: 'relayDevice', data, timeoutMs, place: 'process' });
  return connect('processDevice', Object.assign(channel, { checkSendable }), source, options);
}
