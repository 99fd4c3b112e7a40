// Functions of single numbers that JavaScript lacks, or defines otherwise than TensorFlow.
import { invalid } from '../../../base/status.js';

/** An integer that is about to divide another. */
export function divisor<N extends number | bigint>(y: N): N {
  if (Number(y) === 0) throw invalid('integer division by zero. Check the divisor, or cast both sides to a float.');
  return y;
}

/** Turns the remainder of a truncating division into that of a flooring one. */
export function flooredRemainder(x: number, y: number): number {
  const remainder = x % y;
  return Number(remainder) !== 0 && remainder < 0 !== y < 0 ? remainder + y : remainder;
}

/** C's pow, which is 1 in three cases where JavaScript's is NaN. */
export function floatPower(x: number, y: number): number {
  return x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y;
}

/** Wraps at 64 bits. */
export function integerPower(base: bigint, exponent: bigint): bigint {
  if (exponent < 0n) throw invalid(`an integer cannot be raised to the power ${exponent}. Cast both sides to a float.`);
  let power = 1n;
  for (; exponent > 0n; exponent >>= 1n, base = BigInt.asIntN(64, base * base)) {
    if (exponent & 1n) power = BigInt.asIntN(64, power * base);
  }
  return power;
}

export function roundHalfToEven(x: number): number {
  return Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** By the series in exp(-x^2), whose terms have one sign and so never cancel. From 6 on, erf rounds to 1. */
export function erf(x: number): number {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let sum = x;
  for (let term = x, odd = 3; Math.abs(term) > 1e-17 * Math.abs(sum); odd += 2) {
    term *= (2 * x * x) / odd;
    sum += term;
  }
  return Math.max(-1, Math.min(1, (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum));
}

/** For elements of any ordered dtype. NaN wins. */
export const larger = (x: number, y: number): number => (x < y || y !== y ? y : x);
export const smaller = (x: number, y: number): number => (y < x || y !== y ? y : x);
