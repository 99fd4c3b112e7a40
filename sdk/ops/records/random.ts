// Stateless random values from TensorFlow's streams, and the ops that are built on them.
import {
  DTYPES,
  encodeData,
  FLOAT_TYPES,
  INDEX_TYPES,
  isNarrow,
  widen,
  type DType,
  type TensorData,
  type ValueType,
} from '../../base/dtype.js';
import {
  checkShape,
  checkSize,
  formatShape,
  sizeOf,
  type HostTensor,
  type Shape,
  type TensorSpec,
} from '../../base/shape.js';
import { invalid } from '../../base/status.js';
import { attr } from '../../contract/attrs.js';
import { defineOp, type InputSpec, type OpInputs } from '../../contract/op.js';
import type { LocalOp } from '../../contract/sharding.js';
import type { Tensor } from '../../contract/tensor.js';
import { call, callComposite } from '../functions/call.js';
import * as ops from '../index.js';
import { blank } from './shared/elements.js';
import { convert, polynomial } from './shared/elementwise.js';
import { wordPairs, wordStream } from './shared/philox.js';
import { blockOf, pickedOffsets } from './shared/picks.js';
import { int, ints, sample, tensorOf, values } from './shared/samples.js';
import {
  checkRank,
  checkShapeIs,
  countOf,
  hostInput,
  indexType,
  input,
  likeFirstInput,
  shapeFrom,
  stopsGradients,
} from './shared/signature.js';
import { lowBits, unsignedRemainder } from './shared/words.js';

const SEED = input('seed', 'Tseed');
const Tseed = attr.type(INDEX_TYPES, 'int64');
const FLOAT = attr.type(FLOAT_TYPES, 'float32');
const OP_NAMES = { uniform: 'StatelessRandomUniform', normal: 'StatelessRandomNormal' } as const;
type Distribution = keyof typeof OP_NAMES;

const sampleSeed = () => ints(12, -34);
const checkSeed = (seed: TensorSpec) => checkShapeIs(seed, [2], 'seed');
/** How many values in [0, 1) a uniform stream has: it fills the dtype's mantissa, so that none rounds up to 1. */
const stepsOf = (dtype: DType) => 1 / DTYPES[dtype as ValueType].epsilon!;

/** Gives the value at any position of a stream. */
function valueStream(distribution: Distribution, seed: HostTensor, dtype: DType): (position: number) => number {
  const word = wordStream(seed);
  const steps = stepsOf(distribution === 'normal' && isNarrow(dtype) ? 'float32' : dtype);
  const uniform = (i: number) =>
    (dtype === 'float64' ? (word(2 * i) & 0xfffff) * 2 ** 32 + word(2 * i + 1) : word(i) & (steps - 1)) / steps;
  if (distribution === 'uniform') return uniform;
  const round = dtype === 'float64' ? Number : Math.fround;
  // Box and Muller's transform, with TensorFlow's floor under the logarithm.
  return (i) => {
    const radius = Math.sqrt(-2 * Math.log(Math.max(uniform(i - (i % 2)), 1e-7)));
    return round(radius * (i % 2 ? Math.cos : Math.sin)(2 * Math.PI * uniform(i - (i % 2) + 1)));
  };
}

function drawn({ dtype, shape }: TensorSpec, valueAt: (i: number) => number): TensorData[] {
  const data = blank({ dtype: isNarrow(dtype) ? 'float32' : dtype, shape });
  for (let i = 0; i < data.length; i++) data[i] = valueAt(i);
  return [isNarrow(dtype) ? encodeData(dtype, data) : data];
}

/** The first elements of the vector `x`, in `shape`. */
function leading(x: Tensor, shape: Shape): Tensor {
  return ops.reshape(x.shape[0] === sizeOf(shape) ? x : ops.slice(x, [0], [sizeOf(shape)]), shape);
}

const interleaved = (pair: readonly Tensor[]) => ops.reshape(ops.stack(pair, 1), [-1]);

/** `sin(2 * pi * turns)` for turns from 0 to 1.25, by Taylor's series within a quarter turn of a zero. */
function sineOfTurns(turns: Tensor): Tensor {
  const near = ops.where(
    ops.less(turns, 0.25),
    turns,
    ops.where(ops.less(turns, 0.75), ops.sub(0.5, turns), ops.sub(turns, 1)),
  );
  const angle = ops.mul(near, 2 * Math.PI);
  const terms = [1];
  for (let k = 2; k < 14; k += 2) terms.push(-terms.at(-1)! / (k * (k + 1)));
  return ops.mul(angle, polynomial(ops.square(angle), terms));
}

function float32Values(distribution: Distribution, seed: Tensor, shape: Shape): Tensor {
  const [u, v] = wordPairs(seed, sizeOf(shape)).map((words) =>
    ops.mul(ops.cast(lowBits(words, 23), 'float32'), 2 ** -23),
  );
  if (distribution === 'uniform') return leading(interleaved([u, v]), shape);
  const radius = ops.sqrt(ops.mul(ops.log(ops.maximum(u, 1e-7)), -2));
  return leading(interleaved([v, ops.add(v, 0.25)].map((turns) => ops.mul(radius, sineOfTurns(turns)))), shape);
}

