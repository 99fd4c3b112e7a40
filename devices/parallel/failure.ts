// Which failure a caller is told of when components fail.
import type { StatusError } from '../../sdk/index.js';

/** The first failure, in component order, that is not merely a cancellation. */
export function rootCause(failures: readonly StatusError[]): StatusError {
  return failures.find(({ code }) => code !== 'CANCELLED') ?? failures[0];
}
