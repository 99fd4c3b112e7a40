// The steps that take a tensor from one layout to another, and what they cost. Nothing here moves data.
import { sameShape, type PlannedCollective } from '../../sdk/index.js';
import { coarsen, sameSplit, type Layout } from './layout.js';

export interface Step {
  /** `slice` keeps less of each part, `spread` zeroes all replicas but one, and `recut` moves the borders between parts. */
  readonly kind: 'slice' | 'spread' | 'recut' | Exclude<PlannedCollective['kind'], 'broadcast'>;
  /** Of the mesh. */
  readonly axes: readonly number[];
  /** The axis of the tensor whose parts it joins, and the one whose parts it divides. */
  readonly joins?: number;
  readonly divides?: number;
  readonly from: Layout;
  readonly to: Layout;
}

export function route(from: Layout, target: Layout): Step[] {
  const steps: Step[] = [];
  for (let step; (step = nextStep(steps.at(-1)?.to ?? from, target));) {
    const last = steps.at(-1);
    if (step.kind === 'slice' && last?.kind === 'slice') steps[steps.length - 1] = { ...last, to: step.to };
    else steps.push(step);
  }
  return steps;
}

/** Whatever makes the parts smaller comes first, and whatever makes them larger last. */
function nextStep(from: Layout, target: Layout): Step | undefined {
  const { grid, splits, partial } = from;
  const leadsThere = (axis: number): boolean =>
    sameShape(splits[axis].axes, target.splits[axis].axes.slice(0, splits[axis].axes.length));
  const wanted = (axis: number, more = 0) => coarsen(grid, target.splits[axis], splits[axis].axes.length + more);
  const joined = (layout: Layout, axis: number): Layout =>
    layout.withSplit(axis, coarsen(grid, splits[axis], splits[axis].axes.length - 1));
  const without = (axis: number): number[] => partial.filter((other) => other !== axis);

  const divisions = [...splits.keys()].flatMap((divides): Step[] => {
    const next = target.splits[divides].axes.at(splits[divides].axes.length);
    if (next === undefined || !sameSplit(splits[divides], wanted(divides))) return [];
    const step = { axes: [next], divides, from, to: from.withSplit(divides, wanted(divides, 1)) };
    if (partial.includes(next)) return [{ ...step, kind: 'reduceScatter', to: step.to.withPartial(without(next)) }];
    if (!from.used.includes(next)) return [{ ...step, kind: 'slice' }];
    const joins = splits.findIndex(({ axes }) => axes.at(-1) === next);
    return joins < 0 ? [] : [{ ...step, kind: 'allToAll', joins, to: joined(step.to, joins) }];
  });
  if (divisions.length > 0) return divisions.find(({ kind }) => kind === 'slice') ?? divisions[0];

  const summed = partial.find((axis) => !target.partial.includes(axis) && !target.used.includes(axis));
  if (summed !== undefined) return { kind: 'allReduce', axes: [summed], from, to: from.withPartial(without(summed)) };
  const gathered = splits.findIndex((_, axis) => !leadsThere(axis));
  if (gathered >= 0)
    return {
      kind: 'allGather',
      axes: splits[gathered].axes.slice(-1),
      joins: gathered,
      from,
      to: joined(from, gathered),
    };
  const recut = splits.findIndex((split, axis) => !sameSplit(split, wanted(axis)));
  if (recut >= 0)
    return { kind: 'recut', axes: splits[recut].axes, joins: recut, from, to: from.withSplit(recut, wanted(recut)) };
  const spread = target.partial.filter((axis) => !partial.includes(axis));
  return spread.length > 0 ? { kind: 'spread', axes: spread, from, to: target } : undefined;
}

/** The collective that a step is, unless every device can take it alone. */
export function kindOf({ kind, axes, from }: Step): PlannedCollective['kind'] | undefined {
  if (kind === 'slice' || kind === 'spread' || from.grid.sizeOf(axes) === 1) return undefined;
  return kind === 'recut' ? 'allToAll' : kind;
}

/** Elements of the largest buffer on one device. */
export function bufferOf({ kind, from, to }: Step): number {
  return (kind === 'allGather' ? to : from).partSize;
}

/** Elements that one device sends, by a ring: all of the buffer but its own share, and for an all-reduce twice. */
export function trafficOf(step: Step): number {
  if (!kindOf(step)) return 0;
  const count = step.from.grid.sizeOf(step.axes);
  return (bufferOf(step) * (count - 1) * (step.kind === 'allReduce' ? 2 : 1)) / count;
}
