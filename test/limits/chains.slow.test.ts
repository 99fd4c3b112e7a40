// Graphs and tapes work at their limits, and are refused past them.
import { grad, LIMITS, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectThrow, open } from '../support/core.js';
import { scaled, SOAK } from '../support/soak.js';

/** `length` ops in a row, of which only the last result is left. */
function chain(x: Tensor, length: number, progress = { ops: 0 }, op = ops.neg): Tensor {
  let y = op(x);
  for (progress.ops = 1; progress.ops < length; progress.ops++) {
    const last = y;
    try {
      y = op(last);
    } finally {
      last.dispose();
    }
  }
  return y;
}

test('graphNodes: a long graph compiles, runs and prints', async () => {
  const ctx = await open();
  const [x, length] = [ctx.tensor([1, 2]), scaled(LIMITS.graphNodes, 128)];
  const f = ctx.fn((x: Tensor) => chain(x, length));
  expect(await f(x).array()).toEqual([1, 2]);
  expect(f.graph(x).toDot().match(/Neg/g)).toHaveLength(length);
});

test('graphNodes: an endless loop in a trace ends', async () => {
  const ctx = await open();
  const progress = { ops: 0 };
  const endless = ctx.fn((x: Tensor) => chain(x, Infinity, progress));
  ctx.tidy(() => expectThrow(() => endless(ctx.tensor(1)), 'RESOURCE_EXHAUSTED', 'trace one step'));
  expect(progress.ops).toBe(LIMITS.graphNodes);
  await expectNoLeaks(ctx);
});

test('tapeLength: a long chain is differentiated, and is freed, without recursion', async () => {
  const ctx = await open();
  const [x, length] = [ctx.tensor(1), scaled(LIMITS.tapeLength)];
  expect(await grad((x) => chain(x as Tensor, length))(x).array()).toBe(1);
  const [before, tape] = [ctx.memory(), ctx.tape()];
  tape.watch(x);
  tape.record(() => chain(x, length)).dispose();
  expect(ctx.memory()).toEqual(before);
});

test.runIf(SOAK > 1)('tapeLength: a tape that is never ended refuses the next op (in a soak)', async () => {
  const ctx = await open();
  const [x, tape, progress] = [ctx.tensor(1), ctx.tape(), { ops: 0 }];
  tape.watch(x);
  expectThrow(
    () => tape.record(() => chain(x, Infinity, progress, ops.identity)),
    'RESOURCE_EXHAUSTED',
    'a new tape for each step',
  );
  expect(progress.ops).toBe(LIMITS.tapeLength);
  x.dispose();
  await expectNoLeaks(ctx);
});
