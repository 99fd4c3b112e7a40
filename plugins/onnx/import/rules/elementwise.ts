// Arithmetic, comparisons, casts and activations.
import { invalid, isFloat, DTYPES, type DType, type Tensor, type ValueType } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { itemsOf, type Call, type Result, type Rule, type Rules } from '../call.js';
import { reshapeTo } from '../value.js';
import { castTo, elementwise, widened } from './shared.js';

const unary = (compute: (x: Tensor) => Tensor): Rule => elementwise(([x]) => compute(x));
const binary = (compute: (a: Tensor, b: Tensor) => Tensor): Rule => elementwise(([a, b]) => compute(a, b));
const variadic = (compute: (a: Tensor, b: Tensor) => Tensor): Rule =>
  // Two JavaScript values alone would have no context.
  elementwise((operands) =>
    operands.toSorted((a, b) => +(typeof b === 'object') - +(typeof a === 'object')).reduce((a, b) => compute(a, b)),
  );
/** A function of the first input, in several steps. */
const formula = (compute: (x: Tensor, node: Call) => Tensor): Rule =>
  widened(elementwise(([x], node) => compute(x, node)));

const mapValues = <T>(table: Record<string, T>, rule: (each: T) => Rule): Rules =>
  Object.fromEntries(Object.entries(table).map(([name, each]) => [name, rule(each)]));

function cast(node: Call, dtype: DType): Result {
  if (node.value(0).dtype === dtype) return node.value(0);
  const { x, wrap } = node.asStored(0);
  return wrap(ops.cast(x, dtype));
}

const FLOAT32_MAX = 3.4028234663852886e38;

function clip(node: Call): Result {
  const { x, wrap } = node.asStored(0);
  const [low, high] = ['min', 'max'].map((name, i) => {
    if (node.opset < 11) return node.attr(name, i === 0 ? -FLOAT32_MAX : FLOAT32_MAX);
    return node.has(i + 1) ? (node.literal(i + 1) ?? reshapeTo(node.tensor(i + 1), [])) : undefined;
  });
  // Its bounds are constants of the kernel, which is quicker.
  if (low === 0 && high === 6) return wrap(ops.relu6(x));
  if (typeof low === 'number' && typeof high === 'number' && low <= high) return wrap(ops.clipByValue(x, low, high));
  const raised = low === undefined ? x : ops.maximum(x, low);
  return wrap(high === undefined ? raised : ops.minimum(raised, high));
}

/** The exponent may have another dtype than the base, which the result has. */
function pow(node: Call): ReturnType<Rule> {
  const [base, exponent] = [node.value(0), node.value(1)];
  if (exponent.scalar === 2 && exponent.rank <= base.rank) return unary(ops.square)(node.with([base]));
  const dtype = isFloat(exponent.dtype) && !isFloat(base.dtype) ? 'float64' : base.dtype;
  const alike = node.with([base, exponent].map((value) => cast(node.with([value]), dtype)));
  return cast(node.with(itemsOf(binary(ops.pow)(alike)!)), base.dtype);
}

/** The remainder has the sign of the dividend. */
function truncatedMod(node: Call): Tensor {
  const [a, b] = [node.tensor(0), node.tensor(1)];
  if (!isFloat(a.dtype)) return ops.sub(a, ops.mul(ops.div(a, b), b));
  const size = ops.mod(ops.abs(a), ops.abs(b));
  return ops.where(ops.less(a, 0), ops.neg(size), size);
}

const hardSigmoid = (x: Tensor, alpha: number, beta: number): Tensor =>
  ops.clipByValue(ops.add(ops.mul(x, alpha), beta), 0, 1);
const scaledElu = (x: Tensor, alpha: number, inner = x): Tensor =>
  ops.where(ops.greater(x, 0), x, ops.mul(ops.expm1(ops.minimum(inner, 0)), alpha));

/** With the names and defaults of their attributes. Recurrent layers use them too. */
export const ACTIVATIONS: Readonly<
  Record<string, readonly [(x: Tensor, ...parameters: number[]) => Tensor, Record<string, number>?]>
> = {
  Relu: [ops.relu],
  Sigmoid: [ops.sigmoid],
  Tanh: [ops.tanh],
  Softplus: [ops.softplus],
  LeakyRelu: [ops.leakyRelu, { alpha: 0.01 }],
  ThresholdedRelu: [(x: Tensor, alpha: number): Tensor => ops.where(ops.greater(x, alpha), x, 0), { alpha: 1 }],
  Softsign: [(x: Tensor): Tensor => ops.div(x, ops.add(ops.abs(x), 1))],
  HardSigmoid: [hardSigmoid, { alpha: 0.2, beta: 0.5 }],
  HardSwish: [ops.hardSwish],
  Elu: [(x: Tensor, alpha: number): Tensor => scaledElu(x, alpha), { alpha: 1 }],
  Celu: [(x: Tensor, alpha: number): Tensor => scaledElu(x, alpha, ops.div(x, alpha)), { alpha: 1 }],
  Selu: [
    (x: Tensor, alpha: number, gamma: number): Tensor => ops.mul(scaledElu(x, alpha), gamma),
    { alpha: 1.6732631921768188, gamma: 1.0507010221481323 },
  ],
  Mish: [(x: Tensor): Tensor => ops.mul(x, ops.tanh(ops.softplus(x)))],
  Swish: [
    (x: Tensor, alpha: number): Tensor => (alpha === 1 ? ops.silu(x) : ops.mul(x, ops.sigmoid(ops.mul(x, alpha)))),
    { alpha: 1 },
  ],
};

