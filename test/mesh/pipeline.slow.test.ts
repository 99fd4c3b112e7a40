import { createContext, grad } from 'tensoryard';
import * as T from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { expect, test, vi } from 'vitest';

const BATCHES = 4;

test('the stages of a traced pipeline overlap in a trace, forward and backward', async () => {
  const profile = profiler();
  await using ctx = await createContext({ cpus: 2, threads: 1, blas: false, plugins: [profile] });
  const normal = (seed) => T.randomNormal(ctx, [384, 384], { seed });
  const weights = [0, 1].map((k) => ctx.variable(normal(k), { device: `CPU:${k}` }));
  const model = (x) => weights.reduce((h, w, k) => ctx.device(`CPU:${k}`, () => T.tanh(T.matMul(h, w))), x);
  const step = ctx.fn((batches: any[]) => grad(() => T.addN(batches.map((x) => T.sum(model(x)))))(weights));
  const batches = Array.from({ length: BATCHES }, (_, i) => normal(2 + i));

  // A busy machine may give the two threads turns, so one step that overlaps is enough. Stages that run in turn never do.
  await vi.waitFor(
    async () => {
      await ctx.sync();
      profile.clear();
      ctx.tidy(() => void step(batches));
      await ctx.sync();
      const products = (profile.trace().traceEvents as any[])
        .filter(({ ph, name }) => ph === 'X' && /MatMul/.test(name))
        .sort((a, b) => a.ts - b.ts);
      const first = products.filter(({ pid }) => pid === products[0].pid);
      const second = products.filter(({ pid }) => pid !== products[0].pid);
      expect([first.length, second.length]).toEqual([2 * BATCHES, 3 * BATCHES]);
      const overlap = (some, others) =>
        some.some((a) => others.some((b) => a.ts < b.ts + b.dur && b.ts < a.ts + a.dur));
      expect(overlap(first.slice(0, BATCHES), second.slice(0, BATCHES)), 'forward').toBe(true);
      expect(overlap(first.slice(BATCHES), second.slice(BATCHES)), 'backward').toBe(true);
    },
    { timeout: 20_000 },
  );
});
