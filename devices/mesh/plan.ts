// Chooses the layouts in which an op runs: of those that its rule allows, the ones that move the fewest bytes.
import { bytesPerElement, type AxisLabels, type OpSpec, type ShardingRule, type TensorSpec } from '../../sdk/index.js';
import type { Grid } from './grid.js';
import { Layout, refine, sameSplit, wholeAxis, type Split } from './layout.js';
import { kindOf, route, trafficOf } from './route.js';
import type { Label, Labelled } from './rule.js';

export interface Plan {
  readonly rule: ShardingRule;
  /** What each input must become. A host input has none. */
  readonly inputs: readonly (Layout | undefined)[];
  /** What the devices compute. */
  readonly computed: readonly Layout[];
  /** What that then becomes. */
  readonly outputs: readonly Layout[];
  /** An input is gathered or exchanged, and not merely sliced or added up. */
  readonly rearranges: boolean;
  /** By device: it has no share of the work, so its outputs are empty, or zeros that add nothing. */
  readonly idle: readonly boolean[];
}

/** How each label is split, in its own units. */
type Assignment = ReadonlyMap<Label, Split>;

export interface Request {
  readonly grid: Grid;
  readonly op: OpSpec;
  readonly layouts: readonly (Layout | undefined)[];
  /** The mesh axes along which partial sums may pass through the op. */
  readonly passing: readonly number[];
  /** For an op that makes its output from nothing, the mesh axes that should split each axis of that. */
  readonly hint: readonly (readonly number[])[] | undefined;
}

/** Every device runs the whole op. */
export function planGathered({ grid, op, layouts }: Request): Plan {
  const outputs = op.outputs.map(({ shape }) => Layout.replicated(grid, shape));
  return {
    rule: {},
    inputs: layouts.map((layout) => layout && Layout.replicated(grid, layout.shape)),
    computed: outputs,
    outputs,
    rearranges: layouts.some((layout) => layout && layout.partSize > 0 && grid.sizeOf(layout.used) > 1),
    idle: [],
  };
}

export function planByRule(request: Request, labelled: Labelled): Plan {
  let best: { plan: Omit<Plan, 'idle'>; assignment: Assignment; cost: number[] } | undefined;
  for (const assignment of assignments([...candidatesOf(request, labelled)], request.passing)) {
    const { plan, cost } = evaluate(request, labelled, assignment);
    const differs = best ? cost.findIndex((term, i) => term !== best!.cost[i]) : 0;
    if (!best || cost[differs] < best.cost[differs]) best = { plan, assignment, cost };
  }
  return { ...best!.plan, idle: idleDevices(request.grid, labelled, best!.assignment, best!.plan.computed) };
}

/** For each label, the splits that an input already has along it, and even ones along the same mesh axes. */
function candidatesOf({ grid, layouts, hint }: Request, { inputs, outputs, lengths }: Labelled): Map<Label, Split[]> {
  const candidates = new Map<Label, Split[]>();
  const offer = (label: Label, split: Split): void => {
    const others = candidates.get(label) ?? [];
    if (!others.some((other) => sameSplit(other, split))) candidates.set(label, [...others, split]);
  };
  const even = (label: Label, axes: readonly number[]): Split => refine(grid, wholeAxis(lengths.get(label)!), axes);
  inputs.forEach((labels = [], i) =>
    labels.forEach((label, axis) => {
      const { axes, cuts } = layouts[i]!.splits[axis];
      if (label === null || axes.length === 0) return;
      const scaled = cuts.map((cut) => (cut * lengths.get(label)!) / cuts.at(-1)!);
      offer(label, even(label, axes));
      if (scaled.every(Number.isInteger)) offer(label, { axes, cuts: scaled });
    }),
  );
  if (hint && outputs.length === 1 && outputs[0].length >= hint.length) {
    outputs[0].forEach((label, axis) => {
      if (label !== null && hint[axis]?.length && !inputs.some((labels) => labels?.includes(label)))
        offer(label, even(label, hint[axis]));
    });
  }
  return candidates;
}

/** Every way to give each label one of its candidates, or none, that uses no mesh axis twice. */
function* assignments(candidates: readonly [Label, Split[]][], taken: readonly number[]): Generator<Assignment> {
  if (candidates.length === 0) return void (yield new Map());
  const [[label, splits], ...rest] = candidates;
  for (const split of splits) {
    if (split.axes.some((axis) => taken.includes(axis))) continue;
    for (const others of assignments(rest, [...taken, ...split.axes])) yield new Map([[label, split], ...others]);
  }
  yield* assignments(rest, taken);
}

