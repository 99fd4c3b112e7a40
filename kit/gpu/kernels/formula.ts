// Expressions over tensors that are broadcast to one shape, and how a kernel reads those.
import { broadcastShapes, coalesce, expr, widen, type Expr, type Shape } from '../../../sdk/index.js';
import { broadcastStrides } from '../../../sdk/ops/geometry/strides.js';
import { inputsOf, substitute, termsOf } from '../../expr.js';
import { renderExpression, renderOffsets } from '../expression.js';
import type { Plan, Value } from '../plan.js';
import type { Shader } from '../shader.js';

/** An expression with its inputs. An input index past their end names a value that the kernel has just computed. */
export interface Formula {
  readonly expr: Expr;
  readonly inputs: readonly Value[];
}

export const identityOf = (x: Value): Formula => ({ expr: expr.input(0, x.dtype), inputs: [x] });
/** `x` in the dtype that arithmetic on it is done in. */
export const widened = (x: Expr): Expr => expr.cast(x, widen(x.dtype));
export const buffersOf = ({ expr, inputs }: Formula): number[] =>
  inputsOf(expr).flatMap(({ index }) => (index < inputs.length ? index : []));

/** A function from a position in `shape`, and from a computed value if `givenType` is set, to the formula's value. */
export function defineFormula(shader: Shader, formula: Formula, shape: Shape, givenType?: string): string {
  const used = buffersOf(formula);
  const strides = used.map((i) => broadcastStrides(formula.inputs[i].shape, shape.length));
  const { statements, offsets } = renderOffsets(shader, 'at', shape, strides);
  const elements = new Map(used.map((i, k) => [i, shader.load(formula.inputs[i], offsets[k])]));
  const body = renderExpression(shader, formula.expr, (i) => elements.get(i) ?? 'given');
  const parameters = givenType ? `at: u32, given: ${givenType}` : 'at: u32';
  return shader.define(`(${parameters}) -> ${shader.typeOf(formula.expr.dtype)} {\n${statements}\n${body}\n}`);
}

/** A function from a position in `shape`, which is a multiple of four, to the next four elements of `x` broadcast to that. */
export function defineVectorLoad(shader: Shader, x: Value, shape: Shape): string {
  const strides = broadcastStrides(x.shape, shape.length);
  const [inner] = coalesce(shape, [strides]);
  const type = `vec4<${shader.typeOf(x.dtype)}>`;
  const define = (body: string): string => shader.define(`(at: u32) -> ${type} { ${body} }`);
  if (inner.length % 4 === 0 && inner.strides[0] === 1) {
    const { statements, offsets } = renderOffsets(shader, 'at', shape, [strides]);
    return define(`${statements}\nreturn ${shader.loadFour(x, `(${offsets[0]}) / 4u`)};`);
  }
  const element = defineFormula(shader, identityOf(x), shape);
  if (inner.length % 4 === 0) return define(`let x = ${element}(at); return ${type}(x, x, x, x);`);
  return define(`return ${type}(${[0, 1, 2, 3].map((k) => `${element}(at + ${k}u)`).join(', ')});`);
}

/**
 * The same formula on at most `limit` buffers. Its largest parts that fit are computed first, into temporaries.
 * @param compute Plans a part.
 */
export function withinBuffers(
  plan: Plan,
  formula: Formula,
  limit: number,
  compute: (plan: Plan, part: Formula, output: Value) => void,
): Formula {
  if (buffersOf(formula).length <= limit) return formula;
  const parts = termsOf(formula.expr).flatMap((term) => ('args' in term ? { term, used: inputsOf(term) } : []));
  const { term: part, used } = parts
    .filter(({ used }) => used.length < plan.target.maxBuffers)
    .reduce((best, next) => (next.used.length >= best.used.length ? next : best));
  const shape = used.map(({ index }) => formula.inputs[index].shape).reduce(broadcastShapes, []);
  const temporary = plan.temporary(part.dtype, shape);
  compute(plan, { ...formula, expr: part }, temporary);
  const stored = expr.input(formula.inputs.length, part.dtype);
  const rest = substitute(formula.expr, (term) => (term === part ? stored : undefined));
  return withinBuffers(plan, { expr: rest, inputs: [...formula.inputs, temporary] }, limit, compute);
}
