// Kernels for fused nodes: an expression alone, after a product, or before a reduction.
import { bytesOf, type Fusion, type OpSpec } from '../../../sdk/index.js';
import { isDonated, linesUp, type CpuKernel, type KernelCall } from '../kernel.js';
import { MapKernel } from './map.js';
import { aligned } from './steps.js';

/** @param core The kernel of `fusion.core`, which may be a plugin's. */
export function fusedKernel(op: OpSpec, fusion: Fusion, core: CpuKernel | undefined): CpuKernel | undefined {
  // Only casts have been fused into the product.
  if (
    fusion.expr.op === 'input' &&
    fusion.expr.index === op.inputs.length &&
    op.inputs.length === fusion.core!.inputs.length
  )
    return core;
  const map = MapKernel.of(fusion.expr);
  if (!map || !fusion.core) return map;
  return fusion.kind === 'tail' ? withTail(core!, fusion.core, map) : withHead(core!, fusion.core, map);
}

/** If the output takes the place of one of the expression's inputs, the product goes to the workspace. */
function withTail(core: CpuKernel, spec: OpSpec, map: MapKernel): CpuKernel {
  const coreBytes = (): number => aligned(core.workspace?.(spec) ?? 0);
  const overwrites = (op: OpSpec, input: number): boolean => input >= spec.inputs.length && linesUp(op, input);
  return {
    cost: (op) => core.cost(spec) + map.cost(op),
    workspace: (op) => coreBytes() + (op.inputs.some(isDonated) ? bytesOf(op.outputs[0]) : 0),
    overwrites,
    takesStrides: (operand, strides) => operand < spec.inputs.length && !!core.takesStrides?.(operand, strides),
    packing: core.packing,
    plan(call, machine) {
      const [output] = call.outputs;
      const isInPlace = call.inputs.some(({ address }, i) => address === output.address && overwrites(call, i));
      const result = isInPlace ? { ...output, address: call.workspace + coreBytes() } : output;
      const product: KernelCall = { ...call, inputs: call.inputs.slice(0, spec.inputs.length), outputs: [result] };
      const tail = map.step(machine, [...call.inputs, result], output);
      return core.appliesTail ? core.plan({ ...product, tail }, machine) : [...core.plan(product, machine), tail];
    },
  };
}

function withHead(core: CpuKernel, spec: OpSpec, map: MapKernel): CpuKernel {
  const [operand, ...rest] = spec.inputs;
  const operandBytes = core.appliesHead ? 0 : aligned(bytesOf(operand));
  return {
    cost: (op) => core.cost(spec) + map.cost({ ...op, outputs: [operand] }),
    workspace: () => operandBytes + (core.workspace?.(spec) ?? 0),
    plan(call, machine) {
      const mapped = { ...operand, address: call.workspace };
      const inputs = [mapped, ...rest.map((input) => ({ ...input, address: 0 }))];
      const reduction: KernelCall = { ...call, inputs, workspace: call.workspace + operandBytes };
      if (core.appliesHead) return core.plan({ ...reduction, head: map.head(machine, call.inputs, operand) }, machine);
      return [map.step(machine, call.inputs, mapped), ...core.plan(reduction, machine)];
    },
  };
}
