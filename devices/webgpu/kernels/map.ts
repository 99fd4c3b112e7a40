// Elementwise ops, alone or fused: one expression over inputs that are broadcast to the output.
import { broadcastShapes, expr, invalid, sizeOf, type Expr, type Shape } from '../../../sdk/index.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { broadcastStrides, inputsOf, renderExpression, renderOffsets, termsOf } from '../wgsl/expression.js';
import { storedType, type Shader } from '../wgsl/shader.js';
import { checkElements } from './check.js';

/** An expression with its inputs. One that is past their end stands for a value that the kernel has at hand. */
export interface Formula {
  readonly expr: Expr;
  readonly inputs: readonly Value[];
}

export const identityOf = (x: Value): Formula => ({ expr: expr.input(0, x.dtype), inputs: [x] });
export const buffersOf = ({ expr, inputs }: Formula): number[] => inputsOf(expr).filter((i) => i < inputs.length);

/** A function from a position in `shape`, and from the value at hand if that has a type, to the formula's value. */
export function defineFormula(shader: Shader, formula: Formula, shape: Shape, atHand?: string): string {
  const used = buffersOf(formula);
  const strides = used.map((i) => broadcastStrides(formula.inputs[i].shape, shape.length));
  const { statements, offsets } = renderOffsets(shader, 'at', shape, strides);
  const elements = new Map(used.map((i, k) => [i, `${shader.read(formula.inputs[i])}[${offsets[k]}]`]));
  const body = renderExpression(shader, formula.expr, (i) => elements.get(i) ?? 'given');
  const parameters = atHand ? `at: u32, given: ${atHand}` : 'at: u32';
  return shader.define(`(${parameters}) -> ${storedType(formula.expr.dtype)} {\n${statements}\n${body}\n}`);
}

/** The same formula on at most `limit` buffers. Its largest parts that fit are computed first, into temporaries. */
export function narrowed(plan: Plan, formula: Formula, limit: number): Formula {
  if (buffersOf(formula).length <= limit) return formula;
  const parts = termsOf(formula.expr).flatMap((term) => ('args' in term ? { term, used: inputsOf(term) } : []));
  const { term: part, used } = parts
    .filter(({ used }) => used.length < plan.target.maxBuffers)
    .reduce((best, next) => (next.used.length >= best.used.length ? next : best));
  const shape = used.map((i) => formula.inputs[i].shape).reduce(broadcastShapes, []);
  const temporary = plan.temporary(part.dtype, shape);
  map(plan, { ...formula, expr: part }, temporary);
  const replaced = new Map<Expr, Expr>([[part, expr.input(formula.inputs.length, part.dtype)]]);
  for (const term of termsOf(formula.expr)) {
    if ('args' in term && term !== part)
      replaced.set(term, { ...term, args: term.args.map((arg) => replaced.get(arg) ?? arg) });
  }
  return narrowed(plan, { expr: replaced.get(formula.expr)!, inputs: [...formula.inputs, temporary] }, limit);
}

export function map(plan: Plan, whole: Formula, output: Value): void {
  const formula = narrowed(plan, whole, plan.target.maxBuffers - 1);
  const shader = plan.shader();
  const element = defineFormula(shader, formula, output.shape);
  shader.forEach(sizeOf(output.shape), `${shader.write(output)}[i] = ${element}(i);`, termsOf(formula.expr).length);
}

/** For ops that have no expression. `render` gets an element of each input. */
function mapWith(render: (...elements: string[]) => string): Kernel {
  return (plan, { inputs, outputs: [output] }) => {
    const shader = plan.shader();
    const elements = inputs.map((input) => `${defineFormula(shader, identityOf(input), output.shape)}(i)`);
    shader.forEach(sizeOf(output.shape), `${shader.write(output)}[i] = ${render(...elements)};`, 8);
  };
}

function dividing(render: (...elements: string[]) => string): Kernel {
  const refuse = () => invalid('integer division by zero. Check the divisor, or cast both sides to a float.');
  return (plan, call) => {
    if (sizeOf(call.outputs[0].shape) > 0) checkElements(plan, call.inputs.at(-1)!, () => 'x == 0', refuse);
    mapWith(render)(plan, call);
  };
}

/** The cases of these ops that have no expression, which but for FloorMod are those on integers. */
export const ARITHMETIC_KERNELS: KernelTable = {
  RealDiv: dividing((x, y) => `${x} / ${y}`),
  Reciprocal: dividing((x) => `1 / ${x}`),
  FloorDiv: dividing((x, y) => `i_floor_div(${x}, ${y})`),
  FloorMod(plan, call) {
    const isFloat = call.outputs[0].dtype === 'float32';
    (isFloat ? mapWith : dividing)((x, y) => `${isFloat ? 'f' : 'i'}_mod(${x}, ${y})`)(plan, call);
  },
  Pow(plan, call) {
    const refuse = (_: number, power: number) =>
      invalid(`an integer cannot be raised to the power ${power}. Cast both sides to a float.`);
    if (sizeOf(call.outputs[0].shape) > 0) checkElements(plan, call.inputs[1], () => 'x < 0', refuse);
    mapWith((x, y) => `i_pow(${x}, ${y})`)(plan, call);
  },
};
