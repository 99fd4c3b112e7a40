// How a physical device gets an op done. Nothing here runs a kernel, though a compiler may be asked for one.
import { isThenable, onRejection } from '../base/async/future.js';
import { invalid, StatusError } from '../base/status.js';
import type { OpSpec } from '../contract/op.js';
import type { Call } from '../core/call.js';
import type { Compiling } from '../core/compiler.js';
import type { Driver } from '../core/driver.js';
import { freezeShape, TensorHandle } from '../core/handle.js';
import { describeKernel } from '../core/kernel-table.js';
import type { Runner } from '../core/runners.js';
import { bareScope, tidy } from '../core/scope.js';
import { Storage } from '../core/storage.js';
import { MAX_DECOMPOSITION_DEPTH } from '../ops/derive.js';
import { narrowTypeOf } from '../ops/narrow.js';
import { describeCall } from './check.js';
import { fold, isShapeArithmetic } from './fold.js';

export interface DecomposedOp {
  readonly op: string;
  readonly strategy: Strategy;
}

export type Strategy =
  | Runner
  | Compiling
  | { readonly how: 'view' | 'fold' | 'variable' }
  | { readonly how: 'decomposition'; readonly steps: readonly DecomposedOp[] }
  /** `why` completes "The device cannot run the op: ...". */
  | { readonly how: 'fallback'; readonly why: string };

/** Throws if the op can run nowhere, or only on the host when that is not allowed. */
export function chooseStrategy(call: Call, op: OpSpec, device: Driver): Strategy {
  const strategy = strategyOn(call, op, device, 0);
  return strategy.how === 'fallback' ? checkFallback(call, op, device, strategy) : strategy;
}

function checkFallback(
  call: Call,
  op: OpSpec,
  device: Driver,
  strategy: Extract<Strategy, { how: 'fallback' }>,
): Strategy {
  const { devices, options } = call.runtime;
  const refusal = `${device.label} cannot run it: ${strategy.why}.`;
  const onHost = device === devices.host ? strategy : strategyOn(call, op, devices.host, 0);
  if (onHost.how === 'fallback') {
    const host = device === devices.host ? '' : ` Nor can the host: ${onHost.why}.`;
    const listed = (call.runtime.kernels.of(op.name) ?? [])
      .map((kernel) => ` There is a kernel ${describeKernel(kernel)}.`)
      .join('');
    throw new StatusError('NOT_FOUND', `${refusal}${host}${listed} Run it on a device that has a kernel for it.`, {
      device: device.name,
    });
  }
  if (options.fallback) return strategy;
  const remedy = 'Add a kernel, place the op elsewhere, or set fallback: true to run it on the host.';
  throw new StatusError('INVALID_ARGUMENT', `${refusal} ${remedy}`, { device: device.name });
}

function strategyOn(call: Call, op: OpSpec, device: Driver, depth: number): Strategy {
  const { signature } = call;
  if (signature.role !== undefined || isShapeArithmetic(call, op)) return strategyOfSdk(call, op, device);
  let runner: Runner | Compiling | string = device.runners.select(
    op,
    signature.mainTypeOf(op.attrs, op.inputs),
    signature.isComposite,
  );
  if (typeof runner === 'string' && device.compiler && op.attrs._kernel === undefined && !device.unstoredTypeOf(op))
    runner = device.compiler.select(op, signature);
  return typeof runner === 'string' ? strategyWithoutKernel(call, op, device, depth, runner) : runner;
}

function strategyOfSdk(call: Call, op: OpSpec, device: Driver): Strategy {
  const { role } = call.signature;
  if (role === 'group') {
    if (op.name === 'PackParts')
      throw new StatusError('UNIMPLEMENTED', `${device.label} has no components. Pack onto a parallel device.`);
    throw invalid(
      `it was placed on ${device.label}, which has no components. Give it a parallel tensor, outside any other device's scope.`,
    );
  }
  if (role === 'variable') return { how: 'variable' };
  if (role !== 'view' || isShapeArithmetic(call, op)) return { how: 'fold' };
  const unstored = op.outputs.find(({ dtype }) => !device.stores(dtype));
  return unstored ? { how: 'fallback', why: `it does not store ${unstored.dtype}` } : { how: 'view' };
}

