// Kernels for fused nodes: an expression alone, after a product, or before a reduction.
import { bytesOf, type Fusion, type OpSpec } from '../../../sdk/index.js';
import type { CpuKernel, KernelCall } from '../kernel.js';
import { MapKernel } from './map.js';
import { aligned } from './steps.js';

/** @param core The kernel of `fusion.core`, which may be a plugin's. */
export function fusedKernel(fusion: Fusion, core: CpuKernel | undefined): CpuKernel | undefined {
  const map = MapKernel.of(fusion.expr);
  if (!map || !fusion.core) return map;
  return fusion.kind === 'tail' ? withTail(core!, fusion.core, map) : withHead(core!, fusion.core, map);
}

function withTail(core: CpuKernel, spec: OpSpec, map: MapKernel): CpuKernel {
  return {
    cost: (op) => core.cost(spec) + map.cost(op),
    workspace: () => core.workspace?.(spec) ?? 0,
    plan(call, machine) {
      const [output] = call.outputs;
      const product: KernelCall = { ...call, inputs: call.inputs.slice(0, spec.inputs.length) };
      const tail = map.step(machine, [...call.inputs, output], output);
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
