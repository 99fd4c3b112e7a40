// Running an op that has been routed to a custom device.
import { Future, type Eventual } from '../base/async/future.js';
import { isFloat, type DType } from '../base/dtype.js';
import { bytesOf, formatSpec, sameShape, type TensorSpec } from '../base/shape.js';
import { invalid, StatusError } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { CopyPolicy } from '../contract/context.js';
import type { CustomInput, Program } from '../contract/device.js';
import { isTensor } from '../contract/tensor.js';
import type { Call, DescribedOp } from '../core/call.js';
import { CustomCall } from '../core/custom-call.js';
import type { Driver } from '../core/driver.js';
import { checkTensor, disposeAll, freezeShape, TensorHandle } from '../core/handle.js';
import { inOrder, throwIfPoisoned } from '../core/order.js';
import type { Request } from '../core/registry.js';
import { newCell, Storage } from '../core/storage.js';
import type { Signature } from '../ops/signature.js';
import { describeCall, isRagged, variesByPart } from './check.js';
import { rememberResults } from './fold.js';
import { holderOf, payloadsMet, pendOn, poisonAll } from './produce.js';
import { forkVariable } from './variable-forks.js';

export function runCustom(
  call: Call,
  device: Driver,
  request: Request | undefined,
  policy: CopyPolicy,
): TensorHandle[] {
  let specs = call.signature.recall(call.inputs, call.attrs);
  const described = specs || (device.custom.describe && variesByPart(call)) ? undefined : describeCall(call);
  if (described && !(device.custom.describe && described.outputs.some(isRagged))) specs = described.outputs;
  if (call.signature.name === 'UnpackParts' && device.backing.hasLayouts) specs = undefined;
  const unstored = device.unstoredTypeOf({ inputs: described?.inputs ?? call.inputs, outputs: specs ?? [] });
  if (unstored) throw device.cannotStore(unstored);
  // Outputs of unknown shape cannot stand pending.
  if (!specs && !device.lane.idle) waitUntilIdle(device);
  const poison =
    poisonOn(device, call.inputs) ?? (device.failure && device.hooks.refusal('execute', call.signature.name));
  if (poison) return poisonedOutputs(call, device, specs, poison);

  const work = new CustomWork(call, device, described, specs, request?.text ?? '', policy);
  let results: Eventual<readonly unknown[]> | undefined;
  try {
    results = device.lane.idle && !isPendingOn(device, call.inputs) ? work.execute() : work.executeLater();
    if (!(results instanceof Future)) return adoptOutputs(work, results);
    work.shareInputs();
    const { name, role } = call.signature;
    const [handle] = work.inputs;
    if (role === 'variable' && name !== 'DestroyResourceOp' && handle && handle.storage.device !== device) {
      forkVariable(handle, name !== 'ReadVariableOp', results);
    }
    const outputs = pendingOutputs(work, results);
    rememberResults(call, described ?? describeCall(call), outputs);
    return outputs;
  } finally {
    if (!(results instanceof Future)) work.end();
  }
}

const NONE: readonly TensorHandle[] = [];

class CustomWork {
  readonly signature: Signature;
  readonly attrs: Attrs;
  readonly program: Program | undefined;
  inputs: readonly TensorHandle[];
  /** The program's handles, which the device may give back as outputs. */
  readonly given: readonly TensorHandle[];
  readonly #call: CustomCall | undefined;
  #shared: readonly TensorHandle[] = NONE;

  constructor(
    { signature, attrs, inputs, program }: Call,
    readonly device: Driver,
    readonly described: DescribedOp | undefined,
    readonly specs: readonly TensorSpec[] | undefined,
    readonly requested: string,
    readonly policy: CopyPolicy,
  ) {
    this.#call = CustomCall.from(device.runtime, device.runtime.scopes.current());
    this.signature = signature;
    this.attrs = attrs;
    this.program = program;
    this.inputs = this.given = inputs;
    // The device may use an input from elsewhere after an await. For its own, the payload stays valid.
    for (let i = 0; i < inputs.length; i++) if (inputs[i].storage.device !== device) this.shareInputs();
  }

