// Sharding rules that several records share.
import { sizeOf, type Shape } from '../../../base/shape.js';
import type { OpSpec } from '../../../contract/op.js';
import type { AxisLabels, LocalOp, ShardingRule } from '../../../contract/sharding.js';

export const ELEMENTWISE = '...->...';
export const BY_IMAGE_AND_CHANNEL = 'b__c->b__c';
export const LINEAR = { axes: ELEMENTWISE, linear: true };

/** Each axis labelled with its own number, but for those that must be `whole`. */
export function labelsOf(shape: Shape, whole: (axis: number) => boolean = () => false): AxisLabels {
  return shape.map((_, axis) => (whole(axis) ? null : axis));
}

/** The rule of an op whose inputs and outputs all have the axes of `shape`, and that works along those that are `whole`. */
export function along(shape: Shape, whole: (axis: number) => boolean, rest?: ShardingRule): ShardingRule {
  const labels = labelsOf(shape, whole);
  return { axes: { inputs: [labels], outputs: [labels] }, ...rest };
}

/** Axes merge and divide in groups of equal size. A group can be split along its first axis that is longer than 1. */
export function reshapeRule({ inputs: [{ shape: from }], outputs: [{ shape: to }] }: OpSpec): ShardingRule {
  const starts = (shape: Shape) => shape.map((length, axis) => (length > 1 ? sizeOf(shape.slice(0, axis)) : null));
  const [before, after] = [starts(from), starts(to)];
  const shared = (own: AxisLabels, other: AxisLabels) => own.map((start) => (other.includes(start) ? start : null));
  return {
    axes: { inputs: [shared(before, after)], outputs: [shared(after, before)] },
    linear: true,
    local: ({ inputs: [x], outputs: [{ shape }] }) => x.context.execute('Reshape', [x, shape]),
  };
}

/** The rule of an op whose output is its first input, moved by `shifts` along each axis. `local` gets how far its own part is. */
export function windowRule(
  shifts: readonly number[],
  linear: boolean,
  local: (op: LocalOp, shifts: number[]) => ReturnType<NonNullable<ShardingRule['local']>>,
): ShardingRule {
  const labels = labelsOf(shifts);
  return {
    axes: { inputs: [labels, []], outputs: [labels] },
    linear,
    shifts: new Map(shifts.entries()),
    local: (op) =>
      local(
        op,
        shifts.map((shift, axis) => op.begins.outputs[0][axis] + shift - op.begins.inputs[0][axis]),
      ),
  };
}
