// Placement decisions as data: before an op runs for `ctx.explain`, and as it runs for observers.
import { bytesOf } from '../base/shape.js';
import type { Attrs } from '../contract/attrs.js';
import type { Explanation, InputCopy } from '../contract/explanation.js';
import type { Operand } from '../contract/tensor.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, TensorHandle } from '../core/handle.js';
import { withChildren } from '../core/placement-log.js';
import type { Request } from '../core/registry.js';
import type { Runtime } from '../core/runtime.js';
import { Storage } from '../core/storage.js';
import { describeCall, labelError, prepareCall, variesByPart } from './check.js';
import { getsPieces } from './composite.js';
import { checkCopies, decide, placedInputs, type Decision } from './physical.js';
import { place, type Placement } from './placement.js';
import { dryRun, type DecomposedOp, type Strategy } from './strategy.js';
import { needsCopy } from './transfer.js';

/** What would happen to an op, down to the physical devices. It throws what the op would throw. */
export function explain(
  runtime: Runtime,
  name: string,
  operands: readonly Operand[],
  attrs: Attrs | undefined,
  request: Request | undefined,
): Explanation {
  runtime.reentry.check();
  const signature = runtime.ops.get(name);
  let call: Call | undefined;
  try {
    call = prepareCall(runtime, signature, operands, attrs, (handle) =>
      handle.backing.hasLayouts ? readOnMesh(handle) : valueBehind(handle).share(),
    );
    return explainDeeply(call, request);
  } catch (error) {
    throw labelError(runtime, error, signature.name);
  } finally {
    if (call) disposeAll(call.temporaries);
  }
}

function explainDeeply(call: Call, request: Request | undefined): Explanation {
  const placement = place(call, request);
  const { device } = placement;
  const { devices, scopes } = call.runtime;
  if (!device.isCustom) checkCopies(call, device, scopes.current().copyPolicy, () => undefined);
  else if (!variesByPart(call)) describeCall(call);
  // What a mesh does depends on its inputs' layouts, so it is asked to go through the motions.
  if (device.hasLayouts) return call.runtime.dispatcher.rehearse(call, request ?? devices.requestFor(device.name));
  const step = explainPlacement(call, placement, request, true);
  if (device.isCustom && getsPieces(device, call)) {
    const [children, here] = [[] as Explanation[], request ?? devices.requestFor(device.name)];
    dryRun(call, describeCall(call), device, (piece) => children.push(explainDeeply(piece, here)));
    return withChildren(step, children);
  }
  const below = (target: Driver, open: (input: TensorHandle) => TensorHandle | undefined): Explanation => {
    const inputs = call.inputs.map((input) =>
      input.storage.device === device ? lookInside(input, target, open) : input,
    );
    return explainDeeply({ ...call, inputs }, devices.requestFor(target.name));
  };
  if (device.over) return withChildren(step, [below(device.over, ({ inner }) => inner)]);
  if (device.components.length === 0 || call.signature.role === 'group') return step;
  return { ...step, children: device.components.map((component, k) => below(component, ({ parts }) => parts?.[k])) };
}

/** One decision, without what a custom device then does. */
export function explainPlacement(
  call: Call,
  { device, reason }: Placement,
  request: Request | undefined,
  withSteps = false,
  decided?: Decision,
): Explanation {
  // Every traced op is explained, and spreading an object would take much of that time.
  const stepBy = (by: Explanation['by'], copies: InputCopy[] = [], children: Explanation[] = []): Explanation => ({
    op: call.signature.name,
    requested: request?.text ?? '',
    device: device.name,
    reason,
    copies,
    children,
    by,
  });
  if (device.isCustom) return stepBy(getsPieces(device, call) ? 'decomposition' : 'custom');
  if (variesByPart(call)) return stepBy('kernel', copiesTo(call, device));
  const { op, strategy } = decided ?? decide(call, device);
  if (strategy.how !== 'fallback') {
    const children = withSteps && strategy.how === 'decomposition' ? explainSteps(strategy.steps, device) : [];
    return stepBy(runBy(strategy), strategy.how === 'fold' ? [] : copiesTo(call, device), children);
  }
  const { host } = call.runtime.devices;
  const bytesBack = op.outputs.reduce((sum, spec) => sum + (device.stores(spec.dtype) ? bytesOf(spec) : 0), 0);
  const declined = { device: device.name, why: strategy.why, bytesBack };
  return { ...explainPlacement(call, { device: host, reason: 'fallback' }, request, withSteps), declined };
}

/** A direct copy, as if it were an op named `Copy`. */
export function explainCopy(tensor: TensorHandle, device: Driver): Explanation {
  const { name } = device;
  const moves = device.isCustom ? false : needsCopy(innermost(tensor), device);
  const copies = moves ? [{ input: 0, from: tensor.device, to: name, bytes: tensor.storage.bytes }] : [];
  return {
    op: 'Copy',
    requested: name,
    device: name,
    reason: 'scope',
    by: device.isCustom ? 'custom' : 'sdk',
    copies,
    children: [],
  };
}

function runBy({ how }: Strategy): Explanation['by'] {
  if (how === 'compiling') return 'kernel';
  return how === 'kernel' || how === 'decomposition' ? how : 'sdk';
}

function explainSteps(steps: readonly DecomposedOp[], device: Driver): Explanation[] {
  return steps.map(({ op, strategy }) => ({
    op,
    requested: device.name,
    device: device.name,
    reason: 'scope',
    by: runBy(strategy),
    copies: [],
    children: strategy.how === 'decomposition' ? explainSteps(strategy.steps, device) : [],
  }));
}

function copiesTo(call: Call, device: Driver): InputCopy[] {
  const copied = new Set<unknown>();
  return placedInputs(call).flatMap((input) => {
    const tensor = call.inputs[input];
    const source = innermost(tensor);
    const isNewConstant = device.constants.takes(source) && !device.constants.has(source);
    if (!(isNewConstant || needsCopy(source, device)) || copied.has(source.storage)) return [];
    copied.add(source.storage);
    return [{ input, from: tensor.device, to: device.name, bytes: tensor.storage.bytes }];
  });
}

function innermost(tensor: TensorHandle): TensorHandle {
  const { inner } = tensor;
  return inner ? innermost(inner) : tensor;
}

/** Reading a variable on a mesh only shares its parts, and gives the layout that an explanation depends on. */
function readOnMesh(given: TensorHandle): TensorHandle {
  const handle = innermost(given);
  const { runtime, device } = handle;
  return runtime.placements.replay(
    [],
    () =>
      runtime.dispatcher.executeOn(
        runtime,
        'ReadVariableOp',
        [handle],
        undefined,
        runtime.devices.requestFor(device),
      )[0],
  );
}

/** Stands for the value of a variable without reading it. Borrowed, and only good for placement. */
function valueBehind({ shape, storage }: TensorHandle): TensorHandle {
  const { dtype, value } = storage.cell!;
  return new TensorHandle(dtype, value?.shape ?? shape, value?.storage ?? storage);
}

/** What is inside an input of a custom device, or a stand-in on `target` while that is pending. */
function lookInside(
  input: TensorHandle,
  target: Driver,
  open: (input: TensorHandle) => TensorHandle | undefined,
): TensorHandle {
  const inside = open(input);
  if (!inside) return new TensorHandle(input.dtype, input.shape, new Storage(target, input.storage.bytes, 'kernel'));
  return inside.dtype === 'resource' && input.dtype !== 'resource' ? valueBehind(inside) : inside;
}
