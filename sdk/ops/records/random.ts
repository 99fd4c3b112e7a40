// Stateless random values: TensorFlow's streams from the Philox 4x32-10 generator.
import { FLOAT_TYPES, INDEX_TYPES } from '../../base/dtype.js';
import type { HostTensor } from '../../base/shape.js';
import { attr } from '../../contract/attrs.js';
import { defineOp } from '../../contract/op.js';
import { blank } from './shared/elements.js';
import { ints, sample } from './shared/samples.js';
import { checkShapeIs, hostInput, indexType, input, shapeFrom } from './shared/signature.js';

const [MULTIPLIER_A, MULTIPLIER_B] = [0xd2511f53, 0xcd9e8d57];
const [KEY_STEP_A, KEY_STEP_B] = [0x9e3779b9, 0xbb67ae85];
/** The fixed key under which TensorFlow scrambles a seed into the key and counter of its stream. */
const SEED_KEY = [0x3ec8f720, 0x02461e29];

/** The upper word of a product of two words. Each partial product fits in a double. */
function upperProduct(a: number, b: number): number {
  return ((a >>> 16) * b + Math.floor(((a & 0xffff) * b) / 0x10000)) / 0x10000;
}

/** Encrypts the four words of `block` in place. */
function philox(block: Uint32Array, keyA: number, keyB: number): void {
  for (let round = 0; round < 10; round++, keyA = (keyA + KEY_STEP_A) | 0, keyB = (keyB + KEY_STEP_B) | 0) {
    const first = block[0];
    const third = block[2];
    block[0] = upperProduct(third, MULTIPLIER_B) ^ block[1] ^ keyA;
    block[1] = Math.imul(third, MULTIPLIER_B);
    block[2] = upperProduct(first, MULTIPLIER_A) ^ block[3] ^ keyB;
    block[3] = Math.imul(first, MULTIPLIER_A);
  }
}

/** A source of uniform values in [0, 1), each made of as many random bits as the dtype's mantissa holds. */
function uniformStream(seed: HostTensor, dtype: string): () => number {
  const halves = [0, 1].map((i) => BigInt(seed.data[i])).flatMap((word) => [word, word >> 32n]);
  const mixed = Uint32Array.from(halves, (half) => Number(BigInt.asUintN(32, half)));
  philox(mixed, SEED_KEY[0], SEED_KEY[1]);
  const block = new Uint32Array(4);
  let drawn = 0;
  const nextWord = () => {
    if (drawn % 4 === 0) {
      block.set(mixed);
      block[0] = drawn / 4;
      block[1] = drawn / 2 ** 34;
      philox(block, mixed[0], mixed[1]);
    }
    return block[drawn++ % 4];
  };
  if (dtype === 'float32') return () => (nextWord() & 0x7fffff) / 2 ** 23;
  return () => ((nextWord() & 0xfffff) * 2 ** 32 + nextWord()) / 2 ** 52;
}

function randomOp<Name extends string>(name: Name, draw: (values: Float64Array, uniform: () => number) => void) {
  return defineOp({
    name,
    inputs: [hostInput('shape', 'T'), input('seed', 'Tseed')],
    attrs: { dtype: attr.type(FLOAT_TYPES, 'float32'), T: indexType, Tseed: attr.type(INDEX_TYPES, 'int64') },
    infer({ inputs: [shape, seed], attrs }) {
      checkShapeIs(seed, [2], 'seed');
      return [{ dtype: attrs.dtype, shape: shapeFrom(shape, 'the shape') }];
    },
    reference({ inputs: [, seed], attrs, outputs }) {
      const values = blank(outputs[0]);
      draw(values, uniformStream(seed, attrs.dtype));
      return [values];
    },
    samples: (dtype) => [sample([ints(3, 7), ints(12, -34)], { dtype })],
  });
}

export const RANDOM_OPS = [
  randomOp('StatelessRandomUniform', (values, uniform) => {
    for (let i = 0; i < values.length; i++) values[i] = uniform();
  }),
  // Box and Muller's transform, with TensorFlow's floor under the logarithm.
  randomOp('StatelessRandomNormal', (values, uniform) => {
    for (let i = 0; i < values.length; i += 2) {
      const radius = Math.sqrt(-2 * Math.log(Math.max(uniform(), 1e-7)));
      const angle = 2 * Math.PI * uniform();
      values[i] = radius * Math.sin(angle);
      if (i + 1 < values.length) values[i + 1] = radius * Math.cos(angle);
    }
  }),
];
