// What a device may ask of its context.
import { Future, onRejection } from '../base/async/future.js';
import type { DeviceHost } from '../contract/device.js';
import type { Driver, LiveHost } from '../core/driver.js';
import { checkTensor } from '../core/handle.js';
import { copyObserved, dispatch, executeOn } from '../dispatch/dispatcher.js';
import { explain } from '../dispatch/explain.js';
import { compileOn } from '../graph/interpret.js';

export function createHost(driver: Driver): LiveHost {
  const { runtime } = driver;
  const { devices, scheduler } = runtime;
  // One guard per poll, so that watching the same poll twice adds nothing.
  const guarded = new WeakMap<() => boolean, () => boolean>();
  // Later, so that the device gets no `release` in the middle of its own work.
  const dropMirrors = (): void => scheduler.post(() => driver.dropMirrors());
  const label: DeviceHost['label'] = (thrown, hook, op) => {
    const error = driver.hooks.stamp(thrown, hook, op);
    // The device is full, or a copy has failed. That may be a mirror, which would fail every later op on its source.
    if (error.code === 'RESOURCE_EXHAUSTED' || error.hook === 'copyIn' || error.hook === 'copyFrom') dropMirrors();
    return error;
  };
  return {
    name: driver.name,
    context: runtime.context,
    over: driver.over?.name,
    components: Object.freeze(driver.components.map((component) => component.name)),
    timeoutMs: runtime.options.timeoutMs,
    doorbell: scheduler.doorbell,

    execute: (op, inputs, attrs, device) => executeOn(runtime, op, inputs, attrs, devices.requestFor(device)),
    explain: (op, inputs, attrs, device) => explain(runtime, op, inputs, attrs, devices.requestFor(device)),
    copy: (tensor, device, options) =>
      copyObserved(checkTensor(runtime, tensor, 'copy'), devices.get(device), options?.literal),
    compile: (graph, device, runNode) => compileOn(graph, devices.get(device), runNode),
    retain: (tensor) => checkTensor(runtime, tensor, 'retain').share(),
    dispatch: (op, inputs, attrs) => dispatch(runtime, op, inputs, attrs, driver),
    componentsOf: (device) => devices.get(device).backing.host.components,
    record: (op) => runtime.ops.find(op)?.record,
    collective: (pieces, collective) =>
      runtime.executor.collective(
        pieces.map((piece) => checkTensor(runtime, piece, 'collective')),
        collective,
      ),

    isExplaining: () => runtime.placements.watched,
    note: (notes) => runtime.placements.note(notes),
    currentTrace: () => runtime.executor.trace,
    timing: runtime.spans.any,
    recordSpan: (span) => runtime.spans.tell({ ...span, device: driver.name }),

    label,
    fail(op, thrown, hook = 'execute') {
      const error = label(thrown, hook, op);
      runtime.failures.report(error);
      driver.hasFailedLate = true;
      return error;
    },
    lost: (reason) => driver.lose(reason),
    recovered: () => driver.recover(),
    dropMirrors,
    defer: () => new Future(scheduler),
    watch(poll) {
      if (!guarded.has(poll)) guarded.set(poll, () => pollSafely(driver, poll));
      scheduler.watch(guarded.get(poll)!);
    },
  };
}

function pollSafely(driver: Driver, poll: () => boolean): boolean {
  try {
    const isAwaited = driver.state !== 'closed' && poll();
    if (typeof isAwaited === 'boolean') return isAwaited;
    onRejection(isAwaited, (thrown) => driver.lose(thrown));
    return driver.state === 'ready' && Boolean(isAwaited);
  } catch (thrown) {
    driver.lose(thrown);
    return false;
  }
}
