// Changes layouts. What each device can do alone is done in place. The rest is one op, `Reshard`, on the parts of any
// number of tensors: a graph keeps it as a node, so that it can use the devices' own collectives on every call.
import {
  attr,
  ALL_TYPES,
  bytesPerElement,
  clock,
  defineOp,
  type CustomOp,
  type PlannedCollective,
  type Reduction,
  type Shape,
  type Tensor,
} from '../../sdk/index.js';
import { collectives, join, split, Workspace } from '../parallel/parts.js';
import { lengthsOf, type Layout } from './layout.js';
import type { Mesh } from './mesh.js';
import { bufferOf, kindOf, trafficOf, type Step } from './route.js';
import { sliceParts, type Sharded } from './sharded.js';

export const RESHARD = defineOp({
  name: 'Reshard',
  role: 'group',
  inputs: [{ name: 'parts', type: 'T' }],
  // A printed graph shows `does`, and no attribute with a capital.
  attrs: {
    T: attr.types(ALL_TYPES),
    Moves: attr.string(),
    Reduction: attr.string('sum'),
    does: attr.string(),
    cause: attr.string(),
  },
  infer: ({ inputs }) => inputs.map(({ dtype, shape }) => ({ dtype, shape: shape.map(() => -1) })),
});

type Move = [shape: Shape, from: string, to: string];

/** `values` in the layouts `targets`. The results are borrowed from the values or from the workspace. */
export function reshard(
  mesh: Mesh,
  space: Workspace,
  values: readonly Sharded[],
  targets: readonly Layout[],
  cause: string,
  reduction: Reduction = 'sum',
): Sharded[] {
  const routes = values.map(({ layout }, i) => mesh.route(layout, targets[i]));
  const sent = [...values.keys()].filter((i) => routes[i].some(kindOf));
  const results = values.map((value, i) =>
    sent.includes(i) ? value : routes[i].reduce((now, step) => take(space, step, now, reduction), value),
  );
  if (sent.length === 0) return results;

  const moves = sent.map((i): Move => [targets[i].shape, values[i].layout.text, targets[i].text]);
  const planned = rounds(sent.map((i) => routes[i])).flatMap(
    (bucket) =>
      describe(
        bucket,
        sent.map((i) => values[i]),
        cause,
      ) ?? [],
  );
  const does = planned.map(({ kind, axis, bytes }) => `${kind} over ${axis}, ${bytes} bytes`).join('; ');
  const attrs = {
    Moves: JSON.stringify(moves),
    Reduction: reduction,
    does,
    cause: sent.length === 1 ? `${cause}: ${moves[0][1]} to ${moves[0][2]}` : cause,
  };
  const parts = space.run(
    RESHARD.name,
    sent.flatMap((i) => values[i].parts),
    attrs,
    mesh.host.name,
  );
  sent.forEach(
    (i, n) => (results[i] = { layout: targets[i], parts: parts.slice(n * mesh.grid.count, (n + 1) * mesh.grid.count) }),
  );
  return results;
}

/** Runs the op `Reshard`, and hands over the new parts. */
export function runReshard(mesh: Mesh, { inputs, attrs }: CustomOp): Tensor[] {
  const { host, grid } = mesh;
  const moves = JSON.parse(attrs.Moves as string) as Move[];
  const values = moves.map(([shape, from], i): Sharded => ({
    layout: mesh.parse(shape, from),
    parts: inputs.slice(i * grid.count, (i + 1) * grid.count).map(({ tensor }) => tensor),
  }));
  const [planned, isReal, reduction] = [[] as PlannedCollective[], !host.currentTrace(), attrs.Reduction as Reduction];
  using space = new Workspace(host);
  for (const bucket of rounds(moves.map(([shape, , to], i) => mesh.route(values[i].layout, mesh.parse(shape, to))))) {
    const [start, collective] = [clock(), describe(bucket, values, attrs.cause as string)];
    if (isReal)
      mesh.sentBytes += bucket.reduce(
        (sum, [i, step]) => sum + trafficOf(step) * bytesPerElement(values[i].parts[0].dtype),
        0,
      );
    const [[first, step]] = bucket;
    const taken =
      step.kind === 'allReduce'
        ? allReduce(
            space,
            bucket.map(([, each]) => each),
            bucket.map(([i]) => values[i]),
            reduction,
          )
        : [take(space, step, values[first], reduction)];
    bucket.forEach(([i], n) => (values[i] = taken[n]));
    if (!collective) continue;
    planned.push(collective);
    const { kind, axis, bytes, cause } = collective;
    if (isReal && host.timing)
      host.recordSpan({
        op: `${kind} over ${axis}, ${bytes} bytes, for ${cause}`,
        thread: 'main',
        start,
        end: clock(),
      });
  }
  host.note({ collectives: planned });
  return values.flatMap((value) => space.handOver(space.assemble(value.parts)).parts);
}

