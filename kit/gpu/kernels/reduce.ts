// Reductions over any axes, the position of an extreme, running sums and the largest few.
import {
  aroundAxis,
  intsOf,
  isFloat,
  markAxes,
  normalizeAxis,
  sizeOf,
  stridesOf,
  widen,
  type OpSpec,
  type Shape,
} from '../../../sdk/index.js';
import { arithmetic, renderOffsets } from '../expression.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { ceilDiv, type Shader } from '../shader.js';
import { fold, into, type Fold } from './fold.js';
import { defineFormula, identityOf, widened, withinBuffers, type Formula } from './formula.js';
import { map } from './map.js';
import { monoidOf, REDUCTION_NAMES, scoresOf, sumOf, type Monoid } from './monoids.js';

/** Each element is ranked against its whole row, which longer rows do not repay. */
export const MAX_TOP_K_LENGTH = 4096;
const SCAN_RUN = 128;

/** Sums integers of up to 32 bits in 64, so that their mean is right. */
const WIDE_SUM: Monoid = { type: 'vec2<u32>', start: 'vec2<u32>()', combine: 'wide_add(a, b)' };

/** The reduction `name`, over the `marked` axes of `shape`, of what `operand` gives. */
export function reduce(
  plan: Plan,
  name: string,
  shape: Shape,
  marked: readonly boolean[],
  operand: Formula,
  output: Value,
): void {
  const formula = withinBuffers(plan, { ...operand, expr: widened(operand.expr) }, plan.target.maxBuffers - 1, map);
  const dtype = widen(output.dtype);
  const pick = (values: readonly number[], reduced: boolean) => values.filter((_, axis) => marked[axis] === reduced);
  const length = sizeOf(pick(shape, true));
  const isWide = name === 'Mean' && (dtype === 'int32' || dtype === 'uint8');
  const mean = (shader: Shader) =>
    isWide
      ? `${shader.typeOf(dtype)}(wide_mean(total, ${shader.u32(length || 1)}))`
      : `total / ${shader.constant(dtype, isFloat(dtype) ? length : length || 1)}`;
  fold(plan, {
    monoid: isWide ? WIDE_SUM : monoidOf(plan, name === 'Mean' ? 'Sum' : name, output.dtype),
    results: sizeOf(output.shape),
    length,
    alongRows: marked[shape.findLastIndex((each) => each > 1)] ?? true,
    element(shader) {
      const [result, element] = [false, true].map((reduced) =>
        renderOffsets(shader, reduced ? 'j' : 'r', pick(shape, reduced), [pick(stridesOf(shape), reduced)]),
      );
      return {
        prepare: `${result.statements}\nlet first = ${result.offsets[0]};`,
        locate: `${element.statements}\nlet x = ${defineFormula(shader, formula, shape)}(first + ${element.offsets[0]});`,
        value: isWide ? 'vec2<u32>(u32(x), u32(x >> 31u))' : 'x',
      };
    },
    finish: (shader) => into(output, name === 'Mean' ? mean(shader) : 'total')(shader),
  });
}

/** Which axes of its first input a reduction folds. */
export const reducedAxes = ({ inputs: [{ shape }, axes] }: OpSpec): boolean[] => markAxes(intsOf(axes), shape.length);

const linesOf = ([{ shape }, axis]: readonly Value[]) =>
  aroundAxis(shape, normalizeAxis(intsOf(axis)[0], shape.length));

/** As in the reference kernel, a NaN wins only if it comes first. */
function argExtreme(isMax: boolean): Kernel {
  return (plan, { inputs, outputs: [output] }) => {
    const { outer, length, inner } = linesOf(inputs);
    const flip = isMax ? '' : '~';
    const scores = scoresOf(plan, inputs[0].dtype);
    const score = flip + scores.of('x', `${flip}select(-${scores.highest}, ${scores.highest}, j == 0u)`);
    const element: Fold['element'] = (shader) => {
      const stride = shader.u32(inner);
      return {
        prepare: `let first = r / ${stride} * ${shader.u32(length * inner)} + r % ${stride};`,
        locate: `let x = ${shader.read(inputs[0])}[first + j * ${stride}];`,
        value: `${scores.best.type}(${score}, ${scores.type}(j))`,
      };
    };
    fold(plan, {
      monoid: scores.best,
      results: outer * inner,
      length,
      alongRows: inner === 1,
      element,
      finish: into(output, 'total.y'),
    });
  };
}

