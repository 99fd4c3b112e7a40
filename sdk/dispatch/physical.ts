// Running an op that has been placed on a physical device.
import { formatSpec, sameShape } from '../base/shape.js';
import { invalid, StatusError } from '../base/status.js';
import type { CopyPolicy } from '../contract/context.js';
import type { Tensor } from '../contract/tensor.js';
import type { Call, DescribedOp } from '../core/call.js';
import type { Compiling } from '../core/compiler.js';
import type { Driver } from '../core/driver.js';
import { checkTensor, disposeAll, TensorHandle } from '../core/handle.js';
import type { Runner } from '../core/runners.js';
import { bareScope, tidy } from '../core/scope.js';
import { describeCall, readHostInputs, unplacedTensor } from './check.js';
import { computeOnHost, fold, rememberResults } from './fold.js';
import { runKernel } from './kernel-call.js';
import { runLater } from './later.js';
import { chooseStrategy, type Strategy } from './strategy.js';
import { copyTo, residentOn, toPhysical } from './transfer.js';
import { runVariableOp } from './variables.js';

/** An op's outputs, and how its device is to make them. */
export interface Decision {
  readonly op: DescribedOp;
  readonly strategy: Strategy;
}

export function decide(call: Call, device: Driver): Decision {
  const op = describeCall(call);
  return { op, strategy: chooseStrategy(call, op, device) };
}

export function hasCustomInput({ inputs }: Call): boolean {
  for (let i = 0; i < inputs.length; i++) if (inputs[i].storage.device.isCustom) return true;
  return false;
}

/** @param decided Only for a call with no input on a custom device. */
export function runPhysical(call: Call, device: Driver, policy: CopyPolicy, decided?: Decision): TensorHandle[] {
  if (policy !== 'silent') checkCopies(call, device, policy, call.runtime.options.onWarning);
  if (decided) return runDescribed(call, decided.op, device, decided.strategy);
  return hasCustomInput(call) && call.signature.role !== 'group'
    ? runCopiedOut(call, device)
    : runDescribed(call, describeCall(call), device);
}

function runCopiedOut(call: Call, device: Driver): TensorHandle[] {
  const { signature, inputs } = call;
  const lowered: TensorHandle[] = [];
  try {
    inputs.forEach((input, i) =>
      lowered.push(signature.isHostInput(i, inputs.length) ? input.share() : toPhysical(input)),
    );
    const physical = { ...call, inputs: lowered };
    return runDescribed(physical, describeCall(physical), device);
  } finally {
    disposeAll(lowered);
  }
}

/** Positions of the inputs whose values the device needs. */
export function placedInputs({ signature, inputs }: Call): number[] {
  if (signature.role === 'static') return [];
  return [...inputs.keys()].filter((i) => inputs[i].dtype !== 'resource' && !signature.isHostInput(i, inputs.length));
}

/** Applies the copy policy to each input that is on another physical device. */
export function checkCopies(call: Call, device: Driver, policy: CopyPolicy, warn: (message: string) => void): void {
  const { name } = call.signature;
  // Identity is how one copies on purpose.
  if (policy === 'silent' || name === 'Identity') return;
  for (const i of placedInputs(call)) {
    const input = call.inputs[i];
    const { device: from, isVirtual } = input.storage;
    if (from === device || from.isCustom || isVirtual || (policy === 'silent_for_int32' && input.dtype === 'int32'))
      continue;
    const misplaced = `input ${i} (${formatSpec(input)}) is on ${from.name}, but the op runs on ${device.name}`;
    const remedy = `Move it first with .to('${device.label}').`;
    if (policy === 'warn') warn(`${name}: ${misplaced}, so it is copied. ${remedy}`);
    else throw invalid(`${misplaced}, and the copy policy is '${policy}'. ${remedy}`);
  }
}

