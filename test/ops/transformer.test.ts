// The typed functions of the transformer ops and their kin. test/oracle has their values from PyTorch and TensorFlow.
import { createContext, formatSpec, grad, type Context, type OpSpec, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { checkGradients } from 'tensoryard/testing';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { referenceDevice } from './support.js';

let ctx: Context;
let x: Tensor;
let n: Tensor;
/** Three keys of zeros, so that attention takes the mean of the values that it sees. */
let k: Tensor;
let v: Tensor;
beforeAll(async () => {
  ctx = await createContext({ threads: 1, blas: false });
  x = ctx.tensor([1, -2, 3, -4, 5, 6], { shape: [2, 3] });
  n = ctx.tensor([-6, 5], { dtype: 'int32' });
  k = ops.zeros(ctx, [1, 1, 3, 4]);
  v = ctx.tensor([3, 9, 30], { shape: [1, 1, 3, 1] });
});
afterAll(() => ctx.close());

const q = (length: number, heads = 1) => ops.ones(ctx, [1, heads, length, 4]);
const int = (value: number) => ctx.tensor(value, { dtype: 'int32' });
const sourceOf = (call: () => unknown) =>
  String(call)
    .replace(/__vi\w+\./g, '')
    .replace(/\s+/g, ' ')
    .slice(6);

// prettier-ignore
const CALLS: [() => Tensor, string, number[]][] = [
  [() => ops.gelu(ctx.tensor(1)), 'float32[]', [0.841345]],
  [() => ops.gelu(ctx.tensor(1), { approximate: true }), 'float32[]', [0.841192]],
  [() => ops.silu(ctx.tensor(1)), 'float32[]', [0.731059]],
  [() => ops.hardSwish(ctx.tensor([-1.5, 1, 4])), 'float32[3]', [-0.375, 0.666667, 4]],
  [() => ops.layerNorm(ctx.tensor([1, 7]), [5, 10], [0, 1], { epsilon: 16 }), 'float32[2]', [-3, 7]],
  [() => ops.rmsNorm(ctx.tensor([1, 7]), [5, 10]), 'float32[2]', [1, 14]],
  [() => ops.attention(q(1, 2), k, v), 'float32[1,2,1,1]', [14, 14]],
  [() => ops.attention(q(1), k, v, { causal: true }), 'float32[1,1,1,1]', [14]],
  [() => ops.attention(q(4), k, v, { causal: true }), 'float32[1,1,4,1]', [0, 3, 6, 14]],
  [() => ops.attention(q(1), k, v, { mask: [true, true, false] }), 'float32[1,1,1,1]', [6]],
  [() => ops.attention(q(1), k, v, { mask: false }), 'float32[1,1,1,1]', [0]],
  [() => ops.attention(q(2), k, v, { mask: [[true], [false]] }), 'float32[1,1,2,1]', [14, 0]],
  [() => ops.attention(q(1), k, v, { mask: [Math.LN2, 0, -Infinity] }), 'float32[1,1,1,1]', [5]],
  [() => ops.attention(q(1), q(0), ops.zeros(ctx, [1, 1, 0, 1]), { causal: true }), 'float32[1,1,1,1]', [0]],
  [() => ops.attention(q(1), [[[[Math.LN2 * 2, 0, 0, 0], [0, 0, 0, 0]]]], [[[[3], [9]]]]), 'float32[1,1,1,1]', [5]],
  [() => ops.dropout(x, 0, 1), 'float32[2,3]', [1, -2, 3, -4, 5, 6]],
  [() => ops.categorical(ctx.tensor([-Infinity, 1e30, -Infinity]), 2, 7), 'int32[2]', [1, 1]],
  [() => ops.categorical(ctx.tensor([[0, NaN], [-Infinity, -Infinity], [0, Infinity], [-Infinity, 0]]), 1, 7), 'int32[4,1]', [-1, -1, -1, 1]],
  [() => ops.matMul(x, [1, 0, 1]), 'float32[2]', [4, 2]],
  [() => ops.matMul(Float32Array.of(1, 1), x), 'float32[3]', [-3, 3, 9]],
  [() => ops.matMul(x, ctx.tensor([1, 1]), { transposeA: true, transposeB: true }), 'float32[3]', [-3, 3, 9]],
  [() => ops.matMul(n, n), 'int32[]', [61]],
  [() => ops.matMul([1, 1, 1], v), 'float32[1,1,1]', [42]],
  [() => ops.matMul(ops.expandDims(x), [1, 0, 1]), 'float32[1,2]', [4, 2]],
  [() => ops.softmaxCrossEntropy(ctx.tensor([[[0, 0, -Infinity]]]), [0, 1, 0]), 'float32[1,1]', [Math.LN2]],
  [() => ops.sparseSoftmaxCrossEntropy(ctx.tensor([[[0, 0]]]), [[1]]), 'float32[1,1]', [Math.LN2]],
  [() => ops.sparseSoftmaxCrossEntropy(ctx.tensor([[NaN, 0], [0, 0]]), [-1, 0], { ignoreLabel: -1 }), 'float32[2]', [0, Math.LN2]],
  [() => ops.tril(x), 'float32[2,3]', [1, 0, 0, -4, 5, 0]],
  [() => ops.triu(x, 1), 'float32[2,3]', [0, -2, 3, 0, 0, 6]],
  [() => ops.triu(x, -(2 ** 40)), 'float32[2,3]', [1, -2, 3, -4, 5, 6]],
  [() => ops.dynamicSlice(x, n, [1, 2]), 'float32[1,2]', [-2, 3]],
  [() => ops.dynamicUpdateSlice(x, [[7], [8]], [0, int(1)]), 'float32[2,3]', [1, 7, 3, -4, 8, 6]],
  [() => ops.conv2d(ops.reshape(x, [1, 1, 1, 6]), ops.ones(ctx, [1, 1, 3, 2])), 'float32[1,1,1,2]', [2, 7]],
  [() => ops.conv2dBackpropInput([1, 1, 1, 6], ops.reshape(x, [1, 1, 3, 2]), [[[[1, 2]]]]), 'float32[1,1,1,6]', [1, 3, 5, -4, -8, 12]],
  [() => ops.conv2dBackpropFilter(ops.reshape(x, [1, 1, 1, 6]), [1, 1, 3, 2], [[[[1, 2]]]]), 'float32[1,1,3,2]', [1, -8, -2, 10, 3, 12]],
  [() => ops.bitwiseAnd(n, 3), 'int32[2]', [2, 1]],
  [() => ops.bitwiseOr(n, 3), 'int32[2]', [-5, 7]],
  [() => ops.bitwiseXor(n, 3), 'int32[2]', [-7, 6]],
  [() => ops.bitwiseNot(n), 'int32[2]', [5, -6]],
  [() => ops.leftShift(n, 2), 'int32[2]', [-24, 20]],
  [() => ops.rightShift(n, 2), 'int32[2]', [-2, 1]],
  [() => ops.bitcast(ctx.tensor(1), 'uint8'), 'uint8[4]', [0, 0, 128, 63]],
  [() => ops.bitcast(ops.bitcast(n, 'float32'), 'int32'), 'int32[2]', [-6, 5]],
  [() => ops.randomUniformInt(ctx, [2], 4, 5, { seed: 1 }), 'int32[2]', [4, 4]],
];

test.each(CALLS.map((row) => [sourceOf(row[0]), ...row] as const))('%s', (_, call, spec, values) => {
  using y = ctx.tidy(call);
  expect([formatSpec(y), ...y.dataSync()]).toEqual([spec, ...values.map((value) => expect.closeTo(value, 5))]);
});

// prettier-ignore
const REFUSALS: [() => Tensor, string][] = [
  [() => ops.gelu(x, { approximate: 'tanh' as never }), 'true or false'],
  [() => ops.gelu(n), 'int32 is not allowed'],
  [() => ops.dropout(x, 1, 1), 'less than 1'],
  [() => ops.dropout(x, NaN, 1), 'at least 0'],
  [() => ops.dropout(x, 0.5, undefined as never), 'the seed is missing'],
  [() => ops.dropout(x, 0.5, []), 'seed has shape [0]. Give [2]'],
  [() => ops.categorical(x, -1, 1), 'count is -1'],
  [() => ops.categorical(ctx.tensor(1), 1, 1), 'at least one class'],
  [() => ops.layerNorm(x, [1, 1], [0, 0, 0]), 'scale has shape [2]. Give [3]'],
  [() => ops.layerNorm(x, [1, 1, 1], 0), 'bias has shape []. Give [3]'],
  [() => ops.rmsNorm(x, [1, 1, 1], { epsilon: -1 }), 'epsilon is -1'],
  [() => ops.rmsNorm(x, [1, 1, 1], { eps: 1 } as never), 'any of epsilon'],
  [() => ops.attention(x, x, x), '[batch, heads, length, depth]'],
  [() => ops.attention(q(1), v, v), 'one depth'],
  [() => ops.attention(q(1), q(2), v), 'heads and length'],
  [() => ops.attention(q(1, 3), q(1, 2), q(1, 2)), "a multiple of the key's heads"],
  [() => ops.attention(q(1), k, v, { mask: x }), 'here [1,1,1,3]'],
  [() => ops.attention(q(1), k, v, { mask: int(1) }), 'int32 is not allowed for Tmask'],
  [() => ops.attention(q(1), k, v, { scale: NaN }), 'finite'],
  [() => ops.matMul(x, [1, 2]), '3 and 2'],
  [() => ops.sparseSoftmaxCrossEntropy(v, [0]), 'Give [1,1,3]'],
  [() => ops.sparseSoftmaxCrossEntropy(x, [0, 1], { ignoreLabel: 0.5 }), 'whole numbers'],
  [() => ops.tril(n), 'rank of at least 2'],
  [() => ops.dynamicSlice(x, [0], [1, 1]), 'starts has shape [1]. Give [2]'],
  [() => ops.dynamicSlice(x, ctx.tensor([0, 0]), [1, 1]), 'must be int32'],
  [() => ops.dynamicSlice(x, n, [3, 1]), 'does not fit in [2,3]'],
  [() => ops.dynamicUpdateSlice(x, [1], n), 'the same rank'],
  [() => ops.conv2d(q(1), ops.ones(ctx, [1, 1, 2, 3])), 'number of groups'],
  [() => ops.bitwiseAnd(x, 1), 'float32 is not allowed'],
  [() => ops.bitcast(x, 'float64'), 'a last axis of 2'],
  [() => ops.bitcast(x, 'bool'), 'bool is not allowed'],
  [() => ops.randomUniformInt(ctx, [2], 4, 4, { seed: 1 }), 'greater maximum'],
  [() => ctx.execute('StatelessRandomSlice', [n], { distribution: 'normal', shape: [4], begin: [3], size: [2] })[0], 'does not fit'],
];

test.each(REFUSALS.map((row) => [sourceOf(row[0]), ...row] as const))('%s is refused', (_, call, words) => {
  expect(call).toThrow(expect.objectContaining({ code: 'INVALID_ARGUMENT', message: expect.stringContaining(words) }));
});

test('a label that is neither a class nor ignored fails the loss and its gradient', async () => {
  const loss = (logits: Tensor) => ops.sum(ops.sparseSoftmaxCrossEntropy(logits, [-1, 0], { ignoreLabel: -100 }));
  for (const f of [loss, grad(loss), ctx.fn(grad(loss))])
    await expect(f(x).data()).rejects.toThrow(/-1 is not in \[0, 3\)/);
});

test('functions of several ops leave only their result', () => {
  const at = int(1);
  const before = ctx.memory().tensors;
  for (const y of [ops.matMul(n, n), ops.dynamicSlice(x, [at, 0], [1, 1]), ops.range(ctx, 0, 2, 1, 'float16')])
    y.dispose();
  expect(() => ops.dynamicSlice(x, [at], [1, 1])).toThrow('starts');
  expect(ctx.memory().tensors).toBe(before);
});

test('products with vectors differentiate', async () => {
  const inputs = [ctx.tensor([1, 2]), x, ctx.tensor([3, 1, -2])].map((each) => ops.cast(each, 'float64'));
  expect(await checkGradients((a, b, c) => ops.matMul(a, ops.matMul(b, c)), inputs)).toEqual({
    passed: 11,
    failures: [],
  });
});

test('categorical draws each class as often as its probability says', () => {
  const [shares, count] = [[0.5, 0.3, 0, 0.19, 0.01], 40000];
  const drawn = ops.categorical(ctx.tensor(shares.map((share) => Math.log(share) + 100)), count, 3);
  [...ops.bincount(drawn, 5).dataSync()].forEach((times, i) => {
    expect(Math.abs(Number(times) - shares[i] * count)).toBeLessThanOrEqual(4 * Math.sqrt(shares[i] * count));
  });
});

test('one trace serves every position and seed', () => {
  let traces = 0;
  const f = ctx.fn((at: Tensor) => {
    traces++;
    return [ops.dynamicSlice(x, [0, at], [1, 1]), ops.dropout(ops.ones(ctx, [64]), 0.5, ops.stack([at, 0]))];
  });
  for (const i of [0, 1, 2]) {
    const want = [[[1, -2, 3][i]], [...ops.dropout(ops.ones(ctx, [64]), 0.5, i).dataSync()]];
    expect(f(int(i)).map((y) => [...y.dataSync()])).toEqual(want);
  }
  expect(traces).toBe(1);
});

test.each(['uniform', 'normal'])('a block of a huge %s tensor costs only the block', (distribution) => {
  const block = (shape: number[], begin: number[], size: number[]) =>
    ctx.execute('StatelessRandomSlice', [n], { distribution, shape, begin, size })[0].dataSync();
  const last = block([2 ** 16 - 1, 2 ** 16], [2 ** 16 - 2, 2 ** 16 - 3], [1, 3]);
  expect(last).toEqual(block([2 ** 32 - 1], [2 ** 32 - 2 ** 16 - 3], [3]));
  expect(new Set(last as Float32Array).size).toBe(3);
});

test.each(['uniform', 'normal'])(
  "a block of %s values is exactly that of the same device's whole",
  async (distribution) => {
    const reference = await ctx.register(referenceDevice('REFERENCE:0'));
    onTestFinished(() => ctx.unregister(reference));
    const draw = distribution === 'uniform' ? ops.randomUniform : ops.randomNormal;
    const [shape, begin, size] = [
      [5, 7, 9],
      [1, 2, 3],
      [3, 4, 5],
    ];
    for (const device of ['CPU:0', reference]) {
      const [block, cut] = ctx.device(device, () => [
        ctx.execute('StatelessRandomSlice', [n], { distribution, shape, begin, size })[0],
        ops.slice(draw(ctx, shape, { seed: n }), begin, size),
      ]);
      expect(block.dataSync()).toEqual(cut.dataSync());
    }
  },
);

/** The ops that a device gets for `work` and its gradient. */
async function opsOf(work: (x: Tensor) => Tensor, takes: (name: string) => boolean): Promise<OpSpec[]> {
  const seen: OpSpec[] = [];
  const device = await ctx.register(referenceDevice('SEEING:0', (name, op) => takes(name) && seen.push(op) > 0));
  onTestFinished(() => ctx.unregister(device));
  ctx.tidy(() =>
    ctx.device(device, () => {
      const [x, tape] = [ctx.tensor(new Float32Array(64), { shape: [2, 2, 4, 4] }), ctx.tape()];
      tape.watch(x);
      tape
        .gradient(
          tape.record(() => work(x)),
          x,
        )!
        .dataSync();
    }),
  );
  return seen;
}

test('a device can take each backward pass whole', async () => {
  const ones = [1, 1, 1, 1];
  const seen = await opsOf(
    (x) => ops.rmsNorm(ops.layerNorm(ops.attention(x, x, x), ones, ones), ones),
    () => true,
  );
  const names = [...new Set(seen.map(({ name }) => name))].filter((name) => !/^(Add|OnesLike|Fill)/.test(name));
  expect(names).toEqual(['Attention', 'LayerNorm', 'RmsNorm', 'RmsNormGrad', 'LayerNormGrad', 'AttentionGrad']);
});

test("a device's own convolutions never get groups", async () => {
  const seen = await opsOf(
    (x) => ops.conv2d(x, ops.reshape(x, [2, 2, 2, 8])),
    (name) => !name.startsWith('Grouped'),
  );
  const channels = seen
    .filter(({ name }) => name.startsWith('Conv2D'))
    .map(({ name, inputs, outputs }) => `${name} ${(name.endsWith('Input') ? outputs : inputs)[0].shape[3]}`);
  expect(new Set(channels)).toEqual(new Set(['Conv2D 2', 'Conv2DBackpropInput 2', 'Conv2DBackpropFilter 2']));
});
