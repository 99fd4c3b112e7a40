// Kernels that plugins register for a type of device.
import type { DeviceOp, Eventually, Support } from '../contract/device.js';
import type { Attrs } from '../contract/attrs.js';
import type { OpSpec } from '../contract/op.js';
import { StatusError } from '../base/status.js';
import type { TensorData, ValueType } from '../base/dtype.js';
import type { ModuleRef, ResolvedModule } from '../contract/modules.js';

/** Which calls a kernel is for. */
export interface KernelTarget {
  /** It need not be defined yet. */
  readonly op: string;
  /** Such as `CPU`. The kernel serves every physical device of that type. */
  readonly deviceType: string;
  /** Constrains the op's main type attribute. */
  readonly dtypes?: readonly ValueType[];
  /** The highest wins. Default: 0. The device's own kernel comes just before -1. */
  readonly priority?: number;
  /** It then runs only for calls whose `_kernel` attribute is this. */
  readonly label?: string;
  /** Names of further inputs that it reads as `value` rather than as a payload. Each costs a blocking read. */
  readonly hostInputs?: readonly string[];
}

/** On a CPU device a payload is a typed array. So it is for a function kernel on a worker device. */
export interface KernelCode<Payload = TensorData, State = unknown> {
  supports?(op: OpSpec): Support;
  /** Runs on first use, once per device, thread and set of attributes. */
  create?(use: { readonly device: string; readonly attrs: Attrs }): State;
  /** One payload per output, handed over. */
  run(op: DeviceOp<Payload>, state: State): Eventually<readonly Payload[]>;
  /** Runs at `ctx.clearCaches`, and when the device is closed. */
  delete?(state: State): void;
}

/** The code is given in place, and runs on the dispatching thread; or by module, and runs on the device's. */
export type KernelDefinition<Payload = TensorData, State = unknown> = KernelTarget &
  (KernelCode<Payload, State> | KernelModule<Payload, State>);

export interface KernelModule<Payload, State> extends ModuleRef {
  /** What the module would give, if the plugin has that already. It spares the dispatching thread the import. */
  readonly loaded?: KernelCode<Payload, State>;
}

export interface RegisteredKernel extends KernelTarget {
  readonly plugin: string;
  readonly priority: number;
  readonly code: KernelCode<unknown>;
  readonly source: ResolvedModule | undefined;
}

export class KernelTable {
  /** By op, highest priority first. */
  readonly #byOp = new Map<string, readonly RegisteredKernel[]>();

  of(op: string): readonly RegisteredKernel[] | undefined {
    return this.#byOp.size === 0 ? undefined : this.#byOp.get(op);
  }

  add(kernel: RegisteredKernel): void {
    const others = this.of(kernel.op) ?? [];
    const rival = others.find((other) => isTie(kernel, other));
    if (rival) {
      const message = `${kernel.op} already has a kernel ${describeKernel(rival)}. Give this one another priority, label or dtypes.`;
      throw new StatusError('ALREADY_EXISTS', message, { op: kernel.op });
    }
    this.#byOp.set(
      kernel.op,
      [...others, kernel].sort((a, b) => b.priority - a.priority),
    );
  }

  remove(kernel: RegisteredKernel): void {
    this.#byOp.set(
      kernel.op,
      (this.of(kernel.op) ?? []).filter((other) => other !== kernel),
    );
  }
}

function isTie(a: RegisteredKernel, b: RegisteredKernel): boolean {
  const overlap = !a.dtypes || !b.dtypes || a.dtypes.some((dtype) => b.dtypes!.includes(dtype));
  return overlap && a.deviceType === b.deviceType && a.priority === b.priority && a.label === b.label;
}

export function describeKernel({ deviceType, dtypes, priority, label, plugin }: RegisteredKernel): string {
  const labelled = label === undefined ? '' : `, label '${label}'`;
  return `for ${deviceType} (${dtypes?.join(', ') ?? 'all dtypes'}; priority ${priority}${labelled}) from plugin ${plugin}`;
}
