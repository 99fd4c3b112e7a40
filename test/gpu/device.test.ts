// The WebGPU device as programs meet it: adapters, fallback, graphs, limits and failures.
import { cpSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { API_VERSION, attr, defineOp, expr, type Tensor } from 'tensoryard';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, test } from 'vitest';
import { expectReject, expectThrow, full, open } from '../support/core.js';
import { ADAPTERS, HAS_GPU } from '../support/gpu.js';
import { CLI, node, outputOf, project, ROOT, run } from '../support/processes.js';
import { sharedGpu, TAMPERED } from './support.js';

const OPEN = `import { webgpuDevice } from 'tensoryard/devices/webgpu';
  await webgpuDevice().catch(({ code, message }) => console.log(code, message));`;

describe('without a GPU', () => {
  test('bad options are refused', () => {
    expectThrow(() => webgpuDevice({ adaptor: 0 } as never), 'INVALID_ARGUMENT', "unknown option 'adaptor'");
    expectThrow(() => webgpuDevice({ adapter: -1 }), 'INVALID_ARGUMENT', 'tensoryard devices');
  });

  test('a missing package is named, with the command that installs it', async () => {
    const folder = project({ 'copy/open.mjs': OPEN }, ['piscina', 'msgpackr', 'commander', 'import-meta-resolve']);
    for (const part of ['dist', 'package.json'])
      cpSync(join(ROOT, part), join(folder, 'copy', part), { recursive: true });
    expect(await outputOf(node(folder, 'copy/open.mjs'))).toMatch(
      /^FAILED_PRECONDITION webgpuDevice: .*npm install webgpu/,
    );
    const { stdout, stderr } = await node(folder, 'copy/dist/cli.js', 'devices', '--adapters');
    expect([stdout, stderr]).toEqual([expect.stringMatching(/none.\n.*npm install webgpu/), '']);
  });

  test.runIf(process.platform === 'linux')('a missing adapter is reported, with the remedy', async () => {
    const folder = project({ 'open.mjs': OPEN });
    const without = (...args: string[]) =>
      run(
        folder,
        'env',
        ...['VK_ICD_FILENAMES', 'VK_DRIVER_FILES'].map((name) => `${name}=${folder}/none.json`),
        process.execPath,
        ...args,
      );
    expect(await outputOf(without('open.mjs'))).toMatch(/^UNAVAILABLE webgpuDevice: WebGPU finds no adapter. Install/);
    const { stdout, stderr } = await without(CLI, 'devices');
    expect([stdout, stderr]).toEqual([expect.stringMatching(/CPU:0[^]*adapters: none.\nWebGPU finds no adapter/), '']);
  });
});

describe.skipIf(!HAS_GPU)('adapters', () => {
  test('are listed by the command, which marks software ones', async () => {
    const [{ name, software }] = ADAPTERS;
    const { stdout, stderr } = await node(ROOT, CLI, 'devices');
    expect(stderr).toBe('');
    expect(stdout.split('\n').find((line) => line.includes(name))).toContain(software ? 'software' : 'hardware');
    expect(software).toBe(/llvmpipe|swiftshader|basic render/i.test(name));
  });

  test('are chosen by number or by name', async () => {
    const ctx = await open();
    for (const [i, adapter] of [0, ADAPTERS[0].name.slice(1, 7).toUpperCase()].entries()) {
      const device = await ctx.register(webgpuDevice({ name: `GPU:${i}`, adapter }));
      expect(ADAPTERS[0]).toMatchObject(await device.adapter());
      const { description, vendor, software } = ADAPTERS[0];
      expect(ctx.listDevices().at(-1)!.properties).toEqual({
        model: expect.stringMatching(/\w/),
        driver: description,
        vendor,
        software,
        subgroupSize: software ? 1 : expect.any(Number),
      });
    }
    await expectReject(webgpuDevice({ adapter: 'Voodoo' }), 'NOT_FOUND', 'Voodoo', ADAPTERS[0].name);
  });

  const driver = process.env.VK_ICD_FILENAMES;
  test.runIf(driver && ADAPTERS.length === 1)('that are identical are told apart through the environment', async () => {
    const folder = project({
      'twin.json': readFileSync(driver!, 'utf8'),
      'twins.mjs': `import { createContext } from 'tensoryard';
        import { webgpuDevice } from 'tensoryard/devices/webgpu';
        const ctx = await createContext({ blas: false });
        await webgpuDevice({ adapter: 1 }).catch(({ code, message }) => console.log(code, message));
        await ctx.register(webgpuDevice());
        process.env.VK_ICD_FILENAMES = process.env.VK_ICD_FILENAMES.split(':')[1];
        await webgpuDevice({ adapter: 1 }).catch(({ code }) => console.log(code));
        console.log(await ctx.tensor(3, { device: await ctx.register(webgpuDevice({ name: 'GPU:1' })) }).array());`,
    });
    const withTwins = (...args: string[]) =>
      outputOf(run(folder, 'env', `VK_ICD_FILENAMES=${driver}:${folder}/twin.json`, process.execPath, ...args));
    expect(await withTwins(CLI, 'devices', '--adapters')).toContain('cannot tell adapter 1 from 0');
    expect(await withTwins('twins.mjs')).toMatch(/^UNIMPLEMENTED .*"Identical cards".*\nNOT_FOUND\n3\n$/);
  });
});

