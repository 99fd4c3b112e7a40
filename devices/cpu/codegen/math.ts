// Elementary functions on four float32 lanes. Arguments are locals, and no lane's result depends on another lane.
// Coefficients are minimax fits, lowest power first, with the error of the fit alone beside them.
import { bitAnd, bitOr, bitXor, clearWhere, F32, F64, I32, select, shuffle, type Lanes, type Term } from './lanes.js';
import { callMath, op, times, type Body, type Code } from './wat.js';

/** (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2: 1.4e-8 of e^r - 1. */
const EXP = [0.49999997, 0.16666545, 0.0416674614, 0.00836640503, 0.00138683082];
/** (2^f - 1) / f for |f| <= 1 / 2: 9.3e-8 of 2^f. */
const EXP2 = [0.693147004, 0.240222454, 0.055507075, 0.00967136119, 0.00132710615];
/** (2 atanh(s) - 2s) / s^3 in s^2, for |s| <= 3 - sqrt(8): 8e-10. */
const LOG = [0.666667759, 0.399775833, 0.298708081];
/** 2 atanh(s) / (s ln(2)) in s^2, in float64: 4e-12. */
const LOG2 = [2.88539008179015, 0.961796673276599, 0.577083596000735, 0.41167212113502, 0.340740232300285];
/** erf(x) / x - 1 in x^2, for |x| <= 1: 1.4e-9. */
const ERF = [0.128379166, -0.37612626, 0.112835787, -0.0268533472, 0.00518716266, -0.000799786474, 7.80697446e-5];
/** log(erfc(1 + t)) for 0 <= t <= 3: 8e-9 of erf. */
const LOG_ERFC = [-1.84960556, -2.63896322, -0.843162835, -0.0413178578, 0.00958163664, -0.00160594995, 0.000131914203];
/** (sin(r) / r - 1) / r^2 in r^2, for |r| <= pi / 2: 6e-9. */
const SIN = [-0.166666597, 0.00833306927, -0.000198097798, 2.60610955e-6];

// Constants in two parts, the first short enough that its multiples are exact.
const LN2 = [0.693359375, -0.00021219444005471377];
const PI = [3.1415926534682512, 1.2154201013012384e-10];
/** Up to here, two parts of pi reduce an angle accurately. */
const LARGEST_ANGLE = 2 ** 19;

// Adding one of these rounds to a whole number, and leaves that number in the low bits.
const ROUNDER = 1.5 * 2 ** 23;
const ROUNDER_64 = 1.5 * 2 ** 52;
const MANTISSA_BITS = 23;
const EXPONENT_BIAS = 127;
const SQRT_HALF_BITS = 0x3f3504f3;

const signOf = (x: Code) => bitAnd(x, F32.constant(-0));
// These keep a NaN in `x`, and are one instruction where `min` and `max` are eight.
const atLeast = (x: Code, bound: number) => F32.op('pmax', x, bound);
const atMost = (x: Code, bound: number) => F32.op('pmin', x, bound);

function polynomial(lanes: Lanes, x: Code, coefficients: readonly number[]): Code {
  return coefficients.map((value) => lanes.constant(value)).reduceRight((sum, term) => lanes.mulAdd(sum, x, term));
}

/** Applies `write` to the low and high halves of float32 vectors as float64, and joins what it returns. */
function inFloat64(body: Body, args: Code[], write: (...halves: Code[]) => Code[]): Code[] {
  const widen = (x: Code) => body.vector(F64.op('promote_low_f32x4', x));
  const halves = [args, args.map((x) => shuffle(8, [1, 1], x))].map((half) => write(...half.map(widen)));
  const narrow = (x: Code) => F32.op('demote_f64x2_zero', x);
  return halves[0].map((low, index) => body.vector(shuffle(8, [0, 2], narrow(low), narrow(halves[1][index]))));
}

/** Calls JavaScript's function of this name on each lane. */
export function byMath(lanes: Lanes, name: string, args: Code[]): Code {
  return times(lanes.count, (lane) => {
    const scalars = args.map((x) => lanes.op(`extract_lane ${lane}`, x));
    if (lanes === F64) return callMath(name, ...scalars);
    return op('f32.demote_f64', callMath(name, ...scalars.map((x) => op('f64.promote_f32', x))));
  }).reduce((vector, scalar, lane) => lanes.op(`replace_lane ${lane}`, vector, scalar), args[0]);
}

/** x = n ln(2) + r. The low bits of `exponent` hold n + `bias`. */
function reduceByLn2(body: Body, x: Code, bias: number): { exponent: Code; r: Code } {
  const exponent = body.vector(F32.mulAdd(x, Math.LOG2E, ROUNDER + bias));
  const n = body.vector(F32.sub(exponent, ROUNDER + bias));
  return { exponent, r: body.vector(F32.mulAdd(n, -LN2[1], F32.mulAdd(n, -LN2[0], x))) };
}

