// Turns ops and function calls into queue items.
import * as wire from '../../../formats/tensorflow/index.js';
import { bytesOf, invalid, sameShape, type Shape, type StatusError, type TensorSpec } from '../../../sdk/index.js';
import { Figure, type PackedForm } from '../messages.js';
import type { DeviceQueue } from './queue.js';
import { encodeHead, encodeInline, type RequestWriter } from './request.js';
import { nameOutputs, QueueItem, tracker, Value } from './queue-item.js';
import { mayMeanLoss } from './task.js';

/** What the calls of an op with the same attributes and shapes have in common. */
export interface Form {
  /** What errors call it. */
  readonly op: string;
  readonly head: Uint8Array;
  /** For a host input, its encoded value. For any other, the shape that it must have, if that matters. */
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

/** An item that is not queued yet. Its outputs are the caller's to release. */
export function itemOf(
  queue: DeviceQueue,
  op: string,
  head: Uint8Array,
  operands: readonly (Value | Uint8Array)[],
  specs: readonly TensorSpec[],
): QueueItem {
  const inputs = operands.filter((operand) => operand instanceof Value);
  const outputs = specs.map(({ dtype, shape }) => new Value(queue, dtype, shape));
  return new QueueItem(queue, op, inputs, outputs, (writer, { id }) => writer.operation(id, head, operands));
}

/** `value` with `shape`, for the caller to release. The SDK reshapes without an op, but a server needs one. */
export function viewOf(value: Value, shape: Shape): Value {
  if (sameShape(value.shape, shape)) return (value.refs++, value);
  const { queue, dtype } = value;
  const head = encodeHead('Reshape', { Tshape: { type: wire.encodeType('int64') } }, queue.name);
  const item = itemOf(queue, 'Reshape', head, [value, lengths(shape)], [{ dtype, shape }]);
  queue.add(item);
  return item.outputs[0];
}

/** Queues a call. `prepare` sees its item first. */
export function run(
  queue: DeviceQueue,
  form: Form,
  values: readonly Value[],
  prepare: (item: QueueItem) => void,
): QueueItem {
  const operands = form.inputs.map((input, i) =>
    input instanceof Uint8Array ? input : viewOf(values[i], input ?? values[i].shape),
  );
  const item = itemOf(queue, form.op, form.head, operands, form.outputs);
  item.weight = form.weight;
  prepare(item);
  queue.add(item);
  for (const view of item.inputs) view.release();
  return item;
}

/** Settles when the items so far have ended, and fails if `value` has. */
export function barrier(queue: DeviceQueue, value?: Value): Promise<void> {
  if (value?.isThere) return Promise.resolve();
  const write: QueueItem['write'] = (writer, { id }) => writer.operation(id, encodeHead('NoOp', {}, queue.name), []);
  const item = new QueueItem(queue, 'NoOp', [], [], write);
  return addAndWait(Object.assign(item, { kind: 'fetch', isOptional: true, dependsOn: value ? [value] : [] }));
}

/** Queues `item` and waits for it. The promise rejects with a `Failure`, which is not an `Error`. */
export function addAndWait(item: QueueItem): Promise<void> {
  item.queue.add(item);
  return tracker.ready(item);
}

export function defineFunction(queue: DeviceQueue, name: string, definition: wire.FunctionDef): void {
  const registration = { register_function: { function_def: definition } };
  queue.figures[Figure.functions] = queue.functions.set(name, registration).size;
  queue.add(
    Object.assign(new QueueItem(queue, 'Call', [], [], (writer) => writer.item(registration)), { isAlone: true }),
  );
}

export function forgetFunction(queue: DeviceQueue, name: string): void {
  const write = (writer: RequestWriter): void => writer.item({ remove_function: { function_name: name } });
  const item = Object.assign(new QueueItem(queue, 'Call', [], [], write), { isOptional: true });
  item.outcome.whenSettled(() => {
    queue.functions.delete(name);
    queue.figures[Figure.functions] = queue.functions.size;
  });
  queue.add(item);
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
    (item) => (item.isAlone = item.hasEffects = true),
  );
  const promised = made.outputs;
  const token = encodeInline({ dtype: 'bool', shape: [], data: Uint8Array.of(1) });
  const check = Object.assign(itemOf(queue, op, head, [token, ...promised], specs), {
    isAlone: true,
    dependsOn: [made],
  });
  check.explain = (message) => {
    const [, position, given, found] = /input #(\d+).* a (\w+) tensor but is a (\w+)/.exec(message) ?? [];
    return found ? `output ${Number(position) - 1} is ${found}, not ${given}. Correct the outputs option.` : message;
  };
  made.onReply = ({ shape: shapes }) => {
    shapes.forEach((shape, i) => i < count && (check.outputs[i + 1].shape = wire.decodeShape(shape)!));
    if (shapes.length === count) return;
    const error = invalid(`it has ${shapes.length} output(s), but ${count} dtype(s) were given for them.`);
    made.outcome.fail(op, queue.report(made, error));
    // The server holds what the op really made, and that is what must be freed.
    made.outputs = shapes.map(() => new Value(queue, 'bool', []));
    nameOutputs(made);
  };
  const shapes = addAndWait(check).then(() => check.outputs.slice(1).map(({ shape }) => shape));
  for (const value of promised) value.release();
  return [check.outputs, shapes];
}

/** True, or why not. Registering a graph makes its kernels and runs none. Undefined if the task does not say. */
export async function hasKernel(
  { name: device, task }: DeviceQueue,
  [op, attr, inputs]: PackedForm,
): Promise<true | string | undefined> {
  const placeholders = inputs.map(([dtype], i) => ({
    name: `input${i}`,
    op: 'Placeholder',
    device,
    attr: { dtype: { type: wire.encodeType(dtype) } },
  }));
  const node = [...placeholders, { name: 'op', op, input: placeholders.map(({ name }) => name), device, attr }];
  try {
    const graph_def = { node, versions: { producer: GRAPH_VERSION } };
    const handle = await task.transport.call('RegisterGraph', { graph_def }, task.probeMs);
    task.transport.call('DeregisterGraph', handle, task.timeoutMs).catch(() => undefined);
    return true;
  } catch (thrown) {
    const error = thrown as StatusError;
    return mayMeanLoss(error)
      ? undefined
      : `its server has no ${op} kernel for this call (${error.message.split(/\n|\. /)[0]})`;
  }
}
