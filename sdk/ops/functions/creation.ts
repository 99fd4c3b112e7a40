// Ops that make tensors. Those that need no tensor operand take the context first.
import type { DType } from '../../base/dtype.js';
import type { HostTensor } from '../../base/shape.js';
import type { Context } from '../../contract/context.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { call, callComposite, callIn, known, seedOf, STANDARD_PREFIX } from './call.js';

/** Zeros with the shape and dtype of `x`. */
export const zerosLike = (x: Operand): Tensor => call('ZerosLike', [x]);
/** Ones with the shape and dtype of `x`. */
export const onesLike = (x: Operand): Tensor => call('OnesLike', [x]);

/** A tensor of `shape` with the scalar `value` everywhere. */
export function fill(ctx: Context, shape: Operand, value: Operand, dtype?: DType): Tensor {
  return callIn(ctx, 'Fill', [shape, value], { T: dtype });
}

/** A tensor of zeros, false or empty strings. */
export function zeros(ctx: Context, shape: Operand, dtype: DType = 'float32'): Tensor {
  return fill(ctx, shape, dtype === 'bool' ? false : dtype === 'string' ? '' : 0, dtype);
}

/** A tensor of ones, or of true. */
export function ones(ctx: Context, shape: Operand, dtype: DType = 'float32'): Tensor {
  return fill(ctx, shape, dtype === 'bool' ? true : 1, dtype);
}

/** `start`, `start + step` and so on, short of `limit`. Whole numbers give int32, and other numbers float32. */
export function range(ctx: Context, start: Operand, limit: Operand, step: Operand = 1, dtype?: DType): Tensor {
  if (dtype === 'float16' || dtype === 'bfloat16') {
    using wide = range(ctx, start, limit, step, 'float32');
    return call('Cast', [wide], { DstT: dtype });
  }
  const operands = [start, limit, step];
  const fractional = operands.every((x) => typeof x === 'number') && !operands.every(Number.isInteger);
  return callIn(ctx, 'Range', operands, { Tidx: dtype ?? (fractional ? 'float32' : undefined) });
}

/** A tensor from `{ dtype, shape, data }`, made by an op, so that graphs and logs hold it. */
export function constant(ctx: Context, value: HostTensor): Tensor {
  return callIn(ctx, 'Const', [], { value, dtype: value?.dtype });
}

export interface RandomOptions {
  /** Two integers, or one number `n` for `[n, 0]`. The same seed gives the same values on every device. */
  readonly seed: Operand;
  readonly dtype?: 'float32' | 'float64' | 'float16' | 'bfloat16';
}

function random(ctx: Context, op: string, shape: Operand, options: RandomOptions): Tensor {
  const { seed, dtype } = known(op, options, 'seed', 'dtype');
  return callIn(ctx, op, [shape, seedOf(op, seed)], { dtype });
}

/** Values drawn evenly from `[0, 1)`: TensorFlow's stream for this seed. */
export function randomUniform(ctx: Context, shape: Operand, options: RandomOptions): Tensor {
  return random(ctx, 'StatelessRandomUniform', shape, options);
}

/** Values drawn from the standard normal distribution: TensorFlow's stream for this seed. */
export function randomNormal(ctx: Context, shape: Operand, options: RandomOptions): Tensor {
  return random(ctx, 'StatelessRandomNormal', shape, options);
}

export interface RandomIntOptions extends Pick<RandomOptions, 'seed'> {
  /** int32 by default. */
  readonly dtype?: 'int32' | 'int64';
}

/** Integers drawn evenly from `min` up to but not including `max`: TensorFlow's stream for this seed. */
export function randomUniformInt(
  ctx: Context,
  shape: Operand,
  min: Operand,
  max: Operand,
  options: RandomIntOptions,
): Tensor {
  const { seed, dtype } = known('randomUniformInt', options, 'seed', 'dtype');
  return callIn(
    ctx,
    `${STANDARD_PREFIX}StatelessRandomUniformInt`,
    [shape, seedOf('StatelessRandomUniformInt', seed), min, max],
    { dtype },
  );
}

/**
 * `count` int32 class indices for each row of `[..., classes]` logits, drawn with the probabilities of their softmax.
 * `seed` is as for `randomUniform`.
 */
export const categorical = (logits: Operand, count: Operand, seed: Operand): Tensor =>
  callComposite('Categorical', [logits, count, seedOf('Categorical', seed)]);

/** Does nothing. Graphs use it to gather control dependencies. */
export function noOp(ctx: Context): void {
  callIn(ctx, 'NoOp', []);
}
