// Steps that the rules of several families take.
import {
  formatSpec,
  holdsBits,
  invalid,
  isInteger,
  LIMITS,
  normalizeAxis,
  show,
  sizeOf,
  StatusError,
  type DType,
  type Operand,
  type Shape,
  type Tensor,
} from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { itemsOf, type Call, type Rule } from '../call.js';
import { storedOf } from '../graph.js';
import { count, reshapeTo, Value, type Order } from '../value.js';

export const castTo = (x: Tensor, dtype: DType): Tensor => (x.dtype === dtype ? x : ops.cast(x, dtype));

export const scalarOf = ({ context, dtype }: Tensor, value: Operand): Tensor => ops.fill(context, [], value, dtype);

/** The operands of a broadcasting op, in the order of the largest one that has an order of its own. */
function aligned(node: Call): { operands: (Operand | undefined)[]; order: Order | undefined } {
  const values = node.inputs.map((item, i) => item && node.value(i));
  const rank = Math.max(...values.map((value) => value?.rank ?? 0));
  let leader: Value | undefined;
  for (const value of values)
    if (value?.order && value.rank === rank && (!leader || sizeOf(value.shape) > sizeOf(leader.shape))) leader = value;
  const order = leader?.order;
  const operands = values.map((value, i) => {
    if (!value) return undefined;
    const isBeside = values.some((other) => other?.tensor && other.dtype === value.dtype && other.rank >= value.rank);
    return (isBeside ? node.literal(i) : undefined) ?? node.tensor(i, order);
  });
  return { operands, order };
}

/** A rule for an op that treats each element alike, and so takes its inputs in any order. The first is a tensor unless another is. */
export function elementwise(compute: (operands: Tensor[], node: Call) => Tensor): Rule {
  return (node) => {
    node.value(0);
    const { operands, order } = aligned(node);
    return new Value(compute(operands as Tensor[], node), order);
  };
}

/** For a rule of several steps: as an op does, it computes 16-bit floats in float32 and rounds once. */
export function widened(rule: Rule): Rule {
  return (node) => {
    const { dtype } = node.value(0);
    if (!holdsBits(dtype)) return rule(node);
    const wide = node.inputs.map((item) => {
      if (!(item instanceof Value) || !holdsBits(item.dtype)) return item;
      const { known, tensor, order, shape } = item;
      return new Value(
        known ? storedOf({ dtype: 'float32', shape, data: item.data }) : ops.cast(tensor!, 'float32'),
        order,
      );
    });
    return itemsOf(rule(node.with(wide))!).map((item) =>
      item instanceof Value && item.dtype === 'float32'
        ? new Value(ops.cast(node.tensorOf(item, item.order), dtype), item.order)
        : item,
    );
  };
}

/** Refuses a list of tensors that no op would take, before the time is spent on making it. */
export function checkParts(parts: number): void {
  if (parts > LIMITS.listLength)
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `it would take ${parts} tensors, over the limit of ${LIMITS.listLength}. Work in pieces.`,
    );
}

/** Counted from the front. */
export function distinctAxes(axes: readonly number[], rank: number): number[] {
  const normalized = axes.map((axis) => normalizeAxis(axis, rank));
  if (new Set(normalized).size === axes.length) return normalized;
  throw invalid(`the axes ${show(axes)} name one axis twice.`);
}

/** A vector as it broadcasts along one axis of a tensor of this rank. */
export function alongAxis(vector: Tensor, axis: number, rank: number): Tensor {
  return reshapeTo(vector, [sizeOf(vector.shape), ...count(rank - axis - 1).fill(1)]);
}

export function sliceAxis(x: Tensor, axis: number, start: number, length: number): Tensor {
  if (start === 0 && length === x.shape[axis]) return x;
  return ops.slice(
    x,
    x.shape.map((_, i) => (i === axis ? start : 0)),
    x.shape.with(axis, length),
  );
}

/** @param amounts For each axis, what to add before and after it. A negative amount is cut off. */
export function padOrCrop(x: Tensor, amounts: readonly (readonly number[])[], value?: Operand): Tensor {
  const added = amounts.map((pair) => pair.map((amount) => Math.max(0, amount)));
  if (added.flat().some(Boolean)) x = ops.pad(x, added, value);
  const cut = amounts.map((pair) => pair.map((amount) => Math.max(0, -amount)));
  if (!cut.flat().some(Boolean)) return x;
  const lengths = x.shape.map((length, axis) => length - cut[axis][0] - cut[axis][1]);
  if (lengths.some((length) => length < 0))
    throw invalid(`it cuts ${show(cut)} off ${formatSpec(x)}, which is too much.`);
  return ops.slice(
    x,
    cut.map(([before]) => before),
    lengths,
  );
}

/** Picks positions along an axis by a table that was made here. */
export function takeAlong(
  x: Tensor,
  axis: number,
  positions: readonly number[],
  shape: Shape = [positions.length],
): Tensor {
  return ops.gather(x, x.context.tensor(Int32Array.from(positions), { shape }), axis);
}

/**
 * Indices as int32, which every device has, with the negative ones counted from the end. One that is out of range
 * becomes the length, so it fails the op that uses it.
 * @param lengths One, or one for each coordinate along the indices' last axis.
 */
export function indicesOf(indices: Tensor, lengths: number | readonly number[]): Tensor {
  if (!isInteger(indices.dtype)) throw invalid(`the indices are ${formatSpec(indices)}, but must be integers.`);
  const longest = Math.max(0, ...[lengths].flat());
  const small = castTo(indices.dtype === 'int64' ? ops.clipByValue(indices, -longest - 1, longest) : indices, 'int32');
  const counted = ops.where(ops.less(small, 0), ops.add(small, lengths), small);
  return ops.where(ops.less(counted, 0), lengths, counted);
}

/** The rows of a table at a model's indices. */
export const rowsOf = (table: Tensor, indices: Tensor): Tensor => ops.gather(table, indicesOf(indices, table.shape[0]));

export const plus = (node: Call, x: Tensor, input: number): Tensor =>
  node.has(input) ? ops.add(x, node.tensor(input)) : x;

/** What a rule implements of an op that gains inputs and attributes without a new version. */
export interface Form {
  readonly inputs: number;
  readonly outputs: number;
  readonly attributes: readonly string[];
  /** Attributes that change nothing as long as they have these values. */
  readonly idle?: Readonly<Record<string, number | string | readonly number[]>>;
}

/** `rule`, for the nodes that use nothing beyond `form`. */
export function ofForm({ inputs, outputs, attributes, idle = {} }: Form, rule: Rule): Rule {
  return (node) => {
    const beyond = (what: string, list: readonly unknown[], most: number): string[] =>
      list.flatMap((each, i) => (each && i >= most ? `${what} ${i}` : []));
    const others = [
      ...beyond('input', node.node.inputs, inputs),
      ...beyond('output', node.node.outputs, outputs),
      ...[...node.node.attributes].flatMap(([name, value]) =>
        attributes.includes(name) || [idle[name]].flat().includes(value as number) ? [] : `attribute ${show(name)}`,
      ),
    ];
    if (others.length === 0) return rule(node);
    throw new StatusError(
      'UNIMPLEMENTED',
      `it has ${others.join(' and ')}, which is not supported. Export the model without that.`,
    );
  };
}
