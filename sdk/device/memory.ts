// The figures behind `ctx.memory`.
import type { Runtime } from '../runtime.js';

export interface DeviceMemory {
  /** Payloads. Tensors that share storage count once. */
  readonly buffers: number;
  readonly bytes: number;
  /** The part of `bytes` that mirrors tensors on other devices. */
  readonly mirrorBytes: number;
  /** The device's own figures. */
  readonly detail?: Readonly<Record<string, number>>;
}

export interface MemoryReport {
  readonly tensors: number;
  readonly bytes: number;
  /** Each physical device, by full name. */
  readonly devices: Readonly<Record<string, DeviceMemory>>;
}

export function memoryOf({ devices, lifetimes, closed }: Runtime, detail: boolean): MemoryReport {
  const entries = devices.all
    .filter(({ isCustom }) => !isCustom)
    .map((driver): [string, DeviceMemory] => {
      const { count: buffers, bytes, mirrored } = driver.store;
      const mirrorBytes = [...mirrored].reduce((sum, source) => sum + source.bytes, 0);
      const own = detail && driver.ask('memory', () => driver.definition.memory?.());
      return [driver.name, { buffers, bytes, mirrorBytes, ...(own && { detail: own }) }];
    });
  const bytes = entries.reduce((sum, [, device]) => sum + device.bytes, 0);
  return { tensors: closed ? 0 : lifetimes.count, bytes, devices: Object.fromEntries(entries) };
}
