// The layers and packed weights of ONNX Runtime's own domain that transformers use, against ONNX Runtime.
import { join } from 'node:path';
import { InferenceSession } from 'onnxruntime-node';
import { createContext, type Context } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { expectReject } from '../support/core.js';
import { project } from '../support/processes.js';
import {
  expectResults,
  float,
  floats,
  mapValues,
  model,
  node,
  scalar,
  tensorOf,
  values,
  type Values,
} from './models.js';
import { expectAsOrt, runOnOrt } from './ort.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

type Named = Record<string, Values>;
/** The node, its attributes, its feeds and its weights. */
type Case = [title: string, call: string, attributes: object, feeds: Named, weights?: Named, tolerance?: number];

function partsOf(...[, call, attributes, feeds, weights]: Case) {
  const { dtype } = [...Object.values(feeds), ...Object.values(weights ?? {})].find(({ dtype }) =>
    dtype.startsWith('float'),
  )!;
  const outputs = Object.fromEntries(
    call
      .split(' = ')[0]
      .split(', ')
      .map((name) => [name, name === 'tokens' ? 'int32' : dtype]),
  );
  return { outputs, weights, nodes: [node(call.replace(' = ', ' = com.microsoft.'), attributes)] };
}

/** Each case runs as it is, and as ONNX Runtime saves it, with every attribute's default written out. */
const each = (cases: Case[]) =>
  test.each(cases)('%s', async (...given) => {
    const [parts, [, , , feeds, , tolerance = 1e-5]] = [partsOf(...given), given];
    await expectAsOrt(ctx, parts, feeds, tolerance);
    const bytes = model({ inputs: mapValues(feeds, ({ dtype, shape }) => ({ dtype, shape })), ...parts });
    const optimizedModelFilePath = join(project(), 'saved.onnx');
    const options = { graphOptimizationLevel: 'extended', optimizedModelFilePath, logSeverityLevel: 4 } as const;
    await (await InferenceSession.create(bytes, options)).release();
    using saved = await loadOnnx(ctx, optimizedModelFilePath);
    const expected = await runOnOrt(bytes, feeds);
    await ctx.tidy(() => expectResults(saved.run(mapValues(feeds, (x) => tensorOf(ctx, x))), expected, tolerance));
  });

async function run(...given: Case): Promise<unknown> {
  const inputs = mapValues(given[3], ({ dtype }) => dtype);
  using loaded = await loadOnnx(ctx, model({ inputs, ...partsOf(...given) }));
  return await ctx.tidy(() => loaded.run(mapValues(given[3], (x) => tensorOf(ctx, x))).y.data());
}

const int32 = (shape: number[], ...data: number[]) => values('int32', shape, data);
const bytes = (shape: number[], seed = 1) => values('uint8', shape, (i) => (i * i * 31 + i * 17 + seed * 53) % 256);
const half = (shape: number[], seed = 1, scale = 1) => floats(shape, seed, scale, 'float16');

