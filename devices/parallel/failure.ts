// Which failure a caller is told of when components fail.
import type { DeviceHost, StatusError, Tensor } from '../../sdk/index.js';
import { Mesh } from './mesh.js';

/** The first failure, in component order, that is not merely a cancellation. */
export function realCause(failures: readonly StatusError[]): StatusError {
  return failures.find(({ code }) => code !== 'CANCELLED') ?? failures[0];
}

/** Waits for the parts, and throws if any has failed. A part that waits on a promise has not failed yet. */
export function throwIfFailed(parts: readonly Tensor[], host: DeviceHost): void {
  using mesh = new Mesh(host);
  const failures = mesh.flatten({ parts }).flatMap((piece) => {
    try {
      piece.dataSync();
      return [];
    } catch (error) {
      // A refusal to block is the only error of a read that names no device.
      return (error as StatusError).device === undefined ? [] : [error as StatusError];
    }
  });
  if (failures.length > 0) throw realCause(failures);
}
