// A wrapper: it stores nothing, and sees each op on its way to another device. This one counts them.
import { NUMBER_TYPES, wrapDevice, type Device } from 'tensoryard/plugin';

export interface DeviceOptions {
  /** Default: `__TYPE__:0`. */
  readonly name?: string;
  /** The device that does the work. Default: `CPU:0`. */
  readonly over?: string;
}

/** What the handle from `ctx.register` offers. */
export interface DeviceMethods {
  /** How often each op has run. */
  counts(): Record<string, number>;
}

export default function createDevice({ name = '__TYPE__:0', over = 'CPU:0' }: DeviceOptions = {}): Device<
  unknown,
  DeviceMethods
> {
  const counts = new Map<string, number>();
  return wrapDevice<DeviceMethods>({
    name,
    over,
    // Without a list, tensors of the last three are refused.
    dtypes: [...NUMBER_TYPES, 'bool', 'string', 'float16', 'bfloat16', 'int8'],
    // The inputs are unwrapped and borrowed. `next` takes any op, so a wrapper may also replace one.
    execute(op, next) {
      counts.set(op.name, (counts.get(op.name) ?? 0) + 1);
      return next(op);
    },
    methods: () => ({ counts: () => Object.fromEntries(counts) }),
  });
}
