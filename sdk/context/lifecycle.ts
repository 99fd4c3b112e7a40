// Registering devices, waiting for them and closing them.
import { chain, ensure, isThenable, recover, settleAll, type Eventual } from '../base/async/future.js';
import { NARROW_TYPES } from '../base/dtype.js';
import { LIMITS } from '../base/limits.js';
import { isObject } from '../base/options.js';
import { invalid, show, SHOWN, StatusError, statusOf } from '../base/status.js';
import type { CustomDevice, Device, DeviceHandle, PhysicalDevice } from '../contract/device.js';
import { Driver } from '../core/driver.js';
import type { Runtime } from '../core/runtime.js';
import { checkDevice } from './define.js';
import { createHost } from './host.js';

export const DEFAULT_CLOSE_TIMEOUT_MS = 10_000;

/** What an asynchronous factory makes. */
export async function made<T>(promise: PromiseLike<T>): Promise<T> {
  try {
    return await promise;
  } catch (cause) {
    if (cause instanceof StatusError) throw cause;
    const { code, message } = statusOf(cause);
    throw new StatusError(code, `A device's factory failed: ${message}`, { hook: 'factory', cause });
  }
}

/** Registers `device`, or disposes of it and throws. */
export async function register(runtime: Runtime, device: Device): Promise<DeviceHandle> {
  const { devices, opening, scheduler } = runtime;
  // Disposing of a device that is in use would break its first registration.
  const inUse = [...devices.all, ...opening].some(({ definition }) => definition === device);
  let driver: Driver | undefined;
  try {
    driver = createDriver(runtime, device);
    opening.add(driver);
    const { host } = driver;
    if (device.open) await scheduler.wait(driver.hooks.call('open', () => device.open!(host)));
    driver.readMembers();
    const methods = driver.hooks.ask('methods', () => device.methods?.(host));
    if (isThenable(methods)) {
      throw invalid(
        `${device.name} cannot be registered: its methods are a promise, or one is named then, so awaiting its handle would call that. Return an object with other names.`,
      );
    }
    checkRegistrable(runtime, driver);
    runtime.ops.addAll(device.ops ?? []);
    devices.add(driver);
    devicesChanged(runtime);
    const { name, label } = driver;
    return Object.freeze(
      Object.defineProperty({ ...(methods as object), name }, SHOWN, { value: `the handle of ${label}` }),
    );
  } catch (error) {
    try {
      if (driver) await driver.close(error as StatusError, DEFAULT_CLOSE_TIMEOUT_MS);
      else if (!inUse && isObject(device) && typeof device.dispose === 'function') await device.dispose();
    } catch (thrown) {
      runtime.options.onWarning(`A device that could not be registered also failed to dispose: ${show(thrown)}`);
    }
    throw error;
  } finally {
    if (driver) opening.delete(driver);
  }
}

/** Kernels that would never run. Their ops would fall back and give right values, so nothing else shows the mistake. */
function warnOfIdleKernels(runtime: Runtime, device: PhysicalDevice): void {
  const warn = (text: string): void => runtime.options.onWarning(`${device.name} ${text}`);
  if (!device.kernels && !device.execute && 'kernel' in device)
    warn('has a member named kernel. Is it meant to be kernels?');
  const kernels = Object.entries(device.kernels ?? {});
  for (const [op] of kernels) {
    if (runtime.ops.find(op) || device.ops?.some((record) => record.name === op)) continue;
    // It may be for an op that is defined later, so only a near miss is taken for a typo.
    const meant = runtime.ops.nearest(op);
    if (meant) warn(`has a kernel for ${op}, which is not an op. Is it meant for ${meant}?`);
  }
  const narrow = device.dtypes
    ? []
    : NARROW_TYPES.filter((dtype) => kernels.some(([, kernel]) => kernel?.dtypes?.includes(dtype)));
  if (narrow.length > 0)
    warn(
      `has kernels for ${narrow.join(', ')}, which it does not store. List what it stores in the device's own dtypes.`,
    );
}