/** Costs compare term by term. A plan that leaves the inputs where they are always wins, and then the one that splits the work most. */
function evaluate(
  request: Request,
  labelled: Labelled,
  assignment: Assignment,
): { plan: Omit<Plan, 'idle'>; cost: number[] } {
  const { grid, op, layouts, passing } = request;
  const { rule, lengths } = labelled;
  const splitsOf = (labels: AxisLabels, { shape }: TensorSpec, isOutput: boolean): Split[] =>
    labels.map((label, axis) => {
      const [split, length] = [assignment.get(label!), shape[axis]];
      if (!split) return wholeAxis(length);
      const shift = isOutput ? rule.shifts?.get(label!) : undefined;
      if (shift === undefined)
        return { ...split, cuts: split.cuts.map((cut) => cut * (length / lengths.get(label!)!)) };
      return {
        ...split,
        cuts: [0, ...split.cuts.slice(1, -1).map((cut) => Math.min(Math.max(cut - shift, 0), length)), length],
      };
    });
  const inputs = labelled.inputs.map((labels, i) => {
    const kept = layouts[i]?.partial.filter((axis) => passing.includes(axis));
    return labels && new Layout(grid, splitsOf(labels, op.inputs[i], false), kept);
  });
  const computed = labelled.outputs.map((labels, i) => {
    const reduced = [...assignment].flatMap(([label, { axes }]) => (labels.includes(label) ? [] : axes));
    return new Layout(grid, splitsOf(labels, op.outputs[i], true)).withPartial([...passing, ...reduced]);
  });
  const outputs = computed.map((layout, i) => finalLayout(request, labelled, layout, labelled.outputs[i]));

  const moves = inputs.map((layout, i) => (layout ? route(layouts[i]!, layout) : []));
  const rearranges = moves.flat().some((step) => kindOf(step) === 'allGather' || kindOf(step) === 'allToAll');
  // A sum that is left partial must be paid for some time.
  const finishes = computed.map((layout, i) => route(layout, outputs[i].withPartial(passing)));
  const specs = [...op.inputs, ...op.outputs];
  const bytes = [...moves, ...finishes].reduce(
    (sum, steps, t) => steps.reduce((total, step) => total + trafficOf(step) * bytesPerElement(specs[t].dtype), sum),
    0,
  );
  const used = [...assignment.values()].flatMap(({ axes }) => axes);
  return {
    plan: { rule, inputs, computed, outputs, rearranges },
    cost: [Number(rearranges), bytes, -grid.sizeOf(used), -used.length],
  };
}

/** Only sums may stay partial. One that took a mesh axis from an input's batch gives it back, so that later ops stay split. */
function finalLayout(
  { grid, layouts, passing }: Request,
  { rule, inputs }: Labelled,
  computed: Layout,
  labels: AxisLabels,
): Layout {
  if ((rule.reduction ?? 'sum') !== 'sum') return computed.withPartial([]);
  return labels.reduce((layout: Layout, label, axis) => {
    if (label === null || layout.splits[axis].axes.length > 0) return layout;
    const lost = inputs
      .map((each, i) => (each?.includes(label) ? layouts[i]!.splits[each.indexOf(label)].axes : []))
      .find(
        (axes) => axes.length > 0 && axes.every((each) => layout.partial.includes(each) && !passing.includes(each)),
      );
    if (!lost) return layout;
    return layout
      .withSplit(axis, refine(grid, layout.splits[axis], lost))
      .withPartial(layout.partial.filter((each) => !lost.includes(each)));
  }, computed);
}

function idleDevices(
  grid: Grid,
  { rule, outputs }: Labelled,
  assignment: Assignment,
  computed: readonly Layout[],
): boolean[] {
  return Array.from({ length: grid.count }, (_, k) => {
    const empty = [...assignment].filter(
      ([, { axes, cuts }]) => cuts[grid.indexOf(k, axes)] === cuts[grid.indexOf(k, axes) + 1],
    );
    const sumsNothing = (labels: AxisLabels): boolean =>
      (rule.reduction ?? 'sum') === 'sum' && empty.some(([label]) => !labels.includes(label));
    return computed.every(({ blocks }, i) => blocks[k].shape.includes(0) || sumsNothing(outputs[i]));
  });
}
