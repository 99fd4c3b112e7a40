// Activation functions, and the fused ops of their gradients.
import { normalizeAxis } from '../../base/shape.js';
import type { Operand, Tensor } from '../../contract/tensor.js';
import { axesOf, call, callComposite, known, rankOf } from './call.js';

/** Runs an op that works along the last axis along `axis` instead. */
function along(op: string, x: Operand, axis: number): Tensor {
  const last = rankOf(x) - 1;
  const chosen = axis === -1 ? last : normalizeAxis(axis, last + 1, `${op}: axis`);
  if (chosen === last) return call(op, [x]);
  const swap = axesOf(x).with(chosen, last).with(last, chosen);
  using swapped = call('Transpose', [x, swap]);
  using result = call(op, [swapped]);
  return call('Transpose', [result, swap]);
}

/** `max(x, 0)`. */
export const relu = (x: Operand): Tensor => call('Relu', [x]);
/** `x` held between 0 and 6. */
export const relu6 = (x: Operand): Tensor => call('Relu6', [x]);
/** `x` where it is positive, else `alpha * x`. The default slope is 0.2. */
export const leakyRelu = (x: Operand, alpha?: number): Tensor => call('LeakyRelu', [x], { alpha });
/** `x` where it is positive, else `exp(x) - 1`. */
export const elu = (x: Operand): Tensor => call('Elu', [x]);
/** The scaled `elu` of self-normalizing networks. */
export const selu = (x: Operand): Tensor => callComposite('Selu', [x]);
/** `x` times the standard normal distribution function of `x`. `approximate` chooses the form with `tanh`. */
export const gelu = (x: Operand, options?: { approximate?: boolean }): Tensor =>
  callComposite('Gelu', [x], known('gelu', options, 'approximate'));
/** `x * sigmoid(x)`, also known as swish. */
export const silu = (x: Operand): Tensor => callComposite('Silu', [x]);
/** `x * relu6(x + 3) / 6`, which mobile networks use in place of `silu`. */
export const hardSwish = (x: Operand): Tensor => callComposite('HardSwish', [x]);
/** `log(1 + exp(x))`, without overflow. */
export const softplus = (x: Operand): Tensor => call('Softplus', [x]);
/** `1 / (1 + exp(-x))`. */
export const sigmoid = (x: Operand): Tensor => call('Sigmoid', [x]);
/** The hyperbolic tangent. */
export const tanh = (x: Operand): Tensor => call('Tanh', [x]);
/** Probabilities from logits, along `axis`; the last by default. */
export const softmax = (x: Operand, axis = -1): Tensor => along('Softmax', x, axis);
/** `log(softmax(x, axis))`, without underflow. */
export const logSoftmax = (x: Operand, axis = -1): Tensor => along('LogSoftmax', x, axis);

/** `dy` where `x` is positive, else 0. */
export const reluGrad = (dy: Operand, x: Operand): Tensor => call('ReluGrad', [dy, x]);
/** The gradient of `sigmoid`, from its result `y`. */
export const sigmoidGrad = (y: Operand, dy: Operand): Tensor => call('SigmoidGrad', [y, dy]);
/** The gradient of `tanh`, from its result `y`. */
export const tanhGrad = (y: Operand, dy: Operand): Tensor => call('TanhGrad', [y, dy]);
