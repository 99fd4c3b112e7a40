// Kernels. One borrows its inputs' payloads, and returns a payload for each output.
import type { Kernel } from 'tensoryard/plugin';

/** The kernel of an op that maps each element of one input. */
export function map(compute: (x: number) => number): Kernel<Float32Array> {
  return { dtypes: ['float32'], run: ({ inputs: [x] }) => [x.payload.map((element) => compute(element))] };
}
