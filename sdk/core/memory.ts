// How much the devices hold: the figures behind `ctx.memory`, and the context's limit.
import { totalmem } from 'node:os';
import { StatusError } from '../base/status.js';
import type { DeviceMemory, MemoryReport } from '../contract/context.js';
import type { Driver } from './driver.js';
import { FREE_TENSORS_HINT } from './lifetimes.js';
import type { Runtime } from './runtime.js';

export function memoryOf({ devices, lifetimes, closed }: Runtime, detail: boolean): MemoryReport {
  const cached = new Set(devices.all.flatMap(({ constants }) => constants.idle));
  const entries = devices.all
    .filter(({ isCustom }) => !isCustom)
    .map((driver): [string, DeviceMemory] => {
      const { count, bytes, peakBytes, mirrored } = driver.store;
      const mirrorBytes = [...mirrored].reduce((sum, source) => sum + (cached.has(source) ? 0 : source.bytes), 0);
      const idle = [...cached].filter(({ device }) => device === driver);
      const cachedBytes = idle.reduce((sum, constant) => sum + constant.bytes, 0);
      const held = { buffers: count - idle.length, bytes: bytes - cachedBytes, mirrorBytes };
      if (!detail) return [driver.name, held];
      const own = detailOf(driver);
      return [driver.name, { ...held, peakBytes, cachedBytes, ...(own && { detail: own }) }];
    });
  const bytes = entries.reduce((sum, [, device]) => sum + device.bytes, 0);
  return { tensors: closed ? 0 : lifetimes.count, bytes, devices: Object.fromEntries(entries) };
}

function detailOf(driver: Driver): DeviceMemory['detail'] {
  try {
    return driver.hooks.ask('memory', () => driver.definition.memory?.());
  } catch (error) {
    if (driver.failure) return undefined;
    throw error;
  }
}

/** A device on plain arrays is never told that memory is short: the system ends the process instead. */
export function defaultMemoryLimit(): number {
  return Math.floor(0.75 * Math.min(totalmem(), process.constrainedMemory() || Infinity));
}

/** Frees what optimizers keep, as `Evictable` describes. */
export function evict({ evictables }: Runtime, device: Driver | undefined, canWait: boolean): boolean {
  return [...evictables].some((holder) => holder.evict(device, canWait));
}

/** Drops the mirrors and then what optimizers keep, and throws if the devices still hold too much. */
export function getUnderLimit(runtime: Runtime): void {
  const { devices, localMemory } = runtime;
  const { memoryLimit } = runtime.options;
  for (const device of devices.all) device.dropMirrors();
  while (localMemory.bytes > memoryLimit && evict(runtime, undefined, true));
  if (localMemory.bytes <= memoryLimit) return;
  throw new StatusError(
    'RESOURCE_EXHAUSTED',
    `The tensors on this machine take ${localMemory.bytes} bytes, over the context's memoryLimit of ${memoryLimit}. ` +
      `${FREE_TENSORS_HINT} Raise memoryLimit if the devices have room for more.`,
  );
}
