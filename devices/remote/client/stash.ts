// Carries a device's tensors from one context to the next, in named variables. Nothing is copied or leaves the server.
import * as wire from '../../../formats/tensorflow/index.js';
import { retryIfInterrupted } from './interruptions.js';
import type { DeviceQueue } from './queue.js';
import { encodeHead, RequestWriter } from './request.js';
import { nameOutputs, Value } from './queue-item.js';
import { freeOrphans } from './orphans.js';

const PER_CALL = 512;

type Run = (op: string, attrs: wire.AttrMap, inputs: readonly Value[], output?: Value) => void;

/** Calls `use` with each tensor and the handle of its variable. The ops that it runs must be safe to repeat. */
async function withVariables(
  queue: DeviceQueue,
  use: (run: Run, value: Value, variable: Value) => void,
): Promise<void> {
  const { shared, timeoutMs } = queue.task;
  const values = [...queue.values];
  const send = async (first: number): Promise<void> => {
    const writer = new RequestWriter(shared.context);
    const spent: number[] = [];
    const made: Value[] = [];
    const run: Run = (op, attrs, inputs, output) => {
      const id = shared.ids.take();
      writer.operation(id, encodeHead(op, attrs, queue.name), inputs);
      if (output) nameOutputs({ id, outputs: [output] });
      if (!output || output.dtype === 'resource') spent.push(id);
      else made.push(output);
    };
    values.slice(first, first + PER_CALL).forEach((value, i) => {
      const variable = new Value(queue, 'resource', []);
      const shared_name = { s: Buffer.from(`tensoryard_${queue.position}_${first + i}`) };
      run('VarHandleOp', { ...typeOf(value), shape: { shape: { unknown_rank: true } }, shared_name }, [], variable);
      use(run, value, variable);
      writer.release(variable);
    });
    await queue.call(writer, timeoutMs).catch((error: Error) => {
      freeOrphans(queue, [], made);
      throw error;
    });
    for (const id of spent) shared.ids.recycle(id);
  };
  for (let first = 0; first < values.length; first += PER_CALL) await retryIfInterrupted(timeoutMs, () => send(first));
}

function typeOf({ dtype }: Value): wire.AttrMap {
  return { dtype: { type: wire.encodeType(dtype) } };
}

/** The queue's tensors must stay the same from here until `unstash` has ended. */
export function stash(queue: DeviceQueue): Promise<void> {
  return withVariables(queue, (run, value, variable) => run('AssignVariableOp', typeOf(value), [variable, value]));
}

export async function unstash(queue: DeviceQueue): Promise<void> {
  await withVariables(queue, (run, value, variable) => run('ReadVariableOp', typeOf(value), [variable], value));
  await withVariables(queue, (run, _, variable) => run('DestroyResourceOp', {}, [variable]));
}
