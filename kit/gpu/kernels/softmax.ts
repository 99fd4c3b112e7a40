// Softmax, the cross-entropies and the normalisations, as expressions over rows.
import { expr, invalid, sizeOf, type Attrs, type Expr, type Shape } from '../../../sdk/index.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { checkElements, isOutside } from './check.js';
import { range } from './creation.js';
import { widened } from './formula.js';
import { map } from './map.js';
import { reduce } from './reduce.js';
import { holdsRows, planRows, Rows } from './rows.js';

/** Both are of the wide dtype. */
function normalised(rows: Rows, x: Expr): { probability: Expr; log: Expr } {
  const logits = widened(x);
  const shifted = expr.sub(logits, rows.reduce('Max', logits));
  const weight = expr.exp(shifted);
  const total = rows.reduce('Sum', weight);
  return {
    probability: expr.mul(weight, expr.div(1, total)),
    // The `min` changes no value. It keeps a compiler from adding the largest logit to the logarithm first.
    log: expr.sub(expr.min(shifted, 0), expr.log(total)),
  };
}

/** @param vectors The op's inputs after the first. */
type RowForm = (rows: Rows, x: Expr, vectors: readonly Expr[], attrs: Attrs) => Expr;

/** With a bias, each row is centred first. */
const normalisation: RowForm = (rows, x, vectors, { epsilon }) => {
  const [scale, bias] = vectors.map(widened) as [Expr, Expr?];
  const mean = (of: Expr): Expr => expr.div(rows.reduce('Sum', of), rows.columns!);
  const wide = widened(x);
  const centred = bias ? expr.sub(wide, mean(wide)) : wide;
  const factor = expr.div(1, expr.sqrt(expr.add(mean(expr.mul(centred, centred)), epsilon as number)));
  const scaled = expr.mul(expr.mul(centred, factor), scale);
  return bias ? expr.add(scaled, bias) : scaled;
};

/** Ops of one output, which can join a larger kernel over the same rows. Their results are wide. */
export const ROW_FORMS: Readonly<Record<string, RowForm>> = {
  Softmax: (rows, x) => normalised(rows, x).probability,
  LogSoftmax: (rows, x) => normalised(rows, x).log,
  LayerNorm: normalisation,
  RmsNorm: normalisation,
};

/** Where no lane group can hold a row, each reduction and each output is a pass over the inputs. */
function planPasses(plan: Plan, { sources, results }: Rows, shape: Shape): void {
  const inputs: Value[] = [];
  const marked = shape.map((_, axis) => axis === shape.length - 1);
  const reduced = new Set<Value>();
  sources.forEach((source, index) => {
    if ('value' in source) return inputs.push(source.value);
    if ('isColumn' in source) {
      const columns = plan.temporary('int32', shape.slice(-1));
      range(plan, columns, 0, 1);
      return inputs.push(columns);
    }
    const own = results.find(({ value }) => value.op === 'input' && value.index === index)?.output;
    const totals = own ?? plan.temporary(source.of.dtype, shape.with(-1, 1));
    reduce(plan, source.reduction, shape, marked, { expr: source.of, inputs }, totals);
    reduced.add(totals);
    return inputs.push({ ...totals, shape: shape.with(-1, 1) });
  });
  for (const { value, output } of results) if (!reduced.has(output)) map(plan, { expr: value, inputs }, output);
}

/** Plans what `build` stores, for rows along the last axis of `shape`. */
function overRows(plan: Plan, shape: Shape, build: (rows: Rows) => void): void {
  const rows = new Rows(sizeOf(shape), shape.at(-1));
  build(rows);
  if (holdsRows(plan.target, rows.columns!)) planRows(plan, rows);
  else planPasses(plan, rows, shape);
}

const rowKernel: Kernel = (plan, { name, inputs, outputs: [y], attrs }) =>
  overRows(plan, y.shape, (rows) => {
    const [x, ...vectors] = inputs.map((input) => rows.load(input, y.shape));
    rows.store(y, ROW_FORMS[name](rows, x, vectors, attrs));
  });

export const ROW_KERNELS: KernelTable = {
  ...Object.fromEntries(Object.keys(ROW_FORMS).map((name) => [name, rowKernel])),

  SoftmaxCrossEntropyWithLogits(plan, { inputs: [logits, labels], outputs: [loss, backprop] }) {
    overRows(plan, backprop.shape, (rows) => {
      const { probability, log } = normalised(rows, rows.load(logits, backprop.shape));
      const label = widened(rows.load(labels, backprop.shape));
      // A class that is masked with -Infinity adds nothing if its label is 0.
      rows.store(loss, rows.reduce('Sum', expr.select(expr.eq(label, 0), 0, expr.neg(expr.mul(label, log)))));
      rows.store(backprop, expr.sub(probability, label));
    });
  },

  SparseSoftmaxCrossEntropyWithLogits(plan, { inputs: [logits, labels], outputs: [loss, backprop] }) {
    const [count, classes] = logits.shape;
    checkElements(
      plan,
      labels,
      (shader) => isOutside(shader, 'x', labels, classes),
      (row, label) => invalid(`labels[${row}] is ${label}. Use a class from 0 to ${classes - 1}.`),
    );
    overRows(plan, logits.shape, (rows) => {
      const { probability, log } = normalised(rows, rows.load(logits, logits.shape));
      const label = rows.load({ ...labels, shape: [count, 1] }, logits.shape);
      const isLabel = expr.eq(rows.column(), expr.cast(label, 'int32'));
      rows.store(loss, rows.reduce('Sum', expr.select(isLabel, expr.neg(log), 0)));
      rows.store(backprop, expr.sub(probability, expr.cast(isLabel, probability.dtype)));
    });
  },
};
