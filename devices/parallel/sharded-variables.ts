// Remembers the variables that hold slices of one value. Their parts are not replicas, even if they are equal.
import type { CustomOp, Tensor, Variable } from '../../sdk/index.js';
import type { Parts } from './workspace.js';

/** The payloads of sharded tensors, and of the handles of variables whose last assigned value was sharded. */
const sharded = new WeakSet<Parts>();
const payloads = new WeakMap<Tensor, Parts>();

export function noteShards(slices: Parts): void {
  if (slices.parts.length > 1) sharded.add(slices);
}

export function noteAssignment({ inputs: [variable, value] }: CustomOp<Parts>): void {
  if (!variable.payload) return;
  payloads.set(variable.tensor, variable.payload);
  if (value.payload && sharded.has(value.payload)) sharded.add(variable.payload);
  else sharded.delete(variable.payload);
}

export function isSharded({ handle }: Variable): boolean {
  const payload = payloads.get(handle);
  return payload !== undefined && sharded.has(payload);
}