function runDescribed(
  call: Call,
  op: DescribedOp,
  device: Driver,
  strategy = chooseStrategy(call, op, device),
): TensorHandle[] {
  switch (strategy.how) {
    case 'kernel':
      if (strategy.hostInputs) readHostInputs(call, op, strategy.hostInputs);
      return call.runtime.executor.kernel(call, op, device, strategy);
    case 'compiling':
      return runCompiling(call, op, device, strategy);
    case 'view':
      return runView(call, op, device);
    case 'fold':
      return call.inputs.length > 0 ? fold(call, op, device) : runConstant(call, op, device);
    case 'variable':
      return runVariableOp(call, op, device);
    case 'decomposition':
      return runDecomposition(call, op, device);
    case 'fallback':
      return runOnHost(call, op, device);
  }
}

function runCompiling(call: Call, op: DescribedOp, device: Driver, compiling: Compiling): TensorHandle[] {
  const { runtime } = call;
  // A graph needs no runner.
  if (runtime.isTracing) return runtime.executor.kernel(call, op, device, {} as Runner);
  const outputs = runLater(op.name, device, compiling.pending!, call.inputs, op.outputs, (inputs) => {
    const runner = compiling.runner();
    if (runner) return runKernel({ ...call, inputs }, op, device, runner);
    return runtime.placements.tellingFallbacks(() =>
      runtime.dispatcher.executeOn(
        runtime,
        op.name,
        inputs,
        op.attrs,
        runtime.devices.requestFor(device.name),
        'silent',
      ),
    );
  });
  rememberResults(call, op, outputs);
  return outputs;
}

/** One tensor per output, or none if making one fails. */
function collect(
  op: DescribedOp,
  make: (spec: DescribedOp['outputs'][number], index: number) => TensorHandle,
): TensorHandle[] {
  const outputs: TensorHandle[] = [];
  try {
    op.outputs.forEach((spec, i) => outputs.push(make(spec, i)));
    return outputs;
  } catch (error) {
    disposeAll(outputs);
    throw error;
  }
}

function runView({ inputs }: Call, op: DescribedOp, device: Driver): TensorHandle[] {
  return collect(op, ({ dtype, shape }, i) =>
    dtype === 'resource' ? inputs[i].share() : new TensorHandle(dtype, shape, residentOn(inputs[i], device)),
  );
}

function runConstant(call: Call, op: DescribedOp, device: Driver): TensorHandle[] {
  const { runtime } = call;
  const results = computeOnHost(call, op);
  return collect(op, ({ dtype, shape }, i) => {
    using literal = unplacedTensor(runtime, { dtype, shape, data: results[i] });
    return copyTo(literal, device, true);
  });
}

function runDecomposition(call: Call, op: DescribedOp, device: Driver): TensorHandle[] {
  const { runtime, signature, inputs, attrs } = call;
  let outputs: TensorHandle[] = [];
  tidy(runtime, { ...bareScope('silent'), request: runtime.devices.requestFor(device.name) }, () => {
    // An upload to the host's own memory costs no more than looking for it, and a graph keeps its constants itself.
    const user = device.physical.hostMemory || runtime.isTracing ? 0 : 1;
    let results: Tensor[];
    device.constants.users += user;
    try {
      results = signature.decompose({ inputs, specs: op.inputs, attrs, outputs: op.outputs })!;
    } finally {
      device.constants.users -= user;
    }
    outputs = collect(op, (spec, i) => {
      const result = checkTensor(runtime, results[i], `output ${i} of its decomposition`);
      if (result.dtype === spec.dtype && sameShape(result.shape, spec.shape)) return copyTo(result, device);
      throw new StatusError(
        'INTERNAL',
        `output ${i} of its decomposition is ${formatSpec(result)}, not ${formatSpec(spec)}.`,
      );
    });
  });
  return outputs;
}

function runOnHost(call: Call, op: DescribedOp, device: Driver): TensorHandle[] {
  const results = runDescribed(call, op, call.runtime.devices.host);
  try {
    return collect(op, ({ dtype }, i) => {
      if (!device.stores(dtype)) return results[i].share();
      const output = copyTo(results[i], device);
      // The next op may well fall back too. A view's result is itself mirrored there, and must not point back.
      if (!results[i].storage.mirrors?.has(device)) output.storage.addMirror(results[i].storage.retain());
      return output;
    });
  } finally {
    disposeAll(results);
  }
}
