// Renders the scalar IR as a WGSL function, and finds the elements that it is applied to.
import { byteStrides, coalesce, type DType, type Expr, type Shape, type StridedAxis } from '../../../sdk/index.js';
import { storedType, type Shader } from './shader.js';

const STORED: readonly DType[] = ['float32', 'int32', 'bool'];
const OPERATORS: Readonly<Record<string, string>> = { add: '+', sub: '-', mul: '*', div: '/', and: '&', or: '|' };
const COMPARISONS: Readonly<Record<string, string>> = { lt: '<', le: '<=', eq: '==', ne: '!=' };
const BUILT_IN = new Set(['floor', 'ceil', 'trunc']);

/** Each term once, after those that it uses. */
export function termsOf(root: Expr): Expr[] {
  const terms = new Set<Expr>();
  const visit = (term: Expr): void => {
    if (terms.has(term)) return;
    if ('args' in term) term.args.forEach(visit);
    terms.add(term);
  };
  visit(root);
  return [...terms];
}

export const canRender = (root: Expr): boolean => termsOf(root).every(({ dtype }) => STORED.includes(dtype));

/** The positions of the inputs that it reads. */
export function inputsOf(root: Expr): number[] {
  return [...new Set(termsOf(root).flatMap((term) => (term.op === 'input' ? term.index : [])))];
}

function renderCast(x: string, from: DType, to: DType): string {
  if (from === 'float32' && to === 'int32') return `saturated(${x})`;
  if (to !== 'bool') return `${storedType(to)}(${x})`;
  return from === 'float32' ? `u32(magnitude(${x}) != 0u)` : `u32(${x} != 0)`;
}

function renderCall({ op, dtype, args }: Extract<Expr, { args: unknown }>, [x, y, z]: readonly string[]): string {
  const isFloat = args[0].dtype === 'float32';
  if (op === 'select') return `select(${z}, ${y}, ${x} != 0u)`;
  if (op === 'cast') return renderCast(x, args[0].dtype, dtype);
  if (op === 'not') return `${x} ^ 1u`;
  if (op in OPERATORS) return `${x} ${OPERATORS[op]} ${y}`;
  if (op in COMPARISONS) return isFloat ? `u32(f_${op}(${x}, ${y}))` : `u32(${x} ${COMPARISONS[op]} ${y})`;
  const name = isFloat && !BUILT_IN.has(op) ? `f_${op}` : op === 'neg' ? '-' : op;
  return `${name}(${y === undefined ? x : `${x}, ${y}`})`;
}

/**
 * Statements that end by returning the expression's value. Constants are uniforms: they then share a pipeline, may
 * be infinite, and are not folded by a compiler that takes `x * 0` for 0.
 */
export function renderExpression(shader: Shader, root: Expr, input: (index: number) => string): string {
  const names = new Map<Expr, string>();
  const statements = termsOf(root).map((term, position) => {
    names.set(term, `t${position}`);
    let value: string;
    if (term.op === 'input') value = input(term.index);
    else if (term.op === 'const') value = shader[storedType(term.dtype) as 'f32' | 'i32' | 'u32'](term.value);
    else
      value = renderCall(
        term,
        term.args.map((arg) => names.get(arg)!),
      );
    return `let t${position} = ${value};`;
  });
  return `${statements.join('\n')}\nreturn ${names.get(root)};`;
}

/** In elements, of a tensor that is broadcast to `rank` axes. */
export const broadcastStrides = (shape: Shape, rank: number): number[] => byteStrides({ dtype: 'bool', shape }, rank);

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
