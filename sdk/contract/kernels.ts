// Kernels that plugins register for a type of device.
import type { TensorData, ValueType } from '../base/dtype.js';
import type { Attrs } from './attrs.js';
import type { DeviceOp, Eventually, Support } from './device.js';
import type { ModuleRef } from './modules.js';
import type { OpSpec } from './op.js';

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
export interface KernelCode<Payload = TensorData, State = unknown, A = Attrs> {
  supports?(op: OpSpec<A>): Support;
  /** Runs on first use, once per device, thread and set of attributes. */
  create?(use: { readonly device: string; readonly attrs: A }): State;
  /** One payload per output, handed over. */
  run(op: DeviceOp<Payload, A>, state: State): Eventually<readonly Payload[]>;
  /** Runs at `ctx.clearCaches`, and when the device is closed. */
  delete?(state: State): void;
}

/** The code is given in place, and runs on the dispatching thread; or by module, and runs on the device's. */
export type KernelDefinition<Payload = TensorData, State = unknown, A = Attrs> = KernelTarget &
  (KernelCode<Payload, State, A> | KernelModule<Payload, State, A>);

export interface KernelModule<Payload, State, A> extends ModuleRef {
  /** What the module would give, if the plugin has that already. It spares the dispatching thread the import. */
  readonly loaded?: KernelCode<Payload, State, A>;
}