function inferStream({ inputs: [shape, seed], attrs }: OpInputs): TensorSpec[] {
  checkSeed(seed);
  return [{ dtype: attrs.dtype as DType, shape: shapeFrom(shape, 'the shape') }];
}

/** One device's part of the values of a whole tensor, so that they do not depend on the layout. The seed is input 1. */
function drawPart(
  distribution: Distribution,
  dtype: DType,
  shape: Shape,
  { inputs, outputs, begins }: LocalOp,
): Tensor {
  if (sizeOf(outputs[0].shape) === sizeOf(shape)) return call(OP_NAMES[distribution], [shape, inputs[1]], { dtype });
  return callComposite('StatelessRandomSlice', [inputs[1]], {
    distribution,
    dtype,
    shape,
    begin: begins.outputs[0],
    size: outputs[0].shape,
  });
}

function streamOp<D extends Distribution>(distribution: D) {
  return defineOp({
    name: OP_NAMES[distribution],
    inputs: [hostInput('shape', 'T'), SEED],
    attrs: { dtype: FLOAT, T: indexType, Tseed },
    sharding: ({ outputs: [{ dtype, shape }] }) => ({
      axes: '_->...',
      local: (op) => [drawPart(distribution, dtype, shape, op)],
    }),
    handlesNarrow: true,
    prefersFallback: true,
    infer: inferStream,
    reference: ({ inputs, attrs, outputs }) => drawn(outputs[0], valueStream(distribution, inputs[1], attrs.dtype)),
    decompose({ inputs, outputs: [{ dtype, shape }] }) {
      if (dtype === 'float64') return undefined;
      if (sizeOf(shape) === 0) return [ops.zeros(inputs[1].context, shape, dtype)];
      if (dtype === 'float32') return [float32Values(distribution, inputs[1], shape)];
      const wide = call(OP_NAMES[distribution], inputs);
      if (distribution === 'normal') return [ops.cast(wide, dtype)];
      // The lowest bits of the float32 value's mantissa.
      const shifted = ops.mul(wide, 2 ** 23 / stepsOf(dtype));
      return [ops.cast(ops.sub(shifted, ops.floor(shifted)), dtype)];
    },
    samples: (dtype) => [sample([ints(3, 7), sampleSeed()], { dtype })],
  });
}

const randomSlice = defineOp({
  name: 'StatelessRandomSlice',
  inputs: [SEED],
  attrs: {
    dtype: FLOAT,
    Tseed,
    distribution: attr.oneOf(['uniform', 'normal']),
    shape: attr.ints(),
    begin: attr.ints(),
    size: attr.ints(),
  },
  composite: true,
  handlesNarrow: true,
  prefersFallback: true,
  infer({ inputs, attrs: { dtype, shape, begin, size } }) {
    checkSeed(inputs[0]);
    checkSize({ dtype, shape: checkShape(shape) }, 'the whole');
    const fits = (length: number, axis: number) =>
      begin[axis] >= 0 && size[axis] >= 0 && begin[axis] + size[axis] <= length;
    if (begin.length === shape.length && size.length === shape.length && shape.every(fits))
      return [{ dtype, shape: size }];
    throw invalid(
      `a block of size ${formatShape(size)} at ${formatShape(begin)} does not fit in ${formatShape(shape)}. Keep it inside.`,
    );
  },
  reference({ inputs: [seed], attrs: { distribution, dtype, shape, begin, size }, outputs }) {
    const [valueAt, positions] = [valueStream(distribution, seed, dtype), pickedOffsets(blockOf(shape, begin, size))];
    return drawn(outputs[0], (i) => valueAt(positions[i]));
  },
  // This draws everything up to the block's last row.
  decompose({ inputs: [seed], attrs: { distribution, dtype, shape, begin, size } }) {
    const rows = shape.map((length, axis) => (axis === 0 ? begin[0] + size[0] : length));
    return [ops.slice(call(OP_NAMES[distribution], [rows, seed], { dtype }), begin, size)];
  },
  samples: (dtype) =>
    ['uniform', 'normal'].map((distribution) =>
      sample([sampleSeed()], { dtype, distribution, shape: [4, 3, 7], begin: [1, 0, 3], size: [2, 3, 3] }),
    ),
});

/** The least value, and how many values there are. */
function boundsOf([, , minval, maxval]: readonly InputSpec[]): [least: bigint, count: bigint] {
  checkRank(minval, 0, 'minval');
  checkRank(maxval, 0, 'maxval');
  const [least, limit] = [minval, maxval].map(({ value }) => BigInt(value![0]));
  if (least < limit) return [least, limit - least];
  throw invalid(`there is no integer from ${least} up to but not including ${limit}. Give a greater maximum.`);
}