describe('packed weights', () => {
  const sizes = { K: 70, N: 5, block_size: 32 };
  const [x, s] = [floats([2, 3, 70]), floats([5, 3], 2, 0.05)];
  each([
    ...[2, 4, 8].flatMap((bits): Case[] => {
      const weights = { w: bytes([5, 3, 4 * bits]), s, z: bytes([5, Math.ceil((3 * bits) / 8)], 3), b: floats([5], 4) };
      const table = { w: bytes([6, 10 * bits]), s: floats([6, 3], 2), z: bytes([6, Math.ceil((3 * bits) / 8)], 3) };
      const ids = values('int64', [2, 2], [5, 0, -2, 3]);
      return [
        [`a product of ${bits} bits`, 'y = MatMulNBits(x, w, s)', { ...sizes, bits }, { x }, weights, 1e-4],
        [
          `the same with zero points and a bias, ${bits}`,
          'y = MatMulNBits(x, w, s, z, , b)',
          { ...sizes, bits },
          { x },
          weights,
          1e-4,
        ],
        [`rows of ${bits} bits`, 'y = GatherBlockQuantized(w, ids, s)', { bits, block_size: 32 }, { ids }, table],
        [
          `the same with zero points, ${bits} bits`,
          'y = GatherBlockQuantized(w, ids, s, z)',
          { bits, block_size: 32 },
          { ids },
          table,
        ],
      ];
    }),
    [
      'zero points as floats, and flat scales',
      'y = MatMulNBits(x, w, s, z)',
      { ...sizes, bits: 4 },
      { x },
      { w: bytes([5, 3, 16]), s: floats([15], 2, 0.05), z: floats([15], 3, 8) },
      1e-4,
    ],
    [
      'float16',
      'y = MatMulNBits(x, w, s)',
      { ...sizes, bits: 4 },
      { x: half([1, 70]) },
      { w: bytes([5, 3, 16]), s: half([5, 3], 2, 0.05) },
      2e-3,
    ],
  ]);

  test('they stay packed on the device', async () => {
    const weights = { w: bytes([512, 16, 16]), s: floats([512, 16]) };
    const feeds = { x: floats([1, 512]) };
    const parts = partsOf('', 'y = MatMulNBits(x, w, s)', { K: 512, N: 512, block_size: 32 }, feeds, weights);
    using loaded = await loadOnnx(ctx, model({ inputs: { x: 'float32' }, ...parts }));
    await ctx.tidy(() => loaded.run({ x: tensorOf(ctx, feeds.x) }).y.data());
    expect(ctx.memory().bytes).toBeLessThan(512 * 512);
  });
});

describe('attention', () => {
  const [x, heads] = [floats([2, 3, 8]), { num_heads: 2 }];
  const weights = { w: floats([8, 24], 2), b: floats([24], 3) };
  const flags = int32([2, 3], 1, 1, 0, 0, 1, 1);
  const [k, v, bias] = [floats([2, 5, 8], 2), floats([2, 5, 12], 3), floats([1, 2, 3, 5], 4)];
  const past = { pk: floats([2, 2, 2, 4], 5), pv: floats([2, 2, 2, 4], 6) };
  each([
    ['with its projections', 'y = Attention(x, w, b)', heads, { x }, weights],
    ...Object.entries({
      ends: int32([2], 3, 1),
      'ends and starts': int32([4], 3, 2, 1, 0),
      flags,
      'no key at all': int32([2], 3, 0),
      'flags for each query': values('int32', [2, 3, 3], (i) => +(i % 4 > 0)),
    }).map(([title, m]): Case => [
      `masked by ${title}`,
      'y = Attention(x, w, b, m)',
      heads,
      { x, m },
      weights,
      title.startsWith('no') ? 2e-3 : 1e-5,
    ]),
    [
      'causal, with a past',
      'y, p = Attention(x, w, b, , past)',
      { ...heads, unidirectional: 1 },
      { x, past: floats([2, 2, 2, 2, 4], 5) },
      weights,
    ],
    [
      'with a bias and a scale',
      'y = Attention(x, w, b, , , bias)',
      { ...heads, scale: float(0.3) },
      { x, bias: floats([2, 2, 3, 3]) },
      weights,
    ],
    [
      'with narrower keys than values',
      'y = Attention(x, w, b)',
      { ...heads, qkv_hidden_sizes: [6, 6, 12] },
      { x },
      weights,
    ],
    [
      'to another sequence',
      'y = MultiHeadAttention(x, k, v, b, m, bias)',
      heads,
      { x, k, v, bias, m: int32([2], 5, 2) },
      { b: floats([28], 7) },
    ],
    ['to keys that have their heads', 'y = MultiHeadAttention(x, pk, pv, b)', heads, { x, ...past }, { b: weights.b }],
    [
      'to itself and a past',
      'y, k2, v2 = MultiHeadAttention(x, x, x, b, m, , pk, pv)',
      { ...heads, unidirectional: 1 },
      { x, ...past, m: int32([2, 5], 1, 1, 1, 1, 1, 0, 1, 1, 1, 1) },
      { b: weights.b },
    ],
  ]);
});

