// TensorFlow's stateless float32 random values, with a block of Philox 4x32-10 in each lane.
import { bitAnd, bitXor, F32, I32, loadSplat, shuffle, store, transpose, VECTOR_BYTES } from './lanes.js';
import { FLOAT32_FUNCTIONS } from './math.js';
import { mul, op, renderModule, times, type Body, type Code } from './wat.js';

export type Distribution = 'uniform' | 'normal';

/** Four blocks of four values. */
export const GROUP_BYTES = 4 * VECTOR_BYTES;

export interface RandomCode {
  /** Writes groups `begin` to `end` of the stream from `to` on. */
  draw(to: number, seed: number, begin: number, end: number): void;
}

const ROUNDS = 10;
const MULTIPLIERS = [0xd2511f53, 0xcd9e8d57];
const KEY_STEPS = [0x9e3779b9, 0xbb67ae85];
const SEED_KEY = [0x3ec8f720, 0x02461e29];

/** The keys of each round. */
function keySchedule(body: Body, key: Code[]): Code[][] {
  return times(ROUNDS, (round) => key.map((word, i) => body.vector(I32.add(word, round * KEY_STEPS[i]))));
}

function philox(body: Body, block: Code[], schedule: Code[][]): Code[] {
  const multiply = (word: Code, multiplier: number) => {
    const [a, b] = ['low', 'high'].map((half) => {
      return body.vector(op(`i64x2.extmul_${half}_i32x4_u`, word, I32.constant(multiplier)));
    });
    return { lower: shuffle(4, [0, 2, 4, 6], a, b), upper: shuffle(4, [1, 3, 5, 7], a, b) };
  };
  return schedule.reduce(([w0, w1, w2, w3], key) => {
    const [first, third] = [multiply(w0, MULTIPLIERS[0]), multiply(w2, MULTIPLIERS[1])];
    const words = [
      bitXor(third.upper, bitXor(w1, key[0])),
      third.lower,
      bitXor(first.upper, bitXor(w3, key[1])),
      first.lower,
    ];
    return words.map((word) => body.vector(word));
  }, block);
}

/** Box and Muller's transform, with TensorFlow's floor under the logarithm. */
function normalPair(body: Body, u: Code, v: Code): Code[] {
  const { log, sin, cos } = FLOAT32_FUNCTIONS;
  const radius = body.vector(F32.op('sqrt', F32.mul(log(body, body.vector(F32.op('pmax', u, 1e-7))), -2)));
  const angle = body.vector(F32.mul(v, 2 * Math.PI));
  return [sin, cos].map((wave) => body.vector(F32.mul(radius, wave(body, angle))));
}

export function renderRandom(distribution: Distribution, seedBytes: number): Uint8Array {
  return renderModule({
    draw(body) {
      const { to, seed, begin, end } = body.parameters('to', 'seed', 'begin', 'end');
      const seedWords = [0, seedBytes].flatMap((offset) => {
        const lower = body.vector(loadSplat(4, seed, offset));
        return [lower, body.vector(seedBytes === 8 ? loadSplat(4, seed, offset + 4) : op('i32x4.shr_s', lower, 31))];
      });
      const seedKey = SEED_KEY.map((word) => I32.constant(word));
      const mixed = philox(body, seedWords, keySchedule(body, seedKey));
      const schedule = keySchedule(body, mixed.slice(0, 2));

      body.for(begin, end, 1, (group) => {
        const counter = body.vector(I32.add(I32.op('splat', mul(group, 4)), I32.constants([0, 1, 2, 3])));
        const words = philox(body, [counter, I32.constant(0), mixed[2], mixed[3]], schedule);
        const fractions = words.map((word) => {
          return body.vector(F32.mul(F32.op('convert_i32x4_s', bitAnd(word, I32.constant(2 ** 23 - 1))), 2 ** -23));
        });
        const [a, b, c, d] = fractions;
        const values = distribution === 'uniform' ? fractions : [...normalPair(body, a, b), ...normalPair(body, c, d)];
        transpose(body, F32, values).forEach((block, index) => body.emit(store(to, block, index * VECTOR_BYTES)));
        body.advance(to, GROUP_BYTES);
      });
    },
  });
}
