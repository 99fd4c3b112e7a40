// float16, bfloat16 and int8: literals, limits, printing, and plugins that were written before them.
import { inspect } from 'node:util';
import {
  API_VERSION,
  attr,
  createContext,
  defineDevice,
  defineOp,
  definePlugin,
  FLOAT_TYPES,
  isNarrow,
  runReference,
  wrapDevice,
  type Context,
  type DeviceOp,
  type Tensor,
  type TensorData,
  type TensorSpec,
} from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';
import { referenceDevice } from './support.js';

let ctx: Context;
beforeEach(async () => void (ctx = await createContext({ threads: 1, blas: false })));
afterEach(() => ctx.close());

const HALVES = ['float16', 'bfloat16'] as const;
const NARROW = [...HALVES, 'int8'] as const;
const half = (values: number | number[]) => ctx.tensor(values, { dtype: 'float16' });
const bytes = (values: number[]) => ctx.tensor(values, { dtype: 'int8' });
const read = (x: Tensor) => [x.dtype, ...x.dataSync()];

function gradientOf(f: (x: Tensor) => Tensor, x: Tensor, upstream = 1): Tensor {
  using tape = ctx.tape();
  tape.watch(x);
  const y = tape.record(() => f(x));
  return tape.gradient(y, x, { upstream: ops.fill(ctx, y.shape, upstream, y.dtype) })!;
}

describe('values', () => {
  test('a Uint16Array holds numbers, unless bits is set', async () => {
    const given = Uint16Array.of(0x3c00, 3);
    expect(await ctx.tensor(given, { dtype: 'float16' }).data()).toEqual(Float32Array.of(15360, 3));
    expect(await ctx.tensor(given, { dtype: 'float16', bits: true }).array()).toEqual([1, 3 * 2 ** -24]);
    expect(await ctx.tensor([1, -2], { dtype: 'bfloat16' }).data({ bits: true })).toEqual(
      Uint16Array.of(0x3f80, 0xc000),
    );
    expect(await bytes([-128, 127]).data()).toEqual(Int8Array.of(-128, 127));
  });

  test('an Int8Array is int32 unless int8 is asked for', () => {
    expect([ctx.tensor(Int8Array.of(1)).dtype, ops.add(bytes([1]), Int8Array.of(1)).dtype]).toEqual(['int32', 'int8']);
  });

  test('they print as numbers', () => {
    expect(inspect(half([1.5, -Infinity]))).toMatch(/float16\[2\].*1\.5, -Infinity/s);
    expect(inspect(ctx.tensor([256, -0.25], { dtype: 'bfloat16' }))).toMatch(/bfloat16\[2\].*256, -0\.25/s);
    expect(inspect(bytes([-128, 5]))).toMatch(/int8\[2\].*-128, 5/s);
  });

  test('a failed assertion quotes numbers', async () => {
    ops.assert(false, [half([1.5, -2])]);
    await expect(ctx.sync()).rejects.toThrow('[1.5 -2]');
  });

  // prettier-ignore
  const REFUSALS: [string, () => unknown][] = [
    ['-128 to 127', () => bytes([128])],
    ['-128 to 127', () => ops.add(bytes([1]), 200)],
    ['Give a Uint16Array', () => ctx.tensor([1], { dtype: 'float16', bits: true })],
    ['float16 or bfloat16', () => ctx.tensor(Uint16Array.of(1), { bits: true })],
    ['70000 is too large for float16', () => ops.div(half(60000), 70000)],
    ['-1000000000 is too large for float16', () => ops.where([true], half([1]), -1e9)],
    ['Convert with cast', () => ops.add(half(1), ctx.tensor(1))],
    ['Convert with cast', () => ops.add(half(1), ctx.tensor(1, { dtype: 'bfloat16' }))],
    ['int8 is not allowed', () => ops.exp(bytes([1]))],
    ['int8 is not allowed', () => ops.gather(half([1]), bytes([0]))],
    ['int8 is not allowed', () => ops.range(ctx, 0, 3, 1, 'int8')],
    ['float16 is not allowed', () => ctx.execute('Where', [half([1])])],
  ];
  test.each(REFUSALS)('a mistake says "%s"', (words, call) => {
    expect(call).toThrow(
      expect.objectContaining({ code: 'INVALID_ARGUMENT', message: expect.stringContaining(words) }),
    );
  });
});

