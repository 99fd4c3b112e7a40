// Copies and collectives between CUDA devices, which never pass through the host.
import { sgd, type Context, type Tensor } from 'tensoryard';
import { dataParallelStep, parallelDevice, type ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, open, seededRandom } from '../support/core.js';
import { addGpus, figuresOf, SECOND_CARD, type Gpu } from './devices.js';
import { HAS_CUDA, ON_CARD, ON_STAND_IN, standIn, testWithNvrtc } from './support.js';

const LENGTH = ON_CARD ? 1 << 20 : 1000;

async function openGpus(cards = [0, SECOND_CARD]): Promise<[Context, ...Gpu[]]> {
  const ctx = await open({ blas: false });
  return [ctx, ...(await addGpus(ctx, cards))];
}

/** The bytes that the devices move during some work, by their own count, which the stand-in's must match. */
async function trafficOf(ctx: Context, gpus: Gpu[], work: () => unknown) {
  const totals = async () => {
    await ctx.sync();
    const figures = gpus.map((gpu) => figuresOf(ctx, gpu));
    const sum = (name: string) => figures.reduce((total, each) => total + each[name], 0);
    const seen = ON_STAND_IN ? standIn.get('bytesToCard') + standIn.get('bytesToHost') : undefined;
    const host = sum('totalUploadBytes') + sum('totalDownloadBytes');
    return { peer: sum('totalPeerBytes'), host, seen: seen ?? host };
  };
  const before = await totals();
  await work();
  const after = await totals();
  expect(after.seen - before.seen).toBe(after.host - before.host);
  return { peer: after.peer - before.peer, host: after.host - before.host };
}

const bytesOf = (x: Tensor) => {
  const { buffer, byteOffset, byteLength } = x.dataSync() as Float32Array;
  return Buffer.from(buffer, byteOffset, byteLength).toString('base64');
};

describe.runIf(HAS_CUDA)('a copy between CUDA devices', () => {
  test.each([
    { where: 'on two cards', cards: [0, SECOND_CARD], peerAccess: 1 },
    ...(ON_STAND_IN ? [{ where: 'on one card', cards: [1, 1], peerAccess: 1 }] : []),
    ...(ON_STAND_IN ? [{ where: 'on cards that cannot reach each other', cards: [1, 0], peerAccess: 0 }] : []),
  ])('$where is direct, and follows the work that makes its source', async ({ cards, peerAccess }) => {
    if (ON_STAND_IN) standIn.with('peerAccess', peerAccess);
    const [ctx, ...gpus] = await openGpus(cards);
    const one = gpus.map((device) => ctx.tensor(1, { device }));
    let x = ctx.tensor(new Float32Array(LENGTH), { device: gpus[0] });
    const kept: Tensor[] = [];
    const traffic = await trafficOf(ctx, gpus, () => {
      for (let hop = 0; hop < 60; hop++) {
        const [from, to] = [hop % 2, (hop + 1) % 2];
        const sum = ops.add(x, one[from]);
        kept.push(x);
        x = sum.to(gpus[to]);
        sum.dispose();
      }
    });
    expect(traffic).toEqual({ peer: 60 * 4 * LENGTH, host: 0 });
    const ends = [...kept, x].map((each) => [ops.min(each).dataSync()[0], ops.max(each).dataSync()[0]]);
    expect(ends).toEqual(ends.map((_, hop) => [hop, hop]));
  });

  test('is not overtaken by the next use of the memory of its source', async () => {
    const [ctx, first, second] = await openGpus();
    const filled = (value: number) => ctx.tensor(new Float32Array(LENGTH).fill(value), { device: first });
    for (let value = 1; value <= 20; value++) {
      using copy = ctx.tidy(() => filled(value).to(second));
      // Unlike a sync, this waits only for the devices' threads.
      await expect.poll(() => figuresOf(ctx, first).bufferBytes, { interval: 1, timeout: 30_000 }).toBe(0);
      using next = filled(-value);
      expect([(await next.data()).at(-1), (await copy.data()).at(-1)]).toEqual([-value, value]);
    }
  });

  test('keeps every dtype, and empty tensors', async () => {
    const [ctx, first, second] = await openGpus();
    for (const dtype of ['float32', 'float64', 'int32', 'int64', 'uint8', 'bool'] as const)
      for (const values of [[], [1], [1, 0, 1]]) {
        using x = ctx.tidy(() => ops.cast(ctx.tensor(Float32Array.from(values)), dtype));
        const copy = ctx.tidy(() => x.to(first).to(second));
        expect([copy.device, await copy.array()]).toEqual([second.name, await x.array()]);
        copy.dispose();
      }
    await expectNoLeaks(ctx);
  });

  test('carries the failure of its source', async () => {
    const [ctx, first, second] = await openGpus();
    const pick = (index: number) => {
      const picked = ctx.device(first, () => ops.gather(ctx.tensor([1, 2]), ctx.tensor([index], { dtype: 'int32' })));
      return ops.neg(picked.to(second));
    };
    const [before, poisoned, after] = [0, 7, 1].map(pick);
    const error = await expectReject(poisoned.data(), 'INVALID_ARGUMENT', 'indices[0] = 7 is not in [0, 2)');
    expect([error.op, error.device]).toEqual(['GatherV2', first.name]);
    expect([await before.array(), await after.array()]).toEqual([[-1], [-2]]);
  });

  test('outlives the device that it came from', async () => {
    const [ctx, first, second] = await openGpus();
    const copy = ctx.tidy(() => ctx.device(first, () => ops.neg(ops.ones(ctx, [LENGTH]))).to(second));
    await ctx.unregister(first);
    expect(await ops.sum(copy).array()).toBe(-LENGTH);
  });

  test('that finds no room fails alone, and gives its source back', async () => {
    const ctx = await open({ blas: false });
    const [first, second] = await addGpus(ctx, [0, SECOND_CARD], { memoryLimit: 1 << 20 });
    const [source, ballast] = [first, second].map((device) => ctx.tensor(new Uint8Array(600_000).fill(3), { device }));
    await expectReject(source.to(second).data(), 'RESOURCE_EXHAUSTED', 'memoryLimit');
    ballast.dispose();
    expect((await source.to(second).data()).at(-1)).toBe(3);
    source.dispose();
    await ctx.sync();
    expect(figuresOf(ctx, first).bufferBytes).toBe(0);
  });
});

