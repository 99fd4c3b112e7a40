// StatelessRandomUniform and StatelessRandomNormal in float32.
import { bytesOf, bytesPerElement, sizeOf } from '../../../sdk/index.js';
import { GROUP_BYTES, renderRandom, type Distribution, type RandomCode } from '../codegen/random.js';
import type { CpuKernel } from '../kernel.js';
import { ceilDiv, ELEMENTS_PER_CALL, groupedStep, template, type KernelTable } from './steps.js';

const randomCode = template<RandomCode, [Distribution, number]>(renderRandom);

function randomKernel(distribution: Distribution, nanoseconds: number): KernelTable[string] {
  const kernel: CpuKernel = {
    cost: ({ outputs }) => sizeOf(outputs[0].shape) * nanoseconds,
    plan({ inputs: [, seed], outputs: [output] }, machine) {
      const code = randomCode(machine, distribution, bytesPerElement(seed.dtype));
      const bytes = bytesOf(output);
      const [whole, rest] = [Math.floor(bytes / GROUP_BYTES), bytes % GROUP_BYTES];
      const draw = (_: number, begin: number, end: number) => {
        code.draw(output.address + begin * GROUP_BYTES, seed.address, begin, Math.min(end, whole));
        if (end <= whole) return;
        code.draw(machine.scratch, seed.address, whole, end);
        machine.copy(output.address + whole * GROUP_BYTES, machine.scratch, rest);
      };
      return [groupedStep(1, ceilDiv(bytes, GROUP_BYTES), draw, (4 * ELEMENTS_PER_CALL) / GROUP_BYTES)];
    },
  };
  return ({ outputs }) => (outputs[0].dtype === 'float32' ? kernel : undefined);
}

export const RANDOM_KERNELS: KernelTable = {
  StatelessRandomUniform: randomKernel('uniform', 1.5),
  StatelessRandomNormal: randomKernel('normal', 5),
};
