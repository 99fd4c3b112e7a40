// The scalar IR. An elementwise op is one expression, which a device renders in its own language.
import type { DType } from '../base/dtype.js';

/** `round` takes ties to even. Those from `floor` on are for floats only. */
export type UnaryOp =
  | 'neg'
  | 'abs'
  | 'not'
  | 'floor'
  | 'ceil'
  | 'round'
  | 'trunc'
  | 'sqrt'
  | 'exp'
  | 'expm1'
  | 'log'
  | 'log1p'
  | 'tanh'
  | 'erf'
  | 'sin'
  | 'cos';
/** Integers wrap. `min` and `max` give NaN if either side is NaN. `div` and `pow` are for floats only. */
export type BinaryOp = 'add' | 'sub' | 'mul' | 'div' | 'pow' | 'min' | 'max' | 'and' | 'or';
export type CompareOp = 'lt' | 'le' | 'eq' | 'ne';

/** Plain data. A node used twice is the same object, so a renderer can compute it once. */
export type Expr =
  | { readonly op: 'input'; readonly dtype: DType; readonly index: number }
  | { readonly op: 'const'; readonly dtype: DType; readonly value: number }
  | {
      readonly op: UnaryOp | BinaryOp | CompareOp | 'select' | 'cast';
      readonly dtype: DType;
      readonly args: readonly Expr[];
    };

/** A number stands for a constant of the other operand's dtype. */
type Term = Expr | number;

function constant(value: number, dtype: DType): Expr {
  return { op: 'const', dtype, value };
}

function pair(a: Term, b: Term): [Expr, Expr] {
  const dtype = typeof a !== 'number' ? a.dtype : typeof b !== 'number' ? b.dtype : 'float32';
  return [typeof a === 'number' ? constant(a, dtype) : a, typeof b === 'number' ? constant(b, dtype) : b];
}

function unary(op: UnaryOp): (x: Expr) => Expr {
  return (x) => ({ op, dtype: x.dtype, args: [x] });
}

function binary(op: BinaryOp | CompareOp, dtype?: DType): (a: Term, b: Term) => Expr {
  return (a, b) => {
    const args = pair(a, b);
    return { op, dtype: dtype ?? args[0].dtype, args };
  };
}

/** Builders for expressions. */
export const expr = {
  input: (index: number, dtype: DType): Expr => ({ op: 'input', dtype, index }),
  constant,
  neg: unary('neg'),
  abs: unary('abs'),
  not: unary('not'),
  floor: unary('floor'),
  ceil: unary('ceil'),
  round: unary('round'),
  trunc: unary('trunc'),
  sqrt: unary('sqrt'),
  exp: unary('exp'),
  expm1: unary('expm1'),
  log: unary('log'),
  log1p: unary('log1p'),
  tanh: unary('tanh'),
  erf: unary('erf'),
  sin: unary('sin'),
  cos: unary('cos'),
  add: binary('add'),
  sub: binary('sub'),
  mul: binary('mul'),
  div: binary('div'),
  pow: binary('pow'),
  min: binary('min'),
  max: binary('max'),
  and: binary('and'),
  or: binary('or'),
  lt: binary('lt', 'bool'),
  le: binary('le', 'bool'),
  eq: binary('eq', 'bool'),
  ne: binary('ne', 'bool'),
  select(condition: Expr, then: Term, otherwise: Term): Expr {
    const branches = pair(then, otherwise);
    return { op: 'select', dtype: branches[0].dtype, args: [condition, ...branches] };
  },
  /** Floats truncate towards zero; anything but zero is true. */
  cast: (x: Expr, dtype: DType): Expr => (x.dtype === dtype ? x : { op: 'cast', dtype, args: [x] }),
};
