// The ops of ONNX Runtime's own domain that its quantizer and its optimizer leave in models, where each is a few of ONNX's.
import { StatusError, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import { itemsOf, Call, type Result, type Rule, type Rules } from '../call.js';
import { count, Value } from '../value.js';
import { BLOCK_QUANTIZATION } from './block-quantization.js';
import { CONVOLUTION } from './convolution.js';
import { quantizedLstm } from './recurrent.js';
import { castTo, elementwise, plus, widened } from './shared.js';
import { ACTIVATIONS, ELEMENTWISE } from './elementwise.js';
import { normalizeRows } from './normalization.js';
import { averagePool } from './pooling.js';
import { PRODUCTS, scaledProduct } from './products.js';
import { dequantize, integerProduct, pick, QUANTIZATION, quantizeDynamically, requantize } from './quantization.js';
import { REDUCTIONS } from './reductions.js';
import { concat } from './slicing.js';
import { TRANSFORMERS } from './transformers.js';

const only = (rule: Rule, node: Call): Result => itemsOf(rule(node)!)[0];
const dequantized = (node: Call, first: number): Value => dequantize(pick(node, first, first + 1, first + 2));

/** `rule` between 8-bit tensors. Each operand comes with a scale and a zero point, and the result's follow. */
function quantized(rule: Rule, operands = 1): Rule {
  return (node) => {
    if (node.flag('channels_last'))
      throw new StatusError(
        'UNIMPLEMENTED',
        'channels_last = 1 is not supported. Use the model from before it was optimized.',
      );
    return requantize(node, only(rule, node.with(count(operands).map((i) => dequantized(node, 3 * i)))), 3 * operands);
  };
}

/** The inputs are two integer operands, their scales, their zero points and a bias. */
function productAsFloats(node: Call): Tensor {
  const scale = ops.mul(node.tensor(2), node.tensor(3));
  return plus(node, ops.mul(castTo(integerProduct(pick(node, 0, 1, 4, 5), 'float32'), scale.dtype), scale), 6);
}

function gemm(node: Call): Result {
  const sums = integerProduct(pick(node, 0, 3, 2, 5), 'float32', {
    transposeA: node.flag('transA'),
    transposeB: node.flag('transB'),
  });
  const biased = node.has(6) ? ops.add(sums, ops.cast(node.tensor(6), 'float32')) : sums;
  const y = ops.mul(biased, ops.mul(ops.mul(node.tensor(1), node.tensor(4)), node.attr('alpha', 1)));
  return node.has(7) ? requantize(node, y, 7) : y;
}

/** A norm of the sum of its first two inputs and an optional bias. That sum is its fourth output. */
function skipNorm(centres: boolean): Rule {
  return (node) => {
    if (node.wants(1) || node.wants(2))
      throw new StatusError('UNIMPLEMENTED', 'its outputs for training are not supported.');
    const sum = plus(node, plus(node, node.tensor(0), 1), centres ? 4 : 3);
    const operands = node.with([sum, node.inputs[2], centres ? node.inputs[3] : undefined]);
    return [normalizeRows(operands, sum.shape.length - 1, node.attr('epsilon', 1e-12), centres), null, null, sum];
  };
}

const FUSED_ACTIVATIONS: typeof ACTIVATIONS = {
  ...ACTIVATIONS,
  Clip: [ops.clipByValue, { min: -Infinity, max: Infinity }],
};

/** Applies the activation that the node names. @param parameter Reads one of that activation's attributes. */
function activated(node: Call, y: Result, parameter: (name: string, absent: number, i: number) => number): Result {
  if (!node.node.attributes.has('activation')) return y;
  const [compute, defaults = {}] = FUSED_ACTIVATIONS[node.choice('activation', ...Object.keys(FUSED_ACTIVATIONS))];
  const { x, wrap } = node.with([y]).asStored(0);
  return wrap(compute(x, ...Object.entries(defaults).map(([name, absent], i) => parameter(name, absent, i))));
}

const OPS: Rules = {
  ...TRANSFORMERS,
  ...BLOCK_QUANTIZATION,
  Gelu: ELEMENTWISE.Gelu,
  BiasGelu: (node) => ops.gelu(plus(node, node.tensor(0), 1)),
  FastGelu: (node) => ops.gelu(plus(node, node.tensor(0), 1), { approximate: true }),
  QuickGelu: widened(elementwise(([x], node) => ACTIVATIONS.Swish[0](x, node.attr('alpha', 1.702)))),
  SkipLayerNormalization: skipNorm(true),
  SkipSimplifiedLayerNormalization: skipNorm(false),
  FusedConv(node) {
    const y = only(CONVOLUTION.Conv, node);
    const sum = node.has(3) ? only(ELEMENTWISE.Add, node.with([y, node.inputs[3]])) : y;
    return activated(node, sum, (_, absent, i) => node.ints('activation_params')?.[i] ?? absent);
  },
  FusedGemm: (node) =>
    activated(node, only(PRODUCTS.Gemm, node), (name, absent) => node.attr(`activation_${name}`, absent)),
  FusedMatMul(node) {
    if (!node.flag('transBatchA') && !node.flag('transBatchB')) return scaledProduct(node);
    throw new StatusError(
      'UNIMPLEMENTED',
      'transBatchA and transBatchB are not supported. Use the model from before it was optimized.',
    );
  },
  QuantizeLinear: QUANTIZATION.QuantizeLinear,
  DequantizeLinear: QUANTIZATION.DequantizeLinear,
  QLinearAdd: quantized(ELEMENTWISE.Add, 2),
  QLinearMul: quantized(ELEMENTWISE.Mul, 2),
  QLinearSigmoid: quantized(ELEMENTWISE.Sigmoid),
  QLinearLeakyRelu: quantized(ELEMENTWISE.LeakyRelu),
  QLinearAveragePool: quantized(averagePool),
  QLinearGlobalAveragePool: quantized(REDUCTIONS.GlobalAveragePool),
  QLinearSoftmax: (node) =>
    quantized(REDUCTIONS.Softmax)(
      new Call(node.ctx, node.runner, { ...node.node, opset: node.attr('opset') }, node.inputs),
    ),
  QLinearConcat(node) {
    const parts = count((node.inputs.length - 2) / 3).map((i) => dequantized(node, 2 + 3 * i));
    return requantize(node, concat(node.with(parts), node.attr('axis')), 0);
  },
  QLinearWhere: (node) =>
    requantize(
      node,
      only(ELEMENTWISE.Where, node.with([node.inputs[0], dequantized(node, 1), dequantized(node, 4)])),
      7,
    ),
  QGemm: gemm,
  DynamicQuantizeLSTM: quantizedLstm,
  MatMulIntegerToFloat: productAsFloats,
  DynamicQuantizeMatMul(node) {
    const [[a, scale, zero], [, b, bScale, bZero, bias]] = [quantizeDynamically(node), node.inputs];
    return productAsFloats(node.with([a, b, scale, bScale, zero, bZero, bias]));
  },
};

export const MICROSOFT: Rules = Object.fromEntries(
  Object.entries(OPS).map(([name, rule]) => [`com.microsoft.${name}`, rule]),
);