function createDriver(runtime: Runtime, device: Device): Driver {
  const { devices } = runtime;
  runtime.checkOpen();
  checkDevice(device);
  const name = devices.complete(device.name);
  if ([...devices.all, ...runtime.opening].some((other) => other.name === name.toString())) {
    const message = `${device.name} is already registered. Choose another name or index, or unregister that device first.`;
    throw new StatusError('ALREADY_EXISTS', message, { device: name.toString() });
  }
  if (device.kind !== 'custom') warnOfIdleKernels(runtime, device);
  const { over, components = [] } = device as CustomDevice;
  const below = (ref: NonNullable<typeof over>): Driver => {
    try {
      return devices.get(ref);
    } catch (error) {
      throw invalid(`${device.name} cannot be registered: ${(error as Error).message}`);
    }
  };
  const [wrapped, parts] = [over === undefined ? undefined : below(over), components.map(below)];
  checkNesting(device.name, wrapped ? [wrapped] : parts);
  const mesh = parts.find(({ backing }) => backing.hasLayouts);
  if (mesh) {
    throw invalid(
      `${device.name} cannot be registered: ${mesh.label} is a group whose tensors have no parts to take. Make one mesh, with one more axis.`,
    );
  }
  return new Driver(runtime, device, name, wrapped, parts, createHost);
}

/** Bounds the stack that one op needs, and the ops that it becomes, on a device that is built on `bases`. */
function checkNesting(name: string, bases: readonly Driver[]): void {
  const refuse = (why: string): never => {
    throw invalid(`${name} cannot be registered: ${why}`);
  };
  let replicas = 0;
  const visit = ({ over, components }: Driver, depth: number): void => {
    if (depth > LIMITS.deviceDepth)
      refuse(`wrappers and groups would be nested over ${LIMITS.deviceDepth} deep. Use fewer layers.`);
    if (over) return visit(over, depth + 1);
    for (const component of components) visit(component, depth + 1);
    if (components.length === 0 && ++replicas > LIMITS.replicas)
      refuse(`its components, and theirs, come to over ${LIMITS.replicas} devices. Use fewer.`);
  };
  for (const base of bases) visit(base, 1);
}

/** Things may have changed while `open` was awaited. */
function checkRegistrable(runtime: Runtime, driver: Driver): void {
  runtime.checkOpen();
  const failure = driver.failure ?? stackOf(driver).find(({ state }) => state === 'closed')?.failure;
  if (failure) throw failure;
}

function devicesChanged(runtime: Runtime): void {
  const { devices, options } = runtime;
  runtime.epoch++;
  for (const driver of devices.all) driver.host.timeoutMs = options.timeoutMs;
  for (const driver of devices.all) {
    const { timeoutMs } = driver.custom;
    if (timeoutMs) for (const { host } of stackOf(driver)) host.timeoutMs = Math.min(host.timeoutMs, timeoutMs);
  }
}

/** `driver` and all that it is built on. */
export function stackOf(driver: Driver): Driver[] {
  const stack = new Set([driver]);
  for (const { over, components } of stack) for (const below of over ? [over] : components) stack.add(below);
  return [...stack];
}

/**
 * Settles when the work now queued on `drivers` has ended. Failures are left in `runtime.failures`.
 *
 * A read takes up to two steps through each custom device, and a step may reach a device that has been drained. So
 * while there are such reads it goes round again. It never waits for the read itself, which may be waiting for it.
 */
export function drain(runtime: Runtime, drivers: readonly Driver[], rounds?: number): Eventual<void> {
  return chain(drainEach(runtime, drivers), () => {
    if (runtime.readsInSteps === 0) return;
    const left = rounds ?? 2 * drivers.filter(({ isCustom }) => isCustom).length;
    if (left > 0) return runtime.scheduler.nextTurn().after(() => drain(runtime, drivers, left - 1));
  });
}