function strategyWithoutKernel(call: Call, op: OpSpec, device: Driver, depth: number, why: string): Strategy {
  const { signature, runtime } = call;
  // On the host a standard composite op has no other way to go, so it is tried first only if someone asks for its steps.
  if (
    depth === 0 &&
    signature.isComposite &&
    signature.isBuiltIn &&
    device === runtime.devices.host &&
    op.attrs._kernel === undefined
  ) {
    return {
      how: 'decomposition',
      get steps() {
        return stepsOf(call, op, device, depth)!;
      },
    };
  }
  const steps =
    depth < MAX_DECOMPOSITION_DEPTH &&
    !(narrowTypeOf(op) && device.unstoredTypeOf(op)) &&
    !prefersFallback(call, op, device) &&
    op.attrs._kernel === undefined
      ? stepsOf(call, op, device, depth)
      : undefined;
  if (!steps) return { how: 'fallback', why };
  // A decomposition that only hands back an input has no step to notice a dtype that the device lacks.
  if (steps.length === 0 && device.unstoredTypeOf(op)) return { how: 'fallback', why };
  const missing = steps.find(({ strategy }) => strategy.how === 'fallback');
  return missing
    ? { how: 'fallback', why: `${why}, and its decomposition needs ${missing.op}` }
    : { how: 'decomposition', steps };
}

/** Widening a narrow dtype is still tried, since the device may have the wide op. */
function prefersFallback({ signature, runtime }: Call, op: OpSpec, device: Driver): boolean {
  if (!signature.record.prefersFallback || !runtime.options.fallback || device === runtime.devices.host) return false;
  return signature.isComposite || !narrowTypeOf(op);
}

/** How each op of the decomposition of `call` would run, up to the first that cannot. */
function stepsOf(call: Call, op: OpSpec, device: Driver, depth: number): DecomposedOp[] | undefined {
  const steps: DecomposedOp[] = [];
  const decomposes = dryRun(call, op, device, (inner, spec) => {
    if (steps.at(-1)?.strategy.how !== 'fallback')
      steps.push({ op: spec.name, strategy: strategyOn(inner, spec, device, depth + 1) });
  });
  return decomposes ? steps : undefined;
}

/** Shows `visit` each op of the decomposition of `call`, by running it on tensors without values. False if it has none. */
export function dryRun(call: Call, op: OpSpec, device: Driver, visit: (inner: Call, spec: OpSpec) => void): boolean {
  const { runtime, signature, inputs, attrs } = call;
  if (!signature.record.decompose && !narrowTypeOf(op)) return false;
  const take = (inner: Call): TensorHandle[] => {
    const spec = describeCall(inner);
    visit(inner, spec);
    if (isShapeArithmetic(inner, spec) || (inner.signature.role === 'static' && inner.inputs.length > 0))
      return fold(inner, spec, device);
    return spec.outputs.map(({ dtype, shape }) => {
      const storage = new Storage(device, 0, 'kernel');
      storage.error = NO_VALUES;
      return new TensorHandle(dtype, freezeShape(shape), storage);
    });
  };
  return tidy(runtime, { ...bareScope('silent'), dryRun: take }, () => {
    const results = signature.decompose({ inputs, specs: op.inputs, attrs, outputs: op.outputs });
    if (!isThenable(results)) return Boolean(results);
    onRejection(results, () => undefined);
    throw new StatusError('INTERNAL', 'its decomposition returned a promise. Answer at once.');
  });
}

const NO_VALUES = new StatusError(
  'FAILED_PRECONDITION',
  'its decomposition read a tensor. It may use shapes and host inputs only.',
);
