// Reductions over any set of axes.
import { infoOf, isFloat, NUMBER_TYPES, type DType } from '../../base/dtype.js';
import { sizeOf, type Shape } from '../../base/shape.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp, intsOf, type InputSpec } from '../../contract/op.js';
import type { ShardingRule } from '../../contract/sharding.js';
import type { Tensor } from '../../contract/tensor.js';
import { call } from '../functions/call.js';
import { markAxes } from '../geometry/index.js';
import { accumulate, arithmeticOf, broadcastOffsets, elementsOf } from './shared/elements.js';
import { larger, smaller } from './shared/numerics.js';
import { int, ints, sample, values } from './shared/samples.js';
import { labelsOf } from './shared/sharding.js';
import { hostInput, indexType, input, type MainType } from './shared/signature.js';
import * as ops from '../index.js';

const KEEP = { keepDims: true };

interface Reduced {
  readonly axes: number[];
  /** The input's shape with 1 on each reduced axis. */
  readonly kept: Shape;
  /** The input's shape without the reduced axes. */
  readonly dropped: Shape;
  /** How many elements go into each result. */
  readonly count: number;
}

function reducedOf([{ shape }, indices]: readonly InputSpec[]): Reduced {
  const axes = intsOf(indices);
  const marked = markAxes(axes, shape.length);
  return {
    axes,
    kept: shape.map((length, axis) => (marked[axis] ? 1 : length)),
    dropped: shape.filter((_, axis) => !marked[axis]),
    count: sizeOf(shape.filter((_, axis) => marked[axis])),
  };
}

interface Reduction {
  /** For an op on bool alone, which has no attribute `T`. */
  readonly logical?: boolean;
  /** The result for no elements, and how to take in one more. */
  readonly fold: (dtype: DType) => [start: number, step: (result: number, x: number) => number];
  readonly finish?: (result: number, count: number, dtype: DType) => number;
  /** How the results of a tensor's parts combine. Without it, a split axis goes by the decomposition. */
  readonly parts?: (dtype: DType, reduced: Reduced) => ShardingRule<unknown> | undefined;
  /** May drop the reduced axes or keep them. */
  readonly decompose?: (x: Tensor, reduced: Reduced) => Tensor | undefined;
  /** `dy` comes with the reduced axes kept. */
  readonly gradient?: (dy: Tensor, x: Tensor, y: Tensor, reduced: Reduced) => Tensor;
}

function reductionOp<Name extends string, Logical extends boolean = false>(
  name: Name,
  { logical, fold, finish, parts, decompose, gradient }: Reduction & { readonly logical?: Logical },
) {
  const mainType = (logical ? {} : { T: attr.type(NUMBER_TYPES) }) as Logical extends true
    ? Record<never, never>
    : MainType;
  return defineOp({
    name,
    inputs: [input('input', logical ? 'bool' : 'T'), hostInput('reduction_indices', 'Tidx')],
    // Tidx is the only type attribute of a logical reduction, but its samples are bool all the same.
    attrs: { ...mainType, Tidx: indexType, keep_dims: attr.bool(false) },
    infer({ inputs, attrs }) {
      const { kept, dropped } = reducedOf(inputs);
      return [{ dtype: inputs[0].dtype, shape: attrs.keep_dims ? kept : dropped }];
    },
    reference({ inputs, outputs }) {
      const [x, { kept, count }] = [inputs[0], reducedOf(inputs)];
      const [start, step] = fold(x.dtype);
      const [elements, targets] = [elementsOf(x), broadcastOffsets(kept, x.shape)];
      return [
        accumulate(outputs[0], (results) => {
          results.fill(start);
          for (let i = 0; i < targets.length; i++) results[targets[i]] = step(results[targets[i]], elements[i]);
          if (finish) results.set(results.map((result) => finish(result, count, x.dtype)));
        }),
      ];
    },
    decompose:
      decompose &&
      (({ inputs, specs, outputs }) => {
        const result = decompose(inputs[0], reducedOf(specs));
        return result && [ops.reshape(result, outputs[0].shape)];
      }),
    gradient({ inputs, specs, outputs }, [dy]) {
      const reduced = reducedOf(specs);
      return gradient ? [() => gradient(ops.reshape(dy, reduced.kept), inputs[0], outputs[0], reduced)] : [];
    },
    sharding({ inputs, attrs }): ShardingRule<unknown> {
      const [{ dtype, shape }, reduced] = [inputs[0], reducedOf(inputs)];
      const kept = labelsOf(shape, (axis) =>
        reduced.axes.some((each) => each === axis || each === axis - shape.length),
      );
      const outputs = [attrs.keep_dims ? kept : kept.filter((label) => label !== null)];
      const combining = parts?.(dtype, reduced);
      return {
        axes: { inputs: [combining ? labelsOf(shape) : kept], outputs },
        ...(combining ?? { piecewise: logical }),
      };
    },
    samples(dtype) {
      const x = values(logical ? 'bool' : dtype, [2, 3, 5]);
      return [
        sample([x, int(-1)]),
        sample([x, ints(0)], { keep_dims: true }),
        sample([x, ints(2, 0)]),
        sample([x, ints()]),
      ];
    },
  });
}

