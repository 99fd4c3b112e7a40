// Softmax and the cross-entropies: one fold for each row's largest logit and total, and one map.
import { invalid, sizeOf, type Shape } from '../../../sdk/index.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import type { Shader } from '../wgsl/shader.js';
import { checkElements, outside } from './check.js';
import { fold, into, sumOf, type Monoid } from './fold.js';
import { defineFormula, identityOf } from './map.js';

const ROW: Monoid = { type: 'vec2f', start: 'vec2f(f_neg(infinity()), 0.0)', combine: 'merge_rows(a, b)' };

/** Plans the fold. Gives a way to define, in a later shader, the log-probability at a position in a row. */
function logProbabilities(plan: Plan, logits: Value, shape: Shape): (shader: Shader) => string {
  const [rows, classes] = [sizeOf(shape.slice(0, -1)), shape.at(-1)!];
  const summaries = plan.temporary('float32', [rows], 2);
  const logitsIn = (shader: Shader) => defineFormula(shader, identityOf(logits), shape);
  fold(plan, {
    monoid: ROW,
    results: rows,
    length: classes,
    alongRows: true,
    element: (shader) => ({
      locate: `let x = ${logitsIn(shader)}(r * ${shader.u32(classes)} + j);`,
      value: 'vec2f(x, select(not_a_number(), 1.0, f_lt(x, infinity())))',
    }),
    finish: into(summaries, 'vec2f(total.x, f_log(total.y))', 'vec2f'),
  });
  return (shader) =>
    shader.define(`(at: u32, row: u32) -> f32 {
      let summary = ${shader.read(summaries, 'vec2f')}[row];
      let shifted = ${logitsIn(shader)}(at) - summary.x;
      return bitcast<f32>(bitcast<u32>(shifted) | P.zero) - summary.y;
    }`);
}

/** Fills `output` with what `value` makes of the log-probability `y` of element `i`, in `row` and `column`. */
function mapRows(plan: Plan, logs: (shader: Shader) => string, output: Value, value: (shader: Shader) => string): void {
  const shader = plan.shader();
  const classes = shader.u32(output.shape.at(-1)!);
  const body = `let row = i / ${classes};
  let column = i - row * ${classes};
  let y = ${logs(shader)}(i, row);
  ${shader.write(output)}[i] = ${value(shader)};`;
  shader.forEach(sizeOf(output.shape), body, 16);
}

const rowKernel =
  (value: string): Kernel =>
  (plan, { inputs: [x], outputs: [y] }) =>
    mapRows(plan, logProbabilities(plan, x, x.shape), y, () => value);

export const SOFTMAX_KERNELS: KernelTable = {
  Softmax: rowKernel('f_exp(y)'),
  LogSoftmax: rowKernel('y'),

  SoftmaxCrossEntropyWithLogits(plan, { inputs: [logits, labels], outputs: [loss, backprop] }) {
    const [rows, classes] = backprop.shape;
    const logs = logProbabilities(plan, logits, backprop.shape);
    const labelsIn = (shader: Shader) => defineFormula(shader, identityOf(labels), backprop.shape);
    mapRows(plan, logs, backprop, (shader) => `f_exp(y) - ${labelsIn(shader)}(i)`);
    fold(plan, {
      monoid: sumOf('float32'),
      results: rows,
      length: classes,
      alongRows: true,
      element: (shader) => ({
        locate: `let at = r * ${shader.u32(classes)} + j;`,
        value: `-${labelsIn(shader)}(at) * ${logs(shader)}(at, r)`,
      }),
      finish: into(loss),
    });
  },

  SparseSoftmaxCrossEntropyWithLogits(plan, { inputs: [logits, labels], outputs: [loss, backprop] }) {
    const [rows, classes] = logits.shape;
    checkElements(plan, labels, outside(classes), (row, label) =>
      invalid(`labels[${row}] is ${label}. Use a class from 0 to ${classes - 1}.`),
    );
    const logs = logProbabilities(plan, logits, logits.shape);
    mapRows(plan, logs, backprop, (shader) => `f_exp(y) - f32(i32(column) == ${shader.read(labels)}[row])`);
    const shader = plan.shader();
    const at = `i * ${shader.u32(classes)} + u32(${shader.read(labels)}[i])`;
    shader.forEach(rows, `${shader.write(loss)}[i] = -${logs(shader)}(${at}, i);`);
  },
};
