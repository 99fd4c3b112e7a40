// Running an op that has been routed to a custom device.
import { Future, type Eventual } from '../async/future.js';
import type { CustomInput } from '../device/contract.js';
import type { Driver } from '../device/driver.js';
import type { Request } from '../device/registry.js';
import { invalid, StatusError } from '../status.js';
import type { DType } from '../values/dtype.js';
import { checkTensor, disposeAll, freezeShape, TensorHandle } from '../values/handle.js';
import { bytesOf, formatSpec, sameShape, type TensorSpec } from '../values/shape.js';
import { Storage } from '../values/storage.js';
import { isTensor } from '../values/tensor.js';
import { describeCall, isRagged, variesByPart, type Call, type DescribedOp } from './call.js';
import { rememberResults } from './fold.js';
import { fillOutputs, inOrder, pendOn, poisonAll, throwIfPoisoned } from './produce.js';
import type { CopyPolicy } from './scope.js';
import { forkVariable } from './variable-forks.js';
import { newCell } from './variables.js';

export function runCustom(
  call: Call,
  device: Driver,
  request: Request | undefined,
  policy: CopyPolicy,
): TensorHandle[] {
  const described = device.custom.describe && variesByPart(call) ? undefined : describeCall(call);
  const specs = device.custom.describe && described?.outputs.some(isRagged) ? undefined : described?.outputs;
  // Outputs of unknown shape cannot stand pending.
  if (!specs && !device.lane.idle)
    call.runtime.scheduler.block(
      device.lane.runLast(() => undefined),
      `it needs ${device.label} to be idle, and`,
    );

  const own: Storage[] = [];
  for (const { storage } of call.inputs) if (storage.device === device) own.push(storage);
  if (specs && (device.failure || own.some(({ error }) => error))) return poisonedOutputs(call, device, specs, own);

  // The device gets handles of its own, which stay valid however long it takes.
  const tensors = call.inputs.map((input) => input.share());
  let results: Eventual<readonly unknown[]> | undefined;
  try {
    results = inOrder(device, own, () => {
      throwIfPoisoned(own);
      const inputs = tensors.map((tensor, i) => customInput(call, device, tensor, i, described));
      if (!device.over && (call.signature.name === 'PackParts' || call.signature.name === 'UnpackParts'))
        return packOrUnpack(call, device, inputs);
      const op = {
        name: call.signature.name,
        attrs: call.attrs,
        inputs,
        outputs: specs,
        requested: request?.text ?? '',
      };
      return device.executeCustom(op, policy);
    });
    if (!(results instanceof Future)) return adoptOutputs(call, device, own, results, specs);
    const { name, role } = call.signature;
    if (
      role === 'variable' &&
      name !== 'DestroyResourceOp' &&
      tensors.length > 0 &&
      tensors[0].storage.device !== device
    ) {
      forkVariable(tensors[0], name !== 'ReadVariableOp', results);
    }
    const outputs = pendingOutputs(call, device, own, results, specs, tensors);
    rememberResults(call, described!, outputs);
    return outputs;
  } finally {
    if (!(results instanceof Future)) disposeAll(tensors);
  }
}

function customInput(
  call: Call,
  device: Driver,
  tensor: TensorHandle,
  index: number,
  op: DescribedOp | undefined,
): CustomInput<unknown> {
  const { dtype, shape, storage } = tensor;
  return {
    dtype,
    shape,
    value: op?.inputs[index].value,
    tensor,
    payload: storage.device === device ? storage.payload : undefined,
    unplaced: storage.origin === 'operand' || call.signature.isHostInput(index, call.inputs.length),
  };
}

function packOrUnpack(
  { signature: { name }, attrs }: Call,
  device: Driver,
  inputs: readonly CustomInput<unknown>[],
): unknown[] {
  const { custom, host, label } = device;
  if (name === 'PackParts' ? !custom.pack : !custom.unpack) {
    throw new StatusError(
      'UNIMPLEMENTED',
      `${label} has no ${name === 'PackParts' ? 'pack' : 'unpack'} member. Add one, or use a parallel device.`,
    );
  }
  const tensors = inputs.map(({ tensor }) => tensor as TensorHandle);
  if (name === 'PackParts') return [device.ask('pack', () => custom.pack!(tensors, host), name)];
  const [tensor] = tensors;
  if (tensor.storage.device !== device)
    throw invalid(`${tensor.toString()} is not on ${label}, so it has no parts there. Pack or replicate it first.`);
  const parts = tensor.parts!;
  if (parts.length !== attrs.num)
    throw invalid(
      `${attrs.num as number} parts were asked for, but the tensor has ${parts.length}. Ask for that many.`,
    );
  return parts.map((part) => part.share());
}

