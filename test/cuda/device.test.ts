// The CUDA device as programs meet it: cards, memory, bad data, precision and optional libraries.
import { API_VERSION, attr, defineOp, expr, type Tensor } from 'tensoryard';
import { cudaDevice, cudaStatus } from 'tensoryard/devices/cuda';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { expectReject, expectThrow, open } from '../support/core.js';
import { CLI, outputOf } from '../support/processes.js';
import { addGpus, figuresOf, growthOf, librariesWithout, nodeWith, on, sharedGpu } from './devices.js';
import { HAS_CUDA, ON_CARD, ON_STAND_IN, standIn, testWithNvrtc } from './support.js';

test('bad options are refused', () => {
  expectThrow(() => cudaDevice({ card: 0 } as never), 'INVALID_ARGUMENT', "unknown option 'card'");
  expectThrow(() => cudaDevice({ index: -1 }), 'INVALID_ARGUMENT', 'index');
  expectThrow(() => cudaDevice({ math: 'bfloat16' } as never), 'INVALID_ARGUMENT', 'tf32');
  expectThrow(() => cudaDevice({ memoryLimit: 0 }), 'INVALID_ARGUMENT', 'memoryLimit');
});

describe.runIf(HAS_CUDA)('cards', () => {
  test('are listed, and chosen by index', async () => {
    const [ctx, { devices }] = [await open(), await cudaStatus()];
    if (ON_STAND_IN) expect(devices).toHaveLength(2);
    const last = devices.at(-1)!;
    const [gpu] = await addGpus(ctx, [last.index]);
    expect(await gpu.card()).toMatchObject({ ...last, computeCapability: expect.stringMatching(/^\d+\.\d$/) });
    expect(ctx.listDevices().at(-1)!.properties).toEqual({
      model: last.name,
      driver: expect.stringMatching(/^CUDA \d+\.\d$/),
      memoryBytes: last.memoryBytes,
      computeCapability: last.computeCapability,
    });
    await expectReject(cudaDevice({ index: devices.length }), 'NOT_FOUND', `no card ${devices.length}`, last.name);
    expect(await outputOf(nodeWith({}, CLI, 'devices', '--cards'))).toContain(last.name);
  });

  test.runIf(ON_STAND_IN)('that are newer than NVRTC are given PTX', async () => {
    standIn.with('capability', 130);
    const ctx = await open();
    const [gpu] = await addGpus(ctx, [0]);
    expect(await ops.neg(ctx.tensor(3, { device: gpu })).array()).toBe(-3);
  });

  test.runIf(ON_STAND_IN)('get back all that a device took, when it closes', async () => {
    const LIVE = ['deviceBytes', 'pinnedBytes', 'contexts', 'streams', 'events', 'modules', 'graphs', 'executables'];
    const names = [...LIVE, 'programs', 'libraryHandles', 'descriptors'];
    const left = await standIn.growthOf(names, async () => {
      const ctx = await open();
      const [gpu] = await addGpus(ctx, [0]);
      const f = ctx.fn((x: Tensor) => {
        const image = ops.reshape(ops.matMul(x, x), [2, 2, 2, 2]);
        return ops.gather(ops.conv2d(image, image), ctx.tensor([0], { dtype: 'int32' }));
      });
      ctx.device(gpu, () => Array.from({ length: 5 }, () => f(ops.ones(ctx, [4, 4]))));
      await ctx.sync();
      expect(figuresOf(ctx, gpu).totalReplays).toBeGreaterThan(0);
      await ctx.close();
    });
    expect(left).toEqual(Object.fromEntries(names.map((name) => [name, 0])));
  });
});