describe('grouped queries', () => {
  const heads = { num_heads: 4, kv_num_heads: 2 };
  const tables = { cos: floats([12, 8], 8), sin: floats([12, 8], 9) };
  /** `lengths` count each example's old and new tokens. */
  const step = (added: number, slots: number, lengths: number[]): Named => {
    const [batch, cache] = [lengths.length, [lengths.length, 2, slots, 16]];
    const [q, k, v] = [64, 32, 32].map((width, seed) => floats([batch, added, width], seed + 1));
    const [last, total] = [
      int32([batch], ...lengths.map((length) => length - 1)),
      scalar(Math.max(...lengths), 'int32'),
    ];
    return { q, k, v, pk: floats(cache, 4), pv: floats(cache, 5), last, total };
  };
  const call = (more = '') => `y, k2, v2 = GroupQueryAttention(q, k, v, pk, pv, last, total${more})`;
  const rotary = [call(', cos, sin'), { ...heads, do_rotary: 1 }] as const;
  each([
    ['a prompt', ...rotary, step(3, 0, [3, 3]), tables],
    ['a token after a growing cache', ...rotary, step(1, 4, [5]), tables],
    ['tokens in a cache of a fixed size, at different places', ...rotary, step(1, 9, [5, 2, 9]), tables],
    ['a prompt whose second example is padded', ...rotary, step(3, 0, [3, 1]), tables],
    ['a second prompt', ...rotary, step(3, 4, [7]), tables],
    ['interleaved pairs', rotary[0], { ...rotary[1], rotary_interleaved: 1 }, step(2, 4, [6]), tables],
    ['a window', call(), { ...heads, local_window_size: 3 }, step(4, 4, [8])],

    [
      'a bias for a part of a fixed cache',
      call(', , , , bias'),
      heads,
      { ...step(1, 9, [5]), bias: floats([1, 4, 1, 5], 6) },
    ],
    ['a cap and a scale', call(), { ...heads, softcap: float(0.5), scale: float(0.7) }, step(2, 4, [6])],
    [
      'positions and a bias',
      call(', cos, sin, at, bias'),
      rotary[1],
      { ...step(1, 4, [5, 5]), at: values('int64', [2, 1], [7, 2]), bias: floats([2, 1, 1, 5], 6) },
      tables,
    ],
    [
      'a prompt with positions',
      call(', cos, sin, at'),
      rotary[1],
      { ...step(3, 0, [3, 3]), at: values('int64', [2, 3], [2, 3, 4, 0, 0, 1]) },
      tables,
    ],
    ['one packed input', call().replace('k, v,', ', ,'), heads, { ...step(1, 4, [5]), q: floats([1, 1, 128]) }],
    [
      'float16',
      call(),
      heads,
      mapValues(step(1, 4, [5]), (x) => (x.dtype === 'float32' ? half([...x.shape]) : x)),
      {},
      2e-3,
    ],
  ]);

  test("a window over a padded prompt gives the real tokens' results, and finite ones for the padding", async () => {
    const given: Case = ['', call(), { ...heads, local_window_size: 2, softcap: float(3) }, step(5, 0, [5, 2])];
    const bytes = model({ inputs: mapValues(given[3], ({ dtype }) => dtype), ...partsOf(...given) });
    const [found, { y }] = [[...((await run(...given)) as Float32Array)], await runOnOrt(bytes, given[3])];
    const real = (5 + 2) * 64;
    expect(found.slice(0, real)).toEqual([...y.data].slice(0, real).map((value) => expect.closeTo(value, 5)));
    expect(found.every(Number.isFinite)).toBe(true);
  });

  test('a length that the cache does not hold fails the result', async () => {
    const feeds = { ...step(1, 4, [5]), last: int32([1], 7) };
    await expectReject(run('', call(), heads, feeds), 'INVALID_ARGUMENT', 'GatherV2');
    const prompt = { ...step(3, 0, [3]), last: int32([1], -1) };
    await expectReject(run('', call(), heads, prompt), 'INVALID_ARGUMENT', 'GatherV2');
  });

  test('keys of another layer, and a count that cannot be, are refused', async () => {
    const shared = { ...step(1, 4, [4]), k: floats([1, 0, 32]), v: floats([1, 0, 32]) };
    await expectReject(run('', call(), heads, shared), 'UNIMPLEMENTED', 'shared with another layer');
    await expectReject(
      run('', call(), { ...heads, num_heads: 0 }, step(1, 4, [5])),
      'INVALID_ARGUMENT',
      'num_heads is 0',
    );
  });

  test('the total length may stay that of a fixed cache', async () => {
    const feeds = step(1, 9, [4]);
    const [exact, fixed] = [feeds, { ...feeds, total: scalar(9, 'int32') }];
    expect(await run('', call(), heads, fixed)).toEqual(await run('', call(), heads, exact));
  });

  test('an input or an attribute that it does not know is refused', async () => {
    const feeds = { ...step(1, 4, [5]), sink: floats([4]) };
    await expectReject(run('', call(', , , , , sink'), heads, feeds), 'UNIMPLEMENTED', 'input 11');
    await expectReject(
      run('', call(), { ...heads, smooth_softmax: 1 }, feeds),
      'UNIMPLEMENTED',
      "attribute 'smooth_softmax'",
    );
  });
});

