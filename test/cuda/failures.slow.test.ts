// A card that fails or hangs loses its devices, by name, and takes no others with it.
import type { Context, Tensor } from 'tensoryard';
import { cudaDevice } from 'tensoryard/devices/cuda';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { beforeAll, describe, expect, test } from 'vitest';
import { expectReject, open } from '../support/core.js';
import { addGpus, figuresOf, type Gpu } from './devices.js';
import { HAS_CUDA, ON_CARD, ON_STAND_IN, standIn } from './support.js';

const stateOf = (ctx: Context, { name }: Gpu) => ctx.listDevices().find((device) => device.name === name)!.state;

describe.runIf(ON_STAND_IN)('a fatal error', () => {
  // It ruins a card for the life of the process, so each test has one of its own. Card 0 stays well.
  let card = 0;
  beforeAll(() => standIn.set('cards', 16));

  async function openDoomed(...others: number[]) {
    const ctx = await open({ blas: false });
    const gpus = await addGpus(ctx, [++card, ...others]);
    const xs = gpus.map((device) =>
      ops.neg(
        ctx.tensor(
          [
            [1, 2],
            [3, 4],
          ],
          { device },
        ),
      ),
    );
    await ctx.sync();
    return { ctx, gpus, xs };
  }

  const NOTICERS: Record<string, (y: Tensor, ctx: Context) => Promise<unknown>> = {
    'a read': (y) => y.data(),
    'a wait': (y) => y.ready(),
    'a sync': (_, ctx) => ctx.sync(),
    'later products': (y) =>
      Array.from({ length: 700 })
        .reduce((z: Tensor) => ops.matMul(z, y), y)
        .data(),
  };

  test.each(Object.keys(NOTICERS))('loses the device when %s meets it', async (name) => {
    const { ctx, gpus, xs } = await openDoomed(0);
    standIn.set('fatal', 700);
    await expectReject(NOTICERS[name](ops.neg(xs[0]), ctx), 'UNAVAILABLE', 'GPU:0', 'CUDA_ERROR_ILLEGAL_ADDRESS (700)');
    expect(stateOf(ctx, gpus[0])).toBe('lost');
    await expectReject(xs[0].data(), 'UNAVAILABLE', 'GPU:0');
    expect(await ops.sum(xs[1]).array()).toBe(-10);
  });

  test('in a replayed graph loses the device', async () => {
    const { ctx, gpus, xs } = await openDoomed();
    const f = ctx.fn((x: Tensor) => ops.neg(ops.matMul(ops.neg(ops.matMul(x, x)), x)));
    for (let i = 0; i < 4; i++) await f(xs[0]).ready();
    expect(figuresOf(ctx, gpus[0]).totalReplays).toBeGreaterThan(0);
    standIn.set('fatal', 719);
    await expectReject(f(xs[0]).data(), 'UNAVAILABLE', 'GPU:0', 'CUDA_ERROR_LAUNCH_FAILED (719)');
  });

  test('loses the other devices on that card, and the card cannot be opened again', async () => {
    const { ctx, xs } = await openDoomed(card + 1);
    standIn.set('fatal', 700);
    await expectReject(ops.neg(xs[0]).data(), 'UNAVAILABLE', 'GPU:0');
    await expectReject(ops.neg(xs[1]).data(), 'UNAVAILABLE', 'GPU:1', '(700)');
    await expectReject(ctx.register(cudaDevice({ name: 'GPU:2', index: card })), 'UNAVAILABLE', '(700)', 'Restart');
  });

  test('before a collective gives no component a value', async () => {
    const { ctx, gpus, xs } = await openDoomed(card + 2);
    card++;
    const mesh = await ctx.register(parallelDevice({ components: gpus }));
    standIn.set('fatal', 700);
    const parts = mesh.unpack(mesh.allReduce(mesh.pack([ops.neg(xs[0]), xs[1]])));
    for (const part of parts) await expectReject(part.data(), 'UNAVAILABLE', '(700)');
  });
});

describe.runIf(HAS_CUDA)('a card that does not answer', () => {
  /** Work that takes seconds on a card, and on the stand-in until the test ends. */
  function stall(ctx: Context, x: Tensor): Tensor {
    if (ON_STAND_IN) standIn.with('hang', 1);
    let y = ops.matMul(x, x);
    for (let more = ON_CARD ? 10 : 0; more > 0; more--) {
      using last = y;
      y = ops.matMul(last, x);
    }
    return y;
  }

  async function openReady(options = {}) {
    const ctx = await open({ blas: false });
    const gpu = await ctx.register(cudaDevice(options));
    const side = ON_CARD ? 16_384 : 2;
    const x = ctx.tensor(new Float32Array(side * side), { shape: [side, side], device: gpu });
    // This loads the libraries, which the work that stalls must not wait for.
    await gpu.card();
    await x.ready();
    return { ctx, gpu, x };
  }

  test.runIf(ON_STAND_IN)('loses its device at the deadline, and the context closes', async () => {
    const { ctx, gpu, x } = await openReady({ timeoutMs: 3000 });
    await expectReject(stall(ctx, x).data(), 'DEADLINE_EXCEEDED', 'GPU:0');
    expect(stateOf(ctx, gpu)).toBe('lost');
    await ctx.close();
  });

  test('does not hold up a wait that has a signal, and is right once it answers', async () => {
    const { ctx, x } = await openReady();
    const corner = ops.slice(stall(ctx, x), [0, 0], [1, 1]);
    await expectReject(corner.data({ signal: AbortSignal.timeout(50) }), 'DEADLINE_EXCEEDED', 'signal');
    if (ON_STAND_IN) standIn.set('hang', 0);
    expect(await corner.array()).toEqual([[0]]);
  });

  test('does not hold up a close that has a deadline', async () => {
    const { ctx, x } = await openReady();
    const read = expectReject(stall(ctx, x).ready(), 'CANCELLED');
    await ctx.close({ timeoutMs: 50 });
    await read;
  });
});