describe.runIf(HAS_CUDA)('a CUDA device', () => {
  const fixture = sharedGpu();
  const put = (values, options?) => fixture.ctx.tensor(values, { device: fixture.gpu, ...options });
  const int32 = (values) => put(values, { dtype: 'int32' });
  const onGpu = (body: () => Promise<unknown>) => () => on(fixture.ctx, fixture.gpu, body);
  const growth = (work: () => unknown) => growthOf(fixture.ctx, fixture.gpu, work);

  test(
    'moves tensors of any length there and back, with many under way',
    onGpu(async () => {
      const lengths = [0, 1, 63, (2 << 20) - 1, 2 << 20, 5, (9 << 20) + 3, ...Array(40).fill(300_001)];
      const sent = lengths.map((length, k) => Buffer.alloc(length, `${k} is the number of this one`));
      const back = await Promise.all(sent.map((bytes) => put(new Uint8Array(bytes))).map((x) => x.data()));
      expect(sent.map((bytes, k) => bytes.equals(back[k] as Uint8Array))).toEqual(lengths.map(() => true));
    }),
  );

  test(
    'reuses buffers, and shares kernels between shapes',
    onGpu(async () => {
      const chain = (length: number) => () => {
        let x = ops.ones(fixture.ctx, [length, 3]);
        for (let i = 0; i < 700; i++) {
          using old = x;
          x = ops.add(old, [1, 2, 3]);
        }
        expect(x.dataSync().at(-1)).toBe(2101);
      };
      await growth(chain(5));
      expect(await growth(chain(11))).toMatchObject({ totalCompilations: 0, totalBuffers: 0, bufferBytes: 0 });
      await fixture.ctx.clearCaches();
      expect(figuresOf(fixture.ctx, fixture.gpu)).toMatchObject({ idleBytes: 0, kernels: 0 });
      expect(await growth(chain(11))).toMatchObject({ totalCompilations: 0 });
    }),
  );

  test(
    "runs a plugin's elementwise op from its expression",
    onGpu(async () => {
      const Scale = defineOp({
        name: 'Scale',
        inputs: [{ name: 'x', type: 'float32' }],
        attrs: { by: attr.float() },
        infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
        scalar: ([x], { by }) => expr.mul(x, by),
      });
      await fixture.ctx.use({ name: 'scale', apiVersion: API_VERSION, setup: (host) => host.registerOp(Scale) });
      const scale = (by: number) => (x: Tensor) => fixture.ctx.execute('Scale', [x], { by })[0];
      const results = [scale(3), scale(-Infinity), fixture.ctx.fn(scale(5))].map((f) => f(put([2])).array());
      expect(await Promise.all(results)).toEqual([[6], [-Infinity], [10]]);
    }),
  );

  test.each([
    ['GatherV2', () => ops.gather(put([1, 2]), int32([0, 1, -3, 2e9])), 'indices[2] = -3 is not in [0, 2)'],
    ['GatherV2', () => ops.gather(put([1, 2]), put([2n ** 32n], { dtype: 'int64' })), '4294967296 is not in [0, 2)'],
    [
      'UnsortedSegmentSum',
      () => ops.unsortedSegmentSum(put([1, 2]), int32([-1, 4e8]), 40),
      'segment_ids[1] = 400000000',
    ],
    [
      'SparseSoftmaxCrossEntropyWithLogits',
      () => ops.sparseSoftmaxCrossEntropy(put([[1, 2]]), int32([2e9])),
      'labels[0] is 2000000000',
    ],
    ['FloorMod', () => ops.mod(int32([1, 2]), int32([1, 0])), 'division by zero'],
    ['Pow', () => ops.pow(int32([1, 2]), int32([1, -4])), 'the power -4'],
  ])('poisons what follows from bad data in %s, and nothing else (%#)', (op, bad, message) =>
    onGpu(async () => {
      const [before, poisoned, after] = [ops.neg(put(1)), bad(), ops.neg(put(2))];
      // Its own indices are out of range too, but only because of the first failure.
      const follower = ops.gather(put([1]), ops.add(ops.cast(poisoned, 'int32'), 5));
      const error = await expectReject(fixture.ctx.sync(), 'INVALID_ARGUMENT', message);
      expect([error.op, error.device, error.message.includes('more failed')]).toEqual([op, fixture.gpu.name, false]);
      for (const tensor of [poisoned, follower, ops.neg(poisoned)]) await expect(tensor.data()).rejects.toBe(error);
      expect([await before.array(), await after.array()]).toEqual([-1, -2]);
      await fixture.ctx.sync();
    })(),
  );

  test.runIf(ON_STAND_IN)(
    'fails an op whose kernel does not compile, and goes on',
    onGpu(async () => {
      standIn.with('refusePrograms', 1);
      expect((await expectReject(ops.erf(put(0)).data(), 'INTERNAL', 'NVRTC', 'refuses this program')).op).toBe('Erf');
      standIn.set('refusePrograms', 0);
      expect(await ops.erf(put(0)).array()).toBe(0);
    }),
  );

  test(
    'is timed by the profiler, node by node',
    onGpu(async () => {
      const profile = profiler();
      await fixture.ctx.use(profile);
      fixture.ctx.fn((x: Tensor) => ops.neg(ops.exp(x)))(ops.neg(put([1, 2])));
      await fixture.ctx.sync();
      profile.stop();
      expect(profile.rows().map(({ op }) => op)).toEqual(expect.arrayContaining(['Neg', 'Exp+Neg']));
    }),
  );
});

