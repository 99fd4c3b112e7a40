// Collectives: natively where the devices offer them, else as ordered copies and arithmetic, which cannot deadlock.
import { invalid, isFloat, normalizeAxis, shortName, sizeOf, type Reduction, type Tensor } from '../../sdk/index.js';
import { checkJoinable, evenLengths, join, lengthsAlong, scatter, split } from './boundary.js';
import type { Mesh, Parts } from './mesh.js';

const PAIRWISE = { product: 'Mul', min: 'Minimum', max: 'Maximum' } as const;

/** Unless the devices all-reduce natively, each value is reduced once and copied, so all get the same bits. */
export function allReduce(mesh: Mesh, values: readonly Parts[], reduction: Reduction): Parts[] {
  const { leaves } = mesh;
  const lists = values.map((value) => mesh.flatten(value));
  for (const pieces of lists) checkJoinable(mesh, pieces);
  // The leaves take turns, and all reduce before any waits for a copy.
  const results = lists.map(
    (pieces, i) =>
      mesh.natively(pieces, { kind: 'allReduce', reduction }) ??
      reduce(mesh, pieces, reduction, leaves[i % leaves.length]),
  );
  return results.map((result) => (Array.isArray(result) ? mesh.assemble(result) : mesh.spread(result)));
}

export function allGather(mesh: Mesh, value: Parts, axis: number): Parts {
  const pieces = mesh.flatten(value);
  checkJoinable(mesh, pieces, axis);
  const stacks = mesh.natively(pieces, { kind: 'allGather' });
  return stacks
    ? mesh.assemble(stacks.map((stack, k) => joinStacked(mesh, stack, axis, mesh.leaves[k])))
    : mesh.spread(join(mesh, pieces, axis, mesh.leaves[0]));
}

/** The pieces along the first axis of `stack`, joined along their own `axis`. */
function joinStacked(mesh: Mesh, stack: Tensor, axis: number, device: string): Tensor {
  const run = (op: string, tensor: Tensor, ints: number[]): Tensor =>
    mesh.run(op, [tensor, ints], undefined, device)[0];
  const [count, ...shape] = stack.shape;
  const at = normalizeAxis(axis, shape.length);
  const [rows, columns] = [sizeOf(shape.slice(0, at)), sizeOf(shape.slice(at))];
  const ordered = rows === 1 ? stack : run('Transpose', run('Reshape', stack, [count, rows, columns]), [1, 0, 2]);
  return run('Reshape', ordered, shape.with(at, shape[at] * count));
}

/** @param like Its parts give the lengths of the slices. Default: as even as can be. */
export function reduceScatter(mesh: Mesh, value: Parts, reduction: Reduction, axis: number, like?: Parts): Parts {
  const pieces = mesh.flatten(value);
  checkJoinable(mesh, pieces);
  const lengths = like && lengthsAlong(mesh.flatten(like), axis);
  const slices = pieces.map((piece, k) => scatter(mesh, piece, axis, mesh.leaves[k], lengths));
  return exchange(mesh, slices, (received, leaf) => reduce(mesh, received, reduction, leaf));
}

export function broadcast(mesh: Mesh, value: Parts, root: number): Parts {
  checkRoot(mesh, root);
  const pieces = mesh.flatten(value);
  const results = mesh.natively(pieces, { kind: 'broadcast', root });
  return results ? mesh.assemble(results) : mesh.spread(pieces[root]);
}

/** The transpose of `broadcast`: the sum of the parts on the root, and zeros shaped like `like` elsewhere. */
export function reduceToRoot(mesh: Mesh, value: Parts, like: Parts, root: number): Parts {
  checkRoot(mesh, root);
  const pieces = mesh.flatten(value);
  checkJoinable(mesh, pieces);
  const resultOf = (piece: Tensor, k: number): Tensor =>
    k === root ? reduce(mesh, pieces, 'sum', mesh.leaves[k]) : mesh.run('ZerosLike', [piece], {}, mesh.leaves[k])[0];
  return mesh.assemble(mesh.flatten(like).map(resultOf));
}

export function allToAll(mesh: Mesh, value: Parts, splitAxis: number, concatAxis: number): Parts {
  const pieces = mesh.flatten(value);
  checkJoinable(mesh, pieces, concatAxis);
  const slices = pieces.map((piece, k) => scatter(mesh, piece, splitAxis, mesh.leaves[k]));
  return exchange(mesh, slices, (received, leaf) => join(mesh, received, concatAxis, leaf));
}

/** Undoes the `allToAll` of `like`, which is also its transpose. */
export function allToAllBack(mesh: Mesh, value: Parts, like: Parts, splitAxis: number, concatAxis: number): Parts {
  const originals = mesh.flatten(like);
  const rank = originals[0].shape.length;
  const oneAxis = normalizeAxis(splitAxis, rank) === normalizeAxis(concatAxis, rank);
  const lengths = lengthsAlong(originals, concatAxis);
  const slices = mesh.flatten(value).map((piece, k) => {
    const received = oneAxis ? lengths.map((length) => evenLengths(length, lengths.length)[k]) : lengths;
    return split(mesh, piece, concatAxis, received, mesh.leaves[k]);
  });
  return exchange(mesh, slices, (returned, leaf) => join(mesh, returned, splitAxis, leaf));
}

/** Leaf k combines slice k of every leaf. */
function exchange(
  mesh: Mesh,
  slices: readonly (readonly Tensor[])[],
  combine: (received: Tensor[], leaf: string) => Tensor,
): Parts {
  // All copies are queued before any arithmetic, so that no leaf waits for another's result.
  const received = mesh.leaves.map((leaf, k) => slices.map((sent) => mesh.move(sent[k], leaf)));
  return mesh.assemble(mesh.leaves.map((leaf, k) => combine(received[k], leaf)));
}

function reduce(mesh: Mesh, pieces: readonly Tensor[], reduction: Reduction, device: string): Tensor {
  const run = (op: string, ...inputs: (Tensor | number)[]): Tensor => mesh.run(op, inputs, undefined, device)[0];
  const moved = pieces.map((piece) => mesh.move(piece, device));
  if (moved.length === 1) return moved[0];
  if (reduction === 'sum') return run('AddN', ...moved);
  if (reduction !== 'mean') return moved.reduce((a, b) => run(PAIRWISE[reduction], a, b));
  // A sum of integers could overflow where their mean does not.
  if (!isFloat(moved[0].dtype)) return run('Mean', run('Pack', ...moved), 0);
  return run('RealDiv', run('AddN', ...moved), moved.length);
}

function checkRoot({ leaves, host }: Mesh, root: number): void {
  if (root < leaves.length) return;
  throw invalid(
    `the root is ${root}, but ${shortName(host.name)} has ${leaves.length} replicas. Give one from 0 to ${leaves.length - 1}.`,
  );
}
