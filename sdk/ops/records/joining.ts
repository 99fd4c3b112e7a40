// Ops that join tensors along an axis, or split one along it.
import { INDEX_TYPES } from '../../base/dtype.js';
import {
  checkShape,
  formatShape,
  normalizeAxis,
  sameShape,
  type HostTensor,
  type Shape,
  type TensorSpec,
} from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type AttrDefs, type Attrs } from '../../contract/attrs.js';
import { defineOp, type InputSpec, type OpRecord } from '../../contract/op.js';
import type { Tensor } from '../../contract/tensor.js';
import { blank, putElements } from './shared/elements.js';
import { blockOf, pickedOffsets, pickElements } from './shared/picks.js';
import { int, ints, sample, values } from './shared/samples.js';
import { along, labelsOf } from './shared/sharding.js';
import { checkSameShapes, hostInput, indexType, input, scalarOf, vectorOf } from './shared/signature.js';
import * as ops from '../index.js';

const T = attr.type();
const LIST = { name: 'values', type: 'T', count: 'N' };

/** A shape cut along `axis` into parts of `lengths`. */
interface Cuts {
  readonly whole: Shape;
  readonly axis: number;
  readonly lengths: readonly number[];
}

const total = (lengths: readonly number[]) => lengths.reduce((sum, length) => sum + length, 0);

/** Where each part starts, and its shape. */
function partsOf({ whole, axis, lengths }: Cuts): { begin: number[]; shape: Shape }[] {
  let end = 0;
  return lengths.map((length) => {
    const begin = whole.map((_, other) => (other === axis ? end : 0));
    end += length;
    return { begin, shape: whole.with(axis, length) };
  });
}

/** One part for each position on `axis`. */
const unitCuts = (whole: Shape, axis: number): Cuts => ({
  whole,
  axis,
  lengths: new Array<number>(whole[axis]).fill(1),
});

function join(parts: readonly HostTensor[], cuts: Cuts): HostTensor['data'][] {
  const joined = blank({ dtype: parts[0].dtype, shape: cuts.whole });
  partsOf(cuts).forEach(({ begin, shape }, i) =>
    putElements(joined, pickedOffsets(blockOf(cuts.whole, begin, shape)), parts[i]),
  );
  return [joined];
}

function concatCuts(inputs: readonly InputSpec[]): Cuts {
  const [parts, { shape }] = [inputs.slice(0, -1), inputs[0]];
  const axis = normalizeAxis(scalarOf(inputs.at(-1)!, 'the axis'), shape.length);
  const misfit = parts.find(
    (part) => part.shape.length !== shape.length || !sameShape(part.shape.with(axis, shape[axis]), shape),
  );
  if (misfit)
    throw invalid(
      `cannot join ${formatShape(shape)} and ${formatShape(misfit.shape)} along axis ${axis}. All other axes must be equal.`,
    );
  const lengths = parts.map((part) => part.shape[axis]);
  return { whole: shape.with(axis, total(lengths)), axis, lengths };
}

const concat = defineOp({
  name: 'ConcatV2',
  sharding: ({ inputs }) => along(inputs[0].shape, (axis) => axis === concatCuts(inputs).axis, { linear: true }),
  inputs: [LIST, hostInput('axis', 'Tidx')],
  attrs: { T, Tidx: indexType, N: attr.int(undefined, 2) },
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: concatCuts(inputs).whole }],
  reference: ({ inputs }) => join(inputs, concatCuts(inputs)),
  gradient: ({ specs }, [dy]) =>
    partsOf(concatCuts(specs)).map(
      ({ begin, shape }) =>
        () =>
          ops.slice(dy, begin, shape),
    ),
  samples: (dtype) => [
    sample([values(dtype, [2, 3]), values(dtype, [2, 0]), values(dtype, [2, 5], 1), int(-1)]),
    sample([values(dtype, [1, 3]), values(dtype, [2, 3], 1), int(0)]),
  ],
});

function packCuts(inputs: readonly TensorSpec[], givenAxis: number): Cuts {
  checkSameShapes(inputs);
  const axis = normalizeAxis(givenAxis, inputs[0].shape.length + 1);
  return unitCuts(checkShape(inputs[0].shape.toSpliced(axis, 0, inputs.length)), axis);
}

const pack = defineOp({
  name: 'Pack',
  sharding: ({ inputs, attrs }) => {
    const labels = labelsOf(inputs[0].shape);
    return {
      axes: { inputs: [labels], outputs: [labels.toSpliced(packCuts(inputs, attrs.axis).axis, 0, null)] },
      linear: true,
    };
  },
  inputs: [LIST],
  attrs: { T, N: attr.int(undefined, 1), axis: attr.int(0) },
  infer: ({ inputs, attrs }) => [{ dtype: attrs.T, shape: packCuts(inputs, attrs.axis).whole }],
  reference: ({ inputs, attrs }) => join(inputs, packCuts(inputs, attrs.axis)),
  decompose: ({ inputs, attrs: { axis } }) => [
    ops.concat(
      inputs.map((x) => ops.expandDims(x, axis)),
      axis,
    ),
  ],
  gradient: ({ attrs }, [dy]) => ops.unstack(dy, attrs.axis).map((part) => () => part),
  samples: (dtype) => [0, -1].map((axis) => sample([values(dtype, [2, 3]), values(dtype, [2, 3], 1)], { axis })),
});