describe.skipIf(!HAS_GPU)('a WebGPU device', () => {
  const fixture = sharedGpu();
  const put = (values, options?) => fixture.ctx.tensor(values, { device: fixture.gpu, ...options });
  const int32 = (values) => put(values, { dtype: 'int32' });
  const onGpu = (body: () => Promise<unknown>) => () => fixture.ctx.tidy(() => fixture.ctx.device(fixture.gpu, body));
  function growthOf(work: () => unknown): Record<string, number> {
    const before = fixture.figures();
    fixture.ctx.tidy(() => void work());
    return Object.fromEntries(Object.entries(fixture.figures()).map(([key, value]) => [key, value - before[key]]));
  }

  test(
    'leaves the dtypes that WebGPU lacks to the host, and says so',
    onGpu(async () => {
      const x = put([1, 2], { dtype: 'float64' });
      expect(fixture.ctx.explain('Sqrt', [x])).toMatchObject({
        reason: 'fallback',
        declined: { why: 'it does not store float64' },
      });
      const y = ops.cast(ops.neg(x), 'float32');
      expect([x.device, y.device, await y.array()]).toEqual([full('CPU:0'), fixture.gpu.name, [-1, -2]]);
    }),
  );

  test(
    'reuses buffers, shares pipelines between shapes, and batches submissions',
    onGpu(async () => {
      const chain = (length: number) => () => {
        let x = ops.ones(fixture.ctx, [length, 3]);
        for (let i = 0; i < 200; i++) {
          using old = x;
          x = ops.add(old, [1, 2, 3]);
        }
        expect(x.dataSync().at(-1)).toBe(601);
      };
      growthOf(chain(5));
      const growth = growthOf(chain(11));
      expect(growth).toMatchObject({ totalPipelines: 0, totalDispatches: 201, bufferBytes: 0 });
      expect(growth.totalSubmissions).toBeLessThan(150);
      const large = () => Array.from({ length: 50 }, () => ops.ones(fixture.ctx, [100_000]).dispose());
      expect(growthOf(large).totalBuffers).toBeLessThan(52);
      await fixture.ctx.clearCaches();
      expect(fixture.figures()).toMatchObject({ idleBytes: 0, pipelines: 0 });
    }),
  );

  test(
    'runs a traced function fused',
    onGpu(async () => {
      const f = (x: Tensor, w: Tensor, b: Tensor) =>
        ops.sum(ops.square(ops.transpose(ops.relu(ops.add(ops.matMul(x, w), b)))), 1);
      const inputs = [[9, 8], [8, 7], [7]].map((shape, seed) => ops.randomNormal(fixture.ctx, shape, { seed })) as [
        Tensor,
        Tensor,
        Tensor,
      ];
      const traced = fixture.ctx.fn(f);
      expect(await traced(...inputs).array()).toEqual(await f(...inputs).array());
      expect([f, traced].map((g) => growthOf(() => g(...inputs)).totalDispatches)).toEqual([6, 3]);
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

  test(
    'splits a dispatch of more than 65,535 workgroups',
    onGpu(async () => {
      const [rows, columns] = [2900, 2901];
      const positions = ops.add(
        ops.reshape(ops.range(fixture.ctx, 0, rows * columns, columns), [rows, 1]),
        ops.range(fixture.ctx, 0, columns),
      );
      expect((await positions.data()).findIndex((value, i) => value !== i)).toBe(-1);
    }),
  );

  test(
    'refuses a tensor that the adapter cannot bind, and goes on',
    onGpu(async () => {
      const { maxTensorBytes } = await fixture.gpu.adapter();
      const huge = ops.zeros(fixture.ctx, [maxTensorBytes / 4 + 1], 'bool');
      await expectReject(ops.any(huge).data(), 'RESOURCE_EXHAUSTED', String(maxTensorBytes), 'Split the tensor');
      // Nearly 2 ** 32 terms, at which a fused reduction would never end.
      const distances = fixture.ctx.fn((x: Tensor) => ops.sum(ops.sub(ops.reshape(x, [-1, 1]), x)));
      await expectReject(distances(ops.zeros(fixture.ctx, [65_535])).data(), 'RESOURCE_EXHAUSTED', 'Split the tensor');
      expect(await ops.neg(put(1)).array()).toBe(-1);
    }),
  );

  test.each([
    ['GatherV2', () => ops.gather(put([1, 2]), int32([0, 1, -3, 9])), 'indices[2] = -3 is not in [0, 2)'],
    ['UnsortedSegmentSum', () => ops.unsortedSegmentSum(put([1, 2]), int32([-1, 40]), 40), 'segment_ids[1] = 40'],
    [
      'SparseSoftmaxCrossEntropyWithLogits',
      () => ops.sparseSoftmaxCrossEntropy(put([[1, 2]]), int32([2])),
      'labels[0] is 2',
    ],
    ['FloorMod', () => ops.mod(int32([1, 2]), int32([1, 0])), 'division by zero'],
    ['Pow', () => ops.pow(int32([1, 2]), int32([1, -4])), 'the power -4'],
  ])('poisons what follows from bad data in %s, and nothing else', (op, bad, message) =>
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

  test(
    'finds the one bad call among many, in a graph too',
    onGpu(async () => {
      const pick = fixture.ctx.fn((x: Tensor, index: Tensor) => ops.neg(ops.gather(x, index)));
      const x = put([1, 2]);
      const picks = Array.from({ length: 150 }, (_, i) => pick(x, int32(i === 99 ? 2 : 1)));
      const outcomes = await Promise.all(picks.map((each) => each.array().catch(({ op }) => op)));
      expect(outcomes).toEqual(picks.map((_, i) => (i === 99 ? 'GatherV2' : -2)));
      await fixture.ctx.sync();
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

describe.skipIf(!HAS_GPU)('a WebGPU device with the default limits, and a driver that misbehaves', () => {
  const fixture = sharedGpu({ ...TAMPERED, memoryLimit: 16 << 20 }, { fallback: false });
  const filled = (length: number, value = 1) =>
    fixture.ctx.tensor(new Float32Array(length).fill(value), { device: fixture.gpu });

  test.each([
    ['a map', (terms: Tensor[]) => ops.addN(terms)],
    [
      'a map that uses its inputs twice',
      (terms: Tensor[]) =>
        ops.sub(
          terms.reduce((a, b) => ops.maximum(a, b)),
          ops.addN(terms),
        ),
    ],
    ['the tail of a product', (terms: Tensor[]) => ops.addN([ops.matMul(terms[0], terms[1]), ...terms])],
    ['the head of a reduction', (terms: Tensor[]) => ops.sum(ops.addN(terms), 0)],
  ])('splits %s of more buffers than a shader may bind', (_, f) =>
    fixture.ctx.tidy(async () => {
      const terms = Array.from({ length: 14 }, (_, i) => fixture.ctx.tensor([i, 2 * i, -i, 1], { shape: [2, 2] }));
      const [wanted, there] = [await f(terms).array(), terms.map((term) => term.to(fixture.gpu))];
      for (const g of [f, fixture.ctx.fn(f)]) expect(await g(there).array()).toEqual(wanted);
    }),
  );

  test('is RESOURCE_EXHAUSTED at its memory limit, and makes room by freeing idle buffers', async () => {
    await fixture.ctx.tidy(async () => {
      await filled(5 << 19).ready();
      await expectReject(filled(2 << 20).data(), 'RESOURCE_EXHAUSTED', 'memoryLimit', 'tidy');
    });
    using fits = filled(2 << 20, 7);
    expect((await fits.data()).at(-1)).toBe(7);
  });

  test('is RESOURCE_EXHAUSTED when the driver refuses a buffer, for that op alone', async () => {
    const [before, refused, after] = [ops.neg(filled(1)), ops.broadcastTo(filled(1), [3 << 18]), ops.neg(filled(1, 2))];
    expect((await expectReject(refused.data(), 'RESOURCE_EXHAUSTED', 'no room')).op).toBe('BroadcastTo');
    expect([await before.array(), await after.array()]).toEqual([[-1], [-2]]);
  });

  test('gives its idle buffers back to a driver that has no room, and tries again', async () => {
    await fixture.ctx.tidy(() => filled(6 << 18).data());
    using fits = filled(7 << 18);
    await expect(fits.ready()).resolves.not.toThrow();
  });

  test('fails an op whose shader does not compile, naming it within a graph', async () => {
    const f = fixture.ctx.fn((x: Tensor) => ops.reverse(ops.erf(x), [0]));
    expect((await expectReject(f(filled(2)).data(), 'INTERNAL', 'validation error', 'f_erf')).op).toBe('Erf');
    await fixture.ctx.sync();
  });

  test('never gives zeros for a batch that fails validation', async () => {
    const x = filled(71 * 128);
    await fixture.ctx.sync();
    const dropped = ops.neg(x);
    await expectReject(ops.sum(dropped).data(), 'INTERNAL', 'validation error');
    await expectReject(dropped.data(), 'INTERNAL', 'validation error');
    expect((await x.data()).at(-1)).toBe(1);
    await fixture.ctx.sync();
  });

  test('is UNAVAILABLE once lost, and can be replaced', async () => {
    const { ctx, gpu } = fixture;
    const y = ops.neg(filled(72 * 128));
    await expect.poll(() => ctx.listDevices()[1].state, { timeout: 30_000 }).toBe('lost');
    await expectReject(y.data(), 'UNAVAILABLE', 'GPU:0 is lost');
    await ctx.sync().catch(({ code }) => expect(code).toBe('UNAVAILABLE'));
    await ctx.unregister(gpu);
    expect(await ctx.tensor(3, { device: await ctx.register(webgpuDevice()) }).array()).toBe(3);
  });
});
