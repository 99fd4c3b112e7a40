// CPU devices writing over donated inputs: the memory that it saves, and the same bits as without it.
import { createContext, type Context, type DType, type Tensor, type Variable } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import * as ops from 'tensoryard/ops';
import { afterAll, expect, test } from 'vitest';
import { seeds } from '../support/soak.js';
import { noise, single, threaded } from './contexts.js';
import { streamFrom } from './kernels/draw.js';

const native = await createContext({ threads: 2 });
afterAll(() => native.close());

const SMALL = 'CPU:1';

async function valuesOf(variable: Variable): Promise<unknown[]> {
  using value = variable.read();
  return [...new Set<unknown>(await value.data())];
}

/** A context with a second device, on which `zeros` makes variables. */
async function withLimit(
  memoryLimit: number,
  use: (ctx: Context, zeros: (shape: number[], dtype?: DType) => Variable) => Promise<void>,
): Promise<void> {
  await using ctx = await createContext({ threads: 1 });
  await ctx.register(cpuDevice({ name: SMALL, threads: 2, memoryLimit }));
  await use(ctx, (shape, dtype = 'float32') =>
    ctx.device(SMALL, () => ctx.tidy(() => ctx.variable(ops.zeros(ctx, shape, dtype)))),
  );
}

test.each([
  ['float32', 150_000],
  ['bfloat16', 300_000],
  ['int64', 75_000],
] as const)('an eager update of a %s variable needs no room for its result', (dtype, length) =>
  withLimit(1_300_000, async (ctx, zeros) => {
    const v = zeros([length], dtype);
    using ones = ctx.device(SMALL, () => ops.ones(ctx, [length], dtype));
    for (let i = 0; i < 4; i++) v.assignAdd(ones);
    v.assignSub(ones);
    expect((await valuesOf(v)).map(Number)).toEqual([3]);
  }),
);

test('a variable of 600 KB is updated on a device of 1 MB only if it is donated', () =>
  withLimit(1_000_000, async (ctx, zeros) => {
    const v = zeros([150_000]);
    const step = () => ctx.device(SMALL, () => v.assign(ops.add(ops.mul(v.read(), 2), 1)));
    for (const fuse of [true, false]) {
      using donating = ctx.fn(step, { donate: true, fuse });
      for (let i = 0; i < 2; i++) donating();
    }
    expect(await valuesOf(v)).toEqual([15]);
    expect(() => ctx.fn(step)()).toThrow(expect.objectContaining({ code: 'RESOURCE_EXHAUSTED' }));
  }));

test('updates by products share one workspace', () =>
  withLimit(1_400_000, async (ctx, zeros) => {
    const weights = Array.from({ length: 4 }, () => zeros([250, 250]));
    const step = ctx.fn(
      (x: Tensor) => weights.forEach((w, i) => w.assignSub(ops.matMul(x, ops.add(x, i), { transposeA: true }))),
      { donate: true },
    );
    ctx.device(SMALL, () => ctx.tidy(() => step(ops.ones(ctx, [2, 250]))));
    expect(await Promise.all(weights.map(valuesOf))).toEqual([[-2], [-4], [-6], [-8]]);
  }));

test('a cache is not copied for each token', () =>
  withLimit(1_000_000, async (ctx, zeros) => {
    const step = ctx.fn(
      (cache: Tensor, row: Tensor, starts: Tensor) =>
        ops.dynamicUpdateSlice(ops.dynamicUpdateSlice(cache, row, starts), ops.neg(row), ops.add(starts, [1, 0, 0])),
      { donate: [0] },
    );
    const empty = zeros([2, 750, 100]);
    let cache = empty.read();
    empty.dispose();
    for (let token = 1; token <= 5; token++)
      cache = ctx.device(SMALL, () =>
        step(cache, ops.fill(ctx, [1, 1, 100], token), ctx.tensor([0, token, 0], { dtype: 'int32' })),
      );
    const rows = ops.max(ops.slice(cache.to('CPU:0'), [0, 0, 0], [2, 7, 100]), 2);
    expect(await rows.array()).toEqual([
      [0, 1, 2, 3, 4, 5, 0],
      [0, -1, -2, -3, -4, -5, 0],
    ]);
    const { detail } = Object.values(ctx.memory({ detail: true }).devices)[1];
    expect(detail!.peakBytes).toBeGreaterThanOrEqual(600_000);
    expect(detail!.peakBytes).toBeLessThan(610_000);
  }));

