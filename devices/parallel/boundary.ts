// Values on their way into and out of a parallel device.
import {
  formatSpec,
  invalid,
  normalizeAxis,
  sameShape,
  shortName,
  type Tensor,
  type TensorSpec,
} from '../../sdk/index.js';
import type { Workspace, Parts } from './workspace.js';

const HOST_CPU = 'CPU:0';

export function pack(space: Workspace, tensors: readonly Tensor[]): Parts {
  const { components, name } = space.host;
  if (tensors.length !== components.length) {
    throw invalid(
      `${tensors.length} parts were given, but ${shortName(name)} has ${components.length} components. Give one for each.`,
    );
  }
  tensors.forEach((tensor, k) => checkOutside(space, tensor, `part ${k}`));
  return { parts: tensors.map((tensor, k) => space.move(tensor, components[k])) };
}

export function replicate(space: Workspace, tensor: Tensor): Parts {
  return { parts: space.host.components.map((component) => space.move(tensor, component)) };
}

export function replicaIds(space: Workspace): Parts {
  const id = (k: number): Tensor => space.run('Identity', [k], { T: 'int32' }, HOST_CPU)[0];
  return { parts: space.host.components.map((component, k) => space.move(id(k), component)) };
}

/** Lengths that add up to `length`, the first few one longer than the rest if it does not divide. */
export function evenLengths(length: number, count: number): number[] {
  return Array.from({ length: count }, (_, k) => Math.floor(length / count) + (k < length % count ? 1 : 0));
}

export function lengthsAlong(pieces: readonly Tensor[], axis: number): number[] {
  return pieces.map(({ shape }) => shape[normalizeAxis(axis, shape.length)]);
}

/** @param like Its parts give the lengths of the pieces. Default: as even as can be. */
export function shard(space: Workspace, tensor: Tensor, axis: number, like?: Parts): Parts {
  checkOutside(space, tensor, 'the tensor');
  return space.assemble(scatter(space, tensor, axis, tensor.device, like && lengthsAlong(space.flatten(like), axis)));
}

/** Cuts `tensor`, on `device`, into a piece for each leaf. */
export function scatter(space: Workspace, tensor: Tensor, axis: number, device: string, lengths?: number[]): Tensor[] {
  const [length] = lengthsAlong([tensor], axis);
  return split(space, tensor, axis, lengths ?? evenLengths(length, space.leaves.length), device);
}

/** The parts joined along `axis`, on CPU:0. */
export function gather(space: Workspace, parts: Parts, axis: number): Tensor {
  const pieces = space.flatten(parts);
  checkJoinable(space, pieces, axis);
  return join(space, pieces, axis, HOST_CPU);
}

export function split(
  space: Workspace,
  tensor: Tensor,
  axis: number,
  lengths: readonly number[],
  device: string,
): Tensor[] {
  return lengths.length === 1
    ? [tensor]
    : space.run('SplitV', [tensor, lengths, axis], { num_split: lengths.length }, device);
}

export function join(space: Workspace, pieces: readonly Tensor[], axis: number, device: string): Tensor {
  const moved = pieces.map((piece) => space.move(piece, device));
  return moved.length === 1 ? moved[0] : space.run('ConcatV2', [...moved, axis], undefined, device)[0];
}

/** Throws unless the pieces' shapes are equal, but for `axis` if there is one. */
export function checkJoinable(space: Workspace, pieces: readonly Tensor[], axis?: number): void {
  const free = axis === undefined ? undefined : normalizeAxis(axis, pieces[0].shape.length);
  const fixed = ({ shape }: Tensor): readonly number[] => (free === undefined ? shape : shape.with(free, 0));
  if (pieces.every((piece) => sameShape(fixed(piece), fixed(pieces[0])))) return;
  const list = listParts(pieces, space.leaves);
  throw invalid(`the parts are ${list}. Give them one shape${free === undefined ? '' : `, apart from axis ${free}`}.`);
}

export function listParts(parts: readonly TensorSpec[], devices: readonly string[]): string {
  return parts.map((part, k) => `${formatSpec(part)} on ${shortName(devices[k])}`).join(', ');
}

function checkOutside({ host }: Workspace, tensor: Tensor, what: string): void {
  if (tensor.backingDevice !== host.name) return;
  throw invalid(
    `${what} is already on ${shortName(host.name)}; a literal made inside its scope is too. ` +
      `Give an ordinary tensor or JavaScript values, or unpack it first.`,
  );
}
