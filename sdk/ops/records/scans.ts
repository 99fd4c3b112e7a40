// Ops that walk along one axis: the position of an extreme, running sums and products, and the largest few.
import { allocate, INDEX_TYPES, isFloat, NUMBER_TYPES, type DType } from '../../base/dtype.js';
import { formatShape, normalizeAxis, sizeOf, type Shape } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, type InputSpec, type OpInputs } from '../../contract/op.js';
import { aroundAxis } from '../geometry/index.js';
import { accumulate, arithmeticOf, blank, elementsOf, indexTable, takeElements } from './shared/elements.js';
import { int, sample, values } from './shared/samples.js';
import { along, labelsOf } from './shared/sharding.js';
import {
  checkHasAxes,
  countOf,
  hostInput,
  indexType,
  input,
  likeFirstInput,
  NUMBER_AND_BOOL_TYPES,
  scalarOf,
} from './shared/signature.js';
import * as ops from '../index.js';

const axisOf = ([x, axis]: readonly InputSpec[]) => normalizeAxis(scalarOf(axis, 'the axis'), x.shape.length);

/** Visits each line of elements along `axis`, in the row-major order of the other axes. */
function forEachLine(shape: Shape, axis: number, visit: (first: number, stride: number, line: number) => void): void {
  const { outer, length, inner } = aroundAxis(shape, axis);
  for (let line = 0; line < outer * inner; line++)
    visit(Math.floor(line / inner) * length * inner + (line % inner), inner, line);
}

const asIndices = (positions: Int32Array, dtype: string) =>
  dtype === 'int64' ? BigInt64Array.from(positions, BigInt) : positions;

function argExtremeOp<Name extends string>(
  name: Name,
  beats: (x: number, best: number) => boolean,
  extreme: ops.Reduction,
) {
  return defineOp({
    name,
    inputs: [input('input'), hostInput('dimension', 'Tidx')],
    attrs: { T: attr.type(NUMBER_AND_BOOL_TYPES), Tidx: indexType, output_type: attr.type(INDEX_TYPES, 'int64') },
    sharding: ({ inputs }) => {
      const labels = labelsOf(inputs[0].shape, (axis) => axis === axisOf(inputs));
      return { axes: { inputs: [labels], outputs: [labels.filter((label) => label !== null)] } };
    },
    infer({ inputs, attrs }) {
      const [{ shape }, axis] = [inputs[0], axisOf(inputs)];
      if (shape[axis] === 0)
        throw invalid(`axis ${axis} of ${formatShape(shape)} is empty. Give at least one element to choose from.`);
      return [{ dtype: attrs.output_type, shape: shape.toSpliced(axis, 1) }];
    },
    reference({ inputs, outputs: [output] }) {
      const [x, { shape }, axis] = [elementsOf(inputs[0]), inputs[0], axisOf(inputs)];
      const best = allocate('int32', sizeOf(output.shape));
      forEachLine(shape, axis, (first, stride, line) => {
        for (let i = 1; i < shape[axis]; i++)
          if (beats(x[first + i * stride], x[first + best[line] * stride])) best[line] = i;
      });
      return [asIndices(best, output.dtype)];
    },
    // Of the elements that equal the extreme, the first is the one furthest from the end.
    decompose({ inputs: [given], specs, attrs }) {
      const x = given.dtype === 'bool' ? ops.cast(given, 'int32') : given;
      const axis = axisOf(specs);
      const last = x.shape[axis] - 1;
      const toEnd = indexTable(last + 1, (i) => last - i);
      const shape = x.shape.map((length, other) => (other === axis ? length : 1));
      const table = (data: typeof toEnd) => ops.constant(x.context, { dtype: 'int32', shape, data });
      // As in the reference, a NaN wins only by coming first.
      const isNumber = isFloat(x.dtype) ? ops.equal(x, x) : undefined;
      const numbers = isNumber ? ops.where(isNumber, x, beats(1, 0) ? -Infinity : Infinity) : x;
      const winners = ops.equal(numbers, extreme(numbers, axis, { keepDims: true }));
      let distances = ops.where(winners, table(toEnd), 0);
      if (isNumber) distances = ops.where(isNumber, distances, table(toEnd.map((value, i) => (i === 0 ? value : 0))));
      const positions = ops.sub(last, ops.max(distances, axis));
      return [attrs.output_type === 'int32' ? positions : ops.cast(positions, attrs.output_type)];
    },
    samples: (dtype) => [
      sample([values(dtype, [3, 7]), int(-1)], { output_type: 'int32' }),
      sample([values(dtype, [2, 5, 3]), int(1)]),
    ],
  });
}

const RUNNING = {
  inputs: [input('x'), hostInput('axis', 'Tidx')],
  outputs: ['out'],
  sharding: ({ inputs }: OpInputs) => along(inputs[0].shape, (axis) => axis === axisOf(inputs)),
  attrs: { T: attr.type(NUMBER_TYPES), Tidx: indexType, exclusive: attr.bool(false), reverse: attr.bool(false) },
  infer(op: OpInputs) {
    axisOf(op.inputs);
    return likeFirstInput(op);
  },
  samples: (dtype: DType) => [
    sample([values(dtype, [3, 7]), int(-1)]),
    sample([values(dtype, [2, 5, 3]), int(1)], { exclusive: true, reverse: true }),
  ],
};