function drainEach(runtime: Runtime, drivers: readonly Driver[]): Eventual<void> {
  let drained: Eventual<void> = undefined;
  // Last registered first: what a custom device still has to run lands on the devices below it.
  for (const driver of runtime.devices.all.reverse()) {
    if (drivers.includes(driver)) drained = chain(drained, () => drainOne(driver));
  }
  return drained;
}

function drainOne(driver: Driver): Eventual<void> {
  const { definition, host, runtime } = driver;
  const sync = (): Eventual<void> =>
    driver.failure || !definition.sync ? undefined : driver.hooks.call('sync', () => definition.sync!(host));
  return recover(
    () => driver.lane.runLast(sync),
    (error) => runtime.failures.report(error as StatusError),
  );
}

export function clearCaches(runtime: Runtime): Eventual<void> {
  const drivers = runtime.devices.all.filter(({ isCustom }) => !isCustom);
  const clear = (driver: Driver): Eventual<void> =>
    driver.lane.run([], () => {
      driver.runners.clear();
      driver.constants.clear();
      driver.compiler?.clear();
      return driver.failure ? undefined : driver.hooks.call('clearCaches', () => driver.physical.clearCaches?.());
    });
  return chain(drain(runtime, runtime.devices.all), () =>
    chain(settleAll(drivers.map(clear)), () =>
      drain(
        runtime,
        drivers.filter(({ compiler }) => compiler),
      ),
    ),
  );
}

/** @param gone Devices that will have been unregistered by then. */
export function checkRemovable(runtime: Runtime, driver: Driver, gone: readonly Driver[] = []): void {
  const refuse = (why: string): never => {
    throw new StatusError('FAILED_PRECONDITION', `${driver.label} cannot be unregistered: ${why}`, {
      device: driver.name,
    });
  };
  if (driver === runtime.devices.host) refuse('it is the host. Close the context instead.');
  const users = runtime.devices.all.filter(
    (other) => other !== driver && !gone.includes(other) && stackOf(other).includes(driver),
  );
  if (users.length > 0) refuse(`first unregister what is built on it: ${users.map(({ label }) => label).join(', ')}.`);
}

export async function unregister(runtime: Runtime, driver: Driver, timeoutMs: number): Promise<void> {
  checkRemovable(runtime, driver);
  await drainWithin(runtime, [driver], timeoutMs);
  if (runtime.devices.find(driver.name) !== driver) return;
  checkRemovable(runtime, driver);
  runtime.devices.remove(driver);
  devicesChanged(runtime);
  const message = `${driver.label} was unregistered, and its tensors are lost. Copy them off a device before unregistering it.`;
  await driver.close(new StatusError('UNAVAILABLE', message, { device: driver.name }), timeoutMs);
}

/** Closes every device, even if some fail to; the first failure is then thrown. */
export async function closeAll(runtime: Runtime, timeoutMs: number): Promise<void> {
  await drainWithin(runtime, runtime.devices.all, timeoutMs);
  const closed = new StatusError(
    'CANCELLED',
    'The context was closed before this work ended. Await ctx.sync() before closing.',
  );
  const failures: unknown[] = [];
  for (const driver of runtime.devices.all.reverse()) {
    if (runtime.devices.find(driver.name) !== driver) continue;
    runtime.devices.remove(driver);
    await driver.close(closed, timeoutMs).catch((error) => failures.push(error));
  }
  if (failures.length > 0) throw failures[0];
}

async function drainWithin(runtime: Runtime, drivers: readonly Driver[], timeoutMs: number): Promise<void> {
  const { scheduler } = runtime;
  const deadline = new AbortController();
  const cancel = scheduler.setDeadline(timeoutMs, () => deadline.abort());
  // Past the deadline, closing the device fails whatever is left.
  await scheduler
    .wait(
      ensure(() => drain(runtime, drivers), cancel),
      deadline.signal,
    )
    .catch(() => undefined);
}
