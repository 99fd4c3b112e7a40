// Old names, elementwise ops and random numbers.
import { formatShape, invalid, isFloat, type DType, type Shape, type Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { fits } from '../../importer/index.js';
import { alias, widened, type Rewrite, type Rewrites } from './rewrite.js';

const same: Rewrite = ([x]) => x;
const truncate = (x: Tensor): Tensor => (isFloat(x.dtype) ? ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x)) : x);
const zeroWhereZero = (guard: Tensor, value: Tensor): Tensor => ops.where(ops.equal(guard, 0), 0, value);
/** The remainder with the sign of the dividend. */
const remainder = widened(([x, y]) => ops.mul(ops.sign(x), ops.mod(ops.abs(x), ops.abs(y))));

export const MATH: Rewrites = {
  Snapshot: same,
  DeepCopy: same,
  GuaranteeConst: same,
  RefIdentity: same,
  Print: same,
  PlaceholderWithDefault: same,
  PreventGradient: alias('StopGradient'),
  EnsureShape([x], attrs) {
    const shape = attrs.shape as Shape | undefined;
    if (!shape || fits(x.shape, shape)) return x;
    throw invalid(`its input has shape ${formatShape(x.shape)}. Give ${formatShape(shape)}.`);
  },
  CheckNumerics([x], { message }, { check }) {
    check(ops.all(ops.isFinite(x)), `${message as string}: the tensor has NaN or infinite values`);
    return x;
  },

  Add: alias('AddV2'),
  AccumulateNV2: alias('AddN'),
  Div: alias('RealDiv'),
  Inv: alias('Reciprocal'),
  Rint: alias('Round'),
  BiasAddV1: alias('BiasAdd'),
  BatchMatMul: alias('BatchMatMulV2', 'adj_x', 'adj_y'),
  BatchMatMulV3: (inputs, attrs, tools) =>
    MATH.BatchMatMul(
      inputs.map((x) => (x.dtype === attrs.Tout ? x : ops.cast(x, attrs.Tout as DType))),
      attrs,
      tools,
    ),

  TruncateDiv: widened(([x, y]) => truncate(ops.div(x, y))),
  Mod: remainder,
  TruncateMod: remainder,
  MulNoNan: ([x, y]) => zeroWhereZero(y, ops.mul(x, y)),
  Xdivy: ([x, y]) => zeroWhereZero(x, ops.div(x, y)),
  Xlogy: widened(([x, y]) => zeroWhereZero(x, ops.mul(x, ops.log(y)))),
  Xlog1py: widened(([x, y]) => zeroWhereZero(x, ops.mul(x, ops.log1p(y)))),
  Softsign: widened(([x]) => ops.div(x, ops.add(ops.abs(x), 1))),
  L2Loss: widened(([x]) => ops.mul(ops.sum(ops.square(x)), 0.5)),
};

function random(op: string): Rewrite {
  return ([shape], { dtype }, { ctx, seed }) => ctx.execute(op, [shape, seed()], { dtype });
}

export const RANDOM: Rewrites = {
  RandomUniform: random('StatelessRandomUniform'),
  RandomStandardNormal: random('StatelessRandomNormal'),
};
