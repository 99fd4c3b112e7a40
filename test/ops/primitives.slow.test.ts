// A device with the primitives alone needs no fallback for a transformer, nor one that only stores the narrow dtypes.
import { createContext, isNarrow, PRIMITIVE_OPS, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { faultsOfOp, plain } from '../oracle/faults.js';
import { mismatch, RECORDED_CASES, type RecordedCase } from '../oracle/recorded.js';
import { download, referenceDevice } from './support.js';

let ctx: Context;
let primitive: { name: string };
let storing: { name: string };
beforeAll(async () => {
  ctx = await createContext({ fallback: false, threads: 1, blas: false });
  primitive = await ctx.register(referenceDevice('PRIMITIVE:0', (name) => PRIMITIVE_OPS.includes(name)));
  storing = await ctx.register(
    referenceDevice(
      'STORING:0',
      (name, op) => name === 'Cast' || ![...op.inputs, ...op.outputs].some(({ dtype }) => isNarrow(dtype)),
    ),
  );
});
afterAll(() => ctx.close());

const dtypesIn = ({ inputs, outputs = [] }: RecordedCase) => [...inputs, ...outputs].map(({ dtype }) => dtype);
const namesIn = (cases: RecordedCase[]) => [...new Set(cases.map(({ op }) => op))];

// With fallback on, these go to the host instead. Only Range and Bitcast have a decomposition in float64.
const LAST_RESORTS = RECORDED_CASES.filter(
  (each) =>
    /^(Range|Bitcast)$/.test(each.op) ||
    (/^(Erf|Floor|Gelu|Dropout|Categorical|StatelessRandom.*)$/.test(each.op) && !dtypesIn(each).includes('float64')),
);
test.each(namesIn(LAST_RESORTS))('the recorded cases of %s on the primitives', async (op) => {
  expect(await faultsOfOp(ctx, plain(ctx, primitive), op, LAST_RESORTS)).toEqual([]);
});

const NARROW = RECORDED_CASES.filter((each) => dtypesIn(each).some(isNarrow));
test.each(namesIn(NARROW))('the narrow cases of %s on a device that can only cast them', async (op) => {
  expect(await faultsOfOp(ctx, plain(ctx, storing), op, NARROW)).toEqual([]);
});

const onBoth = (work: () => Tensor) =>
  [primitive.name, 'CPU:0'].map((name) => ctx.tidy(() => download(ctx.device(name, work))));

test('erf is within 3e-7 of its value, and of its size near zero', () => {
  const xs = Array.from({ length: 4001 }, (_, i) => (i - 2000) / 400);
  const [got, want] = onBoth(() => ops.erf(ctx.tensor(xs)));
  expect(mismatch(got, want, { rtol: 0, atol: 3e-7 })).toBeUndefined();
  const [small, exact] = onBoth(() => ops.erf(ctx.tensor([1e-30, -1e-9, 1e-3, 0.49])));
  expect(mismatch(small, exact, { rtol: 3e-7, atol: 0 })).toBeUndefined();
});

test.each(['float16', 'bfloat16'] as const)('bitcast keeps every %s but for which NaN it is', (dtype) => {
  const bytes = new Uint8Array(Uint16Array.from({ length: 2 ** 16 }, (_, i) => i).buffer);
  const [got, want] = onBoth(() => ops.bitcast(ctx.tensor(bytes, { shape: [2 ** 16, 2] }), dtype));
  expect(mismatch(got, want, { rtol: 0, atol: 0 }, true)).toBeUndefined();
  const numbers = (want.data as Float32Array).filter((x) => !Number.isNaN(x));
  const [back, original] = onBoth(() => ops.bitcast(ctx.tensor(numbers, { dtype }), 'uint8'));
  expect(mismatch(back, original)).toBeUndefined();
});

test('with fallback on, random values come from the host rather than from a thousand ops', async () => {
  await using other = await createContext({ threads: 1, blas: false });
  const device = await other.register(referenceDevice('PRIMITIVE:0', (name) => PRIMITIVE_OPS.includes(name)));
  const explained = other.device(device, () => other.explain('StatelessRandomUniform', [[2], Int32Array.of(1, 2)]));
  expect(explained.reason).toBe('fallback');
});

/** Trains a small GPT, and then generates with a cache. */
function trainGpt(): { losses: number[]; tokens: number[] } {
  const [batch, length, width, heads, classes] = [2, 4, 8, 2, 5];
  const normal = (seed: number, ...shape: number[]) => ops.mul(ops.randomNormal(ctx, shape, { seed }), 0.3);
  const uniform = (seed: number, ...shape: number[]) => ops.sub(ops.randomUniform(ctx, shape, { seed }), 0.5);
  const weights = [
    ...[normal(1, classes, width), normal(2, length, width), uniform(3, width, 3 * width), uniform(4, width, width)],
    ...[ops.ones(ctx, [width]), ops.zeros(ctx, [width])],
  ].map((initial) => ctx.variable(initial));
  const [embedding, positions, qkv, dense, scale, bias] = weights;
  const project = (x: Tensor) =>
    ops
      .split(ops.matMul(ops.layerNorm(x, scale, bias), qkv), 3, 2)
      .map((y) => ops.transpose(ops.reshape(y, [batch, -1, heads, width / heads]), [0, 2, 1, 3]));
  const finish = (x: Tensor, attended: Tensor) => {
    const y = ops.add(x, ops.reshape(ops.transpose(attended, [0, 2, 1, 3]), x.shape));
    return ops.matMul(ops.add(y, ops.gelu(ops.matMul(ops.rmsNorm(y, scale), dense))), embedding, { transposeB: true });
  };

  const text = ops.randomUniformInt(ctx, [batch, length + 1], 0, classes, { seed: 5 });
  const [inputs, labels] = [0, 1].map((start) => ops.slice(text, [0, start], [batch, length]));
  const step = ctx.fn((seed: Tensor) => {
    using tape = ctx.tape();
    const loss = tape.record(() => {
      const x = ops.add(ops.gather(embedding, inputs), ops.gather(positions, ops.range(ctx, 0, length)));
      const [q, k, v] = project(ops.dropout(x, 0.1, seed));
      const logits = finish(x, ops.attention(q, k, v, { causal: true }));
      return ops.mean(ops.sparseSoftmaxCrossEntropy(logits, labels, { ignoreLabel: 0 }));
    });
    tape.gradient(loss, weights).forEach((gradient, i) => weights[i].assignSub(ops.mul(gradient!, 0.1)));
    return loss;
  });
  const losses = [0, 1, 2, 3, 4].map((i) => step(ctx.tensor(Int32Array.of(6, i))).dataSync()[0] as number);

  let [token, cache] = [
    ops.slice(text, [0, 0], [batch, 1]),
    [0, 1].map(() => ops.zeros(ctx, [batch, heads, length, width / heads])),
  ];
  const tokens = [0, 1].flatMap((i) => {
    const at = ctx.tensor(i, { dtype: 'int32' });
    const x = ops.add(ops.gather(embedding, token), ops.dynamicSlice(positions, [at, 0], [1, width]));
    const [q, ...latest] = project(x);
    cache = cache.map((old, j) => ops.dynamicUpdateSlice(old, latest[j], [0, 0, at, 0]));
    const mask = ops.lessEqual(ops.range(ctx, 0, length), at);
    token = ops.categorical(ops.squeeze(finish(x, ops.attention(q, cache[0], cache[1], { mask })), 1), 1, i);
    return [...(token.dataSync() as Int32Array)];
  });
  return { losses, tokens };
}

test('a GPT trains and generates on the primitives as on the CPU', () => {
  const [got, want] = [primitive.name, 'CPU:0'].map((name) => ctx.tidy(() => ctx.device(name, trainGpt)));
  expect(got).toEqual({ losses: want.losses.map((loss) => expect.closeTo(loss, 4)), tokens: want.tokens });
  expect(got.losses.at(-1)).toBeLessThan(0.8 * got.losses[0]);
});
