// The kernel for a call: a generated one, or else the op's reference kernel working in the device's memory.
import {
  isNarrow,
  sizeOf,
  widen,
  type Attrs,
  type DType,
  type Fusion,
  type OpRecord,
  type OpSpec,
  type TensorSpec,
} from '../../sdk/index.js';
import { SHARED_RECORDS, type CpuKernel } from './kernel.js';
import { fusedKernel } from './kernels/fused.js';
import { fastKernelFor } from './kernels/index.js';
import { MapKernel } from './kernels/map.js';
import { REFERENCE_KERNEL } from './kernels/reference.js';
import type { CpuNode } from './nodes.js';
import { viewedKernel } from './views.js';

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
  op: OpSpec & Pick<CpuNode, 'fusion' | 'roots' | 'viewed'>,
  threaded: CpuKernel | undefined,
): CpuKernel | undefined {
  const { fusion, roots, viewed } = op;
  if (viewed) return viewedKernel(kernelOf({ ...viewed.op, fusion }, threaded)!, viewed);
  if (roots) return MapKernel.of(...roots);
  if (!fusion) return threaded ?? kernelFor(SHARED_RECORDS.get(op.name)!, op);
  if (!fusion.core) return fusedKernel(op, fusion, undefined);
  const converts = convertsInputs(op, fusion);
  const core = converts ? { ...fusion.core, inputs: op.inputs.slice(0, 2) } : fusion.core;
  const kernel = threaded ?? kernelFor(SHARED_RECORDS.get(core.name)!, core);
  if (converts && (threaded ? !threaded.convertsInputs : kernel === REFERENCE_KERNEL)) return undefined;
  return fusedKernel(op, { ...fusion, core }, kernel);
}

/** Whether casts have been fused into the node's product. */
export function convertsInputs({ inputs }: OpSpec, { kind, core }: Fusion): boolean {
  return kind === 'tail' && core!.inputs.some(({ dtype }, i) => dtype !== inputs[i].dtype);
}

/** Whether a call with narrow dtypes has no generated kernel, while the same call with wide ones has. */
export function isFasterWidened(record: OpRecord, op: OpSpec): boolean {
  const hasNarrow = op.inputs.some(isNarrowSpec) || op.outputs.some(isNarrowSpec);
  if (!hasNarrow || record.handlesNarrow || hasFastKernel(record, op)) return false;
  const wide = <T extends TensorSpec>(spec: T): T => ({ ...spec, dtype: widen(spec.dtype) });
  const attrs = Object.entries(op.attrs).map(([name, value]): [string, unknown] => [
    name,
    record.attrs[name]?.kind === 'type' ? widen(value as DType) : value,
  ]);
  const widened = {
    inputs: op.inputs.map(wide),
    outputs: op.outputs.map(wide),
    attrs: Object.fromEntries(attrs) as Attrs,
  };
  return hasFastKernel(record, { name: op.name, ...widened });
}

const isNarrowSpec = ({ dtype }: TensorSpec): boolean => isNarrow(dtype);

/** Whether a CPU device runs this call with a generated kernel. */
export function hasFastKernel(record: OpRecord, op: OpSpec): boolean {
  return kernelFor(record, op) !== REFERENCE_KERNEL;
}
