// Which calls have a fast kernel.
import type { OpRecord, OpSpec } from '../../../sdk/index.js';
import { SHARED_RECORDS, type CpuKernel } from '../kernel.js';
import { ATTENTION_KERNELS } from './attention.js';
import { BATCH_NORM_KERNELS } from './batch-norm.js';
import { BIT_KERNELS } from './bits.js';
import { CONVOLUTION_KERNELS } from './convolution.js';
import { COPY_KERNELS } from './copy.js';
import { DEPTHWISE_KERNELS } from './depthwise.js';
import { DYNAMIC_SLICE_KERNELS } from './dynamic-slices.js';
import { GATHER_KERNELS } from './gather.js';
import { mapChooser } from './map.js';
import { MATMUL_KERNELS } from './matmul.js';
import { NORMALIZE_KERNELS } from './normalize.js';
import { POOLING_KERNELS } from './pooling.js';
import { RANDOM_KERNELS } from './random.js';
import { REDUCE_KERNELS } from './reduce.js';
import { SOFTMAX_KERNELS } from './softmax.js';

type Chooser = (op: OpSpec) => CpuKernel | undefined;

const KERNELS = new Map(
  Object.entries({
    ...MATMUL_KERNELS,
    ...REDUCE_KERNELS,
    ...SOFTMAX_KERNELS,
    ...COPY_KERNELS,
    ...GATHER_KERNELS,
    ...CONVOLUTION_KERNELS,
    ...DEPTHWISE_KERNELS,
    ...POOLING_KERNELS,
    ...BATCH_NORM_KERNELS,
    ...NORMALIZE_KERNELS,
    ...ATTENTION_KERNELS,
    ...RANDOM_KERNELS,
    ...DYNAMIC_SLICE_KERNELS,
    ...BIT_KERNELS,
  }),
);
const choosers = new WeakMap<OpRecord, Chooser>();

/** The fast kernel for this call, if it has one. Every thread gets the same answer. */
export function fastKernelFor(record: OpRecord, op: OpSpec): CpuKernel | undefined {
  let choose = choosers.get(record);
  if (!choose) {
    // A plugin's op may have the name of a composite one.
    const own = record === SHARED_RECORDS.get(record.name) ? KERNELS.get(record.name) : undefined;
    choosers.set(record, (choose = own ?? mapChooser(record)));
  }
  return choose(op);
}
