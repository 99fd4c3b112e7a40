// A mesh's payload, and the ways in and out of one that need no collective.
import { sameShape, type DeviceHost, type Tensor } from '../../sdk/index.js';
import { collectives, join, Workspace, type Parts } from '../parallel/parts.js';
import type { Block, Layout } from './layout.js';
import type { Mesh } from './mesh.js';

const HOST_CPU = 'CPU:0';

export interface Sharded extends Parts {
  readonly layout: Layout;
}

export interface Payload extends Sharded {
  /** For a partial sum, the whole one, once an op has needed it. Each sum is then reduced once however many ops use it. */
  reduced?: Sharded & { readonly trace: object | undefined };
}

/** An ordinary tensor counts as replicated. It stays where it is, and each device fetches only what it needs. Borrowed. */
export function replicaOf(mesh: Mesh, tensor: Tensor): Sharded {
  return { layout: mesh.parse(tensor.shape, undefined), parts: new Array<Tensor>(mesh.grid.count).fill(tensor) };
}

/** A payload with handles of its own, each on its device. */
export function own(host: DeviceHost, { layout, parts }: Sharded): Payload {
  using space = new Workspace(host);
  return { layout, ...space.handOver(space.assemble(parts)) };
}

export function release({ parts, reduced }: Payload): void {
  for (const part of [...parts, ...(reduced?.parts ?? [])]) part.dispose();
}

/** Each part, cut down to its block of `to`. Replicas of an ordinary tensor are cut once. */
export function sliceParts(space: Workspace, { layout, parts }: Sharded, to: Layout): Tensor[] {
  const cut = new Map<string, Tensor>();
  return parts.map((part, k) => {
    const { begin, shape }: Block = to.blocks[k];
    if (sameShape(shape, part.shape)) return part;
    const offsets = begin.map((start, axis) => start - layout.blocks[k].begin[axis]);
    const key = `${parts.indexOf(part)} ${offsets.join()} ${shape.join()}`;
    if (!cut.has(key)) cut.set(key, space.run('Slice', [part, offsets, shape], { Index: 'int32' }, part.device)[0]);
    return cut.get(key)!;
  });
}

/** The whole tensor: a replica if there is one, and else put together on CPU:0. The workspace owns it. */
export function assemble(space: Workspace, { layout, parts }: Sharded): Tensor {
  const { grid, splits, partial, used } = layout;
  const spare = grid.others([...used, ...partial]);
  const build = (devices: number[], axis: number): Tensor => {
    if (axis === splits.length)
      return devices.length === 1
        ? parts[devices[0]]
        : collectives.reduce(
            space,
            devices.map((k) => parts[k]),
            'sum',
            HOST_CPU,
          );
    const { axes, cuts } = splits[axis];
    const filled = [...cuts.keys()].filter((i) => cuts[i + 1] > cuts[i]);
    const pieces = (filled.length > 0 ? filled : [0]).map((i) =>
      build(
        devices.filter((k) => grid.indexOf(k, axes) === i),
        axis + 1,
      ),
    );
    return pieces.length === 1 ? pieces[0] : join(space, pieces, axis, HOST_CPU);
  };
  return build(
    [...parts.keys()].filter((k) => grid.indexOf(k, spare) === 0),
    0,
  );
}