const powerOfTwo = (biased: Code) => op('i32x4.shl', biased, MANTISSA_BITS);

/** Terms are taken in pairs, because the length of the chain is what limits the speed. */
function pairedPolynomial(x: Code, square: Code, [c0, c1, ...higher]: readonly number[]): Code {
  if (c1 === undefined) return F32.constant(c0);
  const pair = F32.mulAdd(x, c1, c0);
  return higher.length > 0 ? F32.mulAdd(square, pairedPolynomial(x, square, higher), pair) : pair;
}

function reducedExpm1(body: Body, r: Code): Code {
  const square = body.vector(F32.mul(r, r));
  return F32.mulAdd(square, pairedPolynomial(r, square, EXP), r);
}

/** e^r 2^n, scaled in two halves so that it overflows and underflows as it should. `exponent` holds n + 2 * 127. */
function scaledExp(body: Body, r: Code, exponent: Code): Code {
  const half = body.vector(op('i32x4.shr_u', exponent, 1));
  const scaled = F32.mul(F32.add(reducedExpm1(body, r), 1), powerOfTwo(half));
  return F32.mul(scaled, powerOfTwo(I32.sub(exponent, half)));
}

function exp(body: Body, x: Code): Code {
  const { exponent, r } = reduceByLn2(body, body.vector(atMost(atLeast(x, -104), 89)), 2 * EXPONENT_BIAS);
  return scaledExp(body, r, exponent);
}

/**
 * The first half of a quick e^x, for x <= 0 or NaN. Its relative error grows with |x|, as that of x itself does, and
 * results too small to be normal are zero.
 */
export function startQuickExp(body: Body, x: Code): [scale: Code, fraction: Code] {
  // At the bound, the power of two comes out as zero.
  const power = body.vector(atLeast(F32.mul(x, Math.LOG2E), -EXPONENT_BIAS));
  const exponent = body.vector(F32.add(power, ROUNDER + EXPONENT_BIAS));
  return [body.vector(powerOfTwo(exponent)), body.vector(F32.sub(power, F32.sub(exponent, ROUNDER + EXPONENT_BIAS)))];
}

export function finishQuickExp(body: Body, [scale, fraction]: readonly Code[]): Code {
  return F32.mul(pairedPolynomial(fraction, body.vector(F32.mul(fraction, fraction)), [1, ...EXP2]), scale);
}

/** (e^x - 1) 2^`shift`, for an x whose result is in range. */
function shiftedExpm1(body: Body, x: Code, shift: number): Code {
  const { exponent, r } = reduceByLn2(body, x, EXPONENT_BIAS + shift);
  const scale = body.vector(powerOfTwo(exponent));
  return body.vector(F32.mulAdd(scale, reducedExpm1(body, r), F32.sub(scale, 2 ** shift)));
}

function expm1(body: Body, x: Code): Code {
  const half = shiftedExpm1(body, body.vector(atMost(atLeast(x, -20), 89)), -1);
  return bitOr(F32.add(half, half), signOf(x));
}

function tanh(body: Body, x: Code): Code {
  const grown = shiftedExpm1(body, body.vector(atMost(F32.op('abs', F32.add(x, x)), 20)), 0);
  return bitOr(F32.op('div', grown, F32.add(grown, 2)), signOf(x));
}

function erf(body: Body, x: Code): Code {
  const size = body.vector(atMost(F32.op('abs', x), 4));
  const evaluate = (t: Code, terms: readonly number[]) => pairedPolynomial(t, body.vector(F32.mul(t, t)), terms);
  const near = F32.mulAdd(size, evaluate(body.vector(F32.mul(size, size)), ERF), size);
  const far = F32.sub(1, finishQuickExp(body, startQuickExp(body, evaluate(body.vector(F32.sub(size, 1)), LOG_ERFC))));
  return bitOr(select(F32.op('lt', size, 1), near, far), signOf(x));
}

/** x = (1 + f) 2^e with 1 + f between sqrt(1/2) and sqrt(2), for a positive finite x. */
function splitExponent(body: Body, x: Code): { e: Code; f: Code } {
  const subnormal = body.vector(F32.op('lt', x, 2 ** -126));
  const bits = body.vector(I32.sub(select(subnormal, F32.mul(x, 2 ** MANTISSA_BITS), x), SQRT_HALF_BITS));
  const e = I32.sub(op('i32x4.shr_s', bits, MANTISSA_BITS), bitAnd(subnormal, I32.constant(MANTISSA_BITS)));
  const mantissa = I32.add(bitAnd(bits, I32.constant(2 ** MANTISSA_BITS - 1)), SQRT_HALF_BITS);
  return { e: body.vector(F32.op('convert_i32x4_s', e)), f: body.vector(F32.sub(mantissa, 1)) };
}

