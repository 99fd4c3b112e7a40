// Runs a kernel on TF.js's CPU backend, with values read from the devices.
import type { MathBackendCPU } from '@tensorflow/tfjs-backend-cpu';
import type { KernelFunc } from '@tensorflow/tfjs-core';
import { valuesAs, type Info, type Values } from '../library.js';
import type { Storage } from './storage.js';

export type KernelCall = Omit<Parameters<KernelFunc>[0], 'backend'>;

/**
 * @param cpu An instance for this call alone, so nothing in it needs freeing. It gets the inputs under their own data
 *   ids, and so a kernel that is written in TF.js's ops works too.
 */
export function forward(
  storage: Storage,
  cpu: MathBackendCPU,
  kernel: KernelFunc,
  { inputs, attrs }: KernelCall,
): Info | Info[] {
  // The ragged kernels have lists among their inputs, and an optional input may be null.
  const given = Object.values(inputs ?? {})
    .flat()
    .filter((input) => input !== undefined && input !== null);
  for (const input of given) lend(cpu, input, storage.readSync(input.dataId));

  const take = (output: Info): Info => {
    const { dataId, shape, dtype } = output;
    if (!cpu.data.has(dataId) || 'rank' in output) return output;
    if (given.some((input) => input.dataId === dataId && input.dtype === dtype)) {
      storage.incRef(dataId);
      return { dataId, shape, dtype };
    }
    const values = dtype === 'complex64' ? cpu.readSync(dataId) : cpu.data.get(dataId).values!;
    return { dataId: storage.write(valuesAs(dtype, values), shape, dtype), shape, dtype };
  };
  const result = kernel({ inputs, attrs, backend: cpu });
  return Array.isArray(result) ? result.map(take) : take(result);
}

function lend(cpu: MathBackendCPU, { dataId, shape, dtype }: Info, values: Values): void {
  cpu.move(dataId, values, shape, dtype, 1);
  if (dtype !== 'complex64') return;
  const [real, imag] = [0, 1].map((part) =>
    cpu.makeTensorInfo(
      shape,
      'float32',
      (values as Float32Array).filter((_, i) => i % 2 === part),
    ),
  );
  cpu.data.get(dataId).complexTensorInfos = { real, imag };
}
