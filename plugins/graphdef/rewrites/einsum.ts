// Einsum of one or two operands, as transposes, sums and one batched matrix product.
import { formatShape, invalid, LIMITS, show, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { count, merged, type Rewrite } from './rewrite.js';

/** A tensor with a label for each axis. Those of an ellipsis are numbers, counted from its end. */
interface Term {
  readonly x: Tensor;
  readonly labels: readonly string[];
}

function labelsOf(text: string, ellipsis: number): string[] {
  const [before, after] = text.split('...');
  return after === undefined ? [...before] : [...before, ...count(ellipsis).map((i) => `${ellipsis - i}`), ...after];
}

const ellipsisLength = (text: string, x: Tensor): number =>
  text.includes('...') ? x.shape.length - text.length + 3 : 0;
const lengthsOf = ({ x, labels }: Term, chosen: readonly string[]): number[] =>
  chosen.map((label) => x.shape[labels.indexOf(label)]);

function arrange({ x, labels }: Term, order: readonly string[]): Tensor {
  const axes = order.map((label) => labels.indexOf(label));
  return axes.every((axis, i) => axis === i) ? x : ops.transpose(x, axes);
}

/** Takes the diagonal of each repeated label. */
function withoutRepeats(term: Term): Term {
  const { x, labels } = term;
  const second = labels.findIndex((label, axis) => labels.indexOf(label) !== axis);
  if (second < 0) return term;
  const [first, length] = [labels.indexOf(labels[second]), x.shape[second]];
  if (x.shape[first] !== length) throw invalid(`label ${labels[second]} has two lengths in ${formatShape(x.shape)}.`);
  const others = count(labels.length).filter((axis) => axis !== first && axis !== second);
  const square = ops.reshape(ops.transpose(x, [first, second, ...others]), [
    length * length,
    ...others.map((axis) => x.shape[axis]),
  ]);
  const diagonal = ops.gather(square, ops.range(x.context, 0, length * length, length + 1));
  return withoutRepeats({ x: diagonal, labels: [first, ...others].map((axis) => labels[axis]) });
}

function sumAllBut({ x, labels }: Term, needed: readonly string[]): Term {
  const axes = count(labels.length).filter((axis) => !needed.includes(labels[axis]));
  return { x: axes.length > 0 ? ops.sum(x, axes) : x, labels: labels.filter((label) => needed.includes(label)) };
}

function contract(a: Term, b: Term, result: readonly string[]): Term {
  const shared = a.labels.filter((label) => b.labels.includes(label));
  const batch = shared.filter((label) => result.includes(label));
  const summed = shared.filter((label) => !result.includes(label));
  if (lengthsOf(a, summed).join() !== lengthsOf(b, summed).join())
    throw invalid(`shapes ${formatShape(a.x.shape)} and ${formatShape(b.x.shape)} differ in ${summed.join(' or ')}.`);
  const [rows, columns] = [a, b].map(({ labels }) => labels.filter((label) => !shared.includes(label)));
  const matrices = (term: Term, down: string[], across: string[]): Tensor =>
    ops.reshape(arrange(term, [...batch, ...down, ...across]), [
      ...lengthsOf(term, batch),
      merged(lengthsOf(term, down)),
      merged(lengthsOf(term, across)),
    ]);
  const product = ops.matMul(matrices(a, rows, summed), matrices(b, summed, columns));
  const shape = [...product.shape.slice(0, -2), ...lengthsOf(a, rows), ...lengthsOf(b, columns)];
  return { x: ops.reshape(product, shape), labels: [...batch, ...rows, ...columns] };
}

export const einsum: Rewrite = (inputs, { equation }) => {
  const refuse = (): never => {
    throw invalid(
      `equation ${show(equation)} does not fit ${inputs.map(({ shape }) => formatShape(shape)).join(' and ')}.`,
    );
  };
  if ((equation as string).length > LIMITS.nameLength) refuse();
  const [operands, output] = (equation as string).replaceAll(' ', '').split('->');
  const texts = operands.split(',');
  if (output === undefined || texts.length !== inputs.length || texts.length > 2) refuse();
  const ellipses = texts.map((text, i) => ellipsisLength(text, inputs[i]));
  const given = inputs.map((x, i) => ({ x, labels: labelsOf(texts[i], ellipses[i]) }));
  const result = labelsOf(output, Math.max(...ellipses));
  const isKnown = (label: string, i: number): boolean =>
    result.indexOf(label) === i && given.some(({ labels }) => labels.includes(label));
  if (given.some(({ x, labels }) => labels.length !== x.shape.length) || !result.every(isKnown)) refuse();
  const [a, b] = given.map((term, i) => sumAllBut(withoutRepeats(term), [...result, ...(given[1 - i]?.labels ?? [])]));
  return arrange(b ? contract(a, b, result) : a, result);
};
