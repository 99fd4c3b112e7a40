// All the state of one context, as the SDK's modules share it.
import { Failures } from '../base/async/failures.js';
import { onRejection } from '../base/async/future.js';
import { Scheduler } from '../base/async/scheduler.js';
import { Observers } from '../base/observers.js';
import { option } from '../base/options.js';
import { Reentry } from '../base/reentry.js';
import { printableLines, StatusError, statusOf } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import { COPY_POLICIES, type Context, type CopyPolicy, type DispatchOptions } from '../contract/context.js';
import type { Span } from '../contract/device.js';
import type { Explanation } from '../contract/explanation.js';
import type { FileSystem } from '../contract/files.js';
import type { Operand } from '../contract/tensor.js';
import { OpTable } from '../ops/table.js';
import { hasRoom } from './backpressure.js';
import type { Call } from './call.js';
import type { Driver } from './driver.js';
import type { Executor } from './executor.js';
import type { TensorHandle } from './handle.js';
import { KernelTable } from './kernel-table.js';
import { Lifetimes } from './lifetimes.js';
import { defaultMemoryLimit } from './memory.js';
import { PlacementLog } from './placement-log.js';
import { DeviceRegistry, type Request } from './registry.js';
import { Scopes } from './scope.js';
import { VariableUses } from './variable-uses.js';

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

/** The ways into dispatch from below it: for a tensor's `to`, and for ops that consist of other ops. */
export interface Dispatcher {
  executeOn(
    runtime: Runtime,
    name: string,
    operands: readonly Operand[],
    attrs: Attrs | undefined,
    request: Request,
    policy?: CopyPolicy,
    donations?: ReadonlySet<number>,
  ): TensorHandle[];
  moveTensor(tensor: TensorHandle, device: Driver): TensorHandle;
  /** What a call would do, found by tracing it. */
  rehearse(call: Call, request: Request): Explanation;
}

/** Holds values that may be freed when memory is short. */
export interface Evictable {
  /**
   * Frees some, and says whether that may have made room.
   * @param device The one that is full. Default: any.
   * @param canWait It may first block until queued work has ended, which often frees enough at no cost.
   */
  evict(device: Driver | undefined, canWait: boolean): boolean;
}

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
  readonly evictables = new Set<Evictable>();
  /** By URL scheme, in lower case. */
  readonly fileSystems = new Map<string, FileSystem>();
  readonly scheduler = new Scheduler((tasks) => this.untraced(tasks));
  readonly failures = new Failures();
  readonly reentry = new Reentry();
  readonly lifetimes = new Lifetimes();
  /** What the physical devices on this machine hold. */
  readonly localMemory = { bytes: 0 };
  readonly scopes: Scopes;
  readonly placements: PlacementLog;
  readonly spans: Observers<Span>;
  readonly defaultRequest: Request | undefined;
  /** The eager one, except while `ctx.fn` traces, which never spans an await. */
  executor: Executor;
  /** Traced functions that are running inside one another. */
  functionDepth = 0;
  /** Reads of custom devices' tensors that have yet to end. */
  readsInSteps = 0;
  /** Changes whenever devices or kernels do, and with them the graphs that functions should have. */
  epoch = 0;
  readonly variableUses = new VariableUses();
  /** Throws once the innermost `whileLoop` that is running, or one around it, should stop. */
  checkLoops: (() => void) | undefined;
  /** Set once `close` is called. Queued work goes on, but the program can start no more. */
  closed = false;

  constructor(
    readonly context: Context,
    options: DispatchOptions,
    readonly dispatcher: Dispatcher,
    readonly eager: Executor,
  ) {
    this.executor = eager;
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
    this.placements = new PlacementLog(new Observers(this.reentry, this.options.onWarning));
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

  get isTracing(): boolean {
    return this.executor !== this.eager;
  }

  /** Runs `work` for real, even in the middle of a trace. */
  untraced<T>(work: () => T): T {
    const { executor, eager } = this;
    if (executor === eager) return work();
    this.executor = eager;
    try {
      return this.placements.apart(work);
    } finally {
      this.executor = executor;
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
