// Renders the scalar IR as vector code.
//
// A value has one element in each lane: four of them, or two if any part of the expression is float64. Elements of
// uint8 are widened to 32 bits, and those of bool are 32-bit masks. Narrow dtypes are only loaded, cast and stored.
import { termsOf } from '../../../kit/index.js';
import { bytesPerElement, isFloat, isNarrow, widen, type DType, type Expr } from '../../../sdk/index.js';
import { bitAnd, bitOr, F32, F64, I32, LANES, load, loadSplat, select, shuffle, type Lanes } from './lanes.js';
import { byMath, FLOAT32_FUNCTIONS, isUnitPower } from './math.js';
import { CONVERSIONS } from './narrow.js';
import { op, type Body, type Code } from './wat.js';

type Operation = Extract<Expr, { args: unknown }>;

export function canRender(node: Expr): boolean {
  const args = 'args' in node ? node.args : [];
  if ([node, ...args].some(({ dtype }) => isNarrow(dtype))) {
    if (node.op === 'input') return node.dtype in CONVERSIONS;
    const [from, to] = [args[0]?.dtype, node.dtype];
    return node.op === 'cast' && (widen(from) === to || (to in CONVERSIONS && widen(to) === from));
  }
  return node.dtype in LANES && !(node.op === 'erf' && node.dtype === 'float64');
}

function lanesOf(dtype: DType): Lanes {
  return isFloat(dtype) ? LANES[dtype] : I32;
}

/** The elements at `address`, or the one there in every lane. */
export function loadValue(dtype: DType, address: Code, splat: boolean): Code {
  const size = bytesPerElement(dtype);
  const stored = splat ? loadSplat(size, address) : load(address);
  if (size > 2) return stored;
  if (size === 2) return op('i32x4.extend_low_i16x8_u', stored);
  if (dtype === 'int8') return op('i32x4.extend_low_i16x8_s', op('i16x8.extend_low_i8x16_s', stored));
  const widened = op('i32x4.extend_low_i16x8_u', op('i16x8.extend_low_i8x16_u', stored));
  return dtype === 'bool' ? I32.op('gt_s', widened, 0) : widened;
}

/** A value as it lies in memory, in the lowest bytes of a vector. */
export function packValue(dtype: DType, value: Code): Code {
  const size = bytesPerElement(dtype);
  if (size > 2) return value;
  if (size === 2) return op('i8x16.swizzle', value, I32.constants([0x05040100, 0x0d0c0908, 0, 0]));
  const bytes = dtype === 'bool' ? bitAnd(value, I32.constant(1)) : value;
  return op('i8x16.swizzle', bytes, I32.constant(0x0c080400));
}

function wrap(dtype: DType, value: Code): Code {
  return dtype === 'uint8' ? bitAnd(value, I32.constant(255)) : value;
}

function compare(body: Body, name: string, dtype: DType, a: Code, b: Code | number): Code {
  const lanes = lanesOf(dtype);
  const mask = name === 'eq' || name === 'ne' ? lanes.op(name, a, b) : lanes.ordered(name, a, b);
  return lanes === F64 ? shuffle(4, [0, 2, 0, 2], body.vector(mask)) : mask;
}

function cast(body: Body, from: DType, to: DType, x: Code): Code {
  if (from === to) return x;
  if (isNarrow(from)) return CONVERSIONS[from]!.widen(body, x);
  if (isNarrow(to)) return CONVERSIONS[to]!.narrow(body, x);
  if (to === 'bool') return compare(body, 'ne', from, x, 0);
  if (from === 'bool') x = bitAnd(x, I32.constant(1));
  if (to === 'float32') return F32.op(from === 'float64' ? 'demote_f64x2_zero' : 'convert_i32x4_s', x);
  if (to === 'float64') return F64.op(from === 'float32' ? 'promote_low_f32x4' : 'convert_low_i32x4_s', x);
  if (isFloat(from)) x = I32.op(from === 'float32' ? 'trunc_sat_f32x4_s' : 'trunc_sat_f64x2_s_zero', x);
  return wrap(to, x);
}

function extremum(node: Operation, a: Code, b: Code): Code {
  const lanes = lanesOf(node.dtype);
  const bound = node.args.findIndex((arg) => arg.op === 'const' && !Number.isNaN(arg.value));
  if (!lanes.isFloat || bound < 0) return lanes.ordered(node.op, a, b);
  // The pseudo-minimum is one instruction on x64, not eight, and keeps a NaN in its first operand.
  return bound === 1 ? lanes.op(`p${node.op}`, a, b) : lanes.op(`p${node.op}`, b, a);
}

function operate(body: Body, node: Operation, args: Code[]): Code {
  const [a, b, c] = args;
  const { dtype } = node;
  const lanes = lanesOf(dtype);
  const argType = node.args[0].dtype;
  switch (node.op) {
    case 'cast':
      return cast(body, argType, dtype, a);
    case 'select':
      return select(lanes === F64 ? op('i64x2.extend_low_i32x4_s', a) : a, b, c);
    case 'lt':
    case 'le':
      // True is -1 as a mask, which reverses the order.
      return argType === 'bool' ? compare(body, node.op, argType, b, a) : compare(body, node.op, argType, a, b);
    case 'eq':
    case 'ne':
      return compare(body, node.op, argType, a, b);
    case 'not':
      return wrap(dtype, op('v128.not', a));
    case 'and':
      return bitAnd(a, b);
    case 'or':
      return bitOr(a, b);
    case 'min':
    case 'max':
      return dtype === 'bool' ? (node.op === 'min' ? bitAnd : bitOr)(a, b) : extremum(node, a, b);
    case 'round':
      return lanes.op('nearest', a);
    case 'neg':
    case 'abs':
    case 'floor':
    case 'ceil':
    case 'trunc':
    case 'sqrt':
    case 'add':
    case 'sub':
    case 'mul':
    case 'div':
      return wrap(dtype, lanes.op(node.op, ...args));
    case 'exp':
    case 'expm1':
    case 'log':
    case 'log1p':
    case 'tanh':
    case 'erf':
    case 'sin':
    case 'cos':
    case 'pow':
      return applyFunction(body, node.op, lanes, args);
  }
}

/** An elementary function of locals. float64 goes lane by lane through JavaScript's `Math`. */
function applyFunction(body: Body, name: string, lanes: Lanes, args: Code[]): Code {
  const [x, y] = args;
  if (lanes === F32) return FLOAT32_FUNCTIONS[name](body, x, y);
  const result = byMath(F64, name, args);
  return name === 'pow' ? select(isUnitPower(F64, x, y), F64.constant(1), result) : result;
}

/** Writes the statements that compute `roots`, and gives the locals that hold them. */
export function writeExpressions(body: Body, roots: readonly Expr[], inputAt: (index: number) => Code): Code[] {
  const compute = (node: Expr, args: Code[]): Code => {
    if (node.op === 'input') return inputAt(node.index);
    if (node.op !== 'const') return operate(body, node, args);
    if (node.dtype === 'bool') return I32.constant(node.value ? -1 : 0);
    return lanesOf(node.dtype).constant(node.dtype === 'uint8' ? node.value & 255 : node.value);
  };
  const locals = new Map<Expr, Code>();
  const localOf = (term: Expr) => locals.get(term)!;
  for (const term of termsOf(...roots))
    locals.set(term, body.vector(compute(term, 'args' in term ? term.args.map(localOf) : [])));
  return roots.map(localOf);
}