describe.runIf(HAS_CUDA)('memory', () => {
  test.each(['memoryLimit', ...(ON_STAND_IN ? ['the card is full'] : [])])(
    'that runs out (%s) fails that op alone, once idle buffers have been given up',
    async (why) => {
      const ctx = await open();

      const [device] = await addGpus(ctx, [0], why === 'memoryLimit' ? { memoryLimit: 16 << 20 } : {});
      // As when another program has taken the rest of the card.
      if (why !== 'memoryLimit') standIn.with('memoryBytes', 16 << 20);
      const filled = (mebibytes: number, value = 1) =>
        ctx.tensor(new Float32Array(mebibytes << 18).fill(value), { device });
      const small = ctx.tensor(2, { device });
      await ctx.tidy(async () => {
        const held = filled(10);
        await expectReject(filled(8).data(), 'RESOURCE_EXHAUSTED', why, 'tidy');
        const [before, refused, after] = [ops.neg(small), ops.neg(held), ops.neg(small)];
        expect((await expectReject(ops.sum(refused).data(), 'RESOURCE_EXHAUSTED', why)).op).toBe('Neg');
        using traced = ctx.fn((x: Tensor) => ops.sum(ops.reverse(x, [0])));
        await expectReject(traced(held).data(), 'RESOURCE_EXHAUSTED', why);
        expect([await before.array(), await after.array()]).toEqual([-2, -2]);
      });
      expect((await filled(12, 7).data()).at(-1)).toBe(7);
      await ctx.sync();
    },
  );

  test.runIf(ON_STAND_IN)(
    'is asked for by an op on 2^31 - 1 elements, and one on more is refused for its size',
    async () => {
      const ctx = await open();
      standIn.with('memoryBytes', 2 ** 33);
      const [gpu] = await addGpus(ctx, [0], { memoryLimit: 16 << 20 });
      const spread = (...shape: number[]) => ops.any(ops.broadcastTo(ctx.tensor(true, { device: gpu }), shape)).data();
      await expectReject(spread(2 ** 31 - 1), 'RESOURCE_EXHAUSTED', 'memoryLimit');
      await expectReject(spread(2, 2 ** 30), 'RESOURCE_EXHAUSTED', `up to ${2 ** 31 - 1} elements`);
    },
  );

  test.runIf(ON_CARD)('that no card has is refused by the driver, and the device goes on', async () => {
    const ctx = await open();
    const [gpu] = await addGpus(ctx, [0]);
    const { memoryBytes } = await gpu.card();
    // One graph asks for all its intermediate values at once, so this takes nothing from other tests on the card.
    const count = Math.ceil(memoryBytes / 2 ** 33) + 1;
    const greedy = ctx.fn((x: Tensor) => {
      const copies = Array.from({ length: count }, (_, i) => ops.tile(ops.add(x, i), [2 ** 20, 1]));
      return ops.sum(ops.addN(copies));
    });
    await on(ctx, gpu, async () => {
      await expectReject(
        greedy(ops.ones(ctx, [1, 2 ** 10], 'float64')).data(),
        'RESOURCE_EXHAUSTED',
        'the card is full',
      );
      expect(await ops.neg(ctx.tensor(1)).array()).toBe(-1);
    });
  });
});

