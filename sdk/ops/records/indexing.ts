// Ops that take or give indices.
import { INDEX_TYPES, INTEGER_TYPES, isFloat, isInteger, NUMBER_TYPES } from '../../base/dtype.js';
import { checkShape, formatShape, normalizeAxis, sameShape, sizeOf, stridesOf } from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, type InputSpec, type OpSpec } from '../../contract/op.js';
import type { ShardingRule } from '../../contract/sharding.js';
import type { Tensor } from '../../contract/tensor.js';
import { call } from '../functions/call.js';
import { aroundAxis, resolveGather, type GatherGeometry } from '../geometry/index.js';
import { accumulate, blank, elementsOf, indexTable } from './shared/elements.js';
import { int, ints, sample, tensorOf, values } from './shared/samples.js';
import { labelsOf } from './shared/sharding.js';
import {
  checkRank,
  countOf,
  hostInput,
  indexType,
  input,
  NUMBER_AND_BOOL_TYPES,
  scalarOf,
  stopsGradients,
} from './shared/signature.js';
import * as ops from '../index.js';

const Tindices = attr.type(INDEX_TYPES);

function gatherGeometry([params, indices, axis]: readonly InputSpec[], batchDims: number): GatherGeometry {
  return resolveGather(params.shape, indices.shape, scalarOf(axis, 'the axis'), batchDims);
}

/** Adds each gathered slice back where it came from. Segments lead, so the gathered axis is brought forward. */
function scatterBack(
  dy: Tensor,
  indices: Tensor,
  { batch, outer, length, inner, count }: GatherGeometry,
  layout: string | undefined,
): Tensor {
  const swapped = (x: Tensor, first: number, second: number) =>
    outer === 1
      ? ops.reshape(x, [batch, second, first, inner])
      : ops.transpose(ops.reshape(x, [batch, first, second, inner]), [0, 2, 1, 3]);
  let ids = ops.reshape(indices, [batch, count]);
  if (batch > 1 && count > 0)
    ids = ops.add(
      ids,
      Array.from({ length: batch }, (_, entry) => [entry * length]),
    );
  // On a mesh, each device makes only its own rows of a table's gradient.
  const attrs = { _layout: batch * outer === 1 ? layout : undefined };
  return swapped(call('UnsortedSegmentSum', [swapped(dy, outer, count), ids, batch * length], attrs), length, outer);
}

/** Along a split axis, each device takes the slices that it has and zeros for the rest, which makes a partial sum. */
function gatherRule({ inputs, attrs }: OpSpec): ShardingRule {
  const [{ dtype, shape }, { shape: indexShape }] = inputs;
  const axis = normalizeAxis(scalarOf(inputs[2], 'the axis'), shape.length);
  const given = attrs.batch_dims as number;
  const batchDims = given < 0 ? given + indexShape.length : given;
  const params = labelsOf(shape, (other) => other === axis && !isFloat(dtype) && !isInteger(dtype));
  const indices = indexShape.map((_, other) => (other < batchDims ? other : `i${other}`));
  return {
    axes: { inputs: [params, indices], outputs: [params.toSpliced(axis, 1, ...indices.slice(batchDims))] },
    local({ inputs: [x, ids], begins }) {
      if (x.shape[axis] === shape[axis]) return [ops.gather(x, ids, axis, { batchDims })];
      // Looking an index up among all positions fails on a bad one, as the whole gather would.
      const own = ops.sub(ops.gather(ops.range(x.context, 0, shape[axis]), ids), begins.inputs[0][axis]);
      const nearest = ops.clipByValue(own, 0, x.shape[axis] - 1);
      const spread = x.shape
        .map((length, other) => (other < batchDims ? length : 1))
        .toSpliced(axis, 1, ...ids.shape.slice(batchDims));
      return [ops.where(ops.reshape(ops.equal(own, nearest), spread), ops.gather(x, nearest, axis, { batchDims }), -0)];
    },
  };
}

