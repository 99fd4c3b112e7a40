// One component of each kind.
import type { Context } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import arrayDevice from './array-device.mjs';

const module = new URL('./array-device.mjs', import.meta.url);

/** Each is one replica, with index `k` in its name. `options` go to the array device, if it has one. */
export const KINDS = {
  cpu: (ctx: Context, k: number) => ctx.register(cpuDevice({ name: `CPU:${k + 1}`, threads: 1 })),
  plugin: (ctx: Context, k: number, options = {}) => ctx.register(arrayDevice({ name: `ARRAY:${k}`, ...options })),
  async: (ctx: Context, k: number, options = {}) => KINDS.plugin(ctx, k, { ...options, async: true }),
  narrow: (ctx: Context, k: number, options = {}) => KINDS.plugin(ctx, k, { ...options, dtypes: ['float32'] }),
  worker: (ctx: Context, k: number, options = {}) =>
    ctx.register(workerDevice({ name: `ARRAY:${k}`, module, options })),
  wrapper: async (ctx: Context, k: number, options = {}) =>
    ctx.register(loggingDevice({ name: `LOG:${k}`, over: await KINDS.plugin(ctx, k, options), sink() {} })),
  group: async (ctx: Context, k: number, options = {}) =>
    ctx.register(parallelDevice({ name: `INNER:${k}`, components: [await KINDS.plugin(ctx, k, options)] })),
};
export type Kind = keyof typeof KINDS;
