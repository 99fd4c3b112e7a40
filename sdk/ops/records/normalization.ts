// Layer and RMS normalization over the last axis, each with an op for its backward pass.
import { FLOAT_TYPES, type DType } from '../../base/dtype.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, type OpInputs } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { callAll, STANDARD_PREFIX } from '../functions/call.js';
import * as ops from '../index.js';
import { sumTo } from './shared/elementwise.js';
import { sample, values } from './shared/samples.js';
import { checkHasAxes, checkShapeIs, input } from './shared/signature.js';

const rowMean = (x: Tensor) => ops.mean(x, -1, { keepDims: true });

/** @param centers Whether the op subtracts each row's mean, and has a bias. */
function normalizationOps<Name extends string>(name: Name, centers: boolean) {
  const vectors = centers ? ['scale', 'bias'] : ['scale'];
  const center = (x: Tensor) => (centers ? ops.sub(x, rowMean(x)) : x);

  function normalize(x: Tensor, epsilon: number): [normalized: Tensor, factor: Tensor] {
    const centered = center(x);
    const factor = ops.rsqrt(ops.add(rowMean(ops.square(centered)), epsilon));
    return [ops.mul(centered, factor), factor];
  }

  /** What both ops have. The first input is `x`, and all but `dy` of the others are vectors. */
  const common = (names: readonly string[]) => ({
    inputs: names.map((each) => input(each)),
    attrs: { T: attr.type(FLOAT_TYPES), epsilon: attr.float(1e-5) },
    composite: true,
    infer({ inputs, attrs }: OpInputs) {
      const [{ dtype, shape }, epsilon] = [inputs[0], attrs.epsilon as number];
      checkHasAxes(inputs[0], 1, 'x');
      if (!(epsilon >= 0 && epsilon < Infinity))
        throw invalid(`epsilon is ${epsilon}. Give a finite number of 0 or more.`);
      for (let i = 1; i < names.length; i++)
        checkShapeIs(inputs[i], names[i] === 'dy' ? shape : shape.slice(-1), names[i]);
      return [
        { dtype, shape },
        ...(names.includes('dy') ? vectors : []).map(() => ({ dtype, shape: shape.slice(-1) })),
      ];
    },
    samples: (dtype: DType) =>
      [
        [3, 7],
        [2, 2, 5],
      ].map((shape, k) =>
        sample(
          names.map((each, i) => values(dtype, vectors.includes(each) ? shape.slice(-1) : shape, i)),
          { epsilon: [1e-5, 0.25][k] },
        ),
      ),
  });

  const backward = defineOp({
    name: `${name}Grad` as const,
    ...common(['x', 'scale', 'dy']),
    sharding: { axes: '..._,_,..._->..._,_', piecewise: true },
    outputs: ['dx', ...vectors.map((each) => `d${each}`)],
    decompose({ inputs: [x, scale, dy], attrs }) {
      const [normalized, factor] = normalize(x, attrs.epsilon);
      // In this order each step shares a tensor with an earlier one, so a compiler can make one kernel of them.
      const weighted = ops.mul(dy, normalized);
      const along = ops.mul(normalized, rowMean(ops.mul(weighted, scale)));
      const dx = ops.mul(ops.sub(center(ops.mul(dy, scale)), along), factor);
      return [dx, ...[weighted, dy].slice(0, vectors.length).map((terms) => sumTo(terms, scale.shape))];
    },
  });
  const forward = defineOp({
    name,
    ...common(['x', ...vectors]),
    outputs: ['y'],
    sharding: { axes: '..._,_->..._', piecewise: true },
    decompose({ inputs: [x, scale, bias], attrs }) {
      const scaled = ops.mul(normalize(x, attrs.epsilon)[0], scale);
      return [centers ? ops.add(scaled, bias) : scaled];
    },
    gradient: ({ inputs: [x, scale], attrs }, [dy]) =>
      callAll(STANDARD_PREFIX + backward.name, [x, scale, dy], attrs).map((gradient) => () => gradient),
  });
  return [forward, backward];
}

export const NORMALIZATION_OPS = [...normalizationOps('LayerNorm', true), ...normalizationOps('RmsNorm', false)];
