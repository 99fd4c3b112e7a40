// TensorFlow's stream of random words for a seed, from the Philox 4x32-10 generator: in JavaScript, and in int32 ops.
import type { HostTensor } from '../../../base/shape.js';
import type { Tensor } from '../../../contract/tensor.js';
import * as ops from '../../index.js';
import { convert } from './elementwise.js';
import { shiftDown } from './words.js';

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

/** Gives the word at any position of the stream. Neighbours are cheapest. */
export function wordStream(seed: HostTensor): (position: number) => number {
  const halves = [0, 1].map((i) => BigInt(seed.data[i])).flatMap((word) => [word, word >> 32n]);
  const mixed = Uint32Array.from(halves, (half) => Number(BigInt.asUintN(32, half)));
  philox(mixed, SEED_KEY[0], SEED_KEY[1]);
  const block = new Uint32Array(4);
  let current = -1;
  return (position) => {
    const counter = Math.floor(position / 4);
    if (counter !== current) {
      block.set(mixed);
      block[0] = current = counter;
      block[1] = counter / 2 ** 32;
      philox(block, mixed[0], mixed[1]);
    }
    return block[position % 4];
  };
}

const MULTIPLIERS = Int32Array.of(MULTIPLIER_B, MULTIPLIER_A);

/** The upper words of `x` times the multipliers, from 16-bit halves. Those of the multipliers are signed, so that no sum overflows. */
function upperProducts(x: Tensor): Tensor {
  const [highs, lows] = [MULTIPLIERS.map((m) => (m + 0x8000) >> 16), MULTIPLIERS.map((m) => (m << 16) >> 16)];
  const high = shiftDown(x, 0x10000);
  const low = ops.add(x, ops.mul(high, -0x10000));
  const middle = ops.add(ops.add(ops.mul(high, lows), ops.mul(low, highs)), shiftDown(ops.mul(low, lows), 0x10000));
  const signed = ops.add(ops.mul(high, highs), shiftDown(middle, 0x10000));
  return ops.add(ops.add(signed, x), ops.where(ops.less(x, 0), MULTIPLIERS, 0));
}

/** `philox` of blocks whose last axis holds words 0 and 2 in `even`, and words 1 and 3 in `odd`. */
function encrypt(even: Tensor, odd: Tensor, key: Tensor): [even: Tensor, odd: Tensor] {
  for (let round = 0; round < 10; round++) {
    const swapped = ops.reverse(even, -1);
    const roundKey = ops.add(key, Int32Array.of(round * KEY_STEP_A, round * KEY_STEP_B));
    even = swapped.context.tidy(() => ops.bitwiseXor(upperProducts(swapped), ops.bitwiseXor(odd, roundKey)));
    odd = ops.mul(swapped, MULTIPLIERS);
  }
  return [even, odd];
}

/** The first `count` words of the stream or a few more, in pairs: the first of each pair, and the second. */
export function wordPairs(seed: Tensor, count: number): [first: Tensor, second: Tensor] {
  const { context } = seed;
  const upper = seed.dtype === 'int32' ? shiftDown(shiftDown(seed, 0x10000), 0x10000) : shiftDown(seed, 2 ** 32);
  const fixedKey = ops.constant(context, { dtype: 'int32', shape: [2], data: Int32Array.from(SEED_KEY) });
  const [even, odd] = encrypt(convert(seed, 'int32'), convert(upper, 'int32'), fixedKey);
  const counters = ops.expandDims(ops.range(context, 0, Math.ceil(count / 4)), 1);
  const isFirst = [true, false];
  const key = ops.where(isFirst, even, ops.reverse(odd));
  const [first, second] = encrypt(ops.where(isFirst, counters, even), ops.where(isFirst, 0, odd), key);
  return [ops.reshape(first, [-1]), ops.reshape(second, [-1])];
}