test('an update does not reach a copy that another device has yet to make', () =>
  withLimit(2 ** 30, async (ctx) => {
    const v = ctx.variable(ops.zeros(ctx, [400_000]));
    const ones = ops.ones(ctx, [400_000]);
    const copies = Array.from({ length: 6 }, () => {
      // This keeps the other device from its copy until the update has been queued.
      ctx.device(SMALL, () => ctx.tidy(() => void ops.matMul(ops.ones(ctx, [400, 400]), ops.ones(ctx, [400, 400]))));
      const copy = ctx.tidy(() => v.read().to(SMALL));
      v.assignAdd(ones);
      return copy;
    });
    for (const [i, copy] of copies.entries()) expect(new Set<unknown>(await copy.data())).toEqual(new Set([i]));
  }));

test.each([8, 300_000])(
  'a failure after an update of %i elements poisons the variable, and leaks nothing',
  async (length) => {
    await using ctx = await createContext({ threads: 3 });
    const v = ctx.tidy(() => ctx.variable(ops.zeros(ctx, [length])));
    const step = ctx.fn(
      (index: Tensor) => {
        v.assign(ops.tanh(ops.add(v.read(), 1)));
        return ops.gather(v.read(), index);
      },
      { donate: true },
    );
    await expect(ctx.tidy(() => step(ctx.tensor([length], { dtype: 'int32' })).data())).rejects.toMatchObject({
      code: 'INVALID_ARGUMENT',
    });
    await expect(valuesOf(v)).rejects.toMatchObject({ code: 'INVALID_ARGUMENT' });
    await ctx.sync().catch(() => undefined);
    step.dispose();
    v.dispose();
    expect(Object.values(ctx.memory({ detail: true }).devices)[0].detail!.usedBytes).toBe(0);
  },
);

/** Random ops on square matrices, which read and assign the variables in any order. */
function randomStep(seed: number, variables: readonly Variable[]) {
  return (x: Tensor, starts: Tensor): Tensor[] => {
    const next = streamFrom(seed);
    const pick = <T>(items: readonly T[]) => items[Math.floor(next() * items.length)];
    const values = [x];
    const any = () => (next() < 0.5 ? pick(variables).read() : next() < 0.6 ? values.at(-1)! : pick(values));
    const side = x.shape[0];
    const makers = [
      () => ops.tanh(any()),
      () => ops.sub(any(), ops.mul(any(), 0.3)),
      () => ops.add(any(), ops.mean(any(), 1)),
      () => ops.transpose(any()),
      () => ops.sub(any(), ops.mul(ops.matMul(any(), any()), 1 / side)),
      () => ops.dynamicUpdateSlice(any(), ops.dynamicSlice(any(), starts, [2, side >> 1]), ops.add(starts, 1)),
    ];
    for (let i = 0; i < 10; i++) {
      values.push(pick(makers)());
      if (next() < 0.3) pick(variables).assign(values.at(-1)!);
      else if (next() < 0.2) pick(variables).assignSub(values.at(-1)!);
    }
    return [pick(values.slice(1)), values.at(-1)!];
  };
}

/** All that several calls give and leave behind. Snapshots between them change which inputs are donated. */
function trajectory(ctx: Context, seed: number, side: number, donate: number[] | false) {
  return ctx.tidy(async () => {
    const variables = [1, 2, 3].map((i) => ctx.tidy(() => ctx.variable(noise(ctx, seed + i, [side, side]))));
    using step = ctx.fn(randomStep(seed * 7919, variables), { donate, fuse: seed % 3 > 0 });
    const seen: Tensor[] = [];
    for (let call = 0; call < 7; call++) {
      seen.push(...variables.filter((_, i) => (call >> i) & 1).map((variable) => variable.read()));
      seen.push(
        ...step(noise(ctx, call, [side, side]), ctx.tensor([call, 1], { dtype: 'int32' })).map((y) => ops.neg(y)),
      );
    }
    seen.push(...variables.map((variable) => variable.read()));
    for (const variable of variables) variable.dispose();
    return Buffer.concat(
      await Promise.all(seen.map(async (y) => Buffer.from(((await y.data()) as Float32Array).buffer))),
    );
  });
}

test.each([
  { side: 4, contexts: [single] },
  { side: 130, contexts: [threaded, native] },
])('random steps on matrices of side $side give the same bits with donation', async ({ side, contexts }) => {
  for (const seed of seeds(16)) {
    for (const ctx of contexts) {
      const wanted = await trajectory(ctx, seed, side, false);
      expect((await trajectory(ctx, seed, side, [0])).equals(wanted), `seed ${seed}`).toBe(true);
    }
  }
});
