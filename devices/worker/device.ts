// `workerDevice`: starts a thread, has it make a device, and returns the device that forwards to it.
import { types } from 'node:util';
import { setDeadline } from '../../kit/index.js';
import {
  checkOptions,
  invalid,
  MODULE_REF,
  option,
  resolveModule,
  StatusError,
  statusOf,
  type ModuleRef,
  type PhysicalDevice,
  type ResolvedModule,
} from '../../sdk/index.js';
import { Channel } from './channel.js';
import { forwardingDevice, type WorkerMethods } from './forwarding.js';
import type { Answer, Description } from './messages.js';
import { threadModule } from './thread.js';

/** `supports` and `compiles` answer on the dispatching thread in place of the device's own, which cost a round trip. */
export interface WorkerOptions extends ModuleRef, Pick<PhysicalDevice, 'supports' | 'compiles'> {
  /** Replaces the device's own name. */
  readonly name?: string;
  /** Node options for the thread or process. Default: none. */
  readonly execArgv?: readonly string[];
  /** The device is lost if one call takes longer. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
  /** From `processLock`. Devices that have the same one are made, and their threads ended, one at a time. */
  readonly lock?: SharedArrayBuffer;
  /** If the context is in a worker of your own, `terminate()` on that waits for the device's `uninterrupted` work. */
  readonly guard?: boolean;
  /** The function that users call, if it wraps `workerDevice`. A failure to make the device names it, and not the module. */
  readonly caller?: string;
}

/** `checkOptions` rules for `name`, `execArgv` and `timeoutMs`, for a function that passes them on to `workerDevice`. */
export const THREAD_OPTIONS = {
  name: option.string,
  execArgv: option.rule(
    'an array of strings',
    (args) => Array.isArray(args) && args.every((arg) => typeof arg === 'string'),
  ),
  timeoutMs: option.duration,
};
/** Those that `processDevice` takes too. */
export const PROXY_OPTIONS = {
  ...MODULE_REF,
  ...THREAD_OPTIONS,
  caller: option.string,
  supports: option.function,
  compiles: option.function,
};
const OPTIONS = {
  ...PROXY_OPTIONS,
  lock: option.rule('what processLock returns', (lock) => types.isSharedArrayBuffer(lock) && lock.byteLength === 8),
  guard: option.boolean,
};
/** For starting a thread and loading modules, on top of the time that the factory may take. */
const LOAD_MS = 10_000;
const DEFAULT_FACTORY_MS = 50_000;

/** Runs a device module, unchanged, on a thread of its own. Its tensors stay there, and ops are pipelined. */
export function workerDevice(options: WorkerOptions): Promise<PhysicalDevice<number, WorkerMethods>> {
  checkOptions('workerDevice', options, OPTIONS);
  const { execArgv, timeoutMs, lock, guard } = options;
  const source = resolveModule(options);
  let channel: Channel;
  try {
    channel = new Channel({
      module: threadModule('#device-thread'),
      name: 'serveDevice',
      data: source,
      execArgv,
      timeoutMs,
      lock,
      guard,
    });
  } catch (error) {
    throw error instanceof StatusError
      ? error
      : invalid(`workerDevice: the thread cannot start: ${statusOf(error).message}. Check execArgv.`);
  }
  return connect('workerDevice', channel, source, options);
}

/** The device that forwards to the one at the other end of `channel`. If none is made there, the channel is closed. */
export async function connect(
  factory: string,
  channel: Channel,
  { module }: ResolvedModule,
  options: WorkerOptions,
): Promise<PhysicalDevice<number, WorkerMethods>> {
  const { name, timeoutMs = DEFAULT_FACTORY_MS, caller } = options;
  try {
    const description = await describe(
      channel,
      caller ? `${caller}:` : `${factory}: ${module}`,
      caller,
      LOAD_MS + timeoutMs,
    );
    // A loan is an address or a handle, which means nothing in another process.
    const family = channel.place === 'thread' ? description.family : undefined;
    return forwardingDevice(channel, { ...description, name: name ?? description.name, family }, options);
  } catch (error) {
    await channel.close();
    throw error;
  }
}

async function describe(
  channel: Channel,
  where: string,
  caller: string | undefined,
  limitMs: number,
): Promise<Description> {
  let cancel!: () => void;
  const late = new Promise<never>((_, reject) => {
    cancel = setDeadline(limitMs, () =>
      reject(new StatusError('DEADLINE_EXCEEDED', `${where} made no device in ${limitMs} ms.`)),
    );
  });
  const started = channel.started.catch((cause: unknown) => {
    throw new StatusError('UNAVAILABLE', `${where} ended its thread: ${statusOf(cause).message}`, { cause });
  });
  const answer = (await Promise.race([started, late]).finally(cancel)) as NonNullable<Answer<Description>>;
  if (!answer.failure) return answer.value;
  const { code, message } = answer.failure;
  if (!caller) throw new StatusError(code, `${where} made no device: ${message}`, { hook: 'factory' });
  // A message such as `loadPeer`'s starts with the caller's name already.
  const why = message.startsWith(`${caller} `) ? message.slice(caller.length + 1) : message;
  throw new StatusError(code, `${where} ${why}`, { hook: 'factory' });
}
