// Ops and function calls as steps.
import * as wire from '../../../formats/tensorflow/index.js';
import { bytesOf, invalid, sameShape, type Shape, type StatusError, type TensorSpec } from '../../../sdk/index.js';
import { Figure, type Failure, type PackedForm } from '../messages.js';
import { nameOutputs, type DeviceQueue } from './queue.js';
import { encodeHead, encodeInline, type RequestWriter } from './request.js';
import { Step, Value } from './steps.js';
import { isSuspicious } from './task.js';

/** What the calls of an op with the same attributes and shapes have in common. */
export interface Form {
  /** What errors call it. */
  readonly op: string;
  readonly head: Uint8Array;
  /** A host input is encoded already. Of any other, the shape that it must have, if that matters. */
  readonly inputs: readonly (Uint8Array | Shape | undefined)[];
  readonly outputs: readonly TensorSpec[];
  readonly weight: number;
}

/** The version of TensorFlow 2.19's graphs. */
const GRAPH_VERSION = 2129;

export function formOf(queue: DeviceQueue, [op, attrs, inputs, outputs]: PackedForm, last?: Form): Form {
  return {
    op,
    head: attrs ? encodeHead(op, attrs, queue.name) : last!.head,
    inputs: inputs.map(([dtype, shape, data]) => (data ? encodeInline({ dtype, shape, data }) : shape)),
    outputs: outputs.map(([dtype, shape]) => ({ dtype, shape })),
    weight: [...inputs, ...outputs].reduce((sum, [dtype, shape]) => sum + bytesOf({ dtype, shape }), 0),
  };
}

export function lengths(values: readonly number[], shape: Shape = [values.length]): Uint8Array {
  return encodeInline({ dtype: 'int64', shape, data: BigInt64Array.from(values, BigInt) });
}

/** A step that is not queued yet. Its outputs are the caller's to release. */
export function stepOf(
  queue: DeviceQueue,
  op: string,
  head: Uint8Array,
  operands: readonly (Value | Uint8Array)[],
  specs: readonly TensorSpec[],
): Step {
  const inputs = operands.filter((operand) => operand instanceof Value);
  const outputs = specs.map(({ dtype, shape }) => new Value(queue, dtype, shape));
  return new Step(queue, op, inputs, outputs, (writer, { id }) => writer.operation(id, head, operands));
}

/** `value` under `shape`, for the caller to release. Here a reshape is no op, but a server must be told of it. */
export function viewOf(value: Value, shape: Shape): Value {
  if (sameShape(value.shape, shape)) return (value.refs++, value);
  const { queue, dtype } = value;
  const head = encodeHead('Reshape', { Tshape: { type: wire.encodeType('int64') } }, queue.name);
  const step = stepOf(queue, 'Reshape', head, [value, lengths(shape)], [{ dtype, shape }]);
  queue.add(step);
  return step.outputs[0];
}

/** Queues a call. `prepare` sees its step first. */
export function run(queue: DeviceQueue, form: Form, values: readonly Value[], prepare: (step: Step) => void): Step {
  const operands = form.inputs.map((input, i) =>
    input instanceof Uint8Array ? input : viewOf(values[i], input ?? values[i].shape),
  );
  const step = stepOf(queue, form.op, form.head, operands, form.outputs);
  step.weight = form.weight;
  prepare(step);
  queue.add(step);
  for (const view of step.inputs) view.release();
  return step;
}

/** Settles when the steps so far have ended, and fails if `value` has. */
export function barrier(queue: DeviceQueue, value?: Value): Promise<void> {
  if (value?.isThere) return Promise.resolve();
  const write: Step['write'] = (writer, { id }) => writer.operation(id, encodeHead('NoOp', {}, queue.name), []);
  return ended(
    Object.assign(new Step(queue, 'NoOp', value ? [value] : [], [], write), { kind: 'fetch', isOptional: true }),
  );
}

/** How the promise for a step fails. */
export class StepError extends Error {
  constructor(readonly failure: Failure) {
    super(failure.message);
  }
}