describe.runIf(HAS_CUDA)('products and convolutions', () => {
  /** The largest error of each, where results are near 1. */
  async function errorsOf(options = {}) {
    const ctx = await open({ blas: false });
    const [gpu] = await addGpus(ctx, [0], options);
    const noise = (seed: number, ...shape: number[]) => ops.mul(ops.randomNormal(ctx, shape, { seed }), 0.25);
    const [size, channels] = ON_CARD ? [256, 64] : [24, 4];
    const [image, filter] = [
      [2, 8, 8, channels],
      [2, 2, channels, channels],
    ];
    const same = { padding: 'SAME' } as const;
    const calls: [(a: Tensor, b: Tensor) => Tensor, number[], number[]][] = [
      [ops.matMul, [size, size], [size, size]],
      [ops.matMul, [2, size, size], [2, size, size]],
      [(x, w) => ops.conv2d(x, w, same), image, filter],
      [(w, dy) => ops.conv2dBackpropInput(image, w, dy, same), filter, image],
      [(x, dy) => ops.conv2dBackpropFilter(x, filter, dy, same), image, image],
    ];
    const errors = calls.map(([f, ...shapes]) => {
      const [a, b] = shapes.map((shape, seed) => noise(seed, ...shape));
      const got = f(a.to(gpu), b.to(gpu));
      expect(got.device).toBe(gpu.name);
      return ops.max(ops.abs(ops.sub(got.to('CPU:0'), f(a, b)))).dataSync()[0] as number;
    });
    return { errors, card: await gpu.card() };
  }

  test('are computed in float32', async () => {
    expect(Math.max(...(await errorsOf()).errors)).toBeLessThan(1e-5);
  });

  test("round their operands with math: 'tf32'", async () => {
    const { errors, card } = await errorsOf({ math: 'tf32' });
    expect(Math.max(...errors)).toBeLessThan(5e-3);
    // A real library is free not to round, and cards before Ampere cannot.
    if (ON_STAND_IN) expect(Math.min(...errors)).toBeGreaterThan(2e-5);
    else if (card.cublas && Number(card.computeCapability) >= 8) expect(errors[0]).toBeGreaterThan(2e-5);
  });

  test.runIf(ON_STAND_IN).each([
    { missing: [], products: 2, convolutions: 3 },
    { missing: ['cudnn'], products: 2, convolutions: 0 },
    { missing: ['cublas'], products: 0, convolutions: 0 },
  ])('are right without $missing', async ({ missing, ...calls }) => {
    vi.stubEnv('TENSORYARD_CUDA_PATH', librariesWithout(...missing));
    onTestFinished(() => void vi.unstubAllEnvs());
    const seen = await standIn.growthOf(Object.keys(calls), async () => {
      const { errors, card } = await errorsOf();
      expect(card).toMatchObject({ cublas: calls.products > 0, cudnn: calls.convolutions > 0 });
      expect(Math.max(...errors)).toBeLessThan(1e-5);
    });
    expect(seen).toEqual(calls);
  });

  test.runIf(ON_STAND_IN).each([
    { dtype: 'float16', capability: 75, products: 2 },
    { dtype: 'bfloat16', capability: 90, products: 2 },
    { dtype: 'bfloat16', capability: 75, products: 0 },
  ] as const)(
    'of $dtype make $products calls of cuBLAS at capability $capability',
    async ({ dtype, capability, products }) => {
      standIn.with('capability', capability);
      const ctx = await open({ blas: false });
      const [gpu] = await addGpus(ctx, [0], { math: 'tf32' });
      const seen = await standIn.growthOf(['products'], async () => {
        for (const shape of [
          [2, 12],
          [2, 2, 6],
        ]) {
          const x = ctx.tensor(
            Array.from({ length: 24 }, (_, i) => 3 * i - 20),
            { dtype, shape },
          );
          const square = (y: Tensor) => ops.matMul(y, y, { transposeB: true }).array();
          expect(await square(x.to(gpu))).toEqual(await square(x));
        }
      });
      expect(seen).toEqual({ products });
    },
  );

  test.runIf(ON_STAND_IN)('are right when cuDNN declines them', async () => {
    standIn.with('refuseConvolutions', 1);
    expect(Math.max(...(await errorsOf()).errors)).toBeLessThan(1e-5);
  });
});

testWithNvrtc();
