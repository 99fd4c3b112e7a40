// Runs a kernel now: makes the output tensors, and brings the inputs to the device.
import type { Eventual } from '../base/async/future.js';
import { bytesOf } from '../base/shape.js';
import type { Call, DescribedOp } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { TensorHandle } from '../core/handle.js';
import type { Stored } from '../core/order.js';
import type { Runner } from '../core/runners.js';
import { Storage } from '../core/storage.js';
import { rememberResults } from './fold.js';
import { produce, type Work } from './produce.js';
import { residentOn } from './transfer.js';

interface Donation {
  readonly input: DescribedOp['inputs'][number];
  readonly storage: Storage;
}

class KernelWork implements Work {
  constructor(
    readonly device: Driver,
    public sources: readonly Stored[],
    public outputs: readonly Stored[],
    readonly runner: Runner,
    readonly op: DescribedOp,
    readonly donations: readonly Donation[] | undefined,
  ) {}

  /** The one reference that an exclusive input has is the donor's or, once the call has been queued, the queue's. */
  donate(): number {
    if (!this.donations) return 0;
    let bytes = 0;
    for (const { input, storage } of this.donations) {
      if (!storage.isExclusive) continue;
      input.donated = true;
      bytes += storage.bytes;
      // An output that takes the payload keeps this storage alive.
      (storage.base ?? storage).dropMirrors();
    }
    return bytes;
  }

  call(): Eventual<readonly unknown[]> {
    const { op, sources } = this;
    for (let i = 0, next = 0; i < op.inputs.length; i++) {
      if (op.inputs[i].value === undefined) op.inputs[i].payload = sources[next++].storage.payload;
    }
    return this.runner.run(op);
  }
}

export function runKernel(call: Call, op: DescribedOp, device: Driver, runner: Runner): TensorHandle[] {
  const { inputs } = call;
  const outputs = new Array<TensorHandle>(op.outputs.length);
  for (let i = 0; i < outputs.length; i++) {
    const spec = op.outputs[i];
    outputs[i] = new TensorHandle(spec.dtype, spec.shape, new Storage(device, bytesOf(spec), 'kernel', op.name));
  }
  const work = new KernelWork(device, inputs, outputs, runner, op, call.donations && donationsOf(call, op, device));
  if (areResident(inputs, op, device)) produce(work);
  else moveAndProduce(work, inputs);
  rememberResults(call, op, outputs);
  return outputs;
}

function donationsOf({ donations, inputs }: Call, op: DescribedOp, device: Driver): Donation[] {
  return [...donations!]
    .filter((i) => isResident(inputs[i], device) && !op.inputs[i].value)
    .map((i) => ({ input: op.inputs[i], storage: inputs[i].storage }));
}

function isResident({ storage }: Stored, device: Driver): boolean {
  return storage.device === device && !storage.isVirtual;
}

function areResident(inputs: readonly TensorHandle[], op: DescribedOp, device: Driver): boolean {
  for (let i = 0; i < inputs.length; i++)
    if (!isResident(inputs[i], device) || op.inputs[i].value !== undefined) return false;
  return true;
}

function moveAndProduce(work: KernelWork, inputs: readonly TensorHandle[]): void {
  const [sources, copies] = [[] as Stored[], [] as Storage[]];
  try {
    for (let i = 0; i < inputs.length; i++) {
      if (work.op.inputs[i].value !== undefined) continue;
      const isThere = isResident(inputs[i], work.device);
      if (!isThere) copies.push(residentOn(inputs[i], work.device, true));
      sources.push({ storage: isThere ? inputs[i].storage : copies.at(-1)! });
    }
    work.sources = sources;
    produce(work);
  } finally {
    for (const storage of copies) storage.release();
  }
}