const gather = defineOp({
  name: 'GatherV2',
  sharding: gatherRule,
  inputs: [input('params', 'Tparams'), input('indices', 'Tindices'), hostInput('axis', 'Taxis')],
  attrs: { Tparams: attr.type(), Tindices, Taxis: attr.type(INDEX_TYPES), batch_dims: attr.int(0) },
  infer: ({ inputs, attrs }) => [
    { dtype: attrs.Tparams, shape: checkShape(gatherGeometry(inputs, attrs.batch_dims).shape) },
  ],
  reference({ inputs, attrs, outputs }) {
    const { batch, outer, length, inner, count } = gatherGeometry(inputs, attrs.batch_dims);
    const [params, gathered] = [elementsOf(inputs[0]), blank(outputs[0])];
    // With nothing to copy, one line of each batch is enough to check its indices.
    const lines = inner === 0 ? Math.min(outer, 1) : outer;
    for (let line = 0, to = 0; line < batch * lines; line++) {
      for (let i = 0, at = Math.floor(line / lines) * count; i < count; i++, at++) {
        const index = Number(inputs[1].data[at]);
        if (index < 0 || index >= length)
          throw invalid(`indices[${at}] = ${index} is not in [0, ${length}). Keep indices within the axis.`);
        for (let j = 0, from = (line * length + index) * inner; j < inner; j++) gathered[to++] = params[from + j];
      }
    }
    return [gathered];
  },
  gradient: ({ inputs: [params, indices], specs, attrs }, [dy]) => [
    () => ops.reshape(scatterBack(dy, indices, gatherGeometry(specs, attrs.batch_dims), params.layout), params.shape),
  ],
  samples: (dtype) => [
    sample([values(dtype, [4, 5]), ints(3, 0, 3), int(0)]),
    sample([values(dtype, [2, 3, 4, 2]), tensorOf('int32', [2, 3], [1, 1, 0, 3, 2, 0]), int(2)], { batch_dims: 1 }),
  ],
});

/** A device that has only some of the segments drops the others' slices. An id past the last segment stays out of range. */
function segmentRule({ inputs: [data, ids], outputs: [{ shape }] }: OpSpec): ShardingRule {
  const labels = labelsOf(data.shape);
  return {
    axes: { inputs: [labels, labelsOf(ids.shape)], outputs: [['segment', ...labels.slice(ids.shape.length)]] },
    local({ inputs: [x, given], outputs: [part], begins }) {
      const [count, begin] = [part.shape[0], begins.outputs[0][0]];
      if (count === shape[0]) return [ops.unsortedSegmentSum(x, given, count)];
      const own = ops.where(ops.less(given, begin + count), ops.sub(ops.maximum(given, -1), begin), -1);
      return [ops.unsortedSegmentSum(x, ops.where(ops.less(given, shape[0]), own, given), count)];
    },
  };
}

const segmentSum = defineOp({
  name: 'UnsortedSegmentSum',
  sharding: segmentRule,
  inputs: [input('data'), input('segment_ids', 'Tindices'), hostInput('num_segments', 'Tnumsegments')],
  attrs: { T: attr.type(NUMBER_TYPES), Tindices, Tnumsegments: indexType },
  infer({ inputs: [data, ids, count] }) {
    if (!sameShape(data.shape.slice(0, ids.shape.length), ids.shape)) {
      throw invalid(
        `segment_ids has shape ${formatShape(ids.shape)}. Give the leading axes of the data's ${formatShape(data.shape)}.`,
      );
    }
    return [{ dtype: data.dtype, shape: [countOf(count, 'num_segments'), ...data.shape.slice(ids.shape.length)] }];
  },
  reference({ inputs: [data, ids], outputs: [output] }) {
    const [x, { length, inner }] = [elementsOf(data), aroundAxis(output.shape, 0)];
    return [
      accumulate(output, (sums, { add }) => {
        for (let row = 0; row < ids.data.length; row++) {
          const id = Number(ids.data[row]);
          if (id >= length) throw invalid(`segment_ids[${row}] = ${id} is not in [0, ${length}). Raise num_segments.`);
          if (id < 0) continue;
          for (let j = 0; j < inner; j++) sums[id * inner + j] = add(sums[id * inner + j], x[row * inner + j]);
        }
      }),
    ];
  },
  // Dropped slices read a row of zeros that is put in front.
  gradient: ({ inputs: [, ids] }, [dy]) => [
    () =>
      ops.gather(
        ops.pad(
          dy,
          dy.shape.map((_, axis) => [axis === 0 ? 1 : 0, 0]),
        ),
        ops.add(ops.maximum(ids, -1), 1),
      ),
  ],
  samples: (dtype) => [sample([values(dtype, [5, 3]), ints(2, 0, -1, 2, 0), int(4)])],
});

