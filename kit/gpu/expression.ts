// Renders the scalar IR as statements, and finds the elements that it is applied to.
import { coalesce, isFloat, isNarrow, type DType, type Expr, type Shape, type StridedAxis } from '../../sdk/index.js';
import { foldExpr } from '../expr.js';
import { decoded, encoded } from './narrow.js';
import type { Shader } from './shader.js';

const OPERATORS: Readonly<Record<string, string>> = { add: '+', sub: '-', mul: '*', div: '/', and: '&', or: '|' };
const COMPARISONS: Readonly<Record<string, string>> = { lt: '<', le: '<=', eq: '==', ne: '!=' };
/** C++ leaves their overflow undefined, so on integers they are functions. */
const WRAPPING = new Set(['add', 'sub', 'mul', 'neg', 'abs']);

/** One of the scalar IR's arithmetic operations, on values of `dtype`. */
export function arithmetic(op: string, dtype: DType, ...operands: readonly string[]): string {
  const isWrapping = !isFloat(dtype) && WRAPPING.has(op);
  if (op in OPERATORS && !isWrapping) return `(${operands.join(` ${OPERATORS[op]} `)})`;
  return `${isWrapping ? 'i_' : isFloat(dtype) ? 'f_' : ''}${op}(${operands.join(', ')})`;
}

function renderCast(shader: Shader, x: string, from: DType, to: DType): string {
  // The other side of such a cast is the wide dtype.
  if (isNarrow(from) || isNarrow(to)) return encoded(to, decoded(from, x));
  if (to === 'bool') return isFloat(from) ? `f_ne(${x}, ${shader.typeOf(from)}())` : `${x} != 0`;
  if (!isFloat(from) || isFloat(to)) return x;
  return `${to === 'int64' ? 'wrapped' : 'saturated'}(${x})`;
}

/** The value of one term, given those of its arguments. */
export function renderCall(
  shader: Shader,
  { op, dtype, args }: Extract<Expr, { args: unknown }>,
  operands: readonly string[],
): string {
  const [[x, y, z], from] = [operands, args[0].dtype];
  let value: string;
  if (op === 'select') value = `select(${z}, ${y}, ${x} != 0u)`;
  else if (op === 'cast') value = renderCast(shader, x, from, dtype);
  else if (op === 'not') value = `${x} ^ 1u`;
  else if (op in COMPARISONS && !isFloat(from)) value = `${x} ${COMPARISONS[op]} ${y}`;
  else value = arithmetic(op, from, ...operands);
  return `${shader.typeOf(dtype)}(${value})`;
}

/**
 * Statements that end by returning the expression's value. Constants are uniforms: they then share a pipeline, may
 * be infinite, and are not folded by a compiler that takes `x * 0` for 0.
 */
export function renderExpression(shader: Shader, root: Expr, input: (index: number) => string): string {
  const statements: string[] = [];
  const result = foldExpr<string>(root, (term, args) => {
    const name = `t${statements.length}`;
    let value: string;
    if (term.op === 'input') value = input(term.index);
    else if (term.op === 'const') value = shader.constant(term.dtype, term.value);
    else value = renderCall(shader, term, args);
    statements.push(`let ${name} = ${value};`);
    return name;
  });
  return `${statements.join('\n')}\nreturn ${result};`;
}

/**
 * For position `index` in an index space: statements that find its coordinates, and then each operand's offset.
 * The source depends only on which strides are zero, and on which operands lie in order.
 */
export function renderOffsets(
  shader: Shader,
  index: string,
  shape: Shape,
  strides: readonly (readonly number[])[],
): { statements: string; offsets: string[] } {
  const axes = coalesce(shape, strides);
  const isInOrder = (operand: number): boolean =>
    axes.every(({ strides }, k) => strides[operand] === (k ? axes[k - 1].strides[operand] * axes[k - 1].length : 1));
  const term = ({ strides }: StridedAxis, k: number, operand: number): string[] =>
    strides[operand] === 0 ? [] : [`${index}_${k} * ${shader.u32(strides[operand])}`];
  const offsets = strides.map((_, operand) =>
    isInOrder(operand) ? index : axes.flatMap((axis, k) => term(axis, k, operand)).join(' + ') || '0u',
  );
  if (offsets.every((offset) => offset === index || offset === '0u')) return { statements: '', offsets };
  const statements = axes.map(({ length }, k) => {
    const rest = k === 0 ? index : `${index}_rest${k}`;
    if (k === axes.length - 1) return `let ${index}_${k} = ${rest};`;
    const [next, size] = [`${index}_rest${k + 1}`, shader.u32(length)];
    return `let ${next} = ${rest} / ${size};\nlet ${index}_${k} = ${rest} - ${next} * ${size};`;
  });
  return { statements: statements.join('\n'), offsets };
}
