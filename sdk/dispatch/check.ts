// Turns what a caller passed into a checked call on tensors, and infers its outputs.
import { onRejection } from '../base/async/future.js';
import { ALL_TYPES, type DType, type TensorData, type ValueType } from '../base/dtype.js';
import { checkListLength, LIMITS } from '../base/limits.js';
import { evidentDType, toOperand } from '../base/literal.js';
import { bytesOf, checkSize, type HostTensor, type TensorSpec } from '../base/shape.js';
import { invalid, show, StatusError, statusOf } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import { isTensor, isVariable, type Operand } from '../contract/tensor.js';
import type { Call, DescribedOp } from '../core/call.js';
import { checkTensor, disposeAll, freezeShape, TensorHandle } from '../core/handle.js';
import { readValues } from '../core/read.js';
import type { Runtime } from '../core/runtime.js';
import { Storage } from '../core/storage.js';
import type { Signature } from '../ops/signature.js';

const NONE: readonly TensorHandle[] = [];

/** @param read Gives the value of a variable that is used as an ordinary operand. */
export function prepareCall(
  runtime: Runtime,
  signature: Signature,
  operands: readonly Operand[],
  given: Attrs | undefined,
  read: (handle: TensorHandle) => TensorHandle,
): Call {
  const list: unknown = operands;
  if (!Array.isArray(list)) throw invalid(`the inputs are ${show(operands)}. Give an array of them.`);
  if (signature.role === 'variable') given = withVariableType(signature, operands, given);
  if (!areLiveTensors(runtime, operands)) return convertOperands(runtime, signature, operands, given, read);
  return { runtime, signature, inputs: operands, attrs: signature.bind(operands, given), temporaries: NONE };
}

function convertOperands(
  runtime: Runtime,
  signature: Signature,
  operands: readonly Operand[],
  given: Attrs | undefined,
  read: (handle: TensorHandle) => TensorHandle,
): Call {
  signature.checkCount(operands.length);
  const temporaries: TensorHandle[] = [];
  const temporary = (tensor: TensorHandle): TensorHandle => (temporaries.push(tensor), tensor);
  try {
    const tensors = Array.from(operands as unknown[], (operand, i) => {
      if (isTensor(operand)) return checkTensor(runtime, operand, `input ${i}`);
      if (!isVariable(operand)) return undefined;
      const handle = checkTensor(runtime, operand.handle, `input ${i}`);
      return signature.inputAt(i, operands.length).type === 'resource' ? handle : temporary(read(handle));
    });
    const dtypes = tensors.map((tensor) => tensor?.dtype);
    const inputs = tensors.map((tensor, i) => {
      if (tensor) return tensor;
      const dtype = (dtypes[i] = signature.literalType(i, dtypes, given, evidentDType(operands[i])));
      return temporary(unplacedTensor(runtime, convertLiteral(operands[i], dtype, i)));
    });
    return { runtime, signature, inputs, attrs: signature.bind(inputs, given), temporaries };
  } catch (error) {
    disposeAll(temporaries);
    throw error;
  }
}

function areLiveTensors(runtime: Runtime, operands: readonly unknown[]): operands is readonly TensorHandle[] {
  for (let i = 0; i < operands.length; i++) {
    const operand = operands[i];
    if (!(operand instanceof TensorHandle) || operand.disposed || operand.runtime !== runtime) return false;
  }
  return true;
}

/** A handle knows its variable's dtype, so the attribute may be left out. */
function withVariableType(
  signature: Signature,
  [target, value]: readonly unknown[],
  given: Attrs | undefined,
): Attrs | undefined {
  const handle = isVariable(target) ? target.handle : target;
  const dtype = handle instanceof TensorHandle ? handle.storage.cell?.dtype : undefined;
  const settled = given?.dtype !== undefined || isTensor(value) || isVariable(value);
  return dtype === undefined || settled || !signature.record.attrs.dtype ? given : { ...given, dtype };
}

function convertLiteral(values: unknown, dtype: DType, index: number): HostTensor {
  if (dtype === 'resource') throw invalid(`input ${index} is ${show(values)}. Give a variable or its handle.`);
  try {
    return toOperand(values, dtype);
  } catch (error) {
    const { code, message } = statusOf(error);
    throw new StatusError(code, `input ${index}: ${message}`);
  }
}

/** A tensor whose values are only on the dispatching thread. It keeps `data`. */
export function unplacedTensor(runtime: Runtime, { dtype, shape, data }: HostTensor): TensorHandle {
  const storage = new Storage(runtime.devices.host, bytesOf({ dtype, shape }), 'operand');
  storage.known = data;
  return new TensorHandle(dtype, freezeShape(shape), storage);
}

