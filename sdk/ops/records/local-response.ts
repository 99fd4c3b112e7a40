// Local response normalization, across the channels of an image.
import { FLOAT_TYPES } from '../../base/dtype.js';
import { attr } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import * as ops from '../index.js';
import { sample, values } from './shared/samples.js';
import { checkRank, input, likeFirstInput } from './shared/signature.js';

export const LOCAL_RESPONSE_OP = defineOp({
  name: 'LRN',
  sharding: '..._->..._',
  inputs: [input('input')],
  attrs: {
    T: attr.type(FLOAT_TYPES, 'float32'),
    depth_radius: attr.int(5, 0),
    bias: attr.float(1),
    alpha: attr.float(1),
    beta: attr.float(0.5),
  },
  composite: true,
  infer(op) {
    checkRank(op.inputs[0], 4, 'input');
    return likeFirstInput(op);
  },
  decompose({ inputs: [x], attrs: { depth_radius, bias, alpha, beta } }) {
    const radius = Math.min(depth_radius, x.shape[3] - 1);
    const squares = ops.pad(
      ops.square(x),
      [0, 0, 0, radius].map((amount) => [amount, amount]),
    );
    const sum = ops.addN(Array.from({ length: 2 * radius + 1 }, (_, i) => ops.slice(squares, [0, 0, 0, i], x.shape)));
    return [ops.mul(x, ops.pow(ops.add(ops.mul(sum, alpha), bias), -beta))];
  },
  samples: (dtype) => [sample([values(dtype, [2, 1, 3, 7])], { depth_radius: 2, bias: 2, alpha: 0.5, beta: 0.75 })],
});