const cumsum = defineOp({
  ...RUNNING,
  name: 'Cumsum',
  reference({ inputs, attrs: { exclusive, reverse }, outputs }) {
    const [x, { shape }, axis] = [elementsOf(inputs[0]), inputs[0], axisOf(inputs)];
    return [
      accumulate(outputs[0], (sums, { zero, add }) =>
        forEachLine(shape, axis, (first, stride) => {
          for (let i = 0, sum = zero; i < shape[axis]; i++) {
            const at = first + (reverse ? shape[axis] - 1 - i : i) * stride;
            const next = add(sum, x[at]);
            sums[at] = exclusive ? sum : next;
            sum = next;
          }
        }),
      ),
    ];
  },
  gradient: ({ specs, attrs: { exclusive, reverse } }, [dy]) => [
    () => ops.cumsum(dy, axisOf(specs), { exclusive, reverse: !reverse }),
  ],
});

const cumprod = defineOp({
  ...RUNNING,
  name: 'Cumprod',
  composite: true,
  // In order, and rounded at each step, so that it overflows exactly where TensorFlow's does.
  reference({ inputs, attrs: { exclusive, reverse, T }, outputs }) {
    const [x, { shape }, axis] = [elementsOf(inputs[0]), inputs[0], axisOf(inputs)];
    const [products, { one, mul }] = [blank(outputs[0]), arithmeticOf(T)];
    forEachLine(shape, axis, (first, stride) => {
      for (let i = 0, product = one; i < shape[axis]; i++) {
        const at = first + (reverse ? shape[axis] - 1 - i : i) * stride;
        const earlier = product;
        products[at] = mul(product, x[at]);
        product = products[at];
        if (exclusive) products[at] = earlier;
      }
    });
    return [products];
  },
  // Each step doubles the span that an element covers. With no division, the gradient is right at zeros too.
  decompose({ inputs: [x], specs, attrs: { exclusive, reverse } }) {
    const axis = axisOf(specs);
    const shifted = (y: typeof x, distance: number) => {
      const amounts = x.shape.map((_, other) => (other === axis ? distance : 0));
      const padded = ops.pad(
        y,
        amounts.map((amount) => (reverse ? [0, amount] : [amount, 0])),
        1,
      );
      return ops.slice(
        padded,
        amounts.map((amount) => (reverse ? amount : 0)),
        x.shape,
      );
    };
    let y = exclusive ? shifted(x, 1) : x;
    for (let span = 1; span < x.shape[axis]; span *= 2) y = ops.mul(shifted(y, span), y);
    return [y];
  },
});

const topK = defineOp({
  name: 'TopKV2',
  inputs: [input('input'), hostInput('k', 'Tk')],
  outputs: ['values', 'indices'],
  sharding: '..._->..._',
  // With `sorted` off any order will do, so the result is sorted either way.
  attrs: { T: attr.type(NUMBER_TYPES), Tk: indexType, index_type: indexType, sorted: attr.bool(true) },
  infer({ inputs: [x, given], attrs }) {
    checkHasAxes(x, 1, 'input');
    const k = countOf(given, 'k');
    if (k > x.shape.at(-1)!)
      throw invalid(`k is ${k}, more than the last axis of ${formatShape(x.shape)} holds. Use a smaller k.`);
    const shape = x.shape.with(-1, k);
    return [
      { dtype: x.dtype, shape },
      { dtype: attrs.index_type, shape },
    ];
  },
  reference({ inputs: [x], outputs: [, indices] }) {
    const [elements, length, k] = [elementsOf(x), x.shape.at(-1)!, indices.shape.at(-1)!];
    const positions = allocate('int32', sizeOf(indices.shape));
    // NaN ranks above everything, which keeps the order total.
    const above = (a: number, b: number) => Number(a > b || (a !== a && b === b));
    forEachLine(x.shape, x.shape.length - 1, (first, _, line) => {
      const order = indexTable(length, (i) => i);
      order.sort(
        (i, j) => above(elements[first + j], elements[first + i]) - above(elements[first + i], elements[first + j]),
      );
      positions.set(order.subarray(0, k), line * k);
    });
    const offsets = Uint32Array.from(positions, (position, i) => Math.floor(i / k) * length + position);
    return [takeElements(x, offsets), asIndices(positions, indices.dtype)];
  },
  gradient: ({ inputs: [x], outputs: [, indices] }, [dy]) => [
    () => {
      const [lines, length] = [sizeOf(x.shape.slice(0, -1)), x.shape.at(-1)!];
      const starts = ops.reshape(
        ops.mul(ops.range(x.context, 0, lines, 1, indices.dtype), length),
        x.shape.with(-1, 1),
      );
      return ops.reshape(ops.unsortedSegmentSum(dy, ops.add(indices, starts), lines * length), x.shape);
    },
  ],
  samples: (dtype) => [
    sample([values(dtype, [3, 7]), int(3)]),
    sample([values(dtype, [5]), int(5)], { index_type: 'int64' }),
  ],
});

export const SCAN_OPS = [
  argExtremeOp('ArgMax', (x, best) => x > best, ops.max),
  argExtremeOp('ArgMin', (x, best) => x < best, ops.min),
  cumsum,
  cumprod,
  topK,
];
