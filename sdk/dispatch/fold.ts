// Keeps small integer results on the dispatching thread, so that using one as a shape never blocks.
import { allocate, isInteger, type TensorData } from '../base/dtype.js';
import { bytesOf, sizeOf, type TensorSpec } from '../base/shape.js';
import { StatusError, statusOf } from '../base/status.js';
import type { OpSpec } from '../contract/op.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import { Storage } from '../core/storage.js';
import { runReference } from '../ops/reference.js';
import { describeCall } from './check.js';

const MAX_KNOWN_ELEMENTS = 64;

/** Whether a tensor like this keeps its values at hand. */
export function isSmallInteger({ dtype, shape }: TensorSpec): boolean {
  return (isInteger(dtype) || dtype === 'bool') && sizeOf(shape) <= MAX_KNOWN_ELEMENTS;
}

function isComputable({ inputs, signature }: Call): boolean {
  for (let i = 0; i < inputs.length; i++) if (!inputs[i].storage.sureValues) return false;
  return inputs.length > 0 && signature.record.reference !== undefined;
}

/** An op on the result of `Shape`, `Size` or `Rank`, with nothing else but known values. No device sees it. */
export function isShapeArithmetic(call: Call, op: OpSpec): boolean {
  return (
    isComputable(call) &&
    call.inputs.some(({ storage }) => storage.origin === 'shape') &&
    op.outputs.length > 0 &&
    op.outputs.every(({ shape }) => sizeOf(shape) <= MAX_KNOWN_ELEMENTS)
  );
}

/** It measures a tensor, or is arithmetic on such measures. */
export function isAboutShapes(call: Call): boolean {
  if (call.signature.role === 'static') return call.inputs.length > 0;
  return isComputable(call) && call.signature.role !== 'group' && isShapeArithmetic(call, describeCall(call));
}

/** An op on small known values that gives small integers. */
export function isIntegerArithmetic(call: Call, { outputs }: OpSpec): boolean {
  return (
    isComputable(call) &&
    outputs.length > 0 &&
    outputs.every(isSmallInteger) &&
    call.inputs.every(({ shape }) => sizeOf(shape) <= MAX_KNOWN_ELEMENTS)
  );
}

/** The reference kernel's results. A static op needs no input's values. */
export function computeOnHost({ signature, inputs }: Call, op: OpSpec): TensorData[] {
  const data = inputs.map(({ dtype, storage }) => (signature.role === 'static' ? allocate(dtype, 0) : storage.known!));
  return runReference(signature.record, op, data);
}

/** Computes the op here. The results count as being on `device`, which gets them only if a kernel needs them. */
export function fold(call: Call, op: OpSpec, device: Driver): TensorHandle[] {
  const outputs = op.outputs.map(
    (spec) => new TensorHandle(spec.dtype, spec.shape, new Storage(device, bytesOf(spec), 'shape')),
  );
  try {
    computeOnHost(call, op).forEach((data, i) => (outputs[i].storage.known = data));
  } catch (thrown) {
    const { code, message } = statusOf(thrown);
    const error = new StatusError(code, `${op.name} failed on ${device.label}: ${message}`, {
      op: op.name,
      device: device.name,
    });
    for (const { storage } of outputs) storage.poison(error);
    // An op that is only explained, or is in a branch, has not failed yet.
    if (call.runtime.executor.mayNotRun) call.runtime.failures.observe(error);
  }
  return outputs;
}

/** After a device has taken an op on shapes or small integer literals, works out the results here as well. */
export function rememberResults(call: Call, op: OpSpec, outputs: readonly TensorHandle[]): void {
  if (call.signature.role === 'static' || isComputable(call)) remember(call, op, outputs);
}

function remember(call: Call, op: OpSpec, outputs: readonly TensorHandle[]): void {
  if (call.signature.role === 'static' ? !outputs.every(isSmallInteger) : !isIntegerArithmetic(call, op)) return;
  try {
    computeOnHost(call, op).forEach((data, i) => (outputs[i].storage.known ??= data));
  } catch {
    // The device's kernel fails on the same data, and reports it.
  }
}