describe('embeddings', () => {
  const tables = { cos: floats([9, 4], 8), sin: floats([9, 4], 9) };
  const [call, at] = ['y = RotaryEmbedding(x, at, cos, sin)', values('int64', [2, 3], [0, 1, 2, 8, 3, 3])];
  const weights = {
    words: floats([7, 8], 2),
    places: floats([5, 8], 3),
    kinds: floats([2, 8], 4),
    g: floats([8], 5),
    b: floats([8], 6),
  };
  const [ids, flags] = [int32([2, 3], 6, 0, 2, 1, 1, 5), int32([2, 3], 1, 1, 0, 1, 0, 0)];
  each([
    ['rotary', call, {}, { x: floats([2, 3, 16]), at }, tables],
    [
      'rotary from an offset, interleaved',
      call,
      { interleaved: 1 },
      { x: floats([2, 2, 3, 8]), at: values('int64', [1], [4]) },
      tables,
    ],
    [
      'rotary on a part of each head',
      call,
      { num_heads: 2, rotary_embedding_dim: 8 },
      { x: floats([2, 3, 24]), at },
      tables,
    ],
    [
      'of words, places and kinds',
      'y, tokens, sum = EmbedLayerNormalization(ids, flags, words, places, kinds, g, b, flags)',
      {},
      { ids, flags },
      weights,
    ],
    [
      'at given places',
      'y, tokens = EmbedLayerNormalization(ids, , words, places, , g, b, , at)',
      { epsilon: float(0.1) },
      { ids, at: int32([1, 3], 4, 2, 0) },
      weights,
    ],
  ]);

  test('a negative position, and tables for another width, are refused', async () => {
    const x = floats([2, 3, 16]);
    await expectReject(
      run('', call, {}, { x, at: values('int64', [1], [-1]) }, tables),
      'INVALID_ARGUMENT',
      'GatherV2',
    );
    const narrow = { num_heads: 2, rotary_embedding_dim: 4 };
    await expectReject(run('', call, narrow, { x, at }, tables), 'INVALID_ARGUMENT', 'rotary_embedding_dim is 4');
  });
});
