// Reads an op's sharding rule for one call: a label, or null, for each axis of each input and output.
import {
  expr,
  invalid,
  show,
  sizeOf,
  type AxisLabels,
  type OpRecord,
  type OpSpec,
  type ShardingRule,
  type TensorSpec,
} from '../../sdk/index.js';

export type Label = string | number;

export interface Labelled {
  readonly rule: ShardingRule;
  /** A host input has none. */
  readonly inputs: readonly (AxisLabels | undefined)[];
  readonly outputs: readonly AxisLabels[];
  /** Into how many pieces each label can be cut at most. */
  readonly lengths: ReadonlyMap<Label, number>;
}

export function ruleOf(record: OpRecord, op: OpSpec): ShardingRule | undefined {
  const stated = typeof record.sharding === 'function' ? record.sharding(op) : record.sharding;
  if (stated !== undefined) return typeof stated === 'string' ? { axes: stated } : stated;
  const terms = op.inputs.map(({ dtype }, i) => expr.input(i, dtype));
  if (op.inputs.every(({ value }) => !value) && record.scalar?.(terms, op.attrs)) return { axes: '...->...' };
  return record.composite ? {} : undefined;
}

export const makesNothing = ({ outputs }: OpSpec): boolean => outputs.every(({ shape }) => sizeOf(shape) === 0);

const gcd = (a: number, b: number): number => (b === 0 ? a : gcd(b, a % b));

/** Undefined if every output is empty, or an axis with a label is: there is then nothing to divide. */
export function labelsOf(rule: ShardingRule, op: OpSpec): Labelled | undefined {
  const placed = op.inputs.filter(({ value }) => !value);
  const specs = [...placed, ...op.outputs];
  if (makesNothing(op)) return undefined;
  const sides =
    typeof rule.axes === 'string'
      ? rule.axes
          .replaceAll(' ', '')
          .split('->')
          .map((side) => side.split(','))
      : [rule.axes!.inputs, rule.axes!.outputs];
  const [inputs, outputs] = [placed, op.outputs].map((specs, side) =>
    specs.map((spec, i) => {
      const term = sides[side]?.[i] ?? sides[side]?.at(-1);
      const labels = typeof term === 'string' ? expand(term, spec) : term;
      const named = labels?.filter((label) => label !== null) ?? [];
      if (labels?.length === spec.shape.length && new Set(named).size === named.length) return labels;
      throw invalid(
        `its sharding rule ${show(rule.axes)} does not fit ${side ? 'output' : 'input'} ${i}, of rank ${spec.shape.length}. Give each axis a label of its own, or _.`,
      );
    }),
  );
  if (
    [...inputs, ...outputs].some((labels, t) =>
      labels.some((label, axis) => label !== null && specs[t].shape[axis] === 0),
    )
  )
    return undefined;

  const lengths = new Map<Label, number>();
  [...inputs, ...outputs].forEach((labels, t) =>
    labels.forEach((label, axis) => {
      const [length, earlier = 0] = [specs[t].shape[axis], lengths.get(label!)];
      if (label === null || (earlier > 0 && rule.shifts?.has(label))) return;
      if (length > 1 || rule.shifts?.has(label)) lengths.set(label, gcd(earlier, length));
    }),
  );
  // An axis of length 1 broadcasts, unless its label is that short everywhere.
  const stretching = (labels: AxisLabels, { shape }: TensorSpec): AxisLabels =>
    labels.map((label, axis) =>
      label !== null && shape[axis] === 1 && lengths.has(label) && !rule.shifts?.has(label) ? null : label,
    );
  const [given, made] = [
    inputs.map((labels, i) => stretching(labels, placed[i])).reverse(),
    outputs.map((labels, i) => stretching(labels, op.outputs[i])),
  ];
  for (const label of [...inputs, ...outputs].flat()) if (label !== null && !lengths.has(label)) lengths.set(label, 1);
  return { rule, inputs: op.inputs.map(({ value }) => (value ? undefined : given.pop())), outputs: made, lengths };
}

/** The axes of an ellipsis are numbered from its end, so that they line up as they do in broadcasting. */
function expand(term: string, { shape }: TensorSpec): AxisLabels {
  const [before, after] = term
    .split('...')
    .map((letters) => [...letters].map((letter) => (letter === '_' ? null : letter)));
  if (!after) return before;
  const count = Math.max(0, shape.length - before.length - after.length);
  return [...before, ...Array.from({ length: count }, (_, i) => i - count), ...after];
}
