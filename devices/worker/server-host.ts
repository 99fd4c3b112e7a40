// The `DeviceHost` that a `DeviceServer` gives its device, where there is no context.
import { StatusError, statusOf, type Deferred, type DeviceHost, type OpRecord } from '../../sdk/index.js';
import type { ReadNotice } from './messages.js';

/** What a server needs of the thread or process that it runs in. */
export interface Environment {
  /** Whether a profiler is listening. */
  isTiming(): boolean;
  /** Tells the dispatching thread that the device is lost, and stops serving. */
  stop(why: string): void;
  /** Sends an answer apart from the replies, and moves the listed buffers if it can. */
  notify(notice: ReadNotice, moved?: readonly ArrayBuffer[]): void;
}

interface HostParts extends Pick<DeviceHost, 'name' | 'timeoutMs' | 'fail' | 'recordSpan' | 'dropMirrors'> {
  readonly records: ReadonlyMap<string, OpRecord>;
  readonly environment: Environment;
}

export function serverHost({
  name,
  timeoutMs,
  records,
  fail,
  recordSpan,
  dropMirrors,
  environment,
}: HostParts): DeviceHost {
  const doorbell = new Int32Array(new SharedArrayBuffer(4));
  const polls = new Set<() => boolean>();
  const absent = (member: string) => (): never => {
    throw new StatusError(
      'FAILED_PRECONDITION',
      `host.${member} needs the context, which is on another thread or in another process. Register this device in place.`,
    );
  };
  const listen = async (poll: () => boolean): Promise<void> => {
    for (let rings = Atomics.load(doorbell, 0); poll(); rings = Atomics.load(doorbell, 0))
      await Atomics.waitAsync(doorbell, 0, rings, 100).value;
    polls.delete(poll);
  };
  return {
    name,
    timeoutMs,
    doorbell,
    fail,
    over: undefined,
    components: [],
    get timing() {
      return environment.isTiming();
    },
    get context() {
      return absent('context')();
    },
    execute: absent('execute'),
    explain: absent('explain'),
    copy: absent('copy'),
    compile: absent('compile'),
    retain: absent('retain'),
    dispatch: absent('dispatch'),
    componentsOf: absent('componentsOf'),
    collective: absent('collective'),
    isExplaining: () => false,
    note: () => undefined,
    currentTrace: () => undefined,
    record: (op) => records.get(op),
    recordSpan,
    dropMirrors,
    label: (thrown, hook, op) =>
      new StatusError(statusOf(thrown).code, statusOf(thrown).message, { op, hook, device: name }),
    lost(reason) {
      const why = typeof reason === 'string' ? reason : statusOf(reason).message;
      environment.stop(why);
      return new StatusError('UNAVAILABLE', why, { device: name });
    },
    recovered: absent('recovered'),
    defer<T>(): Deferred<T> {
      let settle!: Pick<Deferred<T>, 'resolve' | 'reject'>;
      return Object.assign(new Promise<T>((resolve, reject) => (settle = { resolve, reject })), settle);
    },
    watch(poll) {
      if (polls.has(poll)) return void poll();
      polls.add(poll);
      queueMicrotask(() => void listen(poll));
    },
  };
}