const randomInt = defineOp({
  name: 'StatelessRandomUniformInt',
  inputs: [hostInput('shape', 'T'), SEED, hostInput('minval', 'dtype'), hostInput('maxval', 'dtype')],
  attrs: { dtype: attr.type(INDEX_TYPES), T: attr.type(INDEX_TYPES), Tseed },
  composite: true,
  prefersFallback: true,
  infer(op) {
    boundsOf(op.inputs);
    return inferStream(op);
  },
  reference({ inputs, attrs, outputs }) {
    const [word, [least, count]] = [wordStream(inputs[1]), boundsOf(inputs)];
    if (attrs.dtype === 'int32') return drawn(outputs[0], (i) => Number(least) + (word(i) % Number(count)));
    const wide = (i: number) => BigInt(word(2 * i)) | (BigInt(word(2 * i + 1)) << 32n);
    return [new BigInt64Array(sizeOf(outputs[0].shape)).map((_, i) => least + (wide(i) % count))];
  },
  decompose({ inputs, specs, outputs: [{ dtype, shape }] }) {
    if (sizeOf(shape) === 0) return [ops.zeros(inputs[1].context, shape, dtype)];
    const [least, count] = boundsOf(specs);
    const pair = wordPairs(inputs[1], sizeOf(shape) * (dtype === 'int32' ? 1 : 2)).map((words) =>
      convert(words, dtype),
    );
    const words = dtype === 'int32' ? interleaved(pair) : ops.add(lowBits(pair[0], 32), ops.mul(pair[1], 2 ** 32));
    return [ops.add(unsignedRemainder(leading(words, shape), count), least)];
  },
  samples: (dtype) => [sample([ints(3, 7), sampleSeed(), tensorOf(dtype, [], [-5]), tensorOf(dtype, [], [1000])])],
});

function drop(x: Tensor, rate: number, uniform: Tensor): Tensor {
  return ops.where(ops.less(uniform, rate), 0, convert(ops.mul(convert(x, widen(x.dtype)), 1 / (1 - rate)), x.dtype));
}

/** Each element has a float32 uniform value whatever its dtype, so that one seed drops the same elements in all. */
const dropout = defineOp({
  name: 'Dropout',
  sharding: ({ outputs: [{ shape }] }) => ({
    axes: '...,_->...',
    local: (op) => [drop(op.inputs[0], op.attrs.rate, drawPart('uniform', 'float32', shape, op))],
  }),
  inputs: [input('x'), SEED],
  attrs: { T: attr.type(FLOAT_TYPES), Tseed, rate: attr.float() },
  composite: true,
  infer(op) {
    const { rate } = op.attrs;
    if (!(rate >= 0 && rate < 1))
      throw invalid(`the rate is ${rate}. Give the share to drop: at least 0, and less than 1.`);
    checkSeed(op.inputs[1]);
    return likeFirstInput(op);
  },
  decompose({ inputs: [x, seed], attrs: { rate } }) {
    if (rate === 0) return [x];
    return [drop(x, rate, call(OP_NAMES.uniform, [x.shape, seed]))];
  },
  gradient: ({ inputs: [, seed], attrs }, [dy]) => [() => callComposite('Dropout', [dy, seed], attrs)],
  samples: (dtype) => [sample([values(dtype, [3, 7]), sampleSeed()], { rate: 0.25 })],
});

const categorical = defineOp({
  name: 'Categorical',
  inputs: [input('logits'), hostInput('count', 'int32'), SEED],
  attrs: { T: attr.type(FLOAT_TYPES), Tseed },
  composite: true,
  infer({ inputs: [{ shape }, count, seed] }) {
    if (!shape.at(-1))
      throw invalid(`the logits have shape ${formatShape(shape)}. Give a last axis of at least one class.`);
    checkSeed(seed);
    return [{ dtype: 'int32', shape: shape.with(-1, countOf(count, 'count')) }];
  },
  // The largest logit after Gumbel noise. Half a step keeps the noise finite, and shifting keeps large logits from absorbing it.
  decompose({ inputs: [logits, , seed], outputs: [{ shape }] }) {
    const uniform = ops.add(call(OP_NAMES.uniform, [[...shape, logits.shape.at(-1)!], seed]), 2 ** -24);
    const noise = convert(ops.log(ops.neg(ops.log(uniform))), logits.dtype);
    const largest = ops.max(logits, -1, { keepDims: true });
    const drawn = ops.argMax(ops.sub(ops.expandDims(ops.sub(logits, largest), -2), noise), -1);
    return [ops.where(ops.less(ops.abs(largest), Infinity), drawn, -1)];
  },
  gradient: stopsGradients,
  samples: (dtype) => [sample([values(dtype, [3, 7]), int(4), sampleSeed()])],
});

export const RANDOM_OPS = [streamOp('uniform'), streamOp('normal'), randomSlice, randomInt, dropout, categorical];
