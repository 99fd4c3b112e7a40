// Elementwise ops. Most are written from their records' scalar expressions, a plugin's included.
import { foldExpr, inputsOf } from '../../../kit/index.js';
import { broadcastShapes, expr, isFloat, sameShape, type Expr, type Shape } from '../../../sdk/index.js';
import type { Rule, Rules } from './rule.js';
import { Declined, isKnownTo, type Shaped, type Value, type Writer } from './writer.js';

const SAME_IN_ONNX: Partial<Record<Expr['op'], string>> = {
  ...{ neg: 'Neg', abs: 'Abs', not: 'Not', floor: 'Floor', ceil: 'Ceil', round: 'Round', sqrt: 'Sqrt' },
  ...{ exp: 'Exp', log: 'Log', tanh: 'Tanh', erf: 'Erf', sin: 'Sin', cos: 'Cos' },
  ...{ add: 'Add', sub: 'Sub', mul: 'Mul', div: 'Div', pow: 'Pow', min: 'Min', max: 'Max', and: 'And', or: 'Or' },
};

const { eq, lt, add, sub, mul, div } = expr;

/** The terms that ONNX lacks. Near zero, a ratio makes up for what was rounded away next to 1. */
const SPELLED_OUT: Partial<Record<Expr['op'], (x: Expr) => Expr>> = {
  trunc: (x) => expr.select(lt(0, x), expr.floor(x), expr.ceil(x)),
  log1p(x) {
    const sum = add(x, 1);
    return expr.select(expr.and(expr.ne(sum, 1), lt(x, Infinity)), mul(expr.log(sum), div(x, sub(sum, 1))), x);
  },
  expm1(x) {
    const power = expr.exp(x);
    const near = expr.select(expr.ne(power, 1), mul(sub(power, 1), div(x, expr.log(power))), x);
    return expr.select(expr.le(1, expr.abs(x)), sub(power, 1), near);
  },
};

function writeExpr(w: Writer, root: Expr, inputs: readonly Value[]): Value {
  return foldExpr<Value>(root, (term, args) => {
    if (term.op === 'input') return inputs[term.index];
    if (term.op === 'const') return w.scalar(term.value, term.dtype);
    const [{ op, dtype }, [x, y, z]] = [term, args];
    if (op === 'cast') return w.cast(x, dtype);
    if (op === 'select') return w.where(x, y, z);
    if (op === 'lt' || op === 'le') return w.compare(op === 'lt' ? 'Less' : 'LessOrEqual', x, y);
    if (op === 'eq') return w.compare('Equal', x, y);
    if (op === 'ne') return w.add('Not', [w.compare('Equal', x, y)]);
    // On int64, ONNX Runtime's Min and Max have compared the low halves as signed.
    if (dtype === 'int64' && op === 'min') return w.where(w.compare('Less', x, y), x, y);
    if (dtype === 'int64' && op === 'max') return w.where(w.compare('Less', x, y), y, x);
    const spelled = SPELLED_OUT[op]?.(expr.input(0, dtype));
    return spelled ? writeExpr(w, spelled, args) : w.widened(args, (wide) => w.add(SAME_IN_ONNX[op]!, wide));
  });
}

export function writeScalar(w: Writer, root: Expr, inputs: readonly Shaped[], shape: Shape): Value {
  const result = writeExpr(w, root, inputs);
  const reached = inputsOf(root).reduce<Shape>((all, { index }) => broadcastShapes(all, inputs[index].shape), []);
  return sameShape(reached, shape) ? result : w.expand(result, shape);
}

const sameOp =
  (op: string): Rule =>
  (w, inputs) =>
    w.add(op, inputs);

/**
 * The engine has these whole for float32, and joins some to the convolution or product before them. Its Sigmoid is
 * left out: that gives 0 from about -18 down, so a loss that takes its logarithm would be infinite.
 */
export const FLOAT32_RULES: Rules = {
  ...Object.fromEntries(
    'Relu HardSwish Softplus Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh'.split(' ').map((op) => [op, sameOp(op)]),
  ),
  Relu6: (w, [x]) => w.add('Clip', [x, w.scalar(0, x.dtype), w.scalar(6, x.dtype)]),
  // Where the bounds cross, Clip gives the upper one. MaxPool relies on a Clip never giving -Infinity.
  ClipByValue(w, [x, low, high]) {
    const [least, most] = [low, high].map(({ shape, data }) => (data && shape.length === 0 ? Number(data[0]) : NaN));
    if (Number.isFinite(least) && least <= most) return w.add('Clip', [x, low, high]);
    return w.add('Max', [w.add('Min', [x, high]), low]);
  },
  LeakyRelu: (w, [x], { attrs }) => w.add('LeakyRelu', [x], { alpha: attrs.alpha as number }),
  Silu: (w, [x]) => w.add('Mul', [x, w.add('Sigmoid', [x])]),
  Gelu: (w, [x], { attrs }) => w.add('Gelu', [x], { approximate: attrs.approximate ? 'tanh' : 'none' }),
};

/** Truncates. The least integer over -1 would trap in the processor, so it is negated instead, which wraps. */
function divide(w: Writer, x: Value, given: Shaped): Value {
  if (isKnownTo(given, (y) => y !== 0 && y !== -1)) return w.add('Div', [x, given]);
  const fault = 'integer division by zero. Check the divisor, or cast both sides to a float.';
  const y = w.checked(given, w.compare('Equal', given, 0), fault);
  const negates = w.compare('Equal', y, -1);
  return w.where(negates, w.add('Neg', [x]), w.add('Div', [x, w.where(negates, 1, y)]));
}

/** Where a truncating division by `y` that left `rest` is one above the flooring one. */
function overshoots(w: Writer, rest: Value, y: Value): Value {
  const [a, b] = [0, 1].map((index) => expr.input(index, y.dtype));
  return writeExpr(w, expr.and(expr.ne(a, 0), expr.not(eq(lt(a, 0), lt(b, 0)))), [rest, y]);
}

const restOf = (w: Writer, x: Value, y: Value, quotient: Value): Value =>
  w.add('Sub', [x, w.add('Mul', [quotient, y])]);

/** For the dtypes that an op has no scalar expression for. */
export const ARITHMETIC_RULES: Rules = {
  BitwiseAnd: sameOp('BitwiseAnd'),
  BitwiseOr: sameOp('BitwiseOr'),
  BitwiseXor: sameOp('BitwiseXor'),
  RealDiv: (w, [x, y]) => divide(w, x, y),
  FloorDiv(w, [x, y]) {
    const quotient = divide(w, x, y);
    return w.add('Sub', [quotient, w.cast(overshoots(w, restOf(w, x, y, quotient), y), x.dtype)]);
  },
  FloorMod(w, [x, y]) {
    const rest = isFloat(x.dtype) ? w.add('Mod', [x, y], { fmod: 1 }) : restOf(w, x, y, divide(w, x, y));
    return w.where(w.add('Not', [overshoots(w, rest, y)]), rest, w.add('Add', [rest, y]));
  },
  // The engine goes through float32, which rounds twice unless all that float16 holds is exact there.
  Cast(w, [x], { outputs: [{ dtype }] }) {
    if (x.dtype !== 'int64' || dtype !== 'float16') throw new Declined();
    return w.cast(x, 'float32');
  },
};
