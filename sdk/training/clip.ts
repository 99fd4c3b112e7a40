// Gradient clipping.
import { isFloat } from '../base/dtype.js';
import { checkValue, option } from '../base/options.js';
import { invalid, show } from '../base/status.js';
import { isTensor, type Tensor } from '../contract/tensor.js';
import { mapLeaves } from '../graph/structure.js';
import { add, div, maximum, mul, sqrt, square, sum } from '../ops/index.js';
import { castTo } from './optimizer.js';
import type { Tree } from './tree.js';

/** The root of the sum of the squares of all elements: float32, or float64 if any gradient is. Nulls count for nothing. */
export function globalNorm(gradients: Tree<Tensor | null>): Tensor {
  const tensors: Tensor[] = [];
  mapLeaves(gradients, (leaf) => {
    if (isTensor(leaf) && isFloat(leaf.dtype)) tensors.push(leaf);
    else if (leaf !== null)
      throw invalid(
        `globalNorm: a gradient is ${show(leaf)}. Give float tensors or nulls, in arrays and plain objects.`,
      );
  });
  if (tensors.length === 0) throw invalid(`globalNorm: ${show(gradients)} holds no tensor. Give at least one.`);
  const dtype = tensors.some((tensor) => tensor.dtype === 'float64') ? 'float64' : 'float32';
  const squares = (): Tensor[] => tensors.map((tensor) => sum(square(castTo(tensor, dtype))));
  return tensors[0].context.tidy(() => sqrt(squares().reduce((total, each) => add(total, each))), {
    spareDevices: true,
  });
}

/** New gradients in the same structure, all scaled by one factor so that their global norm is at most `limit`. */
export function clipByGlobalNorm<Gradients extends Tree<Tensor | null>>(
  gradients: Gradients,
  limit: number,
): Gradients {
  checkValue(
    'clipByGlobalNorm',
    'the limit',
    limit,
    option.rule('a positive, finite number', (n) => Number.isFinite(n) && (n as number) > 0),
  );
  using norm = globalNorm(gradients);
  const clip = (): unknown => {
    const factor = div(limit, maximum(norm, limit));
    const scaled = (gradient: Tensor): Tensor => castTo(mul(castTo(gradient, factor.dtype), factor), gradient.dtype);
    return mapLeaves(gradients, (leaf) => leaf && scaled(leaf as Tensor));
  };
  return norm.context.tidy(clip, { spareDevices: true }) as Gradients;
}