interface Splitting {
  /** The position of the input that is split. */
  readonly source: number;
  readonly cutsOf: (inputs: readonly InputSpec[], attrs: Attrs) => Cuts;
  /** Leaves the axis out of each part. */
  readonly dropsAxis?: boolean;
}

function splittingRules({
  source,
  cutsOf,
  dropsAxis,
}: Splitting): Omit<OpRecord<AttrDefs>, 'name' | 'inputs' | 'attrs'> {
  return {
    infer({ inputs, attrs }) {
      const cuts = cutsOf(inputs, attrs);
      return partsOf(cuts).map(({ shape }) => ({
        dtype: inputs[source].dtype,
        shape: dropsAxis ? shape.toSpliced(cuts.axis, 1) : shape,
      }));
    },
    reference: ({ inputs, attrs }) =>
      partsOf(cutsOf(inputs, attrs)).map(({ begin, shape }) =>
        pickElements(inputs[source], blockOf(inputs[source].shape, begin, shape)),
      ),
    decompose: ({ inputs, specs, attrs, outputs }) =>
      partsOf(cutsOf(specs, attrs)).map(({ begin, shape }, i) =>
        ops.reshape(ops.slice(inputs[source], begin, shape), outputs[i].shape),
      ),
    sharding({ inputs, attrs }) {
      const { whole, axis } = cutsOf(inputs, attrs);
      const labels = labelsOf(whole, (other) => other === axis);
      return {
        axes: { inputs: [labels], outputs: [dropsAxis ? labels.toSpliced(axis, 1) : labels] },
        linear: true,
        piecewise: true,
      };
    },
    gradient({ specs, attrs }, upstream) {
      const rejoin = (): Tensor => (dropsAxis ? ops.stack : ops.concat)(upstream, cutsOf(specs, attrs).axis);
      return specs.map((_, i) => (i === source ? rejoin : null));
    },
  };
}

const split = defineOp({
  name: 'Split',
  inputs: [hostInput('split_dim', 'int32'), input('value')],
  attrs: { T, num_split: attr.count(1) },
  ...splittingRules({
    source: 1,
    cutsOf([dim, { shape: whole }], attrs) {
      const [axis, count] = [normalizeAxis(scalarOf(dim, 'the axis'), whole.length), attrs.num_split as number];
      if (whole[axis] % count !== 0)
        throw invalid(
          `axis ${axis} of ${formatShape(whole)} does not divide into ${count} equal parts. Give the length of each part instead.`,
        );
      return { whole, axis, lengths: new Array<number>(count).fill(whole[axis] / count) };
    },
  }),
  samples: (dtype) => [sample([int(-1), values(dtype, [2, 6])], { num_split: 3 })],
});

const splitV = defineOp({
  name: 'SplitV',
  inputs: [input('value'), hostInput('size_splits', 'Tlen'), hostInput('split_dim', 'int32')],
  attrs: { T, Tlen: attr.type(INDEX_TYPES, 'int64'), num_split: attr.count(1) },
  ...splittingRules({
    source: 0,
    cutsOf([{ shape: whole }, sizes, dim], attrs) {
      const axis = normalizeAxis(scalarOf(dim, 'the axis'), whole.length);
      const given = vectorOf(sizes, 'size_splits', attrs.num_split as number);
      const free = given.indexOf(-1);
      const lengths = free < 0 ? given : given.with(free, whole[axis] - total(given.with(free, 0)));
      if (total(lengths) === whole[axis] && lengths.every((length) => length >= 0)) return { whole, axis, lengths };
      throw invalid(
        `cannot split axis ${axis} of ${formatShape(whole)} into ${formatShape(given)}. Give lengths that add up to ${whole[axis]}; one of them may be -1.`,
      );
    },
  }),
  samples: (dtype) => [sample([values(dtype, [2, 7]), ints(2, -1, 1), int(1)], { num_split: 3 })],
});

const unpack = defineOp({
  name: 'Unpack',
  inputs: [input('value')],
  attrs: { T, num: attr.count(0), axis: attr.int(0) },
  ...splittingRules({
    source: 0,
    dropsAxis: true,
    cutsOf([{ shape }], attrs) {
      const [axis, num] = [normalizeAxis(attrs.axis as number, shape.length), attrs.num as number];
      if (shape[axis] !== num)
        throw invalid(
          `attribute num is ${num}. Give ${shape[axis]}, the length of axis ${axis} of ${formatShape(shape)}.`,
        );
      return unitCuts(shape, axis);
    },
  }),
  samples: (dtype) => [sample([values(dtype, [2, 3, 2])], { num: 3, axis: 1 })],
});

export const JOINING_OPS = [concat, pack, split, splitV, unpack];
