// Gives tensors on a mesh the layouts that the SDK needs them to have.
import type { TensorHandle } from '../core/handle.js';
import { dispatch } from './dispatcher.js';

/**
 * Each tensor in the layout of its model, by one op for each device, so that a mesh can send them together. Results
 * that are new belong to the current `tidy`.
 */
export function layOutLike<T extends TensorHandle | null>(
  tensors: readonly T[],
  models: readonly TensorHandle[],
  mode: 'exact' | 'complete' | 'lazy',
  cause: string,
): (T | TensorHandle)[] {
  const results: (T | TensorHandle)[] = [...tensors];
  const differs = (tensor: T, i: number): boolean => {
    const layout = tensor?.layout;
    return (
      layout !== undefined && models[i].layout !== undefined && (layout !== models[i].layout || mode === 'complete')
    );
  };
  const places = [...tensors.keys()].filter((i) => differs(tensors[i], i));
  for (const device of new Set(places.map((i) => tensors[i]!.storage.device))) {
    const own = places.filter((i) => tensors[i]!.storage.device === device);
    const layouts = own.map((i) => models[i].layout).join(';');
    dispatch(
      device.runtime,
      'Relayout',
      own.map((i) => tensors[i]!),
      { layouts, mode, cause },
      device,
    ).forEach((result, k) => (results[own[k]] = result));
  }
  return results;
}