/** The lowest and highest element of a dtype. */
const limitsOf = (dtype: DType) => (infoOf(dtype)!.range ?? [-Infinity, Infinity]) as readonly number[];

/** Reverses the order of a dtype's values, without overflow. It is its own inverse. */
const mirror = (x: Tensor) => (isFloat(x.dtype) ? ops.neg(x) : ops.sub(x.dtype === 'uint8' ? 255 : -1, x));

/** Elements that tie for the extreme share its gradient. */
function extremeGradient(dy: Tensor, x: Tensor, y: Tensor, { axes, kept }: Reduced): Tensor {
  const winners = ops.cast(ops.equal(x, ops.reshape(y, kept)), x.dtype);
  return ops.mul(winners, ops.div(dy, ops.sum(winners, axes, KEEP)));
}

/** Each element gets the product of the others: the non-zero ones by division, and the zeros by counting them. */
function productGradient(dy: Tensor, x: Tensor, _y: Tensor, { axes }: Reduced): Tensor {
  const ofOthers = (terms: Tensor) => ops.sub(ops.sum(terms, axes, KEEP), terms);
  const isZero = ops.equal(x, 0);
  const nonZero = ops.where(isZero, 1, x);
  const otherZeros = ofOthers(ops.cast(isZero, x.dtype));
  // A lone zero stays in as a factor, since the second derivative along it is not zero.
  const loneZero = ops.where(ops.equal(otherZeros, 1), ofOthers(ops.where(isZero, x, 0)), 0);
  const zeroFactor = ops.where(ops.equal(otherZeros, 0), 1, loneZero);
  return ops.mul(ops.mul(dy, zeroFactor), ops.div(ops.prod(nonZero, axes, KEEP), nonZero));
}

const weighted = (x: Tensor, share: number) => (share === 1 ? x : ops.mul(x, share));

export const REDUCTION_OPS = [
  reductionOp('Sum', {
    parts: () => ({ linear: true }),
    fold: (dtype) => [arithmeticOf(dtype).zero, arithmeticOf(dtype).add],
    gradient: (dy, x) => ops.broadcastTo(dy, x.shape),
  }),
  reductionOp('Mean', {
    parts: (dtype, { count }) =>
      isFloat(dtype)
        ? {
            linear: true,
            local: ({ inputs: [x, axes], attrs, outputs }) => [
              weighted(call('Mean', [x, axes], attrs as Attrs), sizeOf(x.shape) / sizeOf(outputs[0].shape) / count),
            ],
          }
        : undefined,
    fold: (dtype) => [arithmeticOf(dtype).zero, (sum, x) => sum + x],
    finish: (sum, count, dtype) => sum / (dtype === 'int64' ? (BigInt(count || 1) as unknown as number) : count),
    decompose: (x, { axes, count }) => (isFloat(x.dtype) ? ops.div(ops.sum(x, axes), count) : undefined),
    gradient: (dy, x, _y, { count }) => ops.broadcastTo(ops.div(dy, count), x.shape),
  }),
  reductionOp('Prod', {
    parts: () => ({ reduction: 'product' }),
    fold: (dtype) => [arithmeticOf(dtype).one, arithmeticOf(dtype).mul],
    gradient: productGradient,
  }),
  reductionOp('Max', {
    parts: () => ({ reduction: 'max' }),
    fold: (dtype) => [limitsOf(dtype)[0], larger],
    gradient: extremeGradient,
  }),
  reductionOp('Min', {
    parts: () => ({ reduction: 'min' }),
    fold: (dtype) => [limitsOf(dtype)[1], smaller],
    decompose: (x, { axes }) => mirror(ops.max(mirror(x), axes)),
    gradient: extremeGradient,
  }),
  reductionOp('All', {
    logical: true,
    fold: () => [1, (all, x) => all && x],
    decompose: (x, { axes }) => ops.logicalNot(ops.any(ops.logicalNot(x), axes)),
  }),
  reductionOp('Any', {
    logical: true,
    fold: () => [0, (any, x) => any || x],
    decompose: (x, { axes }) => ops.greater(ops.max(ops.cast(x, 'float32'), axes), 0),
  }),
];
