// Collectives as ordered copies and arithmetic. Components never meet inside a kernel, so none can hang another.
import { isFloat, type Tensor } from '../../sdk/index.js';
import { checkJoinable } from './boundary.js';
import type { Mesh, Parts } from './mesh.js';
import type { Reduction } from './records.js';

const PAIRWISE = { product: 'Mul', min: 'Minimum', max: 'Maximum' } as const;

/** Each value is reduced once, in leaf order, and copied to the other leaves, so all get the same bits. */
export function allReduce(mesh: Mesh, values: readonly Parts[], reduction: Reduction): Parts[] {
  const { leaves } = mesh;
  const lists = values.map((value) => mesh.flatten(value));
  for (const pieces of lists) checkJoinable(mesh, pieces);
  // The leaves take turns, and all reduce before any waits for a copy.
  const results = lists.map((pieces, i) => reduce(mesh, pieces, reduction, leaves[i % leaves.length]));
  return results.map((result) => mesh.assemble(leaves.map(() => result)));
}

function reduce(mesh: Mesh, pieces: readonly Tensor[], reduction: Reduction, device: string): Tensor {
  const run = (op: string, ...inputs: (Tensor | number)[]): Tensor => mesh.run(op, inputs, undefined, device)[0];
  const moved = pieces.map((piece) => mesh.move(piece, device));
  if (moved.length === 1) return moved[0];
  if (reduction !== 'sum' && reduction !== 'mean') return moved.reduce((a, b) => run(PAIRWISE[reduction], a, b));
  const sum = run('AddN', ...moved);
  return reduction === 'sum' ? sum : run(isFloat(sum.dtype) ? 'RealDiv' : 'FloorDiv', sum, moved.length);
}
