// Ops that cut a block out of a tensor, or set one into a larger tensor.
import { INDEX_TYPES } from '../../base/dtype.js';
import { formatShape, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr, type Attrs } from '../../contract/attrs.js';
import { defineOp, intsOf, type InputSpec } from '../../contract/op.js';
import type { ShardingRule } from '../../contract/sharding.js';
import { call } from '../functions/call.js';
import { resolveStridedSlice } from '../geometry/index.js';
import { blank, elementsOf, putElements } from './shared/elements.js';
import { blockOf, pickedOffsets, pickingRules, type Picks } from './shared/picks.js';
import { ints, sample, tensorOf, values } from './shared/samples.js';
import { labelsOf, windowRule } from './shared/sharding.js';
import { checkRank, checkShapeIs, hostInput, indexType, input, shapeFrom, vectorOf } from './shared/signature.js';
import * as ops from '../index.js';

const SLICE_TYPES = { T: attr.type(), Index: attr.type(INDEX_TYPES) };

const slice = defineOp({
  name: 'Slice',
  sharding: ({ inputs }) =>
    windowRule(intsOf(inputs[1]), true, ({ inputs: [x], outputs }, begin) => [ops.slice(x, begin, outputs[0].shape)]),
  inputs: [input('input'), hostInput('begin', 'Index'), hostInput('size', 'Index')],
  attrs: SLICE_TYPES,
  ...pickingRules(([{ shape }, start, size]) => {
    const [begin, sizes] = [vectorOf(start, 'begin', shape.length), vectorOf(size, 'size', shape.length)];
    const lengths = sizes.map((length, axis) => (length === -1 ? shape[axis] - begin[axis] : length));
    if (lengths.some((length, axis) => begin[axis] < 0 || length < 0 || begin[axis] + length > shape[axis])) {
      throw invalid(
        `a block of size ${formatShape(sizes)} at ${formatShape(begin)} does not fit in ${formatShape(shape)}. Keep it inside; a size of -1 runs to the end.`,
      );
    }
    return blockOf(shape, begin, lengths);
  }),
  gradient: ({ inputs: [x], specs }, [dy]) => [
    () =>
      ops.pad(
        dy,
        intsOf(specs[1]).map((before, axis) => [before, x.shape[axis] - before - dy.shape[axis]]),
      ),
  ],
  samples: (dtype) => [sample([values(dtype, [3, 4, 5]), ints(1, 0, 2), ints(2, -1, 2)])],
});

const STRIDE_NAMES = ['begin', 'end', 'strides'];
const STRIDE_INPUTS = STRIDE_NAMES.map((name) => hostInput(name, 'Index'));
const NO_BITS = attr.int(0);
const STRIDED_ATTRS = {
  ...SLICE_TYPES,
  begin_mask: NO_BITS,
  end_mask: NO_BITS,
  ellipsis_mask: NO_BITS,
  new_axis_mask: NO_BITS,
  shrink_axis_mask: NO_BITS,
};

/** Both strided ops have begin, end and strides as inputs 1 to 3. */
const entriesOf = (inputs: readonly InputSpec[]) => STRIDE_NAMES.map((name, i) => vectorOf(inputs[i + 1], name));

function stridedPicks(from: Shape, inputs: readonly InputSpec[], masks: Attrs): Picks & { shape: Shape } {
  const [first, stop, steps] = entriesOf(inputs);
  const { begin, strides, lengths, shape } = resolveStridedSlice(from, first, stop, steps, masks);
  return { from, lengths, shape, position: (axis, i) => begin[axis] + i * strides[axis] };
}