/** Each thread sums a run of a line, from where the same scan of the runs' totals says that it starts. */
function scan(
  plan: Plan,
  x: Value,
  y: Value,
  lines: ReturnType<typeof aroundAxis>,
  exclusive: boolean,
  reverse: boolean,
): void {
  const { outer, length, inner } = lines;
  const runs = ceilDiv(length, SCAN_RUN);
  const walk = (
    start: (shader: Shader) => string,
    visit: (shader: Shader) => string,
    end: (shader: Shader) => string,
  ) => {
    const shader = plan.shader();
    const [stride, count, size] = [inner, runs, length].map((n) => shader.u32(n));
    const body = `let first = i / (${stride} * ${count}) * ${size} * ${stride} + i % ${stride};
    let begin = i / ${stride} % ${count} * ${SCAN_RUN}u;
    var total = ${start(shader)};
    for (var j = begin; j < min(begin + ${SCAN_RUN}u, ${size}); j++) {
      let at = first + ${reverse ? `(${size} - 1u - j)` : 'j'} * ${stride};
      let before = total;
      total = ${arithmetic('add', x.dtype, 'total', `${shader.read(x)}[at]`)};
      ${visit(shader)}
    }
    ${end(shader)}`;
    shader.forEach(outer * runs * inner, body, SCAN_RUN);
  };
  const nothing = () => '';
  let start: (shader: Shader) => string = () => sumOf(plan, x.dtype).start;
  if (runs > 1) {
    const [totals, starts] = [0, 1].map(() => plan.temporary(x.dtype, [outer, runs, inner]));
    walk(start, nothing, (shader) => `${shader.write(totals)}[i] = total;`);
    scan(plan, totals, starts, { outer, length: runs, inner }, true, false);
    start = (shader) => `${shader.read(starts)}[i]`;
  }
  walk(start, (shader) => `${shader.write(y)}[at] = ${exclusive ? 'before' : 'total'};`, nothing);
}

const reduction: Kernel = (plan, call) =>
  reduce(plan, call.name, call.inputs[0].shape, reducedAxes(call), identityOf(call.inputs[0]), call.outputs[0]);

export const REDUCE_KERNELS: KernelTable = Object.fromEntries(
  [...REDUCTION_NAMES, 'Mean'].map((name) => [name, reduction]),
);

export const SCAN_KERNELS: KernelTable = {
  ArgMax: argExtreme(true),
  ArgMin: argExtreme(false),

  Cumsum: (plan, { inputs, outputs, attrs }) =>
    scan(plan, inputs[0], outputs[0], linesOf(inputs), attrs.exclusive === true, attrs.reverse === true),

  TopKV2(plan, { inputs: [x], outputs: [values, indices] }) {
    const shader = plan.shader();
    const [from, length, k] = [shader.read(x), shader.u32(x.shape.at(-1)!), shader.u32(values.shape.at(-1)!)];
    const scores = scoresOf(plan, x.dtype);
    const body = `let own = i % ${length};
    let score = ${scores.of(`${from}[i]`)};
    var above = 0u;
    for (var j = 0u; j < ${length} && above < ${k}; j++) {
      let other = ${from}[i - own + j];
      let rival = ${scores.of('other')};
      above += u32((rival > score) | ((rival == score) & (j < own)));
    }
    if (above < ${k}) {
      ${shader.write(values)}[i / ${length} * ${k} + above] = ${from}[i];
      ${shader.write(indices)}[i / ${length} * ${k} + above] = i32(own);
    }`;
    shader.forEach(sizeOf(x.shape), body, x.shape.at(-1));
  },
};
