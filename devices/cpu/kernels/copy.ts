// Ops that only move elements. They serve every dtype that lies in memory.
import { BLOCK_MOVES, bytesOf, bytesPerElement, type OpSpec } from '../../../sdk/index.js';
import type { CpuKernel } from '../kernel.js';
import { copyStep } from './blocks.js';
import { zeroStep, type KernelTable } from './steps.js';

function copyKernel(name: string): KernelTable[string] {
  const kernel: CpuKernel = {
    cost: ({ outputs }: OpSpec) => outputs.reduce((sum, output) => sum + bytesOf(output) / 8, 0),
    plan(call, machine) {
      const [output] = call.outputs;
      const copy = copyStep(machine, bytesPerElement(output.dtype), BLOCK_MOVES[name](call));
      return name === 'StridedSliceGrad' ? [zeroStep(machine, output.address, bytesOf(output)), copy] : [copy];
    },
  };
  return ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : kernel);
}

export const COPY_KERNELS: KernelTable = Object.fromEntries(
  Object.keys(BLOCK_MOVES).map((name) => [name, copyKernel(name)]),
);