/** Runs of consecutive positions may be split. The other axes are needed whole. */
function stridedRule(from: Shape, inputs: readonly InputSpec[], masks: Attrs, isGradient: boolean): ShardingRule {
  const [first, stop, steps] = entriesOf(inputs);
  const { begin, strides, lengths, shape } = resolveStridedSlice(from, first, stop, steps, masks);
  const whole = labelsOf(from, (axis) => strides[axis] !== 1 || lengths[axis] <= 1);
  const longAxes = whole.filter((_, axis) => lengths[axis] > 1).reverse();
  const sliced = shape.map((length) => (length > 1 ? longAxes.pop()! : null));
  return {
    axes: isGradient ? { inputs: [sliced], outputs: [whole] } : { inputs: [whole], outputs: [sliced] },
    linear: true,
    shifts: new Map(begin.map((start, axis) => [axis, isGradient ? -start : start])),
    local({ inputs: tensors, outputs: [output], begins }) {
      const x = tensors[isGradient ? 4 : 0];
      const [block, blockBegin, wholeBegin] = isGradient
        ? [x.shape, begins.inputs[4], begins.outputs[0]]
        : [output.shape, begins.outputs[0], begins.inputs[0]];
      const counts = whole.map((label, axis) => (label === null ? lengths[axis] : block[sliced.indexOf(label)]));
      const starts = whole.map(
        (label, axis) => begin[axis] + (label === null ? 0 : blockBegin[sliced.indexOf(label)] - wholeBegin[axis]),
      );
      const ends = starts.map((start, axis) => start + counts[axis] * strides[axis]);
      // A negative position counts from the end.
      const entries = [starts, ends].map((places) => places.map((at, axis) => (at < 0 ? -from[axis] - 1 : at)));
      return [
        isGradient
          ? call('StridedSliceGrad', [output.shape, ...entries, strides, ops.reshape(x, counts)])
          : ops.reshape(call('StridedSlice', [x, ...entries, strides]), block),
      ];
    },
  };
}

const stridedSlice = defineOp({
  name: 'StridedSlice',
  sharding: ({ inputs, attrs }) => stridedRule(inputs[0].shape, inputs, attrs, false),
  inputs: [input('input'), ...STRIDE_INPUTS],
  attrs: STRIDED_ATTRS,
  ...pickingRules((inputs, attrs) => stridedPicks(inputs[0].shape, inputs, attrs)),
  gradient: ({ inputs: [x], specs, attrs }, [dy]) => [
    () => call('StridedSliceGrad', [x.shape, ...entriesOf(specs), dy], attrs),
  ],
  samples: (dtype) => [
    sample([values(dtype, [4, 7]), ints(1, -1), ints(4, 0), ints(2, -3)]),
    sample([values(dtype, [2, 3, 5]), ints(1, 0, 0, 0), ints(2, 0, 0, 4), ints(1, 1, 1, 2)], {
      shrink_axis_mask: 1,
      ellipsis_mask: 2,
      new_axis_mask: 4,
      end_mask: 8,
    }),
  ],
});

const stridedSliceGrad = defineOp({
  name: 'StridedSliceGrad',
  sharding: ({ inputs, attrs, outputs }) => stridedRule(outputs[0].shape, inputs, attrs, true),
  inputs: [hostInput('shape', 'Index'), ...STRIDE_INPUTS, input('dy')],
  attrs: STRIDED_ATTRS,
  infer({ inputs, attrs }) {
    const shape = shapeFrom(inputs[0], 'the shape');
    checkShapeIs(inputs[4], stridedPicks(shape, inputs, attrs).shape, 'dy');
    return [{ dtype: attrs.T, shape }];
  },
  reference: ({ inputs, attrs, outputs: [output] }) => [
    putElements(blank(output), pickedOffsets(stridedPicks(output.shape, inputs, attrs)), inputs[4]),
  ],
  decompose({ inputs, specs, attrs, outputs: [{ shape }] }) {
    if (attrs.T === 'bool' || attrs.T === 'string') return undefined;
    const offsets = Int32Array.from(pickedOffsets(stridedPicks(shape, specs, attrs)));
    return [
      ops.reshape(ops.unsortedSegmentSum(ops.reshape(inputs[4], [offsets.length]), offsets, sizeOf(shape)), shape),
    ];
  },
  gradient: ({ specs, attrs }, [dx]) => [
    null,
    null,
    null,
    null,
    () => call('StridedSlice', [dx, ...entriesOf(specs)], attrs),
  ],
  samples: (dtype) => [sample([ints(4, 7), ints(1, -1), ints(4, 0), ints(2, -3), values(dtype, [2, 2])])],
});

/** The amounts ahead of each axis, and after it. */
function paddingsOf([{ shape }, paddings]: readonly InputSpec[]): number[][] {
  const amounts = intsOf(paddings);
  if (shape.length > 0 || amounts.length > 0) checkShapeIs(paddings, [shape.length, 2], 'paddings');
  if (amounts.some((amount) => amount < 0))
    throw invalid(`paddings are ${formatShape(amounts)}. Give none that is negative; slice cuts.`);
  return [0, 1].map((side) => shape.map((_, axis) => amounts[2 * axis + side]));
}

