// Components that throw, die or stall: the caller gets the cause, and nothing hangs, is wrong or leaks.
import { type Tensor } from 'tensoryard';
import { parallelDevice, type ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { KINDS } from './components.js';
import { expectFailure, failure, openContext } from './support.js';
import { CODES, FAULTS, timeoutFor } from './faults.js';

describe.each(FAULTS)('report 15: a worker that is made to %s is named, with the op', (fault) => {
  test.each<[string, (mesh: ParallelHandle, total: Tensor) => unknown]>([
    ['data', (_, total) => total.data()],
    ['dataSync', (_, total) => total.dataSync()],
    ["a peer's data", (mesh, total) => mesh.unpack(total)[0].data()],
    ["a peer's dataSync", (mesh, total) => mesh.unpack(total)[0].dataSync()],
    ['sync', (mesh) => mesh.context.sync()],
  ])('by %s', async (_, wait) => {
    const ctx = await openContext();
    const components = ['CPU:0', await KINDS.worker(ctx, 1, { fault, at: 'Neg' })];
    const mesh = await ctx.register(parallelDevice({ components, timeoutMs: timeoutFor(fault) }));
    const total = mesh.allReduce(ops.neg(mesh.pack([1, 2])));
    const error = await failure(() => wait(mesh, total));
    expect([error.code, error.device], error.message).toEqual([CODES[fault], mesh.components[1]]);
    expect(error.message).toMatch('ARRAY:1');
    expect(error.message).toMatch('Neg');
    expect(await ops.neg(ctx.tensor(1)).array()).toBe(-1);
  });
});

test('a signal ends each wait on a stalled component', async () => {
  const ctx = await openContext();
  const components = ['CPU:0', await KINDS.worker(ctx, 1, { fault: 'stall', at: 'Neg' })];
  const mesh = await ctx.register(parallelDevice({ components }));
  const total = mesh.allReduce(ops.neg(mesh.shard([1, 2])));
  const waits = [
    (signal: AbortSignal) => total.ready({ signal }),
    (signal: AbortSignal) => mesh.gather(total).data({ signal }),
    (signal: AbortSignal) => ctx.sync({ device: mesh, signal }),
  ];
  for (const wait of waits) {
    const controller = new AbortController();
    setTimeout(() => controller.abort(), 10);
    await expectFailure(() => wait(controller.signal), 'CANCELLED', 'signal');
  }
  await ctx.close({ timeoutMs: 200 });
});

test('the timeout reaches components through wrappers and nested groups', async () => {
  const ctx = await openContext();
  const wrapped = await KINDS.wrapper(ctx, 1, { fault: 'stall', at: 'Neg' });
  const inner = await ctx.register(parallelDevice({ name: 'INNER:0', components: ['CPU:0', wrapped] }));
  const mesh = await ctx.register(parallelDevice({ components: [inner, 'CPU:0'], timeoutMs: 50 }));
  await expectFailure(
    () => mesh.allReduce(ops.neg(mesh.replicate(1))).ready(),
    'DEADLINE_EXCEEDED',
    /ARRAY:1.*Neg.*50 ms/,
  );
});

test('data() of a parallel tensor gives the cause from an asynchronous in-thread component', async () => {
  const ctx = await openContext();
  const mesh = await ctx.register(
    parallelDevice({ components: ['CPU:0', await KINDS.async(ctx, 1, { fault: 'throw', at: 'Neg' })] }),
  );
  await expectFailure(() => ops.neg(mesh.pack([1, 2])).data(), 'ABORTED', 'ARRAY:1');
});

test('a signal ends data() of a parallel tensor with a stalled worker', async () => {
  const ctx = await openContext();
  const mesh = await ctx.register(
    parallelDevice({
      components: ['CPU:0', await KINDS.worker(ctx, 1, { fault: 'stall', at: 'Neg' })],
      timeoutMs: 1500,
    }),
  );
  await expectFailure(
    () => ops.neg(mesh.pack([1, 2])).data({ signal: AbortSignal.timeout(20) }),
    'DEADLINE_EXCEEDED',
    'signal',
  );
});
