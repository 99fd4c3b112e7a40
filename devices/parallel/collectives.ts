// Collectives: natively where the devices offer them, else as ordered copies and arithmetic, which cannot deadlock.
import { invalid, isFloat, normalizeAxis, shortName, sizeOf, type Reduction, type Tensor } from '../../sdk/index.js';
import { checkJoinable, evenLengths, join, lengthsAlong, scatter, split } from './boundary.js';
import type { Workspace, Parts } from './workspace.js';

const PAIRWISE = { product: 'Mul', min: 'Minimum', max: 'Maximum' } as const;

/** Unless the devices all-reduce natively, each value is reduced once and copied, so all get the same bits. */
export function allReduce(space: Workspace, values: readonly Parts[], reduction: Reduction): Parts[] {
  const { leaves } = space;
  const lists = values.map((value) => space.flatten(value));
  for (const pieces of lists) checkJoinable(space, pieces);
  // The values are reduced on the leaves in rotation, and all reductions are queued before any result is copied back.
  const results = lists.map(
    (pieces, i) =>
      space.nativeCollective(pieces, { kind: 'allReduce', reduction }) ??
      reduce(space, pieces, reduction, leaves[i % leaves.length]),
  );
  return results.map((result) => (Array.isArray(result) ? space.assemble(result) : space.spread(result)));
}

export function allGather(space: Workspace, value: Parts, axis: number): Parts {
  const pieces = space.flatten(value);
  checkJoinable(space, pieces, axis);
  const stacks = space.nativeCollective(pieces, { kind: 'allGather' });
  return stacks
    ? space.assemble(stacks.map((stack, k) => joinStacked(space, stack, axis, space.leaves[k])))
    : space.spread(join(space, pieces, axis, space.leaves[0]));
}

/** The pieces along the first axis of `stack`, joined along their own `axis`. */
function joinStacked(space: Workspace, stack: Tensor, axis: number, device: string): Tensor {
  const run = (op: string, tensor: Tensor, ints: number[]): Tensor =>
    space.run(op, [tensor, ints], undefined, device)[0];
  const [count, ...shape] = stack.shape;
  const at = normalizeAxis(axis, shape.length);
  const [rows, columns] = [sizeOf(shape.slice(0, at)), sizeOf(shape.slice(at))];
  const ordered = rows === 1 ? stack : run('Transpose', run('Reshape', stack, [count, rows, columns]), [1, 0, 2]);
  return run('Reshape', ordered, shape.with(at, shape[at] * count));
}

/** @param lengths Of the slices. Default: as even as can be. */
export function reduceScatter(
  space: Workspace,
  value: Parts,
  reduction: Reduction,
  axis: number,
  lengths?: number[],
): Parts {
  const pieces = space.flatten(value);
  checkJoinable(space, pieces);
  const slices = pieces.map((piece, k) => scatter(space, piece, axis, space.leaves[k], lengths));
  return exchange(space, slices, (received, leaf) => reduce(space, received, reduction, leaf));
}

export function broadcast(space: Workspace, value: Parts, root: number): Parts {
  checkRoot(space, root);
  const pieces = space.flatten(value);
  const results = space.nativeCollective(pieces, { kind: 'broadcast', root });
  return results ? space.assemble(results) : space.spread(pieces[root]);
}

/** The transpose of `broadcast`: the sum of the parts on the root, and zeros shaped like `like` elsewhere. */
export function reduceToRoot(space: Workspace, value: Parts, like: Parts, root: number): Parts {
  checkRoot(space, root);
  const pieces = space.flatten(value);
  checkJoinable(space, pieces);
  const resultOf = (piece: Tensor, k: number): Tensor =>
    k === root
      ? reduce(space, pieces, 'sum', space.leaves[k])
      : space.run('ZerosLike', [piece], {}, space.leaves[k])[0];
  return space.assemble(space.flatten(like).map(resultOf));
}

export function allToAll(
  space: Workspace,
  value: Parts,
  splitAxis: number,
  concatAxis: number,
  lengths?: number[],
): Parts {
  const pieces = space.flatten(value);
  checkJoinable(space, pieces, concatAxis);
  const slices = pieces.map((piece, k) => scatter(space, piece, splitAxis, space.leaves[k], lengths));
  return exchange(space, slices, (received, leaf) => join(space, received, concatAxis, leaf));
}

/** Undoes the `allToAll` of `like`, which is also its transpose. */
export function allToAllBack(
  space: Workspace,
  value: Parts,
  like: Parts,
  splitAxis: number,
  concatAxis: number,
): Parts {
  const originals = space.flatten(like);
  const rank = originals[0].shape.length;
  const oneAxis = normalizeAxis(splitAxis, rank) === normalizeAxis(concatAxis, rank);
  const lengths = lengthsAlong(originals, concatAxis);
  const slices = space.flatten(value).map((piece, k) => {
    const received = oneAxis ? lengths.map((length) => evenLengths(length, lengths.length)[k]) : lengths;
    return split(space, piece, concatAxis, received, space.leaves[k]);
  });
  return exchange(space, slices, (returned, leaf) => join(space, returned, splitAxis, leaf));
}

/** Leaf k combines slice k of every leaf. */
function exchange(
  space: Workspace,
  slices: readonly (readonly Tensor[])[],
  combine: (received: Tensor[], leaf: string) => Tensor,
): Parts {
  // All copies are queued before any arithmetic, so that no leaf waits for another's result.
  const received = space.leaves.map((leaf, k) => slices.map((sent) => space.move(sent[k], leaf)));
  return space.assemble(space.leaves.map((leaf, k) => combine(received[k], leaf)));
}

export function reduce(space: Workspace, pieces: readonly Tensor[], reduction: Reduction, device: string): Tensor {
  const run = (op: string, ...inputs: (Tensor | number)[]): Tensor => space.run(op, inputs, undefined, device)[0];
  const moved = pieces.map((piece) => space.move(piece, device));
  if (moved.length === 1) return moved[0];
  if (reduction === 'sum') return run('AddN', ...moved);
  if (reduction !== 'mean') return moved.reduce((a, b) => run(PAIRWISE[reduction], a, b));
  // A sum of integers could overflow where their mean does not.
  if (!isFloat(moved[0].dtype)) return run('Mean', run('Pack', ...moved), 0);
  return run('RealDiv', run('AddN', ...moved), moved.length);
}

function checkRoot({ leaves, host }: Workspace, root: number): void {
  if (root < leaves.length) return;
  throw invalid(
    `the root is ${root}, but ${shortName(host.name)} has ${leaves.length} replicas. Give one from 0 to ${leaves.length - 1}.`,
  );
}
