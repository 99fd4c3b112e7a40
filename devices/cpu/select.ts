// The kernel for a call: a generated one, or else the op's reference kernel working in the device's memory.
import { sizeOf, type Fusion, type OpRecord, type OpSpec } from '../../sdk/index.js';
import { SHARED_RECORDS, type CpuKernel } from './kernel.js';
import { fusedKernel } from './kernels/fused.js';
import { fastKernelFor } from './kernels/index.js';
import { REFERENCE_KERNEL } from './kernels/reference.js';

export function kernelFor(record: OpRecord, op: OpSpec): CpuKernel {
  // With nothing to compute, only the reference kernel's checks on the data are left.
  for (let i = 0; i < op.outputs.length; i++)
    if (sizeOf(op.outputs[i].shape) > 0) return fastKernelFor(record, op) ?? REFERENCE_KERNEL;
  return REFERENCE_KERNEL;
}

/**
 * The kernel of a graph's node, or undefined if its fusion has none.
 * @param threaded A plugin's kernel for the op, or for the fusion's core.
 */
export function kernelOf(
  op: OpSpec,
  fusion: Fusion | undefined,
  threaded: CpuKernel | undefined,
): CpuKernel | undefined {
  const core = fusion ? fusion.core : op;
  const kernel = core && (threaded ?? kernelFor(SHARED_RECORDS.get(core.name)!, core));
  return fusion ? fusedKernel(fusion, kernel) : kernel;
}

/** Whether a CPU device runs this call with a generated kernel. */
export function hasFastKernel(record: OpRecord, op: OpSpec): boolean {
  return kernelFor(record, op) !== REFERENCE_KERNEL;
}