export const ELEMENTWISE: Rules = {
  ...mapValues(
    {
      ...{ Neg: ops.neg, Sqrt: ops.sqrt, Reciprocal: ops.reciprocal, Exp: ops.exp, Log: ops.log, Erf: ops.erf },
      ...{ Floor: ops.floor, Ceil: ops.ceil, Round: ops.round, IsNaN: ops.isNaN },
      ...{ Sin: ops.sin, Cos: ops.cos, Tan: ops.tan, Asin: ops.asin, Acos: ops.acos, Atan: ops.atan },
      ...{ Sinh: ops.sinh, Cosh: ops.cosh, Asinh: ops.asinh, Acosh: ops.acosh, Atanh: ops.atanh },
      ...{ Not: ops.logicalNot, BitwiseNot: ops.bitwiseNot },
      Abs: (x: Tensor) => (x.dtype === 'uint8' ? x : ops.abs(x)),
      Sign: (x: Tensor) => (x.dtype === 'uint8' ? ops.minimum(x, 1) : ops.sign(x)),
    },
    unary,
  ),
  ...mapValues(
    {
      ...{ Add: ops.add, Sub: ops.sub, Mul: ops.mul, Div: ops.div, Equal: ops.equal },
      ...{ Less: ops.less, LessOrEqual: ops.lessEqual, Greater: ops.greater, GreaterOrEqual: ops.greaterEqual },
      ...{ And: ops.logicalAnd, Or: ops.logicalOr, Xor: ops.notEqual },
      ...{ BitwiseAnd: ops.bitwiseAnd, BitwiseOr: ops.bitwiseOr, BitwiseXor: ops.bitwiseXor },
    },
    binary,
  ),
  ...mapValues(ACTIVATIONS, ([compute, defaults = {}]) =>
    formula((x, node) => compute(x, ...Object.entries(defaults).map(([name, absent]) => node.attr(name, absent)))),
  ),
  Max: variadic(ops.maximum),
  Min: variadic(ops.minimum),
  Sum: widened(variadic(ops.add)),
  Mean: widened((node) =>
    binary(ops.div)(
      node.with([
        ...itemsOf(variadic(ops.add)(node)!),
        node.ctx.tensor(node.inputs.length, { dtype: node.value(0).dtype as ValueType }),
      ]),
    ),
  ),
  Pow: pow,
  Clip: clip,
  Where: elementwise(([condition, a, b]) => ops.where(condition, a, b)),
  Mod: (node) => (node.flag('fmod') ? truncatedMod(node) : binary(ops.mod)(node)),
  Cast: (node) => cast(node, node.dtype('to')),
  CastLike: (node) => cast(node, node.value(1).dtype),
  BitCast(node) {
    const [x, dtype] = [node.tensor(0), node.dtype('to')];
    if (DTYPES[x.dtype as ValueType].bytes !== DTYPES[dtype].bytes)
      throw invalid(`${x.dtype} and ${dtype} differ in size.`);
    return castTo(
      ops.bitcast(x.dtype === 'bool' ? ops.cast(x, 'uint8') : x, dtype === 'bool' ? 'uint8' : dtype),
      dtype,
    );
  },
  BitShift(node) {
    const shift = node.choice('direction', 'LEFT', 'RIGHT') === 'LEFT' ? ops.leftShift : ops.rightShift;
    const [x, by] = [node.tensor(0), node.tensor(1)];
    return ops.where(ops.less(by, 8 * DTYPES[x.dtype as ValueType].bytes), shift(x, by), 0);
  },
  IsInf: elementwise(([x], node) => {
    const [positive, negative] = ['detect_positive', 'detect_negative'].map((name) => node.flag(name, true));
    return ops.logicalAnd(ops.isInf(x), ops.where(ops.greater(x, 0), node.ctx.tensor(positive), negative));
  }),
  Gelu: elementwise(([x], node) => ops.gelu(x, { approximate: node.choice('approximate', 'none', 'tanh') === 'tanh' })),
  PRelu: binary((x, slope) => ops.where(ops.less(x, 0), ops.mul(x, slope), x)),
  Shrink: formula((x, node) => {
    const [bias, limit, wide] = [
      node.attr('bias', 0),
      node.attr('lambd', 0.5),
      isFloat(x.dtype) ? x : ops.cast(x, 'float64'),
    ];
    const above = ops.where(ops.greater(wide, limit), ops.sub(wide, bias), 0);
    return castTo(ops.where(ops.less(wide, -limit), ops.add(wide, bias), above), x.dtype);
  }),
};