function padOp<Name extends string>(name: Name, takesValue: boolean) {
  return defineOp({
    name,
    inputs: [input('input'), hostInput('paddings', 'Tpaddings'), ...(takesValue ? [input('constant_values')] : [])],
    attrs: { T: attr.type(), Tpaddings: indexType },
    sharding: ({ inputs }) =>
      windowRule(
        paddingsOf(inputs)[0].map((before) => -before),
        !takesValue,
        ({ inputs: [x, , ...value], outputs: [{ shape }] }, shifts) => [
          call(name, [
            x,
            shifts.length > 0 ? shifts.map((shift, axis) => [-shift, shape[axis] - x.shape[axis] + shift]) : [],
            ...value,
          ]),
        ],
      ),
    infer({ inputs, attrs }) {
      if (takesValue) checkRank(inputs[2], 0, 'constant_values');
      const [before, after] = paddingsOf(inputs);
      return [{ dtype: attrs.T, shape: inputs[0].shape.map((length, axis) => before[axis] + length + after[axis]) }];
    },
    reference({ inputs, outputs: [output] }) {
      const padded = takesValue ? blank(output).fill(elementsOf(inputs[2])[0]) : blank(output);
      return [
        putElements(padded, pickedOffsets(blockOf(output.shape, paddingsOf(inputs)[0], inputs[0].shape)), inputs[0]),
      ];
    },
    decompose({ inputs: [x, , value], specs }) {
      const [before, after] = paddingsOf(specs);
      const margin = (shape: Shape) =>
        takesValue ? ops.broadcastTo(value, shape) : ops.zeros(x.context, shape, x.dtype);
      const padAxis = (inner: typeof x, axis: number) => {
        const [ahead, behind] = [before[axis], after[axis]].map((length) =>
          length > 0 ? [margin(inner.shape.with(axis, length))] : [],
        );
        return ops.concat([...ahead, inner, ...behind], axis);
      };
      return [[...x.shape.keys()].reduce(padAxis, ops.identity(x))];
    },
    // As in TensorFlow, the constant has no gradient.
    gradient: ({ inputs: [x], specs }, [dy]) => [() => ops.slice(dy, paddingsOf(specs)[0], x.shape)],
    samples: (dtype) => [
      sample([
        values(dtype, [2, 3]),
        tensorOf('int32', [2, 2], [1, 0, 2, 1]),
        ...(takesValue ? [values(dtype, [], 1)] : []),
      ]),
    ],
  });
}

const mirrorPad = defineOp({
  name: 'MirrorPad',
  inputs: [input('input'), hostInput('paddings', 'Tpaddings')],
  attrs: { T: attr.type(), Tpaddings: indexType, mode: attr.oneOf(['REFLECT', 'SYMMETRIC']) },
  composite: true,
  ...pickingRules((inputs, { mode }) => {
    const [{ shape: from }, [before, after], edge] = [inputs[0], paddingsOf(inputs), mode === 'REFLECT' ? 1 : 0];
    const lengths = from.map((length, axis) => {
      const most = Math.max(0, length - edge);
      if (Math.max(before[axis], after[axis]) <= most) return before[axis] + length + after[axis];
      throw invalid(`it pads an axis of length ${length} by ${before[axis]} and ${after[axis]}. Give 0 to ${most}.`);
    });
    const mirror = (at: number, length: number) =>
      at < 0 ? edge - 1 - at : at < length ? at : 2 * length - 1 - edge - at;
    return { from, lengths, position: (axis, i) => mirror(i - before[axis], from[axis]) };
  }),
  samples: (dtype) =>
    ['REFLECT', 'SYMMETRIC'].map((mode) =>
      sample([values(dtype, [3, 4]), tensorOf('int32', [2, 2], [1, 0, 2, 3])], { mode }),
    ),
});

export const SLICING_OPS = [
  slice,
  stridedSlice,
  stridedSliceGrad,
  padOp('Pad', false),
  padOp('PadV2', true),
  mirrorPad,
];
