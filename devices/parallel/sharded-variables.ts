// Remembers the variables that hold slices of one value. Their parts are no replicas, even while they are equal.
import type { CustomOp, Tensor, Variable } from '../../sdk/index.js';
import type { Parts } from './mesh.js';

/** Payloads of slices, and of the handles of variables that were last assigned some. */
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
