// Erfc, with a small relative error over its whole range.
import type { Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import type { Rewrite } from './rewrite.js';

/**
 * For a >= 0 and t = 3 / (3 + a), erfc(a) = exp(-a * a) * t * P(2t - 1). These interpolate P at Chebyshev points, to
 * 2e-8 and 8e-16.
 */
const ERFC_SINGLE = [
  2.34684184e-5, 7.02600374e-5, -0.000171437873, -0.000991010881, -0.000408896223, 0.00893382216, 0.0398434194,
  0.103490595, 0.196742744, 0.294464743, 0.358002302,
];
const ERFC_DOUBLE = [
  1.410965418710444e-9, -1.1800589059448242e-9, -1.3529981324591117e-8, 1.6639550520380793e-8, 7.321488451829213e-8,
  -1.3722452858870137e-7, -3.2899595979407735e-7, 9.225926033647226e-7, 1.5809024846152639e-6, -5.823870436897067e-6,
  -1.0131961854203563e-5, 3.5853931230290156e-5, 9.225911748086809e-5, -0.00018276991665351326, -0.001011353979653304,
  -0.0004041388735281984, 0.008942411540157038, 0.03984258709563093, 0.10348908730022251, 0.19674278570137047,
  0.2944648177232944, 0.3580023023627799,
];

/** The highest power comes first. */
function polynomial(x: Tensor, [highest, ...others]: readonly number[]): Tensor {
  return others.reduce<Tensor | number>((sum, term) => ops.add(ops.mul(x, sum), term), highest) as Tensor;
}

/** Unlike `abs`, this has a gradient at zero. */
const negateWhere = (condition: Tensor, x: Tensor): Tensor => ops.where(condition, ops.neg(x), x);

export const erfc: Rewrite = ([x]) => {
  const isNegative = ops.less(x, 0);
  const t = ops.div(3, ops.add(negateWhere(isNegative, x), 3));
  const factor = polynomial(ops.sub(ops.add(t, t), 1), x.dtype === 'float64' ? ERFC_DOUBLE : ERFC_SINGLE);
  const tail = ops.mul(ops.mul(t, factor), ops.exp(ops.neg(ops.square(x))));
  return ops.where(isNegative, ops.sub(2, tail), tail);
};
