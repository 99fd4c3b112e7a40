// Servers that run out of memory. They are given the allocator of TensorFlow's GPUs, which has a limit and waits ten
// seconds before each refusal.
import { sgd, type Context, type DeviceHandle, type Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { startLocalCluster, type LocalCluster } from 'tensoryard/devices/remote';
import * as ops from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, test, vi } from 'vitest';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { connected, failureOf, figuresOf, START_MS, until } from './support.js';

const LIMIT_MIB = 64;
const FLOATS_PER_MIB = 1 << 18;

const filled = (ctx: Context, device: DeviceHandle, mib: number, value: number): Tensor =>
  ctx.device(device, () => ops.fill(ctx, [mib * FLOATS_PER_MIB], value));

/** A model of `mib` MiB. Every step with a label of 0 takes 0.125 from each weight. */
function train(ctx: Context, device: DeviceHandle, mib: number, isTraced: boolean) {
  const weights = Array.from({ length: mib / 2 }, () =>
    ctx.variable(new Float32Array(2 * FLOATS_PER_MIB).fill(1), { device }),
  );
  const optimizer = sgd(weights, { learningRate: 0.125 });
  const loss = (label: Tensor): Tensor => {
    const total = weights.map((weight) => ops.sum(weight)).reduce((a, b) => ops.add(a, b));
    return ops.sum(ops.gather(ops.reshape(total, [1]), label));
  };
  const eager = (label: Tensor): Tensor => ctx.device(device, () => optimizer.minimize(() => loss(label)));
  const run = isTraced ? ctx.fn(eager) : eager;
  return {
    optimizer,
    step: (label: number): void => ctx.tidy(() => void run(ctx.tensor(Int32Array.of(label), { device }))),
    values: async () => [...new Set((await Promise.all(weights.map(extremesOf))).flat())],
  };
}

async function extremesOf(tensor: Parameters<typeof ops.min>[0]) {
  return [await ops.min(tensor).array(), await ops.max(tensor).array()];
}

describe.runIf(HAS_TENSORFLOW)('on servers with little memory', { timeout: 180_000 }, () => {
  let servers: LocalCluster;
  beforeAll(async () => {
    vi.stubEnv('TF_CPU_ALLOCATOR_USE_BFC', 'true');
    vi.stubEnv('TF_CPU_BFC_MEM_LIMIT_IN_MB', String(LIMIT_MIB));
    servers = await startLocalCluster({ tasks: 2 }).finally(() => vi.unstubAllEnvs());
  }, START_MS);
  afterAll(() => servers.stop());

  // A step has room for the variables and their gradients or new values, but not for a third copy.
  test.each(['eager', 'traced'])('%s training needs no room for old values, and is still undone', async (mode) => {
    const { ctx, devices } = await connected(servers.spec);
    const { optimizer, step, values } = train(ctx, devices[0], 24, mode === 'traced');
    for (const label of [0, 0, 0, 0, 9]) step(label);
    expect((await optimizer.recover())?.code).toBe('INVALID_ARGUMENT');
    expect(await values()).toEqual([0.5]);
    step(0);
    expect(await optimizer.recover()).toBeUndefined();
    expect(await values()).toEqual([0.375]);
    expect(figuresOf(ctx, devices[0]).totalEvictions).toBeGreaterThan(0);
  });

  test('mirrors give way and come back, and an op that cannot fit fails alone', async () => {
    const { ctx, devices } = await connected(servers.spec);
    const [device] = devices;
    const locals = [1, 2, 3].map((value) => ctx.tensor(new Float32Array(10 * FLOATS_PER_MIB).fill(value)));
    const read = () => Promise.all(locals.map((local) => ctx.device(device, () => extremesOf(local))));
    const expected = [1, 2, 3].map((value) => [value, value]);
    expect(await read()).toEqual(expected);
    {
      using tooLarge = filled(ctx, device, 2 * LIMIT_MIB, 7);
      expect((await failureOf(tooLarge.data())).code).toBe('RESOURCE_EXHAUSTED');
    }
    expect(figuresOf(ctx, device).totalEvictions).toBe(3);
    expect(await read()).toEqual(expected);
    const { tensors } = figuresOf(ctx, device);
    for (const local of locals) local.dispose();
    await until(() => figuresOf(ctx, device).tensors <= tensors - 3);
  });

  test('a collective gets room on the member that lacks it', async () => {
    const { ctx, devices } = await connected(servers.spec);
    const mesh = await ctx.register(parallelDevice({ components: devices }));
    const pieces = mesh.pack(devices.map((device, k) => filled(ctx, device, 8, k + 1)));
    const locals = Array.from({ length: 13 }, () => ctx.tensor(new Float32Array(4 * FLOATS_PER_MIB)));
    for (const local of locals) await ctx.device(devices[1], () => extremesOf(local));
    expect(figuresOf(ctx, devices[1]).totalEvictions).toBe(0);
    const sums = mesh.unpack(mesh.allReduce(pieces));
    expect((await Promise.all(sums.map(extremesOf))).flat()).toEqual([3, 3, 3, 3]);
    expect(figuresOf(ctx, devices[1]).totalEvictions).toBeGreaterThan(0);
  });
});