describe.runIf(HAS_CUDA)('a parallel device', () => {
  const COLLECTIVES: Record<string, (mesh: ParallelHandle, x: Tensor) => Tensor | Tensor[]> = {
    sum: (mesh, x) => mesh.allReduce(x),
    max: (mesh, x) => mesh.allReduce(x, 'max'),
    list: (mesh, x) => mesh.allReduce([x, ops.neg(x)]),
    reduceScatter: (mesh, x) => mesh.reduceScatter(x, 'sum', 1),
    allGather: (mesh, x) => mesh.allGather(x),
    allToAll: (mesh, x) => mesh.allToAll(x, 1, 0),
    broadcast: (mesh, x) => mesh.broadcast(x, 1),
  };

  test.each([
    { components: ['GPU:0', 'GPU:1'], isDirect: true },
    { components: ['GPU:0', 'GPU:1', 'GPU:2'], isDirect: true },
    { components: ['GPU:1', 'CPU:0', 'GPU:0'], isDirect: false },
  ])("over $components gives the CPUs' bits in every collective", async ({ components, isDirect }) => {
    const [ctx, ...gpus] = await openGpus([0, SECOND_CARD, 0]);
    const cpus = components.map((_, i) => `CPU:${i}`);
    const mesh = await ctx.register(parallelDevice({ components }));
    const model = await ctx.register(parallelDevice({ name: 'PARALLEL:1', components: cpus }));
    const random = seededRandom(components.length);
    const shape = [components.length * (ON_CARD ? 300 : 3), 311];
    const whole = ctx.tensor(
      Float32Array.from({ length: shape[0] * shape[1] }, () => random() - 0.5),
      { shape },
    );
    const [x, same] = [mesh.shard(whole), model.shard(whole)];
    for (const [name, collective] of Object.entries(COLLECTIVES)) {
      let results!: Tensor[];
      const traffic = await trafficOf(ctx, gpus, () => (results = [collective(mesh, x)].flat()));
      if (isDirect) expect([name, traffic.host, traffic.peer > 0]).toEqual([name, 0, true]);
      const wanted = [collective(model, same)].flat().flatMap((each) => model.unpack(each).map(bytesOf));
      const got = results.flatMap((each) => mesh.unpack(each).map(bytesOf));
      expect(
        got.map((bits, i) => bits === wanted[i]),
        name,
      ).toEqual(wanted.map(() => true));
    }
  });

  test.each([
    ['GPU:0', 'GPU:1'],
    ['CPU:0', 'GPU:1'],
  ])('over %s and %s trains as over CPUs, and its replicas keep equal bits', async (...components) => {
    const [ctx] = await openGpus();
    async function train(name: string, components: string[]) {
      const mesh = await ctx.register(parallelDevice({ name, components }));
      const variables = [
        [6, 9],
        [9, 1],
      ].map((shape, seed) => ctx.variable(mesh.replicate(ops.randomNormal(ctx, shape, { seed }))));
      const step = dataParallelStep(mesh, {
        loss: (x, y) =>
          ops.mean(ops.squaredDifference(ops.matMul(ops.tanh(ops.matMul(x, variables[0])), variables[1]), y)),
        variables,
        optimizer: sgd(variables, { learningRate: 0.02, momentum: 0.5 }),
      });
      const batch = (seed: number) => ops.randomNormal(ctx, [16, 6], { seed });
      const losses = Array.from({ length: 12 }, (_, i) => step(batch(i), ops.sum(batch(i), 1, { keepDims: true })));
      for (const variable of variables) expect(new Set(mesh.unpack(variable.read()).map(bytesOf)).size).toBe(1);
      return losses.map((loss) => loss.dataSync()[0] as number);
    }
    const [got, wanted] = [await train('PARALLEL:0', components), await train('PARALLEL:1', ['CPU:0', 'CPU:1'])];
    expect(got).toEqual(wanted.map((loss) => expect.closeTo(loss, 3)));
    expect(got.at(-1)).toBeLessThan(got[0]);
  });

  test('spreads a bad index on one component to all that is reduced with it', async () => {
    const [ctx, ...gpus] = await openGpus();
    const mesh = await ctx.register(parallelDevice({ components: gpus }));
    const total = (...ids: number[]) =>
      mesh.unpack(mesh.allReduce(ops.gather(mesh.replicate([1, 2]), mesh.shard(ctx.tensor(ids, { dtype: 'int32' })))));
    for (const part of total(0, 5)) await expectReject(part.data(), 'INVALID_ARGUMENT', '5 is not in [0, 2)');
    for (const part of total(0, 1)) expect(await part.array()).toEqual([3]);
  });
});

testWithNvrtc();
