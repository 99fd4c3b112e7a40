// A tape around a traced function with many results does each op's gradient once, and agrees with eager code.
import { customGradient, type Context, type Tensor } from 'tensoryard';
import { addN, matMul, mul, sqrt, stopGradient, tanh, unstack } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectClose, openContext, openMesh, partsOf, randomTensor, seeded } from '../parallel/support.js';

function gradients(ctx: Context, targets: () => Tensor[], sources: Tensor[]): (Tensor | null)[] {
  const tape = ctx.tape();
  tape.watch(sources);
  return tape.gradient(tape.record(targets), sources);
}

test('an unrolled recurrence traces the gradient of each step once, and frees all', async () => {
  const ctx = await openContext();
  const [xs, w] = [randomTensor(ctx, [40, 1, 2], 1), randomTensor(ctx, [2, 2], 2)];
  let traced = 0;
  const counted = customGradient((x: Tensor) => ({ value: mul(x, 1), gradient: ([dy]) => (traced++, [dy]) }));
  const recur = (xs: Tensor, h?: Tensor) =>
    unstack(xs).map((x) => (h = counted(tanh(matMul(h ? addN([h, x]) : x, w)))));
  const before = ctx.memory();
  await ctx.tidy(async () => {
    using f = ctx.fn(recur);
    const picks = [(all: Tensor[]) => all, (all: Tensor[]) => [all[3], all[17]]];
    const got = picks.map((pick) => gradients(ctx, () => pick(f(xs)), [xs, w]));
    expect(traced).toBe(40);
    for (const [i, pick] of picks.entries()) {
      const want = gradients(ctx, () => pick(recur(xs)), [xs, w]);
      for (const k of [0, 1]) expectClose(await got[i][k]!.data(), await want[k]!.data(), 1e-12);
    }
  });
  expect(ctx.memory()).toEqual(before);
});

test.each([1, 2, 3, 4, 5, 6])('random graph %i gives the eager gradients for any choice of targets', async (seed) => {
  const { ctx, mesh } = await openMesh();
  const sources = [1, 2, 3].map((k) => mesh.shard(randomTensor(ctx, [4], k)));
  const f = (...values: Tensor[]) => {
    const next = seeded(seed);
    const any = () => values[Math.floor(next() * values.length)];
    const OPS = [
      () => [mul(any(), any())],
      () => [tanh(any())],
      () => [addN([any(), any(), sources[2]])],
      () => [stopGradient(any())],
      () => mesh.allReduce([any(), any()], 'mean'),
    ];
    for (let i = 0; i < 14; i++) values.push(...OPS[Math.floor(next() * OPS.length)]());
    // The last has NaN gradients, and is never a target.
    return [...Array.from({ length: 6 }, any), mesh.allReduce([values[0], sqrt(mul(values[1], 0))])[1]];
  };
  const traced = ctx.fn(f);
  for (const chosen of [[0], [1, 4], [0, 1, 2, 3, 4, 5]]) {
    const [got, want] = [traced, f].map((g) =>
      gradients(ctx, () => g(sources[0], sources[1]).filter((_, i) => chosen.includes(i)), sources),
    );
    expect(got.map(Boolean)).toEqual(want.map(Boolean));
    for (const [k, gradient] of want.entries())
      if (gradient) expectClose((await partsOf(mesh, got[k]!)).flat(), (await partsOf(mesh, gradient)).flat(), 1e-12);
  }
});
