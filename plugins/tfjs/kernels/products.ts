// Matrix products, and the bias and activation that TF.js fuses onto products and convolutions.
import type * as Core from '@tensorflow/tfjs-core';
import { StatusError, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { prelu } from './elementwise.js';
import { decline, fused, type Inputs, type Mappings } from './mapping.js';

export type TailAttrs = Pick<Core._FusedMatMulAttrs, 'activation' | 'leakyreluAlpha'>;

/** @param align Makes the bias or the slopes broadcast to `product`. */
export function withTail(
  product: Tensor,
  { bias, preluActivationWeights }: Inputs,
  { activation = 'linear', leakyreluAlpha }: TailAttrs,
  align = (operand: Tensor): Tensor => operand,
): Tensor {
  const x = bias ? ops.add(product, align(bias)) : product;
  if (activation === 'linear') return x;
  if (activation === 'prelu') return prelu(x, align(preluActivationWeights));
  if (activation === 'leakyrelu') return ops.leakyRelu(x, leakyreluAlpha);
  const activate = { relu: ops.relu, relu6: ops.relu6, elu: ops.elu, sigmoid: ops.sigmoid }[activation];
  return activate ? activate(x) : decline(`the activation is ${activation}`);
}

function matMul({ a, b }: Inputs, { transposeA, transposeB }: Core.BatchMatMulAttrs): Tensor {
  // TF.js takes no vectors.
  if (a.shape.length < 2 || b.shape.length < 2)
    throw new StatusError(
      'INVALID_ARGUMENT',
      `the operands have ranks ${a.shape.length} and ${b.shape.length}. Give matrices, or use tf.dot.`,
    );
  return ops.matMul(a, b, { transposeA: Boolean(transposeA), transposeB: Boolean(transposeB) });
}

export const PRODUCTS: Mappings = {
  BatchMatMul: matMul,
  _FusedMatMul: fused((inputs, attrs: Core._FusedMatMulAttrs) => withTail(matMul(inputs, attrs), inputs, attrs), 0),
  Einsum(inputs, { equation }: Core.EinsumAttrs, { tf }) {
    const terms = Object.values(inputs);
    // It throws on the equations that TF.js does not take.
    tf.backend_util.decodeEinsumEquation(equation, terms.length);
    return ops.einsum(equation, ...terms);
  },
};
