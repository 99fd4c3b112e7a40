// What the tests of clusters share.
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext, StatusError, type Context, type DeviceHandle } from 'tensoryard';
import { connectCluster, type ClusterOptions, type ClusterSpec } from 'tensoryard/devices/remote';
import { expect, onTestFinished } from 'vitest';

export const START_MS = 150_000;

/** A context on the cluster, which closes when the test ends. */
export async function connected(spec: ClusterSpec, options?: ClusterOptions) {
  const ctx = await createContext();
  onTestFinished(() => ctx.close({ timeoutMs: 1000 }));
  const cluster = await connectCluster(ctx, spec, options);
  return { ctx, cluster, devices: cluster.devices };
}

export function figuresOf(ctx: Context, { name }: DeviceHandle): Readonly<Record<string, number>> {
  return ctx.memory({ detail: true }).devices[name].detail!;
}

export async function failureOf(work: Promise<unknown> | (() => unknown)): Promise<StatusError> {
  const error = await (typeof work === 'function' ? Promise.resolve().then(work) : work).then(
    () => undefined,
    (thrown) => thrown,
  );
  expect(error).toBeInstanceOf(StatusError);
  return error;
}

/** The test's own timeout bounds it. */
export async function until(holds: () => boolean | Promise<boolean>): Promise<void> {
  for (const end = Date.now() + 50_000; !(await holds()); await sleep(20)) expect(Date.now()).toBeLessThan(end);
}

export function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}