/** Steps that are taken together, each with the position of its tensor. */
type Bucket = [index: number, step: Step][];

/** The steps of all routes in an order that keeps each one's own. All-reduces along one axis wait for each other, and share a bucket. */
function rounds(routes: readonly (readonly Step[])[]): Bucket[] {
  const [buckets, left] = [[] as Bucket[], routes.map((steps) => steps.toReversed())];
  for (;;) {
    left.forEach((steps, i) => {
      while (steps.length > 0 && steps.at(-1)!.kind !== 'allReduce') buckets.push([[i, steps.pop()!]]);
    });
    const axis = left.reduce((least, steps) => Math.min(least, steps.at(-1)?.axes[0] ?? Infinity), Infinity);
    if (axis === Infinity) return buckets;
    buckets.push(left.flatMap((steps, i): Bucket => (steps.at(-1)?.axes[0] === axis ? [[i, steps.pop()!]] : [])));
  }
}

function describe(bucket: Bucket, values: readonly Sharded[], cause: string): PlannedCollective | undefined {
  const [[, first]] = bucket;
  const kind = kindOf(first);
  const bytes = bucket.reduce((sum, [i, step]) => sum + bufferOf(step) * bytesPerElement(values[i].parts[0].dtype), 0);
  return kind && { kind, axis: first.from.grid.nameOf(first.axes), bytes, cause };
}

function allReduce(
  space: Workspace,
  steps: readonly Step[],
  values: readonly Sharded[],
  reduction: Reduction,
): Sharded[] {
  const results = steps.map(({ to }) => ({ layout: to, parts: [] as Tensor[] }));
  for (const members of steps[0].from.grid.groupsAlong(steps[0].axes)) {
    const pieces = values.map(({ parts }) => ({ parts: members.map((k) => parts[k]) }));
    collectives
      .allReduce(space.among(members), pieces, reduction)
      .forEach(({ parts }, i) => members.forEach((k, n) => (results[i].parts[k] = parts[n])));
  }
  return results;
}

function take(space: Workspace, step: Step, value: Sharded, reduction: Reduction): Sharded {
  const { kind, axes, joins, divides, from, to } = step;
  const { grid } = from;
  if (kind === 'slice') return { layout: to, parts: sliceParts(space, value, to) };
  if (grid.sizeOf(axes) === 1) return { layout: to, parts: value.parts };
  if (kind === 'spread') {
    const parts = value.parts.map((part, k) =>
      grid.indexOf(k, axes) === 0 ? part : space.run('ZerosLike', [part], undefined, space.components[k])[0],
    );
    return { layout: to, parts };
  }
  const parts: Tensor[] = [];
  for (const members of grid.groupsAlong(axes)) {
    const [group, pieces] = [space.among(members), { parts: members.map((k) => value.parts[k]) }];
    const lengths = members.map((k) => to.blocks[k].shape[divides!]);
    let result: readonly Tensor[];
    if (kind === 'allGather') result = collectives.allGather(group, pieces, joins!).parts;
    else if (kind === 'reduceScatter')
      result = collectives.reduceScatter(group, pieces, reduction, divides!, lengths).parts;
    else if (kind === 'allToAll') result = collectives.allToAll(group, pieces, divides!, joins!, lengths).parts;
    else result = recut(group, pieces.parts, joins!, from.splits[joins!].cuts, to.splits[joins!].cuts);
    members.forEach((k, n) => (parts[k] = result[n]));
  }
  return { layout: to, parts };
}

/** Each device sends another only the positions that change hands. */
function recut(
  space: Workspace,
  parts: readonly Tensor[],
  axis: number,
  from: readonly number[],
  to: readonly number[],
): Tensor[] {
  const sent = parts.map((part, k) =>
    split(
      space,
      part,
      axis,
      lengthsOf(to.map((cut) => Math.min(Math.max(cut, from[k]), from[k + 1]))),
      space.leaves[k],
    ),
  );
  return space.leaves.map((leaf, k) => {
    const pieces = sent.map((slices) => slices[k]).filter(({ shape }) => shape[axis] > 0);
    return join(space, pieces.length > 0 ? pieces : [sent[k][k]], axis, leaf);
  });
}
