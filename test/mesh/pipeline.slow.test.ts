import { createContext, grad } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';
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

test('a batch that is split inside a traced function is handed out before any product runs', async () => {
  await using ctx = await createContext({ cpus: 2 });
  const mesh = await ctx.register(meshDevice({ axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'] }));
  const weights = mesh.distribute(T.ones(ctx, [3, 3]));
  const spread = (x) => mesh.distribute(x, ['data']);
  const step = ctx.fn((x, y) => T.matMul(T.sub(T.matMul(spread(x), weights), spread(y)), weights));
  const batch = [T.ones(ctx, [4, 3]), T.ones(ctx, [4, 3])] as const;
  const order = step.graph(...batch).pieces.flatMap((piece: any) => {
    if (piece.node) return piece.node.kind === 'copy' ? ['copy'] : [];
    return piece.graph.nodes.some(({ name }) => name === 'MatMul') ? ['products'] : [];
  });
  expect(order).toEqual(['copy', 'copy', 'products', 'products']);
  expect([...(await step(...batch).data())]).toEqual(Array(12).fill(6));
});
