// How each thread comes by the kernel for a call, when that is not simply the op's own.
import { loadModule, type Fusion, type OpSpec, type ResolvedModule } from '../../sdk/index.js';
import { SHARED_RECORDS } from './commands.js';
import type { CpuKernel } from './kernel.js';
import { fusedKernel } from './kernels/fused.js';
import { kernelFor } from './select.js';
import { threadedPartOf } from './threaded-kernel.js';

export interface Recipe {
  /** Unique on its device. */
  readonly id: number;
  /** A plugin's threaded kernel. */
  readonly source?: ResolvedModule;
  readonly fusion?: Fusion;
}

/** Undefined if the fusion has no kernel. */
export function kernelOf(
  op: OpSpec,
  fusion: Fusion | undefined,
  threaded: CpuKernel | undefined,
): CpuKernel | undefined {
  const core = fusion ? fusion.core : op;
  const kernel = core && (threaded ?? kernelFor(SHARED_RECORDS.get(core.name)!, core));
  return fusion ? fusedKernel(fusion, kernel) : kernel;
}

const loaded = new Map<string, Promise<unknown>>();

/** On a device's thread. */
export async function cook({ source, fusion }: Recipe, op: OpSpec): Promise<CpuKernel> {
  const key = source && JSON.stringify(source);
  if (key && !loaded.has(key)) loaded.set(key, loadModule(source));
  return kernelOf(op, fusion, key ? threadedPartOf(await loaded.get(key)) : undefined)!;
}