describe.each(['CPU:0', 'REFERENCE:0', 'STORING:0'])('on %s', (device) => {
  const isWide = ({ inputs, outputs }: Record<'inputs' | 'outputs', readonly TensorSpec[]>) =>
    ![...inputs, ...outputs].some(({ dtype }) => isNarrow(dtype));
  beforeEach(async () => {
    await ctx.register(referenceDevice('REFERENCE:0'));
    await ctx.register(referenceDevice('STORING:0', (name, op) => name === 'Cast' || isWide(op)));
  });
  const MANY = 2 ** 17;
  const many = () => ops.ones(ctx, [MANY], 'float16');
  const first = (x: Tensor) => ops.slice(x, [0], [1]);

  // prettier-ignore
  const RESULTS: [string, () => Tensor, unknown[]][] = [
    ['a mean of more than float16 can count', () => ops.mean(many()), ['float16', 1]],
    ['its gradient', () => first(gradientOf(ops.mean, many(), 2 ** 10)), ['float16', 2 ** -7]],
    ['the gradient of as many ties', () => first(gradientOf(ops.max, many(), 2 ** 10)), ['float16', 2 ** -7]],
    ['a softmax of as many', () => first(ops.softmax(many())), ['float16', 2 ** -17]],
    ['the gradient of a cast to float16', () => gradientOf((x) => ops.cast(x, 'float16'), ctx.tensor(0.1, { dtype: 'float64' }), 3), ['float64', 3]],
    ['the gradient of a cast to bfloat16', () => gradientOf((x) => ops.cast(x, 'bfloat16'), ctx.tensor(0.1), 3), ['float32', 3]],
    ['a gradient whose factors overflow', () => gradientOf(ops.reciprocal, half(2 ** -9), 2 ** -10), ['float16', -256]],
    ['a broadcast gradient', () => gradientOf((x) => ops.add(ops.zeros(ctx, [1024], x.dtype), x), ctx.tensor(1, { dtype: 'bfloat16' })), ['bfloat16', 1024]],
    ['overflow', () => ops.mul(half([300, -300]), 300), ['float16', Infinity, -Infinity]],
    ['an infinite operand', () => ops.maximum(half([1]), -Infinity), ['float16', 1]],
    ['-0 and NaN in comparisons', () => ops.equal(half([-0, NaN]), half([0, NaN])), ['bool', 1, 0]],
    ['-0 in argWhere', () => ops.argWhere(half([-0, 2, 0])), ['int64', 1n]],
    ['a range', () => ops.range(ctx, 0, 1, 0.25, 'bfloat16'), ['bfloat16', 0, 0.25, 0.5, 0.75]],
    ['one-hot', () => ops.oneHot(ctx.tensor(Int32Array.of(1)), 2, { dtype: 'float16', off: -1 }), ['float16', -1, 1]],
    ['a resize', () => ops.resizeBilinear(ops.reshape(bytes([-128, 127]), [1, 1, 2, 1]), [1, 4]), ['float32', -128, -0.5, 127, 127]],
    ['int8 wrapping', () => ops.add(bytes([127, -128]), [1, -1]), ['int8', -128, 127]],
    ['an int8 mean, which does not wrap', () => ops.mean(bytes([127, 127, 126])), ['int8', 126]],
    ['the largest of no int8', () => ops.max(bytes([])), ['int8', -128]],
    ['the smallest of no int8', () => ops.min(bytes([])), ['int8', 127]],
    ['the largest of no float16', () => ops.max(half([])), ['float16', -Infinity]],
  ];
  test.each(RESULTS)('%s', (_, work, want) => {
    expect(read(ctx.device(device, work))).toEqual(want);
  });

  test.each(HALVES)('uniform %s values stay below 1', (dtype) => {
    const drawn = ctx.device(device, () => ops.randomUniform(ctx, [20000], { seed: 1, dtype }));
    expect([ops.min(drawn), ops.max(drawn)].map((x) => x.dataSync()[0])).toEqual([
      0,
      1 - 2 ** (dtype === 'float16' ? -10 : -7),
    ]);
  });

  test('batch norm takes 16-bit images with float32 statistics', () => {
    const normalize = (x: Tensor) => ops.batchNorm(x, { scale: [2], offset: [1], training: true, epsilon: 0 }).y;
    const x = ctx.tensor([-1000, 1000], { shape: [1, 1, 2, 1], dtype: 'float16', device });
    expect([read(normalize(x)), read(gradientOf(normalize, x))]).toEqual([
      ['float16', -1, 3],
      ['float16', 0, 0],
    ]);
  });
});