const hotAxis = (indices: InputSpec, axis: number) => (axis === -1 ? indices.shape.length : axis);

const oneHot = defineOp({
  name: 'OneHot',
  sharding: ({ inputs: [indices], attrs }) => {
    const labels = labelsOf(indices.shape);
    return { axes: { inputs: [labels, []], outputs: [labels.toSpliced(hotAxis(indices, attrs.axis), 0, null)] } };
  },
  inputs: [input('indices', 'TI'), hostInput('depth', 'int32'), input('on_value'), input('off_value')],
  attrs: { T: attr.type(), TI: attr.type(INTEGER_TYPES, 'int64'), axis: attr.int(-1, -1) },
  infer({ inputs: [indices, depth, on, off], attrs: { T, axis } }) {
    checkRank(on, 0, 'on_value');
    checkRank(off, 0, 'off_value');
    if (axis > indices.shape.length)
      throw invalid(`attribute axis is ${axis}. Give -1, or 0 to ${indices.shape.length}.`);
    return [
      { dtype: T, shape: checkShape(indices.shape.toSpliced(hotAxis(indices, axis), 0, countOf(depth, 'depth'))) },
    ];
  },
  reference({ inputs: [indices, , on, off], attrs, outputs: [output] }) {
    const { length, inner } = aroundAxis(output.shape, hotAxis(indices, attrs.axis));
    const marks = blank(output).fill(elementsOf(off)[0]);
    for (let i = 0; i < indices.data.length; i++) {
      const index = Number(indices.data[i]);
      if (index >= 0 && index < length)
        marks[(Math.floor(i / inner) * length + index) * inner + (i % inner)] = elementsOf(on)[0];
    }
    return [marks];
  },
  decompose({ inputs: [given, , on, off], attrs, outputs: [{ shape }] }) {
    const axis = hotAxis(given, attrs.axis);
    const indices = given.dtype === 'uint8' ? ops.cast(given, 'int32') : given;
    const table = indexTable(shape[axis], (i) => i);
    const positions = {
      dtype: indices.dtype,
      shape: shape.map((length, other) => (other === axis ? length : 1)),
      data: indices.dtype === 'int64' ? new BigInt64Array(table.length).map((_, i) => BigInt(i)) : table,
    };
    return [ops.where(ops.equal(ops.expandDims(indices, axis), ops.constant(given.context, positions)), on, off)];
  },
  gradient: stopsGradients,
  samples: (dtype) =>
    [-1, 0].map((axis) => sample([ints(2, -1, 0, 5), int(5), values(dtype, []), values(dtype, [], 1)], { axis })),
});

function nonZeroOffsets({ value }: InputSpec): Uint32Array {
  const offsets = new Uint32Array(value!.length);
  let count = 0;
  for (let i = 0; i < offsets.length; i++) if (Number(value![i]) !== 0) offsets[count++] = i;
  return offsets.subarray(0, count);
}

const where = defineOp({
  name: 'Where',
  inputs: [hostInput('input', 'T')],
  outputs: ['index'],
  attrs: { T: attr.type(NUMBER_AND_BOOL_TYPES, 'bool') },
  infer: ({ inputs: [x] }) => [{ dtype: 'int64', shape: [nonZeroOffsets(x).length, x.shape.length] }],
  reference({ inputs: [x], outputs: [{ shape }] }) {
    const [strides, offsets, rank] = [stridesOf(x.shape), nonZeroOffsets(x), x.shape.length];
    const coordinate = (i: number) => Math.floor(offsets[Math.floor(i / rank)] / strides[i % rank]) % x.shape[i % rank];
    return [new BigInt64Array(sizeOf(shape)).map((_, i) => BigInt(coordinate(i)))];
  },
  samples: (dtype) => [sample([tensorOf(dtype, [2, 3], [1, 0, 0, 0, 1, 1])])],
});

export const INDEXING_OPS = [gather, segmentSum, oneHot, where];
