// Each way in which Dawn can take the whole process down is guarded against.
import { setEnvironmentData } from 'node:worker_threads';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { matMul, neg, ones } from 'tensoryard/ops';
import { describe, expect, onTestFinished, test } from 'vitest';
import { expectReject, open } from '../support/core.js';
import { HAS_GPU } from '../support/gpu.js';
import { node, ROOT } from '../support/processes.js';
import { sized } from '../support/soak.js';
import { sharedGpu, TAMPERED } from './support.js';

/** For each ending. */
const RUNS = sized(1, 6);
const ENDINGS = [
  'closes',
  'ends',
  'exits',
  'ends-busy',
  'exits-busy',
  'throws-busy',
  'closes-busy',
  'exits-opening',
  'thread-throws',
];

describe.skipIf(!HAS_GPU)('Dawn does not crash the process', () => {
  test.each(ENDINGS)(
    'when a program that opened two devices at once %s',
    { timeout: 60_000 * RUNS },
    async (ending) => {
      for (let run = 0; run < RUNS; run++) {
        const { status, stdout, stderr } = await node(ROOT, 'test/gpu/fixtures/endings.mjs', ending);
        expect([status, stdout], stderr).toEqual([ending === 'throws-busy' ? 1 : 0, '256,256\n']);
      }
    },
  );

  test('when contexts open and close devices at the same time, since they take turns', async () => {
    const counters = new Int32Array(new SharedArrayBuffer(16));
    setEnvironmentData('gpu-counters', counters);
    onTestFinished(() => setEnvironmentData('gpu-counters', undefined));
    const session = async (value: number) => {
      const ctx = await open();
      const result = await ctx.tensor(value, { device: await ctx.register(webgpuDevice(TAMPERED)) }).array();
      await ctx.close();
      return result;
    };
    expect(await Promise.all([1, 2, 3].map(session))).toEqual([1, 2, 3]);
    expect([...counters]).toEqual([0, 1, 6, 0]);
  });

  test('when a deadline ends a device with work in flight', async () => {
    const ctx = await open();
    const device = await ctx.register(webgpuDevice({ timeoutMs: 250 }));
    const x = ctx.device(device, () => ones(ctx, [1024, 1024]));
    // However fast the adapter, some number of products outlasts the deadline.
    const outlast = async () => {
      for (let count = 16; ; count *= 4) {
        const chain = ctx.fn((y) => Array.from({ length: count }).reduce((z) => matMul(z, y), y));
        await chain(x).ready();
      }
    };
    await expectReject(outlast(), 'DEADLINE_EXCEEDED');
    await ctx.close();
  });

  describe('on one device', () => {
    const fixture = sharedGpu(TAMPERED);

    test('when values come from shared memory', async () => {
      const { ctx, gpu } = fixture;
      for (const length of [3, 100_000]) {
        const shared = new Float32Array(new SharedArrayBuffer(4 * length + 8), 8).fill(2);
        const fromCpu = neg(ctx.tensor(shared)).to(gpu);
        const sums = [ctx.tensor(shared, { device: gpu }), fromCpu].map((x) => x.dataSync().at(-1));
        expect(sums).toEqual([2, -2]);
      }
    });

    test('when its thread collects garbage', async () => {
      const x = fixture.ctx.tensor(new Float32Array(73 * 128).fill(1), { device: fixture.gpu });
      for (let i = 0; i < 3; i++) expect((await neg(x).data()).at(-1)).toBe(-1);
    });
  });
});
