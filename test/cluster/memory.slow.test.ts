// Servers that run out of memory. They are given the allocator of TensorFlow's GPUs, which has a limit and waits ten
// seconds before each refusal.
import { sgd, type Context, type DeviceHandle, type Tensor } from 'tensoryard';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { startLocalCluster, type LocalCluster } from 'tensoryard/devices/remote';
import * as ops from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { connected, failureOf, figuresOf, START_MS, until } from './support.js';

const LIMIT_MIB = 64;
const FLOATS_PER_MIB = 1 << 18;

function startServers(tasks: number): Promise<LocalCluster> {
  vi.stubEnv('TF_CPU_ALLOCATOR_USE_BFC', 'true');
  vi.stubEnv('TF_CPU_BFC_MEM_LIMIT_IN_MB', String(LIMIT_MIB));
  return startLocalCluster({ tasks }).finally(() => vi.unstubAllEnvs());
}

const filled = (ctx: Context, device: DeviceHandle, mib: number, value: number): Tensor =>
  ctx.device(device, () => ops.fill(ctx, [mib * FLOATS_PER_MIB], value));

/** A model of `mib` MiB. Every step with a label of 0 takes 0.125 from each weight. */
function train(ctx: Context, device: DeviceHandle, mib: number, isTraced: boolean) {
  const weights = Array.from({ length: mib / 2 }, () =>
    ctx.variable(new Float32Array(2 * FLOATS_PER_MIB).fill(1), { device }),
  );
  const optimizer = sgd(weights, { learningRate: 0.125 });
  const loss = (label: Tensor): Tensor => ops.sum(ops.gather(totalOf(weights), label));
  const eager = (label: Tensor): Tensor => ctx.device(device, () => optimizer.minimize(() => loss(label)));
  const run = isTraced ? ctx.fn(eager) : eager;
  return {
    optimizer,
    step: (label: number): void => ctx.tidy(() => void run(ctx.tensor(Int32Array.of(label), { device }))),
    values: () => valuesOf(weights),
  };
}

type Operand = Parameters<typeof ops.min>[0];

function totalOf(weights: readonly Operand[]): Tensor {
  return ops.reshape(
    weights.map((weight) => ops.sum(weight)).reduce((a, b) => ops.add(a, b)),
    [1],
  );
}

function extremesOf(tensor: Operand) {
  return Promise.all([ops.min(tensor).array(), ops.max(tensor).array()]);
}

/** The distinct minima and maxima. */
async function valuesOf(tensors: readonly Operand[]) {
  return [...new Set((await Promise.all(tensors.map(extremesOf))).flat())];
}

describe.runIf(HAS_TENSORFLOW)('on servers with little memory', { timeout: 300_000 }, () => {
  let servers: LocalCluster;
  beforeAll(async () => void (servers = await startServers(2)), START_MS);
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

  // Whether smaller batches are enough here, or evictions are needed too, depends on timing.
  test('data-parallel training goes on, and is undone on every replica', async () => {
    const { ctx, devices } = await connected(servers.spec);
    const mesh = await ctx.register(parallelDevice({ components: devices }));
    const variables = Array.from({ length: 18 }, () =>
      ctx.tidy(() => ctx.variable(mesh.replicate(ctx.tensor(new Float32Array(FLOATS_PER_MIB).fill(1))))),
    );
    const optimizer = sgd(variables, { learningRate: 0.125 });
    const loss = (labels: Tensor): Tensor => ops.gather(totalOf(variables), labels);
    const step = dataParallelStep(mesh, { loss, variables, optimizer });
    for (const label of [0, 0, 0, 0, 9]) ctx.tidy(() => void step(ctx.tensor(Int32Array.of(0, label))));
    expect((await optimizer.recover())?.code).toBe('INVALID_ARGUMENT');
    expect(await valuesOf(variables.flatMap((variable) => mesh.unpack(variable.read())))).toEqual([0.5]);
  });

  test('a server that is full to the last byte is not taken for lost', async () => {
    // Only a new server has all its memory in one piece.
    const server = await startServers(1);
    onTestFinished(() => server.stop());
    const { ctx, devices } = await connected(server.spec);
    const [device] = devices;
    // The allocator takes 2 MiB and then the rest, and splits off no remainder that is smaller than the request.
    const one = ctx.tensor(1, { device });
    const fillers = [LIMIT_MIB - 3, 1.5].map((mib) => ops.fill(ctx, [mib * FLOATS_PER_MIB], one));
    await ctx.sync();
    // These go in one call, and the first take the last gaps. The search for the one that failed needs a few bytes too.
    const last = Array.from({ length: 8 }).reduce<Tensor>((x) => ops.neg(x), one);
    expect((await failureOf(last.ready())).code).toBe('RESOURCE_EXHAUSTED');
    for (const filler of fillers) filler.dispose();
    expect(await ctx.device(device, () => ops.add(ctx.tensor(1), 2)).array()).toBe(3);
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

  test.each([
    ['its result', 13],
    ['its temporaries', 11],
  ])('an all-reduce gets room on a member that has none for %s', async (_, mirrors) => {
    const { ctx, devices } = await connected(servers.spec);
    const mesh = await ctx.register(parallelDevice({ components: devices }));
    const pieces = mesh.pack(devices.map((device, k) => filled(ctx, device, 8, k + 1)));
    const locals = Array.from({ length: mirrors }, () => ctx.tensor(new Float32Array(4 * FLOATS_PER_MIB)));
    for (const local of locals) await ctx.device(devices[1], () => extremesOf(local));
    expect(figuresOf(ctx, devices[1]).totalEvictions).toBe(0);
    const sums = mesh.unpack(mesh.allReduce(pieces));
    expect((await Promise.all(sums.map(extremesOf))).flat()).toEqual([3, 3, 3, 3]);
    expect(figuresOf(ctx, devices[1]).totalEvictions).toBeGreaterThan(0);
  });
});
