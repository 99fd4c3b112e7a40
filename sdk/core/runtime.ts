// All the state of one context, as the SDK's modules share it.
import { Failures } from '../base/async/failures.js';
import { onRejection } from '../base/async/future.js';
import { Scheduler } from '../base/async/scheduler.js';
import type { Context } from '../context/context.js';
import type { Span } from '../contract/device.js';
import type { Driver } from './driver.js';
import { defaultMemoryLimit } from './memory.js';
import { DeviceRegistry, type Request } from './registry.js';
import { hasRoom } from './backpressure.js';
import { COPY_POLICIES, Scopes, type CopyPolicy } from './scope.js';
import { Trail } from './placement-log.js';
import type { FileSystem } from '../contract/files.js';
import type { Tracer } from '../graph/tracer.js';
import { Observers } from '../base/observers.js';
import { OpTable } from '../ops/table.js';
import { option } from '../base/options.js';
import { KernelTable } from './kernel-table.js';
import { Reentry } from '../base/reentry.js';
import { printableLines, StatusError, statusOf } from '../base/status.js';
import { Lifetimes } from './lifetimes.js';

export interface DispatchOptions {
  /** Where an op runs if neither a scope nor an input decides. It may be registered later. Default: `CPU:0`. */
  readonly defaultDevice?: string;
  /** Run elsewhere when the requested device does not exist. Default: false, so that a typo is an error. */
  readonly softPlacement?: boolean;
  /** Run on the host when the device has no kernel for an op. Default: true. */
  readonly fallback?: boolean;
  /** As in TensorFlow, inputs do not attract ops, and a scope that changes the type keeps the index. Default: false. */
  readonly tensorflowPlacement?: boolean;
  /** What happens to an input on another physical device than its op. Default: `silent`, which copies it. */
  readonly copyPolicy?: CopyPolicy;
  /** A device that makes no progress for this long is lost, with DEADLINE_EXCEEDED. Default: five minutes. */
  readonly timeoutMs?: number;
  /** Bytes of tensors on this machine's devices, past which no op starts. Default: three quarters of its memory. */
  readonly memoryLimit?: number;
  /** Default: `console.warn`. */
  readonly onWarning?: (message: string) => void;
}

export const DISPATCH_OPTIONS = {
  defaultDevice: option.string,
  softPlacement: option.boolean,
  fallback: option.boolean,
  tensorflowPlacement: option.boolean,
  copyPolicy: option.oneOf(...COPY_POLICIES),
  timeoutMs: option.duration,
  memoryLimit: option.rule(
    'a positive number of bytes, or Infinity',
    (bytes) => typeof bytes === 'number' && bytes > 0,
  ),
  onWarning: option.function,
};

export class Runtime {
  readonly options: Required<Omit<DispatchOptions, 'defaultDevice'>>;
  readonly ops = new OpTable();
  readonly kernels = new KernelTable();
  /** Names of the plugins in use. */
  readonly plugins = new Set<string>();
  readonly devices: DeviceRegistry;
  /** Devices whose registration is under way. */
  readonly opening = new Set<Driver>();
  /** Devices whose queues have filled, and not yet drained. */
  readonly crowded = new Set<Pick<Driver, 'load' | 'label' | 'name'>>();
  /** One function for all who wait for room. */
  readonly hasRoom = (): boolean => hasRoom(this);
  /** By URL scheme, in lower case. */
  readonly fileSystems = new Map<string, FileSystem>();
  readonly scheduler = new Scheduler((tasks) => this.untraced(tasks));
  readonly failures = new Failures();
  readonly reentry = new Reentry();
  readonly lifetimes = new Lifetimes();
  /** What the physical devices on this machine hold. */
  readonly localMemory = { bytes: 0 };
  readonly scopes: Scopes;
  readonly trail: Trail;
  readonly spans: Observers<Span>;
  readonly defaultRequest: Request | undefined;
  /** Takes the place of devices while `ctx.fn` traces, which never spans an await. */
  tracer: Tracer | undefined = undefined;
  /** Traced functions that are running inside one another. */
  functionDepth = 0;
  /** Changes whenever devices or kernels do, and with them the graphs that functions should have. */
  epoch = 0;
  /** Set once `close` is called. Queued work goes on, but the program can start no more. */
  closed = false;

  constructor(
    readonly context: Context,
    options: DispatchOptions,
  ) {
    this.options = {
      softPlacement: options.softPlacement ?? false,
      fallback: options.fallback ?? true,
      tensorflowPlacement: options.tensorflowPlacement ?? false,
      copyPolicy: options.copyPolicy ?? 'silent',
      timeoutMs: options.timeoutMs ?? 300_000,
      memoryLimit: options.memoryLimit ?? defaultMemoryLimit(),
      onWarning: options.onWarning ? this.#warningsTo(options.onWarning) : printWarning,
    };
    this.devices = new DeviceRegistry(this.options.tensorflowPlacement);
    this.scopes = new Scopes(this.options.copyPolicy);
    this.trail = new Trail(new Observers(this.reentry, this.options.onWarning));
    this.spans = new Observers(this.reentry, this.options.onWarning, (timing) => {
      for (const { host } of [...this.devices.all, ...this.opening]) host.timing = timing;
    });
    const { defaultDevice } = options;
    if (defaultDevice !== undefined) {
      // Its type need not be registered yet.
      const name = /^[A-Z][A-Z\d_]*$/.test(defaultDevice) ? `${defaultDevice}:0` : defaultDevice;
      const isOneDevice = /^[^/]+:\d+$/.test(name);
      this.defaultRequest = isOneDevice ? this.devices.requestFor(name) : this.devices.enter(undefined, name);
    }
  }

  /** Runs `work` for real, even in the middle of a trace. */
  untraced<T>(work: () => T): T {
    const { tracer } = this;
    if (!tracer) return work();
    this.tracer = undefined;
    try {
      return this.trail.apart(work);
    } finally {
      this.tracer = tracer;
    }
  }

  checkOpen(): void {
    if (this.closed && !this.scopes.current().inDevice)
      throw new StatusError('FAILED_PRECONDITION', 'The context is closed. Make another with createContext.');
  }

  #warningsTo(onWarning: (message: string) => unknown): (message: string) => void {
    return (message) => {
      this.reentry.enter();
      try {
        onRejection(onWarning(message), (thrown) =>
          printWarning(`${message} (onWarning failed on this: ${statusOf(thrown).message})`),
        );
      } finally {
        this.reentry.leave();
      }
    };
  }
}

function printWarning(message: string): void {
  console.warn(`tensoryard: ${printableLines(message)}`);
}