function emptyOutput({ signature, attrs, inputs }: Call, device: Driver, { dtype, shape }: TensorSpec): TensorHandle {
  const spec = { dtype, shape: freezeShape(shape) };
  const storage = new Storage(device, isRagged(spec) ? 0 : bytesOf(spec), 'kernel', signature.name);
  if (dtype === 'resource') storage.cell = newCell((attrs.dtype as DType | undefined) ?? inputs[0].storage.cell!.dtype);
  return new TensorHandle(dtype, spec.shape, storage);
}

function poisonedOutputs(
  call: Call,
  device: Driver,
  specs: readonly TensorSpec[],
  own: readonly Storage[],
): TensorHandle[] {
  const outputs = specs.map((spec) => emptyOutput(call, device, spec));
  const error = own.find((storage) => storage.error)?.error ?? device.refusal('execute', call.signature.name);
  poisonAll(
    device,
    outputs.map(({ storage }) => storage),
    error,
  );
  return outputs;
}

/** Makes tensors of what the device returned. If any of it is wrong, all of it is freed. */
function adoptOutputs(
  call: Call,
  device: Driver,
  own: readonly Storage[],
  results: readonly unknown[],
  specs: readonly TensorSpec[] | undefined,
): TensorHandle[] {
  const { name } = call.signature;
  const outputs: TensorHandle[] = [];
  let fault: StatusError | undefined;
  for (let i = 0; i < results.length; i++) {
    const result = results[i];
    try {
      if (isTensor(result)) outputs.push(checkTensor(call.runtime, result, `output ${i} from ${device.label}`).share());
      else
        outputs.push(wrapPayload(call, device, [...own, ...outputs.map(({ storage }) => storage)], result, specs?.[i]));
      const [output, spec] = [outputs.at(-1)!, specs?.[i]];
      if (spec && (output.dtype !== spec.dtype || !sameShape(output.shape, spec.shape))) {
        throw device.fault('execute', name, output, `output ${i} of ${name} must be ${formatSpec(spec)}.`);
      }
    } catch (error) {
      fault ??= error as StatusError;
    }
  }
  for (const result of results) if (isTensor(result)) result.dispose();
  if (!fault) return outputs;
  disposeAll(outputs);
  throw fault;
}

function wrapPayload(
  call: Call,
  device: Driver,
  holders: readonly Storage[],
  payload: unknown,
  inferred: TensorSpec | undefined,
): TensorHandle {
  const output = emptyOutput(call, device, device.describe(payload, call.signature.name) ?? inferred!);
  fillOutputs(device, holders, [output.storage], [payload]);
  if (device.over && call.signature.record.reference) output.storage.known = output.inner?.storage.known;
  return output;
}

function pendingOutputs(
  call: Call,
  device: Driver,
  own: readonly Storage[],
  results: Future<readonly unknown[]>,
  specs: readonly TensorSpec[] | undefined,
  inputs: readonly TensorHandle[],
): TensorHandle[] {
  const { name } = call.signature;
  const unsupported = (): StatusError =>
    new StatusError(
      'UNIMPLEMENTED',
      `${name}: ${device.label} answered with a promise, but this op's outputs have unknown shapes or live on other devices. ` +
        `Run it on the device below, or have execute answer at once.`,
      { op: name, device: device.name },
    );
  const held = { ...call, inputs };
  const outputs = (specs ?? []).map((spec) => emptyOutput(call, device, spec));
  const filling = results.after(() => {
    let arrived: TensorHandle[] = [];
    try {
      arrived = adoptOutputs(held, device, own, results.get(), specs);
      if (!specs) return;
      if (arrived.some(({ storage }) => storage.device !== device)) throw unsupported();
      outputs.forEach(({ storage }, i) => storage.borrow(arrived[i].storage));
    } finally {
      disposeAll([...arrived, ...inputs]);
    }
  });
  pendOn(
    device,
    outputs.map(({ storage }) => storage),
    filling,
  );
  if (!specs) throw unsupported();
  return outputs;
}