/** Queues `step`. */
export function ended(step: Step): Promise<void> {
  return new Promise((resolve, reject) => {
    step.onEnd = (failure) => (failure ? reject(new StepError(failure)) : resolve());
    step.queue.add(step);
  });
}

export function defineFunction(queue: DeviceQueue, name: string, definition: wire.FunctionDef): void {
  const item = { register_function: { function_def: definition } };
  queue.figures[Figure.functions] = queue.functions.set(name, item).size;
  queue.add(Object.assign(new Step(queue, 'Call', [], [], (writer) => writer.item(item)), { isAlone: true }));
}

export function forgetFunction(queue: DeviceQueue, name: string): void {
  const write = (writer: RequestWriter): void => writer.item({ remove_function: { function_name: name } });
  const onEnd = (): void => {
    queue.functions.delete(name);
    queue.figures[Figure.functions] = queue.functions.size;
  };
  queue.add(Object.assign(new Step(queue, 'Call', [], [], write), { isOptional: true, onEnd }));
}

/**
 * An op of which nothing is known but its outputs' dtypes. The first of `form.outputs` is a token that stands for
 * its success; the promise gives the shapes of the others.
 */
export function runByName(
  queue: DeviceQueue,
  form: Form,
  values: readonly Value[],
): [readonly Value[], Promise<Shape[]>] {
  const { op, outputs: specs } = form;
  const count = specs.length - 1;
  // A reply tells shapes only, so a second op holds the outputs to the dtypes that were promised.
  const head = encodeHead(
    'IdentityN',
    { T: { list: { type: specs.map(({ dtype }) => wire.encodeType(dtype)) } } },
    queue.name,
  );
  const made = run(
    queue,
    { ...form, outputs: specs.slice(1) },
    values,
    (step) => (step.isAlone = step.hasEffects = true),
  );
  const promised = made.outputs;
  const token = encodeInline({ dtype: 'bool', shape: [], data: Uint8Array.of(1) });
  const check = Object.assign(stepOf(queue, op, head, [token, ...promised], specs), { isAlone: true });
  check.explain = (message) => {
    const [, position, given, found] = /input #(\d+).* a (\w+) tensor but is a (\w+)/.exec(message) ?? [];
    return found ? `output ${Number(position) - 1} is ${found}, not ${given}. Correct the outputs option.` : message;
  };
  made.onEnd = (failure) => (check.doom ??= failure);
  made.onReply = ({ shape: shapes }) => {
    shapes.forEach((shape, i) => i < count && (check.outputs[i + 1].shape = wire.decodeShape(shape)!));
    if (shapes.length === count) return;
    check.doom = queue.blame(
      made,
      invalid(`it has ${shapes.length} output(s), but ${count} dtype(s) were given for them.`),
    );
    made.outputs = shapes.map(() => new Value(queue, 'bool', []));
    nameOutputs(made);
  };
  const shapes = ended(check).then(() => check.outputs.slice(1).map(({ shape }) => shape));
  for (const value of promised) value.release();
  return [check.outputs, shapes];
}

/** True, or why not. Registering a graph makes its kernels and runs none. Undefined if the task does not say. */
export async function hasKernel(
  { name: device, task }: DeviceQueue,
  [op, attr, inputs]: PackedForm,
): Promise<true | string | undefined> {
  const holders = inputs.map(([dtype], i) => ({
    name: `input${i}`,
    op: 'Placeholder',
    device,
    attr: { dtype: { type: wire.encodeType(dtype) } },
  }));
  const node = [...holders, { name: 'op', op, input: holders.map(({ name }) => name), device, attr }];
  try {
    const graph_def = { node, versions: { producer: GRAPH_VERSION } };
    const handle = await task.transport.call('RegisterGraph', { graph_def }, task.probeMs);
    task.transport.call('DeregisterGraph', handle, task.timeoutMs).catch(() => undefined);
    return true;
  } catch (thrown) {
    const error = thrown as StatusError;
    return isSuspicious(error)
      ? undefined
      : `its server has no ${op} kernel for this call (${error.message.split(/\n|\. /)[0]})`;
  }
}
