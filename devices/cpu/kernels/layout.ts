// The arguments of generated code that walks an index space.
import type { StridedAxis } from '../../../sdk/index.js';

/** What a walk takes after `begin` and `end`. */
export function walkArguments(addresses: readonly number[], axes: readonly StridedAxis[]): number[] {
  const args = addresses.slice();
  for (const { length, strides } of axes) args.push(length, ...strides);
  return args;
}
