// ONNX Runtime's weights of 2, 4 or 8 bits, with a scale for each block of a row. They stay packed, and each run expands them.
import { checkShape, formatSpec, invalid, StatusError, type Operand, type Tensor } from '../../../../sdk/index.js';
import * as ops from '../../../../sdk/ops/index.js';
import type { Call, Result, Rules } from '../call.js';
import { count, reshapeTo } from '../value.js';
import { alongAxis, castTo, ofForm, padOrCrop, rowsOf, sliceAxis } from './shared.js';

function bitsOf(node: Call, packed: number): number {
  const bits = node.attr('bits', 4);
  if ([2, 4, 8].includes(bits) && node.value(packed).dtype === 'uint8') return bits;
  throw new StatusError(
    'UNIMPLEMENTED',
    `weights of ${bits} bits in ${node.value(packed).dtype} are not supported. Pack 2, 4 or 8 bits into uint8.`,
  );
}

/** The numbers in each byte along a new axis, from the lowest bits up. It takes floats, which every device can fuse. */
function unpacked(bytes: Tensor, bits: number, axis: number): Tensor {
  const whole = ops.expandDims(ops.cast(bytes, 'float32'), axis);
  if (bits === 8) return whole;
  const shifts = whole.context.tensor(
    count(8 / bits).map((place) => 2 ** (-bits * place)),
    { dtype: 'float32' },
  );
  const shifted = ops.floor(ops.mul(whole, alongAxis(shifts, axis, whole.shape.length)));
  return ops.sub(shifted, ops.mul(ops.floor(ops.mul(shifted, 2 ** -bits)), 2 ** bits));
}

/** The first `length` numbers of each packed row. */
function unpackedRows(bytes: Tensor, bits: number, length: number): Tensor {
  const { shape } = bytes;
  const rows = reshapeTo(unpacked(bytes, bits, shape.length), shape.with(-1, (shape.at(-1)! * 8) / bits));
  return sliceAxis(rows, shape.length - 1, 0, length);
}

function product(node: Call): Result {
  const [x, bits, block] = [node.tensor(0), bitsOf(node, 1), node.count('block_size')];
  const [depth, columns, places] = [node.count('K'), node.count('N'), 8 / bits];
  if (x.shape.at(-1) !== depth) throw invalid(`input 0 is ${formatSpec(x)}, but K is ${depth}.`);
  if (node.has(4))
    throw new StatusError('UNIMPLEMENTED', 'g_idx is not supported. Quantize without reordering the rows.');
  const [, blocks, bytes] = checkShape([columns, Math.ceil(depth / block), block / places], 'the weights');
  const perBlock = (values: Tensor): Tensor => reshapeTo(castTo(values, 'float32'), [columns, 1, blocks, 1]);
  let zero: Operand = 2 ** (bits - 1);
  if (node.has(3)) {
    const given = node.tensor(3);
    const isPacked = given.dtype === 'uint8';
    zero = perBlock(
      isPacked ? unpackedRows(reshapeTo(given, [columns, Math.ceil(blocks / places)]), bits, blocks) : given,
    );
  }
  // A byte's numbers go to separate runs of the depth, so that one pass expands them. The input's columns follow suit.
  const steps = unpacked(reshapeTo(node.tensor(1), [columns, blocks, bytes]), bits, 1);
  const weights = reshapeTo(ops.mul(ops.sub(steps, zero), perBlock(node.tensor(2))), [columns, blocks * block]);
  const rows = x.shape.slice(0, -1);
  const padded = padOrCrop(castTo(x, 'float32'), [...rows.map(() => [0, 0]), [0, blocks * block - depth]]);
  const sorted = ops.transpose(ops.reshape(padded, [-1, blocks * bytes, places]), [0, 2, 1]);
  const y = ops.matMul(reshapeTo(sorted, [sorted.shape[0], blocks * block]), weights, { transposeB: true });
  return castTo(
    reshapeTo(node.has(5) ? ops.add(y, castTo(node.tensor(5), 'float32')) : y, [...rows, columns]),
    x.dtype,
  );
}

function gather(node: Call): Result {
  const [{ rank, shape }, bits, block] = [node.value(0), bitsOf(node, 0), node.count('block_size', 128)];
  if (![0, -rank].includes(node.attr('gather_axis', 0)) || ![-1, rank - 1].includes(node.attr('quantize_axis', 1)))
    throw new StatusError(
      'UNIMPLEMENTED',
      'its axes are not supported. Gather along the first, and quantize along the last.',
    );
  const picked = (input: number): Tensor => rowsOf(node.tensor(input), node.tensor(1));
  const [scales, length] = [picked(2), (shape[rank - 1] * 8) / bits];
  const blocks = Math.ceil(length / block);
  if (scales.shape.at(-1) !== blocks)
    throw invalid(`the scales are ${formatSpec(node.value(2))}, but a row has ${blocks} blocks.`);
  const owners = ops.floorDiv(ops.range(node.ctx, 0, length, 1, 'int32'), block);
  const spread = (values: Tensor): Tensor => ops.gather(castTo(values, 'float32'), owners, -1);
  const zero = node.has(3) ? spread(unpackedRows(picked(3), bits, blocks)) : 2 ** (bits - 1);
  return castTo(ops.mul(ops.sub(unpackedRows(picked(0), bits, length), zero), spread(scales)), scales.dtype);
}

export const BLOCK_QUANTIZATION: Rules = {
  // `accuracy_level` allows narrower arithmetic, and does not demand it.
  MatMulNBits: ofForm(
    {
      inputs: 6,
      outputs: 1,
      attributes: ['K', 'N', 'bits', 'block_size', 'accuracy_level'],
      idle: { weight_prepacked: 0 },
    },
    product,
  ),
  GatherBlockQuantized: ofForm(
    { inputs: 4, outputs: 1, attributes: ['bits', 'block_size', 'gather_axis', 'quantize_axis'] },
    gather,
  ),
};