/** Reads the host inputs, blocking if need be, and infers the outputs. */
export function describeCall(call: Call): DescribedOp {
  const { signature, attrs } = call;
  const inputs = describeInputs(call);
  return {
    name: signature.name,
    attrs,
    inputs,
    outputs: signature.recall(inputs, attrs) ?? infer(signature, inputs, attrs),
  };
}

function infer(signature: Signature, inputs: DescribedOp['inputs'], attrs: Attrs): readonly TensorSpec[] {
  const inferred = signature.record.infer({ inputs, attrs });
  const outputs = signature.isBuiltIn ? inferred : checkInferred(inferred);
  for (let i = 0; i < outputs.length; i++) if (outputs[i].shape !== inputs[0]?.shape) checkOutput(outputs[i]);
  if (!outputs.some(isRagged) && !inputs.some(isRagged)) signature.remember(inputs, attrs, outputs);
  return outputs;
}

export function describeInputs({ signature, inputs }: Pick<Call, 'signature' | 'inputs'>): DescribedOp['inputs'] {
  const specs = new Array<DescribedOp['inputs'][number]>(inputs.length);
  for (let i = 0; i < inputs.length; i++) {
    const input = inputs[i];
    const value = signature.isHostInput(i, inputs.length) ? hostValueOf(input, i) : undefined;
    specs[i] = { dtype: input.dtype, shape: input.shape, payload: undefined, value };
  }
  return specs;
}

/** Gives a `value` to the inputs with these names too. */
export function readHostInputs({ signature, inputs }: Call, op: DescribedOp, names: readonly string[]): void {
  inputs.forEach((input, i) => {
    if (names.includes(signature.inputAt(i, inputs.length).name)) op.inputs[i].value ??= hostValueOf(input, i);
  });
}

function hostValueOf(tensor: TensorHandle, index: number): TensorData {
  const { sureValues, device } = tensor.storage;
  if (sureValues) return sureValues;
  return device.runtime.scheduler.block(readValues(tensor, 'own'), `reading input ${index}, which decides a shape,`);
}

/** Returns a copy, since a plugin may well give the same array for different calls. */
function checkInferred(outputs: readonly TensorSpec[]): TensorSpec[] {
  const isSpec = (spec: Partial<TensorSpec> | undefined): boolean =>
    (spec?.dtype === 'resource' || ALL_TYPES.includes(spec?.dtype as ValueType)) &&
    Array.isArray(spec!.shape) &&
    spec!.shape.every((length) => Number.isSafeInteger(length) && length >= -1);
  const list: unknown = outputs;
  if (Array.isArray(list)) checkListLength('the list of outputs', list.length);
  if (Array.isArray(list) && outputs.every(isSpec))
    return outputs.map(({ dtype, shape }) => ({ dtype, shape: [...shape] }));
  onRejection(outputs, () => undefined);
  throw new StatusError(
    'INTERNAL',
    `its infer returned ${show(outputs)}. It must return a { dtype, shape } for each output.`,
  );
}

function checkOutput(output: TensorSpec): void {
  const shape = freezeShape(output.shape);
  if (shape.length > LIMITS.rank)
    throw invalid(`the result would have ${shape.length} axes. Use at most ${LIMITS.rank}.`);
  checkSize(output, 'the result');
}

/** Whether the call's outputs depend on things that differ between the parts of a parallel tensor. */
export function variesByPart({ signature, inputs }: Pick<Call, 'signature' | 'inputs'>): boolean {
  for (let i = 0; i < inputs.length; i++) {
    const input = inputs[i];
    if (!input.storage.device.isCustom) continue;
    if (isRagged(input)) return true;
    if (signature.isHostInput(i, inputs.length) && !input.storage.known && input.backing.hasParts) return true;
  }
  return false;
}

export function isRagged({ shape }: TensorSpec): boolean {
  for (let axis = 0; axis < shape.length; axis++) if (shape[axis] < 0) return true;
  return false;
}

/** Names the op in an error that names none. */
export function labelError(runtime: Runtime, thrown: unknown, op: string, label = op): StatusError {
  if (runtime.failures.knows(thrown) || (thrown instanceof StatusError && (thrown.op ?? thrown.hook) !== undefined)) {
    if (runtime.failures.knows(thrown)) runtime.failures.observe(thrown);
    return thrown;
  }
  const { code, message } = statusOf(thrown);
  const { device, cause } = thrown instanceof StatusError ? thrown : { device: undefined, cause: thrown };
  return new StatusError(code, `${label}: ${message}`, { op, device, cause });
}
