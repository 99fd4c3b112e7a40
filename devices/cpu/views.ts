// Runs a kernel on the views that `readInPlace` has found for its operands.
import type { View, Viewed } from '../../kit/index.js';
import { byteStrides, type OpSpec } from '../../sdk/index.js';
import type { CpuKernel, Located } from './kernel.js';

/** @param kernel That of `op`. */
export function viewedKernel(kernel: CpuKernel, { op, views }: Viewed): CpuKernel {
  const count = op.inputs.length;
  /** The call, with the inputs that are donated in this node. */
  const callOf = ({ inputs }: OpSpec) => ({ ...op, inputs: op.inputs.map((x, i) => (views[i] ? x : inputs[i])) });
  return {
    packing: views[1] ? undefined : kernel.packing,
    cost: (node) => kernel.cost(callOf(node)),
    workspace: (node) => kernel.workspace?.(callOf(node)) ?? 0,
    overwrites: (node, input) =>
      !views[input] &&
      node.outputs.length === 1 &&
      isWhole(op.outputs[0], views[count]!) &&
      !!kernel.overwrites?.(op, input),
    plan(call, machine) {
      const locate = (spec: OpSpec['outputs'][number], { address }: Located, view: View): Located => ({
        ...spec,
        address: address + view.first,
        strides: isWhole(spec, view) ? undefined : view.strides,
      });
      const inputs = call.inputs.map((x, i) => (views[i] ? locate(op.inputs[i], x, views[i]) : x));
      const outputs = op.outputs.map((x, i) => locate(x, call.outputs[views[count + i]!.id], views[count + i]!));
      return kernel.plan({ ...call, inputs, outputs }, machine);
    },
  };
}

function isWhole(spec: OpSpec['outputs'][number], { first, strides }: View): boolean {
  return first === 0 && byteStrides(spec).join() === strides.join();
}