  /** Makes sure that the inputs outlive the program's handles. */
  shareInputs(): void {
    if (this.#shared === NONE) this.inputs = this.#shared = this.inputs.map((input) => input.share());
  }

  end(): void {
    disposeAll(this.#shared);
  }

  execute(): Eventual<readonly unknown[]> {
    const { device, signature, attrs } = this;
    const { name } = signature;
    if (signature.role === 'group' && !device.over && (name === 'PackParts' || name === 'UnpackParts'))
      return packOrUnpack(this);
    const inputs = new Array<CustomInput<unknown>>(this.inputs.length);
    for (let i = 0; i < inputs.length; i++) {
      const tensor = this.inputs[i];
      const { dtype, shape, storage } = tensor;
      const payload = storage.device === device ? storage.payload : undefined;
      const unplaced = storage.origin === 'operand' || signature.isHostInput(i, inputs.length);
      inputs[i] = { dtype, shape, value: this.described?.inputs[i].value, tensor, payload, unplaced };
    }
    return device.calls.executeCustom(
      { name, attrs, inputs, outputs: this.specs, requested: this.requested },
      this.policy,
      this.#call,
      this.program,
    );
  }

  executeLater(): Eventual<readonly unknown[]> {
    this.shareInputs();
    const own = this.inputs.filter(({ storage }) => storage.device === this.device);
    return inOrder(this.device, own, () => (throwIfPoisoned(own), this.execute()));
  }
}

function waitUntilIdle({ runtime, lane, label }: Driver): void {
  runtime.scheduler.block(
    lane.runLast(() => undefined),
    `it needs ${label} to be idle, and`,
  );
}

// Inputs on other devices are passed on as they are, pending or poisoned.
function poisonOn(device: Driver, inputs: readonly TensorHandle[]): StatusError | undefined {
  for (let i = 0; i < inputs.length; i++)
    if (inputs[i].storage.error && inputs[i].storage.device === device) return inputs[i].storage.error;
  return undefined;
}

function isPendingOn(device: Driver, inputs: readonly TensorHandle[]): boolean {
  for (let i = 0; i < inputs.length; i++)
    if (inputs[i].storage.pending && inputs[i].storage.device === device) return true;
  return false;
}

function packOrUnpack({ signature: { name }, attrs, device, inputs: tensors }: CustomWork): unknown[] {
  const { custom, host, label } = device;
  if (name === 'PackParts' ? !custom.pack : !custom.unpack) {
    throw new StatusError(
      'UNIMPLEMENTED',
      `${label} has no ${name === 'PackParts' ? 'pack' : 'unpack'} member. Add one, or use a parallel device.`,
    );
  }
  if (name === 'PackParts' && device.hasLayouts)
    throw invalid(
      `a tensor on ${label} is one whole value, so it cannot be packed from parts. Use its distribute or local method.`,
    );
  if (name === 'PackParts') return [device.hooks.ask('pack', () => custom.pack!(tensors, host), name)];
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

function emptyOutput({ signature, attrs, inputs }: Call | CustomWork, device: Driver, spec: TensorSpec): TensorHandle {
  const { dtype, shape } = spec;
  const storage = new Storage(device, Math.max(0, bytesOf(spec)), 'kernel', signature.name);
  if (dtype === 'resource') storage.cell = newCell((attrs.dtype as DType | undefined) ?? inputs[0].storage.cell!.dtype);
  return new TensorHandle(dtype, shape, storage);
}

function poisonedOutputs(
  call: Call,
  device: Driver,
  specs: readonly TensorSpec[] | undefined,
  error: StatusError,
): TensorHandle[] {
  if (!specs) throw error;
  const outputs = specs.map((spec) => emptyOutput(call, device, spec));
  poisonAll(device, outputs, error);
  return outputs;
}

/** Makes tensors of what the device returned. If any of it is wrong, all of it is freed. */
function adoptOutputs(work: CustomWork, results: readonly unknown[]): TensorHandle[] {
  const { device, specs, signature } = work;
  const outputs = new Array<TensorHandle>(results.length);
  const met = payloadsMet(work.inputs, results.length);
  let count = 0;
  let fault: StatusError | undefined;
  for (let i = 0; i < results.length; i++) {
    const result = results[i];
    const spec = specs?.[i];
    try {
      const output = isTensor(result)
        ? checkTensor(device.runtime, result, `output ${i} from ${device.label}`).share()
        : wrapPayload(work, result, spec, outputs, count, met);
      outputs[count++] = output;
      if (spec && (output.dtype !== spec.dtype || !sameShape(output.shape, spec.shape))) {
        throw device.hooks.fault(
          'execute',
          signature.name,
          output,
          `output ${i} of ${signature.name} must be ${formatSpec(spec)}.`,
        );
      }
    } catch (error) {
      fault ??= error as StatusError;
    }
  }
  for (let i = 0; i < results.length; i++) {
    const result = results[i];
    if (result instanceof TensorHandle && !work.given.includes(result)) result.dispose();
  }
  if (!fault) return outputs;
  disposeAll(outputs);
  throw fault;
}

/** @param earlier The first `count` outputs, which like the inputs may hold this payload already. */
function wrapPayload(
  work: CustomWork,
  payload: unknown,
  inferred: TensorSpec | undefined,
  earlier: readonly TensorHandle[],
  count: number,
  met: Set<unknown> | undefined,
): TensorHandle {
  const { device, inputs, signature } = work;
  const spec = device.calls.describe(payload, signature.name) ?? inferred!;
  if (spec.shape !== inferred?.shape) freezeShape(spec.shape);
  const output = emptyOutput(work, device, spec);
  output.storage.take(payload, holderOf(payload, device, inputs, earlier, count, met));
  if (device.over && !isFloat(output.dtype) && signature.record.reference)
    output.storage.known = output.inner?.storage.known;
  return output;
}

function pendingOutputs(work: CustomWork, results: Future<readonly unknown[]>): TensorHandle[] {
  const { device, specs } = work;
  const { name } = work.signature;
  const unsupported = (): StatusError =>
    new StatusError(
      'UNIMPLEMENTED',
      `${name}: ${device.label} answered with a promise, but this op's outputs have unknown shapes or live on other devices. ` +
        `Run it on the device below, or have execute answer at once.`,
      { op: name, device: device.name },
    );
  const outputs = (specs ?? []).map((spec) => emptyOutput(work, device, spec));
  const filling = results.after(() => {
    let arrived: TensorHandle[] = [];
    try {
      arrived = adoptOutputs(work, results.get());
      if (!specs) return;
      if (arrived.some(({ storage }) => storage.device !== device)) throw unsupported();
      outputs.forEach(({ storage }, i) => storage.borrow(arrived[i].storage));
    } finally {
      disposeAll(arrived);
      work.end();
    }
  });
  pendOn(device, outputs, filling);
  if (!specs) throw unsupported();
  return [...outputs];
}
