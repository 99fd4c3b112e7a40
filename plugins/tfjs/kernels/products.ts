// Matrix products, and the bias and activation that TF.js fuses onto products and convolutions.
import type * as Core from '@tensorflow/tfjs-core';
import { sizeOf, type Tensor } from '../../../sdk/index.js';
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
  return ops.matMul(a, b, { transposeA: Boolean(transposeA), transposeB: Boolean(transposeB) });
}

/** A tensor with a label for each axis. */
interface Term {
  readonly tensor: Tensor;
  readonly labels: readonly number[];
}

/** Sums over the axes that are in no group, and makes one axis of each group. */
function grouped({ tensor, labels }: Term, groups: readonly (readonly number[])[]): Tensor {
  const order = groups.flat();
  const kept = labels.filter((label) => order.includes(label));
  const summed = labels.flatMap((label, axis) => (order.includes(label) ? [] : [axis]));
  const reduced = summed.length > 0 ? ops.sum(tensor, summed) : tensor;
  const perm = order.map((label) => kept.indexOf(label));
  const sorted = perm.every((axis, i) => axis === i) ? reduced : ops.transpose(reduced, perm);
  const lengthOf = (label: number): number => tensor.shape[labels.indexOf(label)];
  return ops.reshape(
    sorted,
    groups.map((group) => sizeOf(group.map(lengthOf))),
  );
}

/** One batch of matrix products, over the labels that the terms share and nothing later needs. */
function contract(a: Term, b: Term, needed: readonly number[], lengths: ReadonlyMap<number, number>): Term {
  const shared = a.labels.filter((label) => b.labels.includes(label));
  const batch = shared.filter((label) => needed.includes(label));
  const depth = shared.filter((label) => !needed.includes(label));
  const own = ({ labels }: Term): number[] =>
    labels.filter((label) => !shared.includes(label) && needed.includes(label));
  const labels = [...batch, ...own(a), ...own(b)];
  const product = ops.matMul(grouped(a, [batch, own(a), depth]), grouped(b, [batch, depth, own(b)]));
  return {
    tensor: ops.reshape(
      product,
      labels.map((label) => lengths.get(label)!),
    ),
    labels,
  };
}

export const PRODUCTS: Mappings = {
  BatchMatMul: matMul,
  _FusedMatMul: fused((inputs, attrs: Core._FusedMatMulAttrs) => withTail(matMul(inputs, attrs), inputs, attrs), 0),
  Einsum(inputs, { equation }: Core.EinsumAttrs, { tf: { backend_util: util } }) {
    const tensors = Object.values(inputs);
    const { allDims, summedDims, idDims } = util.decodeEinsumEquation(equation, tensors.length);
    util.checkEinsumDimSizes(allDims.length, idDims, tensors as never);
    const output = [...allDims.keys()].filter((label) => !summedDims.includes(label));
    const terms = tensors.map((tensor, k): Term => ({ tensor, labels: idDims[k] }));
    const lengths = new Map(terms.flatMap(({ tensor, labels }) => labels.map((label, i) => [label, tensor.shape[i]])));
    const result = terms.reduce((a, b, k) => contract(a, b, [...output, ...idDims.slice(k + 1).flat()], lengths));
    return grouped(
      result,
      output.map((label) => [label]),
    );
  },
};
