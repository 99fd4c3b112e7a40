// The composite ops that are kernels of their own on a GPU, and an optimizer's fused update, against the CPU.
import fc from 'fast-check';
import { sgd, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { attr, defineOp, type DType, type HostTensor } from 'tensoryard/sdk';
import { beforeAll, expect, test } from 'vitest';
import { Draw, streamFrom, tensorOf, type Call } from '../cpu/kernels/draw.js';
import { difference, referenceOf, runOn } from '../cpu/kernels/reference.js';
import { SEED, SOAK } from '../support/soak.js';

interface GpuFixture {
  ctx: Context;
  gpu: { name: string };
}

function noise(...shape: number[]): HostTensor {
  const next = streamFrom(shape.reduce((seed, length) => 31 * seed + length));
  return tensorOf('float32', shape, () => 2 * next() - 1);
}

/** @param isWhole Also tries the calls that each need kernels of their own, which a software adapter is slow to compile. */
export function testLayers(
  fixture: GpuFixture,
  { isWhole, has64Bits }: { isWhole: boolean; has64Bits: boolean },
): void {
  const profile = profiler();
  beforeAll(() => fixture.ctx.use(profile).then(() => undefined));

  /** The kernels that some work runs on the GPU. */
  async function kernelsOf(work: () => unknown): Promise<string[]> {
    const { ctx, gpu } = fixture;
    await ctx.sync();
    profile.clear();
    await ctx.tidy(() => ctx.device(gpu, work));
    await ctx.sync();
    const rows = profile.rows().filter(({ op, device }) => device === gpu.name && !op.startsWith('Copy'));
    return rows.flatMap(({ op, calls }) => Array<string>(calls).fill(op)).sort();
  }

  async function check(call: Call, isFused = true): Promise<void> {
    const { ctx } = fixture;
    const widen = (x: HostTensor) => (x.dtype === 'bool' ? x : tensorOf('float64', x.shape, (i) => Number(x.data[i])));
    const wanted = await ctx.device('CPU:0', () => runOn(ctx, { ...call, inputs: call.inputs.map(widen) }));
    let got!: HostTensor[];
    const kernels = await kernelsOf(async () => (got = await runOn(ctx, call)));
    const label = `${call.name} ${call.inputs.map(({ shape }) => `[${shape}]`)} ${JSON.stringify(call.attrs)}`;
    expect(kernels.join() === call.name, `${label} ran ${kernels}`).toBe(isFused);
    got.forEach(({ dtype, data }, i) => expect(difference(data, { ...wanted[i], dtype }), label).toBeUndefined());
  }

  async function checkBothWays([query, key, value, ...mask]: HostTensor[], attrs: Call['attrs']) {
    const dy = noise(...query.shape.with(3, value.shape[3]));
    await check({ name: 'Attention', inputs: [query, key, value, ...mask], attrs });
    await check({ name: 'AttentionGrad', inputs: [query, key, value, dy, ...mask], attrs });
  }

  // Each line needs four kernels of its own.
  const kinds = [
    { mask: 'float32', depths: [1, 20] },
    { mask: 'no', depths: [65, 128] },
    { mask: 'bool', depths: [1, 128] },
  ] as const;
  test.each(SOAK > 1 ? kinds : kinds.slice(0, isWhole ? 2 : 1))(
    'attention of random sizes, with $mask mask and depths in $depths',
    { timeout: 120_000 * SOAK },
    ({ mask, depths: [least, most] }) => {
      const property = fc.asyncProperty(fc.noBias(fc.gen()), (generate) => {
        const draw = new Draw(generate, false);
        const length = () => draw.oneOf(1, draw.int(9, 33), draw.int(34, most > 64 ? 70 : 128));
        const [batch, keyHeads, queries, keys] = [draw.int(1, 2), draw.int(1, 2), length(), length()];
        const heads = keyHeads * Math.max(draw.int(1, 3), Math.ceil(65 / (queries * keys)));
        const [depth, valueDepth] = [draw.int(least, most), draw.int(least, most)];
        const [next, hidden] = [streamFrom(keys), draw.oneOf(0.1, 0.95)];
        const shape = draw.narrowed([batch, heads, queries, keys]);
        const element = () => (mask === 'bool' ? Number(next() > hidden) : next() > hidden ? next() : -Infinity);
        const inputs = [
          noise(batch, heads, queries, depth),
          noise(batch, keyHeads, keys, depth),
          noise(batch, keyHeads, keys, valueDepth),
          ...(mask === 'no' ? [] : [tensorOf(mask, shape, element)]),
        ];
        return checkBothWays(inputs, { scale: draw.oneOf(0.3, -0.7), causal: draw.bool() });
      });
      return fc.assert(property, { seed: SEED, numRuns: 4 * SOAK, endOnFailure: true });
    },
  );

  test.each([
    [70, 200],
    [150, 67],
  ])('causal attention of %i queries and %i keys', (queries, keys) =>
    checkBothWays([noise(1, 2, queries, 3), noise(1, 1, keys, 3), noise(1, 1, keys, 64), noise(keys)], {
      scale: 2,
      causal: true,
    }),
  );

  test('attention is decomposed for deeper heads, for tiny ones, and for one query with many keys', async () => {
    for (const [queries, keys, depth] of [
      [2, 33, 129],
      [2, 2, 2],
      [1, 129, 2],
    ]) {
      const [query, key] = [queries, keys].map((length) => noise(1, 1, length, depth));
      await check({ name: 'Attention', inputs: [query, key, key], attrs: { scale: 0.1 } }, false);
    }
  });

  test('attention keeps what is not finite out of a query that sees no key', async () => {
    const x = noise(1, 2, 9, 9);
    const spoiled = tensorOf('float32', x.shape, (i) => (i % 81 < 9 ? NaN : (x.data[i] as number)));
    const mask = tensorOf('float32', [9, 9], (i) => (i < 9 ? -Infinity : 0));
    await check({ name: 'Attention', inputs: [x, x, spoiled, mask], attrs: { scale: 1 } });
    await check({ name: 'AttentionGrad', inputs: [x, x, x, spoiled, mask], attrs: { scale: 1 } });
  });

  test('attention takes scores that are far apart, or not finite, as its decomposition does', async () => {
    const [query, key] = [noise(1, 1, 4, 2), noise(1, 1, 100, 2)];
    const rows = [(j: number) => 200 * j, (j: number) => (j < 70 ? -1e30 : 0), (j: number) => (j === 80 ? NaN : 0)];
    const mask = tensorOf('float32', [4, 100], (i) => rows[Math.floor(i / 100)]?.(i % 100) ?? Infinity);
    await check({ name: 'Attention', inputs: [query, key, key, mask], attrs: { scale: 1 } });
  });

  const tensorsOf = (...all: HostTensor[]) => all.map(({ data, shape }) => fixture.ctx.tensor(data, { shape }));

  test.each([
    { dtype: 'float32', maskType: 'float32', keyHeads: 2, digits: 4 },
    ...(isWhole ? ([{ dtype: 'bfloat16', maskType: 'bool', keyHeads: 1, digits: 1 }] as const) : []),
  ] as const)(
    'attention on the heads of a split $dtype projection moves no data',
    async ({ dtype, maskType, keyHeads, digits }) => {
      const { ctx } = fixture;
      const swap = (x: Tensor) => ops.transpose(x, [0, 2, 1, 3]);
      const widths = [2, keyHeads, keyHeads].map((heads) => heads * 5);
      const layer = ([projected, dy, mask]: Tensor[]) => {
        const tape = ctx.tape();
        tape.watch(projected);
        const y = tape.record(() => {
          const [q, k, v] = ops.split(projected, widths, 1).map((x) => swap(ops.reshape(x, [2, 35, -1, 5])));
          return ops.reshape(swap(ops.attention(q, k, v, { causal: true, mask })), [-1, 10]);
        });
        return [y, tape.gradient(y, projected, { upstream: dy })!];
      };
      const valuesOf = (results: Tensor[]) => results.flatMap((x) => [...x.dataSync()] as number[]);
      const inputs = tensorsOf(noise(70, 10 + 10 * keyHeads), noise(70, 10)).map((x) => ops.cast(x, dtype));
      inputs.push(ops.cast(ops.relu(tensorsOf(noise(35))[0]), maskType));
      const wanted = valuesOf(ctx.device('CPU:0', () => layer(inputs)));
      using traced = ctx.fn(layer);
      let got!: number[];
      const kernels = await kernelsOf(() => (got = valuesOf(traced(inputs))));
      expect(kernels).toEqual(['Attention', 'AttentionGrad']);
      expect(got).toEqual(wanted.map((value) => expect.closeTo(value, digits)));
    },
  );

  test.each([1, 37, 1028])('a normalisation of rows of %i is one kernel', async (columns) => {
    const [x, scale, bias] = [noise(2, 3, columns), noise(columns), tensorOf('float32', [columns], (i) => i % 3)];
    await check({ name: 'LayerNorm', inputs: [x, scale, bias], attrs: { epsilon: 0.01 } });
    await check({ name: 'RmsNorm', inputs: [x, scale], attrs: { epsilon: 0.5 } });
  });

  test.each<DType>(['int32', 'int8', ...(has64Bits ? (['int64', 'uint8'] as const) : [])])(
    'each bitwise op on %s is one kernel',
    async (dtype) => {
      const edges = [0, 1, -1, 7, 8, 31, 32, 63, 64, -128, 2 ** 31 - 1, -(2 ** 31), 2 ** 52 + 5];
      const [x, y] = [[edges.length, 1], [edges.length]].map((shape) => tensorOf(dtype, shape, (i) => edges[i]));
      for (const name of ['BitwiseAnd', 'BitwiseOr', 'BitwiseXor', 'LeftShift', 'RightShift', 'Invert']) {
        const call = { name, inputs: name === 'Invert' ? [x] : [x, y] };
        const run = async () => expect((await runOn(fixture.ctx, call))[0].data).toEqual(referenceOf(call)[0].data);
        expect(await kernelsOf(run)).toEqual([name]);
      }
    },
  );

  test('an activation is one kernel', async () => {
    const inputs = [tensorOf('float32', [41], (i) => (i - 20) / 3)];
    for (const approximate of [false, true]) await check({ name: 'Gelu', inputs, attrs: { approximate } });
    await check({ name: 'Silu', inputs });
  });

  test('the updates of small variables of one size are one kernel', async () => {
    const { ctx, gpu } = fixture;
    const stepOn = (device: string) =>
      ctx.device(device, () => {
        const variables = tensorsOf(noise(6), noise(2, 3)).map((x) => ctx.variable(x));
        const [optimizer, gradients] = [sgd(variables, { learningRate: 0.5 }), tensorsOf(noise(6), noise(2, 3))];
        const step = ctx.fn((given: Tensor[]) => optimizer.apply(given), { donate: true });
        return () => (step(gradients), variables.flatMap((each) => [...each.read().dataSync()]));
      });
    const [onGpu, onCpu] = [gpu.name, 'CPU:0'].map(stepOn);
    expect(onGpu()).toEqual(onCpu());
    const wanted = onCpu();
    expect((await kernelsOf(() => expect(onGpu()).toEqual(wanted))).length).toBe(1);
  });

  test("a plugin's op is not mistaken for the standard one of its name", async () => {
    const { ctx, gpu } = fixture;
    const [x, scale] = tensorsOf(noise(2, 3), noise(3));
    const call = () => ctx.device(gpu, () => [...ctx.execute('RmsNorm', [x, scale])[0].dataSync()]);
    call();
    const own = defineOp({
      name: 'RmsNorm',
      inputs: ['x', 'scale'].map((name) => ({ name, type: 'T' })),
      attrs: { T: attr.type(['float32']), epsilon: attr.float(1e-5) },
      infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
      reference: () => [new Float32Array(6).fill(7)],
    });
    await ctx.use({ name: 'own-norm', apiVersion: 1, setup: (host) => host.registerOp(own) });
    expect(call()).toEqual([7, 7, 7, 7, 7, 7]);
  });

  test('a traced normalisation joins its neighbours, unless fuse is false', async () => {
    const { ctx } = fixture;
    const layer = (x: Tensor, scale: Tensor) => ops.tanh(ops.layerNorm(ops.add(x, scale), scale, scale));
    const [x, scale] = tensorsOf(noise(12, 12), noise(12));
    const wanted = ctx.device('CPU:0', () => layer(x, scale)).dataSync();
    for (const fuse of [true, false]) {
      using traced = ctx.fn(layer, { fuse });
      const run = () => difference(traced(x, scale).dataSync(), { dtype: 'float32', shape: x.shape, data: wanted });
      const kernels = await kernelsOf(() => expect(run()).toBeUndefined());
      expect(kernels).toEqual(fuse ? ['AddV2+LayerNorm+Tanh'] : ['AddV2', 'LayerNorm', 'Tanh']);
    }
  });
}
