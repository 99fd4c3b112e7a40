// Dispatches an op: check, place, run, and hand the outputs to the program.
import type { Attrs } from '../contract/attrs.js';
import type { CopyPolicy } from '../contract/context.js';
import type { Operand } from '../contract/tensor.js';
import { holdBack } from '../core/backpressure.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import { getUnderLimit } from '../core/memory.js';
import type { Request } from '../core/registry.js';
import type { Runtime } from '../core/runtime.js';
import { describeCall, labelError, prepareCall } from './check.js';
import { getsPieces, runPieces } from './composite.js';
import { explainCopy, explainPlacement } from './explain.js';
import { fold, isAboutShapes } from './fold.js';
import { decide, hasCustomInput, runPhysical } from './physical.js';
import { place, type Placement } from './placement.js';
import { copyTo } from './transfer.js';

/**
 * Runs an op for the program, under its scopes.
 * @param addressee The device to run on whatever the scope, unless the scope is one of its wrappers.
 */
export function dispatch(
  runtime: Runtime,
  name: string,
  operands: readonly Operand[],
  attrs: Attrs | undefined,
  addressee?: Driver,
): TensorHandle[] {
  const scope = runtime.scopes.current();
  if (scope.interceptor) return scope.interceptor.dispatch(name, operands, attrs, addressee);
  // Freeing a variable is one way out of a full context, so it needs no room.
  if (name === 'DestroyResourceOp') runtime.checkOpen();
  else beforeWork(runtime);
  const signature = runtime.ops.get(name);
  let call: Call | undefined;
  try {
    const request = addressee ? addressTo(addressee, scope.request) : scope.request;
    call = prepareCall(runtime, signature, operands, attrs, addressee ? readWhereItIs : readInScope);
    if (name === 'ReadVariableOp') runtime.variableUses.noteRead(call.inputs[0].storage.cell);
    const placement = scope.dryRun ? undefined : place(call, request);
    const outputs = placement ? run(call, placement, request, scope.copyPolicy) : scope.dryRun!(call);
    for (let i = 0; i < outputs.length; i++) runtime.lifetimes.track(outputs[i], scope.tidy);
    if (placement) scope.recorder?.recordCall(call, outputs, placement.device);
    return outputs;
  } catch (error) {
    throw labelError(runtime, error, signature.name);
  } finally {
    if (call) disposeAll(call.temporaries);
  }
}

/** Runs an op for a device or for the SDK, below all scopes. The outputs are the caller's. */
export function executeOn(
  runtime: Runtime,
  name: string,
  operands: readonly Operand[],
  attrs: Attrs | undefined,
  request: Request,
  policy: CopyPolicy = runtime.scopes.current().copyPolicy,
  donations?: ReadonlySet<number>,
): TensorHandle[] {
  runtime.reentry.check();
  const signature = runtime.ops.get(name);
  let call: Call | undefined;
  try {
    call = prepareCall(runtime, signature, operands, attrs, readBelowScopes);
    return run(donations ? { ...call, donations } : call, place(call, request), request, policy);
  } catch (error) {
    throw labelError(runtime, error, signature.name);
  } finally {
    if (call) disposeAll(call.temporaries);
  }
}

function run(call: Call, placement: Placement, request: Request | undefined, policy: CopyPolicy): TensorHandle[] {
  return call.runtime.placements.watched
    ? runObserved(call, placement, request, policy)
    : runOn(placement.device, call, request, policy);
}

function runObserved(
  call: Call,
  placement: Placement,
  request: Request | undefined,
  policy: CopyPolicy,
): TensorHandle[] {
  const { device } = placement;
  const decided = device.isCustom || hasCustomInput(call) ? undefined : decide(call, device);
  return call.runtime.placements.record(explainPlacement(call, placement, request, false, decided), () =>
    decided ? runPhysical(call, device, policy, decided) : runOn(device, call, request, policy),
  );
}

function runOn(device: Driver, call: Call, request: Request | undefined, policy: CopyPolicy): TensorHandle[] {
  if (!device.isCustom) return runPhysical(call, device, policy);
  // Whole tensors have one shape, so no component need work it out.
  if (device.hasLayouts && isAboutShapes(call)) return fold(call, describeCall(call), call.runtime.devices.host);
  return getsPieces(device, call)
    ? runPieces(call, device, request, policy)
    : call.runtime.executor.custom(call, device, request, policy);
}

/** `tensor.to(device)`. */
export function moveTensor(tensor: TensorHandle, device: Driver): TensorHandle {
  const { runtime } = device;
  beforeWork(runtime);
  const scope = runtime.scopes.current();
  const moved = runtime.lifetimes.track(copyObserved(tensor, device), scope.tidy);
  scope.recorder?.recordCopy(tensor, moved);
  return moved;
}

/** `copyTo`, seen by the context's observers. */
export function copyObserved(tensor: TensorHandle, device: Driver, literal = false): TensorHandle {
  const { placements, reentry } = device.runtime;
  reentry.check();
  if (!placements.watched || tensor.storage.isVirtual) return copyTo(tensor, device, literal);
  return placements.record(explainCopy(tensor, device), () => copyTo(tensor, device, literal));
}

/** Before each op, copy or tensor that the program starts: checks the limits, and applies backpressure. */
export function beforeWork(runtime: Runtime): void {
  runtime.checkOpen();
  runtime.reentry.check();
  runtime.lifetimes.checkRoom();
  if (runtime.localMemory.bytes > runtime.options.memoryLimit) getUnderLimit(runtime);
  // A loop that never awaits would otherwise leave waiting copies undone until its next read.
  if (runtime.scheduler.busy) runtime.scheduler.advance();
  if (runtime.crowded.size > 0) holdBack(runtime);
}

function addressTo(device: Driver, scoped: Request | undefined): Request {
  const { devices } = device.runtime;
  if (device.state === 'closed') throw device.hooks.refusal('execute');
  return scoped && devices.find(scoped.text)?.covers(device) ? scoped : devices.requestFor(device.name);
}

function readBelowScopes(handle: TensorHandle): TensorHandle {
  const { runtime, device } = handle;
  return executeOn(runtime, 'ReadVariableOp', [handle], undefined, runtime.devices.requestFor(device))[0];
}

export function readInScope(handle: TensorHandle): TensorHandle {
  return dispatch(handle.runtime, 'ReadVariableOp', [handle], undefined)[0];
}

export function readWhereItIs(handle: TensorHandle): TensorHandle {
  return dispatch(handle.runtime, 'ReadVariableOp', [handle], undefined, handle.storage.device)[0];
}
