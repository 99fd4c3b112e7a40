// Reductions over any axes, the position of an extreme, running sums and the largest few.
import {
  aroundAxis,
  intsOf,
  markAxes,
  normalizeAxis,
  sizeOf,
  stridesOf,
  type DType,
  type OpSpec,
} from '../../../sdk/index.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { renderOffsets } from '../wgsl/expression.js';
import { ceilDiv, storedType, type Shader } from '../wgsl/shader.js';
import { BEST, fold, into, sumOf, type Fold, type Monoid } from './fold.js';
import { defineFormula, identityOf, narrowed, type Formula } from './map.js';

/** Each element is ranked against its whole row, which longer rows do not repay. */
export const MAX_TOP_K_LENGTH = 4096;
const SCAN_RUN = 128;

export function extremeOf(name: 'max' | 'min', dtype: DType): Monoid {
  const isMax = name === 'max';
  if (dtype === 'float32')
    return { type: 'f32', start: isMax ? 'f_neg(infinity())' : 'infinity()', combine: `f_${name}(a, b)` };
  return { type: 'i32', start: isMax ? 'i32(-0x80000000)' : 'i32(0x7fffffff)', combine: `${name}(a, b)` };
}

const MONOIDS: Readonly<Record<string, (dtype: DType) => Monoid>> = {
  Sum: sumOf,
  Mean: (dtype) => (dtype === 'int32' ? { type: 'vec2u', start: 'vec2u()', combine: 'wide_add(a, b)' } : sumOf(dtype)),
  Prod: (dtype) => ({ type: storedType(dtype), start: `${storedType(dtype)}(1)`, combine: 'a * b' }),
  Max: (dtype) => extremeOf('max', dtype),
  Min: (dtype) => extremeOf('min', dtype),
  All: () => ({ type: 'u32', start: '1u', combine: 'a & b' }),
  Any: () => ({ type: 'u32', start: '0u', combine: 'a | b' }),
};

/** The reduction `op` of what `operand` gives. */
export function reduce(
  plan: Plan,
  { name, inputs: [{ dtype, shape }, axes] }: OpSpec,
  operand: Formula,
  output: Value,
): void {
  const formula = narrowed(plan, operand, plan.target.maxBuffers - 1);
  const marked = markAxes(intsOf(axes), shape.length);
  const pick = (values: readonly number[], reduced: boolean) => values.filter((_, axis) => marked[axis] === reduced);
  const length = sizeOf(pick(shape, true));
  const isWide = name === 'Mean' && dtype === 'int32';
  const mean = (shader: Shader) =>
    isWide ? `wide_mean(total, ${shader.u32(length || 1)})` : `total / ${shader.f32(length)}`;
  fold(plan, {
    monoid: MONOIDS[name](dtype),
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
        value: isWide ? 'bitcast<vec2u>(vec2i(x, x >> 31u))' : 'x',
      };
    },
    finish: (shader) => into(output, name === 'Mean' ? mean(shader) : 'total')(shader),
  });
}

/** An i32 that is ordered as `x` is. `ofNaN` is the score of a NaN. */
export function scoreOf(dtype: DType, x: string, ofNaN = '0x7fffffff'): string {
  return dtype === 'float32' ? `select(rank_of(${x}), ${ofNaN}, is_nan(${x}))` : `i32(${x})`;
}

const linesOf = ([{ shape }, axis]: readonly Value[]) =>
  aroundAxis(shape, normalizeAxis(intsOf(axis)[0], shape.length));

/** As in the reference kernel, a NaN wins only if it comes first. */
function argExtreme(isMax: boolean): Kernel {
  return (plan, { inputs, outputs: [output] }) => {
    const { outer, length, inner } = linesOf(inputs);
    const flip = isMax ? '' : '~';
    const score = flip + scoreOf(inputs[0].dtype, 'x', `${flip}select(-0x7fffffffi, 0x7fffffffi, j == 0u)`);
    const element: Fold['element'] = (shader) => {
      const stride = shader.u32(inner);
      return {
        prepare: `let first = r / ${stride} * ${shader.u32(length * inner)} + r % ${stride};`,
        locate: `let x = ${shader.read(inputs[0])}[first + j * ${stride}];`,
        value: `vec2i(${score}, i32(j))`,
      };
    };
    fold(plan, {
      monoid: BEST,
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
      total += ${shader.read(x)}[at];
      ${visit(shader)}
    }
    ${end(shader)}`;
    shader.forEach(outer * runs * inner, body, SCAN_RUN);
  };
  const nothing = () => '';
  let start: (shader: Shader) => string = () => sumOf(x.dtype).start;
  if (runs > 1) {
    const [totals, starts] = [0, 1].map(() => plan.temporary(x.dtype, [outer, runs, inner]));
    walk(start, nothing, (shader) => `${shader.write(totals)}[i] = total;`);
    scan(plan, totals, starts, { outer, length: runs, inner }, true, false);
    start = (shader) => `${shader.read(starts)}[i]`;
  }
  walk(start, (shader) => `${shader.write(y)}[at] = ${exclusive ? 'before' : 'total'};`, nothing);
}

const reduction: Kernel = (plan, call) => reduce(plan, call, identityOf(call.inputs[0]), call.outputs[0]);

export const REDUCE_KERNELS: KernelTable = {
  ...Object.fromEntries(Object.keys(MONOIDS).map((name) => [name, reduction])),
  ArgMax: argExtreme(true),
  ArgMin: argExtreme(false),

  Cumsum: (plan, { inputs, outputs, attrs }) =>
    scan(plan, inputs[0], outputs[0], linesOf(inputs), attrs.exclusive === true, attrs.reverse === true),

  TopKV2(plan, { inputs: [x], outputs: [values, indices] }) {
    const shader = plan.shader();
    const [from, length, k] = [shader.read(x), shader.u32(x.shape.at(-1)!), shader.u32(values.shape.at(-1)!)];
    const body = `let own = i % ${length};
    let score = ${scoreOf(x.dtype, `${from}[i]`)};
    var above = 0u;
    for (var j = 0u; j < ${length} && above < ${k}; j++) {
      let other = ${from}[i - own + j];
      let rival = ${scoreOf(x.dtype, 'other')};
      above += u32((rival > score) | ((rival == score) & (j < own)));
    }
    if (above < ${k}) {
      ${shader.write(values)}[i / ${length} * ${k} + above] = ${from}[i];
      ${shader.write(indices)}[i / ${length} * ${k} + above] = i32(own);
    }`;
    shader.forEach(sizeOf(x.shape), body, x.shape.at(-1));
  },
};
