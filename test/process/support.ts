import { readFileSync } from 'node:fs';
import { processDevice } from 'tensoryard/devices/worker';
import { open } from '../plugins/support.js';

export const DRIVER = new URL('driver.mjs', import.meta.url);

export async function inProcess(options?, rest?) {
  const ctx = await open();
  const device: any = await ctx.register(processDevice({ module: DRIVER, options, ...rest }));
  return { ctx, device, x: ctx.tensor([1, 2], { device }) };
}

/** A zombie exists too. */
export function exists(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

/** For an orphan, which the system may be slow to reap. */
export function isRunning(pid: number): boolean {
  try {
    return !/^State:\s+Z/m.test(readFileSync(`/proc/${pid}/status`, 'utf8'));
  } catch {
    return exists(pid);
  }
}
