// Einsum of one or two operands, as transposes, sums and one batched matrix product.
import { NUMBER_TYPES } from '../../base/dtype.js';
import { LIMITS } from '../../base/limits.js';
import { broadcastShapes, formatShape, sizeOf, stridesOf, type Shape, type TensorSpec } from '../../base/shape.js';
import { invalid, show } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import * as ops from '../index.js';
import { indexTable } from './shared/elements.js';
import { sample, values } from './shared/samples.js';

/** A letter, or for an axis of the ellipsis its position from the ellipsis's end: -1, -2 and so on. */
type Label = string | number;

/** A tensor with a label for each axis. */
interface Term {
  readonly x: Tensor;
  readonly labels: readonly Label[];
}

function labelsOf(text: string, ellipsis: number): Label[] {
  const [before, after] = text.split('...');
  return after === undefined
    ? [...before]
    : [...before, ...Array.from({ length: ellipsis }, (_, i) => i - ellipsis), ...after];
}

/** The labels of each input and of the result, and the result's shape. */
function parse(equation: string, inputs: readonly TensorSpec[]): { given: Label[][]; result: Label[]; shape: Shape } {
  const refuse = (remedy: string): never => {
    const shapes = inputs.slice(0, 3).map(({ shape }) => formatShape(shape));
    throw invalid(`equation ${show(equation)} does not fit ${shapes.join(' and ')}. ${remedy}.`);
  };
  const [left, right = '.', extra] =
    equation.length > LIMITS.nameLength ? [''] : equation.replaceAll(' ', '').split('->');
  const texts = left.split(',');
  const isTerm = (text: string) => /^[^.,]*(\.\.\.[^.,]*)?$/.test(text);
  if (extra !== undefined || texts.length !== inputs.length || texts.length > 2 || ![...texts, right].every(isTerm))
    refuse("Write one or two operands and the result, as in 'ij,jk->ik'");
  const lengths = new Map<Label, number>();
  let batch: Shape = [];
  const given = inputs.map(({ shape }, k) => {
    const labels = labelsOf(texts[k], shape.length - texts[k].length + 3);
    if (labels.length !== shape.length) refuse('Give one label for each axis');
    batch = broadcastShapes(
      batch,
      shape.filter((_, axis) => typeof labels[axis] === 'number'),
    );
    labels.forEach((label, axis) => {
      if (typeof label === 'string' && (lengths.get(label) ?? shape[axis]) !== shape[axis])
        refuse(`Give the axes labelled ${label} one length`);
      lengths.set(label, shape[axis]);
    });
    return labels;
  });
  const result = labelsOf(right, batch.length);
  if (batch.length > 0 && !result.includes(-1)) refuse("Put '...' in the result too");
  if (result.some((label) => !lengths.has(label))) refuse("Label the result with the operands' labels");
  return {
    given,
    result,
    shape: result.map((label) => (typeof label === 'number' ? batch.at(label) : lengths.get(label))!),
  };
}

const lengthsOf = ({ x, labels }: Term, chosen: readonly Label[]) =>
  chosen.map((label) => x.shape[labels.indexOf(label)]);

function arrange({ x, labels }: Term, order: readonly Label[]): Tensor {
  const axes = order.map((label) => labels.indexOf(label));
  return axes.every((axis, i) => axis === i) ? x : ops.transpose(x, axes);
}

/** Takes the diagonal of each repeated label. */
function withoutRepeats(term: Term): Term {
  const { x, labels } = term;
  const second = labels.findIndex((label, axis) => labels.indexOf(label) !== axis);
  if (second < 0) return term;
  const [first, length] = [labels.indexOf(labels[second]), x.shape[second]];
  const others = [...labels.keys()].filter((axis) => axis !== first && axis !== second);
  const square = ops.reshape(ops.transpose(x, [first, second, ...others]), [
    length * length,
    ...others.map((axis) => x.shape[axis]),
  ]);
  const diagonal = ops.gather(
    square,
    indexTable(length, (i) => i * (length + 1)),
  );
  return withoutRepeats({ x: diagonal, labels: [first, ...others].map((axis) => labels[axis]) });
}

/** Like `arrange`, but a label that `order` repeats becomes a diagonal among zeros. */
function withRepeats(term: Term, order: readonly Label[]): Tensor {
  const distinct = [...new Set(order)];
  const x = arrange(term, distinct);
  if (distinct.length === order.length) return x;
  const shape = lengthsOf(term, order);
  const [from, to] = [stridesOf(x.shape), stridesOf(shape)];
  const axes = order.map((label) => distinct.indexOf(label));
  const places = indexTable(sizeOf(x.shape), (i) =>
    axes.reduce((place, axis, k) => place + (Math.floor(i / from[axis]) % x.shape[axis]) * to[k], 0),
  );
  return ops.reshape(ops.unsortedSegmentSum(ops.reshape(x, [sizeOf(x.shape)]), places, sizeOf(shape)), shape);
}

function sumAllBut({ x, labels }: Term, needed: readonly Label[]): Term {
  const axes = [...labels.keys()].filter((axis) => !needed.includes(labels[axis]));
  return { x: axes.length > 0 ? ops.sum(x, axes) : x, labels: labels.filter((label) => needed.includes(label)) };
}

function contract(a: Term, b: Term, result: readonly Label[]): Term {
  const shared = a.labels.filter((label) => b.labels.includes(label));
  const batch = shared.filter((label) => result.includes(label));
  const summed = shared.filter((label) => !result.includes(label));
  const [rows, columns] = [a, b].map(({ labels }) => labels.filter((label) => !shared.includes(label)));
  const matrices = (term: Term, down: Label[], across: Label[]) =>
    ops.reshape(arrange(term, [...batch, ...down, ...across]), [
      ...lengthsOf(term, batch),
      sizeOf(lengthsOf(term, down)),
      sizeOf(lengthsOf(term, across)),
    ]);
  const product = ops.matMul(matrices(a, rows, summed), matrices(b, summed, columns));
  const shape = [...product.shape.slice(0, -2), ...lengthsOf(a, rows), ...lengthsOf(b, columns)];
  return { x: ops.reshape(product, shape), labels: [...batch, ...rows, ...columns] };
}

export const EINSUM_OP = defineOp({
  name: 'Einsum',
  sharding: ({ inputs, attrs }) => {
    const { given, result } = parse(attrs.equation, inputs);
    const hasRepeats = [...given, result].some((labels) => new Set(labels).size < labels.length);
    return hasRepeats ? undefined : { axes: { inputs: given, outputs: [result] } };
  },
  inputs: [{ name: 'inputs', type: 'T', count: 'N' }],
  attrs: { T: attr.type(NUMBER_TYPES), N: attr.int(undefined, 1), equation: attr.string() },
  composite: true,
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: parse(attrs.equation, inputs).shape }],
  decompose({ inputs, attrs }) {
    const { given, result } = parse(attrs.equation, inputs);
    const [a, b] = inputs.map((x, i) =>
      sumAllBut(withoutRepeats({ x, labels: given[i] }), [...result, ...(given[1 - i] ?? [])]),
    );
    return [withRepeats(b ? contract(a, b, result) : a, result)];
  },
  samples: (dtype) => [
    sample([values(dtype, [2, 3, 4]), values(dtype, [5, 4], 1)], { equation: 'bij,kj->bki' }),
    sample([values(dtype, [2, 1, 3]), values(dtype, [4, 3], 1)], { equation: '...i,...i->...' }),
    sample([values(dtype, [3, 2, 3])], { equation: 'iji->i' }),
    sample([values(dtype, [3, 2])], { equation: 'ij->iji' }),
  ],
});
