// The kernel for a call: a generated one, or else the op's reference kernel working in the device's memory.
import { runReference, sizeOf, type NumericData, type OpRecord, type OpSpec } from '../../sdk/index.js';
import type { CpuKernel } from './kernel.js';
import { fastKernelFor } from './kernels/index.js';

const NS_PER_REFERENCE_STEP = 10;

const REFERENCE: CpuKernel = {
  cost({ inputs, outputs }) {
    const sizes = [...inputs.filter(({ value }) => !value), ...outputs].map(({ shape }) => sizeOf(shape));
    // For a product such as matmul, the root of the three sizes is the number of multiplications.
    const products = sizes.length === 3 ? Math.sqrt(sizes[0] * sizes[1] * sizes[2]) : 0;
    return NS_PER_REFERENCE_STEP * sizes.reduce((sum, size) => sum + size, products);
  },
  plan(call, machine) {
    const run = (): void => {
      const data = call.inputs.map(
        ({ dtype, shape, address, value }) => value ?? machine.view(dtype, address, sizeOf(shape)),
      );
      runReference(call.record, call, data).forEach((result, i) => {
        const { dtype, address } = call.outputs[i];
        (machine.view(dtype, address, result.length) as Float32Array).set(result as NumericData as Float32Array);
      });
    };
    return [{ units: 1, run }];
  },
};

export function kernelFor(record: OpRecord, op: OpSpec): CpuKernel {
  // With nothing to compute, only the reference kernel's checks on the data are left.
  for (let i = 0; i < op.outputs.length; i++)
    if (sizeOf(op.outputs[i].shape) > 0) return fastKernelFor(record, op) ?? REFERENCE;
  return REFERENCE;
}

/** Whether a CPU device runs this call with a generated kernel. */
export function hasFastKernel(record: OpRecord, op: OpSpec): boolean {
  return kernelFor(record, op) !== REFERENCE;
}