describe.each(NARROW)('a plugin that does not ask for %s', (dtype) => {
  const seen = new Set<string>();
  const note = (...specs: readonly TensorSpec[]) => specs.forEach((spec) => seen.add(spec.dtype));
  const noteOp = ({ inputs, outputs }: Record<'inputs' | 'outputs', readonly TensorSpec[]>) =>
    note(...inputs, ...outputs);
  beforeEach(() => seen.clear());

  /** Casts to the dtype, computes in it, and casts back, eagerly and traced. */
  function expectWorks(device: string): void {
    const f = (x: Tensor) => {
      const narrow = ops.cast(ops.neg(x), dtype);
      return ops.cast(ops.reshape(ops.neg(ops.add(narrow, ctx.tensor([1, 1], { dtype }))), [2]), 'float32');
    };
    for (const each of [f, ctx.fn(f)])
      expect(read(ctx.device(device, () => each(ctx.tensor([3, 5]))))).toEqual(['float32', 2, 4]);
    expect([...seen]).toContain('float32');
    expect([...seen]).not.toContain(dtype);
  }

  test.each([false, true])('as a device (under a wrapper: %s)', async (isWrapped) => {
    const device = defineDevice({
      name: 'OLD:0',
      copyIn: (host): TensorData => (note(host), host.data),
      copyOut: (data) => data,
      supports: (op) => (noteOp(op), true),
      execute: (op: DeviceOp<TensorData>, host) =>
        runReference(
          host.record(op.name)!,
          op,
          op.inputs.map(({ payload }) => payload),
        ),
    });
    const over = await ctx.register(device);
    expectWorks((isWrapped ? await ctx.register(wrapDevice({ name: 'WRAP:0', over })) : over).name);
  });

  test('as a kernel', async () => {
    const run = (op: DeviceOp<TensorData>) => (noteOp(op), [(op.inputs[0].payload as Float32Array).map((x) => -x)]);
    await ctx.use(
      definePlugin({
        name: 'old',
        apiVersion: API_VERSION,
        setup: (host) => host.registerKernel({ op: 'Neg', deviceType: 'CPU', run }),
      }),
    );
    expectWorks('CPU:0');
  });

  test('as a custom device', async () => {
    const device = await ctx.register(
      defineDevice<Tensor>({
        name: 'OLD:0',
        kind: 'custom',
        copyIn: ({ tensor }, host) => (note(tensor), host.retain(tensor)),
        copyOut: (inner, _, host) => host.retain(inner),
        execute: (op) => (op.outputs?.forEach((spec) => note(spec)), []),
      }),
    );
    const x = ctx.tensor([1], { device });
    for (const call of [() => ops.cast(x, dtype), () => ctx.tensor([1], { dtype, device })])
      expect(call).toThrow(dtype);
    expect([...seen]).toEqual(['float32']);
  });

  test.each([attr.type(), attr.type(FLOAT_TYPES)])('as an op (%#)', async (T) => {
    const record = defineOp({
      name: 'Old',
      inputs: [{ name: 'x', type: 'T' }],
      attrs: { T },
      infer: ({ inputs }) => (note(...inputs), inputs),
      reference: ({ inputs }) => [inputs[0].data],
    });
    await ctx.use(definePlugin({ name: 'old', apiVersion: API_VERSION, setup: (host) => host.registerOp(record) }));
    expect(() => ctx.execute('Old', [ctx.tensor([1], { dtype })])).toThrow(`dtype ${dtype} is not allowed`);
    expect([...seen]).toEqual([]);
  });
});
