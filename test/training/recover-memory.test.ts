// What optimizer.recover() keeps gives way when memory is short.
import { adam, type Context, type Tensor } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import * as ops from 'tensoryard/ops';
import { workerDevice } from 'tensoryard/devices/worker';
import { fakeDevice } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { openContext } from '../parallel/support.js';

const [COUNT, LENGTH] = [8, 4096];
const MODEL_BYTES = COUNT * LENGTH * 4;

type Home = (memoryLimit: number) => Promise<[Context, string]>;

const HOMES: Record<string, Home> = {
  'a context': async (memoryLimit) => [await openContext({ cpus: 1, memoryLimit }), 'CPU:0'],
  async 'a CPU device'(memoryLimit) {
    const ctx = await openContext({ cpus: 1 });
    return [ctx, (await ctx.register(cpuDevice({ name: 'CPU:5', threads: 1, memoryLimit }))).name];
  },
  async 'a plugin'(memoryLimit) {
    const ctx = await openContext({ cpus: 1 });
    return [ctx, (await ctx.register(fakeDevice({ memoryLimit }))).name];
  },
  async 'a plugin in a worker'(memoryLimit) {
    const ctx = await openContext({ cpus: 1 });
    const module = new URL('fixtures/fake.mjs', import.meta.url);
    return [ctx, (await ctx.register(workerDevice({ module, options: { memoryLimit } }))).name];
  },
};

/** A model whose every step with a label of 0 takes 0.125 from each weight. */
function train([ctx, device]: [Context, string], isTraced: boolean) {
  const weights = Array.from({ length: COUNT }, () => ctx.variable(new Float32Array(LENGTH).fill(1), { device }));
  const optimizer = adam(weights, { learningRate: 0.125 });
  const loss = (label: Tensor): Tensor => {
    const total = weights.map((weight) => ops.sum(weight)).reduce((a, b) => ops.add(a, b));
    return ops.sum(ops.gather(ops.reshape(total, [1]), label));
  };
  const eager = (label: Tensor): Tensor => ctx.device(device, () => optimizer.minimize(() => loss(label)));
  const run = isTraced ? ctx.fn(eager) : eager;
  return {
    optimizer,
    step: (label: number): void => ctx.tidy(() => void run(ctx.tensor(Int32Array.of(label), { device }))),
    weight: async (): Promise<number> => Number((await weights[0].read().data())[0]),
  };
}

describe.each(Object.entries(HOMES))('under the memoryLimit of %s', (_, home) => {
  // An eager step needs the variables, two slots and the gradients. A traced one has its inputs and outputs at once.
  test.each([
    ['eager', 5.5],
    ['traced', 7.5],
  ])('%s training needs no room for old values', async (mode, copies) => {
    const { optimizer, step, weight } = train(await home(copies * MODEL_BYTES), mode === 'traced');
    for (let i = 0; i < 4; i++) step(0);
    expect(await optimizer.recover()).toBeUndefined();
    expect(await weight()).toBeCloseTo(0.5, 4);
  });

  test('a traced step is still undone', async () => {
    const { optimizer, step, weight } = train(await home(7.5 * MODEL_BYTES), true);
    for (const label of [0, 0, 0, 9]) step(label);
    expect((await optimizer.recover())?.code).toBe('INVALID_ARGUMENT');
    expect(await weight()).toBeCloseTo(0.625, 4);
  });
});

test('a failed step whose old values had to go is refused, and not half undone', async () => {
  const ctx = await openContext({ cpus: 1 });
  let updates = 0;
  const fail = ({ name }: { name: string }): boolean => name === 'Sqrt' && ++updates === 2 * COUNT;
  const { name } = await ctx.register(fakeDevice({ memoryLimit: 5.5 * MODEL_BYTES, fail }));
  const { optimizer, step } = train([ctx, name], false);
  for (const label of [0, 0]) step(label);
  await expect(optimizer.recover()).rejects.toMatchObject({ code: 'FAILED_PRECONDITION' });
});
