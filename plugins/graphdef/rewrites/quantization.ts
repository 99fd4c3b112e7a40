// Ops that round values to a set of levels.
import type { Attrs, Tensor } from '../../../sdk/index.js';
import * as ops from '../../../sdk/ops/index.js';
import { scalarLike, type Rewrite, type Rewrites } from './rewrite.js';

const roundHalfUp = (x: Tensor): Tensor => ops.floor(ops.add(x, 0.5));

/** The range is first shifted so that zero is one of the levels. A range from 0 to 0 gives zeros. */
function fakeQuant(x: Tensor, min: Tensor, max: Tensor, { num_bits = 8, narrow_range }: Attrs): Tensor {
  const [lowest, highest] = [narrow_range ? 1 : 0, 2 ** (num_bits as number) - 1];
  const width = ops.sub(max, min);
  const [step, perUnit] = [ops.div(width, highest - lowest), ops.divNoNan(highest - lowest, width)];
  const zero = roundHalfUp(ops.clipByValue(ops.sub(lowest, ops.divNoNan(min, step)), lowest, highest));
  const [low, high] = [lowest, highest].map((level) => ops.mul(ops.sub(level, zero), step));
  const levels = roundHalfUp(ops.mul(ops.sub(ops.minimum(ops.maximum(x, low), high), low), perUnit));
  return ops.mul(ops.add(levels, ops.sub(lowest, zero)), step);
}

const withRangeInputs: Rewrite = ([x, min, max], attrs) => fakeQuant(x, min, max, attrs);

export const QUANTIZATION: Rewrites = {
  FakeQuantWithMinMaxVars: withRangeInputs,
  FakeQuantWithMinMaxVarsPerChannel: withRangeInputs,
  FakeQuantWithMinMaxArgs: ([x], { min = -6, max = 6, ...attrs }) =>
    fakeQuant(x, scalarLike(x, min as number), scalarLike(x, max as number), attrs),
  Bucketize([x], attrs, { ctx }) {
    const dtype = x.dtype === 'float64' ? 'float64' : 'float32';
    const boundaries = ctx.tensor(attrs.boundaries as number[], { dtype });
    const isPassed = ops.logicalNot(ops.less(ops.expandDims(ops.cast(x, dtype), -1), boundaries));
    return ops.sum(ops.cast(isPassed, 'int32'), -1);
  },
};
