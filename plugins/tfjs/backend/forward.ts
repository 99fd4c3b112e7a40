// Runs a kernel on TF.js's CPU backend, with values read from the devices.
import type { MathBackendCPU } from '@tensorflow/tfjs-backend-cpu';
import type { KernelConfig, KernelFunc } from '@tensorflow/tfjs-core';
import { formatShape, invalid } from '../../../sdk/index.js';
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
  { kernelName, kernelFunc }: KernelConfig,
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
  let result: Info | Info[];
  try {
    result = kernelFunc({ inputs, attrs, backend: cpu });
  } catch (error) {
    const isNegative = /^Invalid (typed )?array length: -/.test(String((error as Error | undefined)?.message));
    throw isNegative ? negativeLength(kernelName, given) : error;
  }
  // TF.js multiplies the lengths that it works out without looking at them, and two negative ones make a size.
  for (const { shape } of [result].flat()) checkLengths(kernelName, given, shape);
  return Array.isArray(result) ? result.map(take) : take(result);
}

export function checkLengths(kernel: string, inputs: readonly Info[], shape: readonly number[]): void {
  if (shape.some((length) => length < 0)) throw negativeLength(kernel, inputs, shape);
}

function negativeLength(kernel: string, inputs: readonly Info[], shape?: readonly number[]): Error {
  const from = inputs.length > 0 ? ` of ${inputs.map((input) => formatShape(input.shape)).join(' and ')}` : '';
  return invalid(
    `TF.js's ${kernel}${from} would have a negative length${shape ? `, in the shape ${formatShape(shape)}` : ''}. ` +
      'Check that its window, crop or padding fits the input, and that no size is negative.',
  );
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
