// Blocks whose position is a tensor in the device's memory.
import { bytesOf, bytesPerElement, sizeOf, wholeBlock, type BlockCopy } from '../../../sdk/index.js';
import { isDonated, type CpuKernel, type KernelStep, type Located } from '../kernel.js';
import type { Machine } from '../machine.js';
import { copyBytesStep, copyStep } from './blocks.js';
import type { KernelTable } from './steps.js';

/** Copies between `block` and its place in `whole`. A plan outlives its inputs' values, so `starts` is read as it runs. */
function blockStep(machine: Machine, whole: Located, block: Located, starts: Located, isUpdate: boolean): KernelStep {
  const { shape, dtype } = block;
  const { strides } = wholeBlock(whole);
  const stepAt = (address: number): KernelStep => {
    const [inside, own] = [{ address, strides }, wholeBlock(block)];
    const copy: BlockCopy = isUpdate ? { shape, to: inside, from: own } : { shape, to: own, from: inside };
    return copyStep(machine, bytesPerElement(dtype), [copy]);
  };
  let [at, step] = [whole.address, stepAt(whole.address)];
  return {
    units: step.units,
    run(begin, end) {
      const given = machine.view('int32', starts.address, shape.length) as Int32Array;
      const clamped = (axis: number) => Math.min(Math.max(given[axis], 0), whole.shape[axis] - shape[axis]);
      const address = strides.reduce((sum, stride, axis) => sum + clamped(axis) * stride, whole.address);
      if (address !== at) [at, step] = [address, stepAt(address)];
      step.run(begin, end);
    },
  };
}

const slice: CpuKernel = {
  cost: ({ outputs }) => 500 + bytesOf(outputs[0]) / 8,
  plan: ({ inputs: [x, starts], outputs: [output] }, machine) => [blockStep(machine, x, output, starts, false)],
};

/** In place, it touches only the block. */
const update: CpuKernel = {
  cost: ({ inputs: [x, block] }) => 500 + ((isDonated(x) ? 0 : bytesOf(x)) + bytesOf(block)) / 8,
  overwrites: (_, input) => input === 0,
  plan({ inputs: [x, block, starts], outputs: [output] }, machine) {
    const steps = output.address === x.address ? [] : [copyBytesStep(machine, output.address, x.address, bytesOf(x))];
    return sizeOf(block.shape) === 0 ? steps : [...steps, blockStep(machine, output, block, starts, true)];
  },
};

export const DYNAMIC_SLICE_KERNELS: KernelTable = {
  DynamicSlice: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : slice),
  DynamicUpdateSlice: ({ outputs }) => (outputs[0].dtype === 'string' ? undefined : update),
};