/** `value` where x is positive and finite, and elsewhere the logarithm of x. */
function withLogLimits(x: Code, value: Code): Code {
  const limit = select(F32.op('eq', x, 0), F32.constant(-Infinity), bitOr(x, F32.op('lt', x, 0)));
  return select(bitAnd(F32.op('gt', x, 0), F32.op('lt', x, Infinity)), value, limit);
}

/** log(x), plus a `correction` that is small beside it. */
function log(body: Body, x: Code, correction?: Code): Code {
  const { e, f } = splitExponent(body, x);
  const s = body.vector(F32.op('div', f, F32.add(f, 2)));
  const square = body.vector(F32.mul(s, s));
  const small = correction ? F32.mulAdd(e, LN2[1], correction) : F32.mul(e, LN2[1]);
  // log(1 + f) = 2 atanh(s), and 2s = f - s f.
  const rest = F32.mulAdd(s, F32.sub(F32.mul(square, polynomial(F32, square, LOG)), f), small);
  return withLogLimits(x, F32.mulAdd(e, LN2[0], F32.add(f, rest)));
}

function log1p(body: Body, x: Code): Code {
  const sum = body.vector(F32.add(x, 1));
  const lost = F32.sub(x, F32.sub(sum, 1));
  return bitOr(log(body, sum, F32.op('div', lost, sum)), signOf(x));
}

/** sin(x + `phase` pi) = (-1)^n sin(r), where x = (n - `phase`) pi + r. */
function sine(body: Body, x: Code, name: string, phase: number): Code {
  const [r, n] = inFloat64(body, [x], (angle) => {
    const whole = body.vector(F64.sub(F64.add(F64.mulAdd(angle, 1 / Math.PI, phase), ROUNDER_64), ROUNDER_64));
    const turns = body.vector(F64.sub(whole, phase));
    return [F64.mulAdd(turns, -PI[1], F64.mulAdd(turns, -PI[0], angle)), whole];
  });
  const square = body.vector(F32.mul(r, r));
  const reduced = F32.mul(r, F32.mulAdd(square, polynomial(F32, square, SIN), 1));
  const bounded = atMost(atLeast(reduced, -1), 1);
  const result = body.vector(bitXor(bounded, op('i32x4.shl', F32.add(n, ROUNDER), 31)));
  const huge = body.vector(F32.op('gt', F32.op('abs', x), LARGEST_ANGLE));
  body.if(op('v128.any_true', huge), () => body.set(result, select(huge, byMath(F32, name, [x]), result)));
  return result;
}

/** Where C's `pow` gives 1 and the arithmetic gives NaN. */
export function isUnitPower(lanes: Lanes, x: Code, y: Code): Code {
  const equals = (a: Code, b: Term) => lanes.op('eq', a, b);
  const endless = bitAnd(equals(x, -1), equals(lanes.op('abs', y), Infinity));
  return bitOr(bitOr(equals(x, 1), equals(y, 0)), endless);
}

/** 2^(y log2 |x|). The product is formed in float64, since its rounding error is the result's relative error. */
function pow(body: Body, x: Code, y: Code): Code {
  const size = body.vector(F32.op('abs', x));
  const { e, f } = splitExponent(body, size);
  const [n, r] = inFloat64(body, [body.vector(withLogLimits(size, e)), f, y], (exponent, fraction, power) => {
    const s = body.vector(F64.op('div', fraction, F64.add(fraction, 2)));
    const log2 = F64.mulAdd(s, polynomial(F64, body.vector(F64.mul(s, s)), LOG2), exponent);
    const product = body.vector(F64.op('pmin', F64.op('pmax', F64.mul(power, log2), -152), 129));
    const whole = body.vector(F64.op('nearest', product));
    return [whole, F64.mul(F64.sub(product, whole), Math.LN2)];
  });
  const magnitude = scaledExp(body, r, body.vector(F32.add(n, ROUNDER + 2 * EXPONENT_BIAS)));

  const isFraction = (value: Code) => body.vector(F32.op('ne', F32.op('trunc', value), value));
  const fractional = isFraction(y);
  const odd = clearWhere(fractional, isFraction(body.vector(F32.mul(y, 0.5))));
  const undefinedRoot = bitAnd(fractional, bitAnd(F32.op('lt', x, 0), F32.op('gt', x, -Infinity)));
  const signed = bitOr(bitOr(magnitude, bitAnd(odd, signOf(x))), undefinedRoot);
  return select(isUnitPower(F32, x, y), F32.constant(1), signed);
}

export const FLOAT32_FUNCTIONS: Readonly<Record<string, (body: Body, ...args: Code[]) => Code>> = {
  exp,
  expm1,
  log: (body, x) => log(body, x),
  log1p,
  tanh,
  erf,
  sin: (body, x) => sine(body, x, 'sin', 0),
  cos: (body, x) => sine(body, x, 'cos', 0.5),
  pow,
};
