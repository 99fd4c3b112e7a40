// Which calls have a fast kernel.
import type { OpRecord, OpSpec } from '../../../sdk/index.js';
import type { CpuKernel } from '../kernel.js';

const KERNELS = new Map<string, (op: OpSpec) => CpuKernel | undefined>();

/** The fast kernel for this call, if it has one. Every thread gets the same answer. */
export function fastKernelFor(record: OpRecord, op: OpSpec): CpuKernel | undefined {
  return KERNELS.get(record.name)?.(op);
}
