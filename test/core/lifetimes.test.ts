import { setTimeout as sleep } from 'node:timers/promises';
import type { Tensor } from 'tensoryard';
import { add, mean, mul, neg } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, keepBusy, open } from '../support/core.js';
import { addWrapper, randomDelay } from '../support/core-devices.js';

describe('tidy', () => {
  test('spares what it returns, however nested, variables and kept tensors', async () => {
    const ctx = await open();
    const made: Tensor[] = [];
    const make = () => made[made.push(ctx.tensor(made.length)) - 1];
    const { variable } = ctx.tidy(() => {
      const result = { list: [[make()]], map: new Map([['key', make()]]), set: new Set([make()]), cycle: {} };
      result.cycle = result;
      ctx.keep({ kept: make() });
      return { result, variable: ctx.variable(make()) };
    });
    expect(made.map(({ disposed }) => disposed)).toEqual([false, false, false, false, true]);
    await expectTensor(variable.read(), 'CPU:0', 4);
  });

  test('hands its result to the tidy around it, and leaves older tensors alone', async () => {
    const ctx = await open();
    const older = ctx.tensor(1);
    let inner!: Tensor;
    ctx.tidy(() => {
      [inner] = ctx.tidy(() => [neg(older), older]);
      expect(inner.disposed).toBe(false);
    });
    expect([inner.disposed, older.disposed]).toEqual([true, false]);
  });

  test('frees everything on a throw and on a rejection', async () => {
    const ctx = await open();
    const fail = () => expect.unreachable(`made ${ctx.tensor(1)}`);
    expect(() => ctx.tidy(fail)).toThrow('made Tensor');
    await expect(ctx.tidy(() => sleep(1).then(fail))).rejects.toThrow('made Tensor');
    await expectNoLeaks(ctx);
  });

  test('once ended, defers to the nearest one that still runs', async () => {
    const ctx = await open();
    await ctx.tidy(async () => {
      const [late] = ctx.tidy(() => [sleep(1).then(() => ctx.tensor(1))]);
      expect((await late).disposed).toBe(false);
    });
    await expectNoLeaks(ctx);
  });

  test('does not reach into detached', async () => {
    const ctx = await open();
    ctx.tidy(() => void ctx.detached(() => ctx.tensor(1)));
    expect(ctx.memory().tensors).toBe(1);
  });

  test('lets a read that has started finish', async () => {
    const ctx = await open();
    const [read] = ctx.tidy(() => [mean(keepBusy(ctx, 'CPU:0')).array()]);
    ctx.tidy(() => void keepBusy(ctx, 'CPU:0', 256));
    expect(await read).toBe(512);
    await expectNoLeaks(ctx);
  });
});

test('using frees tensors, variables and tapes', async () => {
  const ctx = await open();
  {
    using variable = ctx.variable(1);
    using tape = ctx.tape({ persistent: true });
    using y = tape.record(() => neg(variable));
    await expectTensor(y, 'CPU:0', -1);
  }
  await expectNoLeaks(ctx);
});

test('every use after disposal is FAILED_PRECONDITION', async () => {
  const ctx = await open();
  const x = ctx.tensor([1, 2]);
  x.dispose();
  const uses = [
    () => neg(x),
    () => x.dataSync(),
    () => x.to('CPU:1'),
    () => ctx.keep(x),
    () => ctx.variable(x),
    () => ctx.tape().watch(x),
  ];
  for (const use of uses) expectThrow(use, 'FAILED_PRECONDITION', 'float32[2]', 'ctx.keep');
  for (const read of ['data', 'ready', 'array'] as const) await expectReject(x[read](), 'FAILED_PRECONDITION');
});

test('100 interleaved tasks keep their own device, tidy and tape across awaits and throws', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'WRAP:0', 'CPU:1');
  const devices = ['CPU:0', 'CPU:1', 'CPU:2', 'WRAP:0'];
  const pause = randomDelay(9);
  const shared = ctx.tensor(3);

  const task = async (id: number) => {
    const tape = ctx.tape();
    tape.watch(shared);
    const y = await tape.record(async () => {
      const scaled = mul(shared, id);
      await pause();
      const detour = ctx.device('CPU:2', () =>
        ctx.tidy(() => pause().then(() => expect.unreachable(`${neg(scaled)}`))),
      );
      await expect(detour).rejects.toThrow('on CPU:2');
      return add(scaled, shared);
    });
    await pause();
    expect(y.device).toBe(full(devices[id % 4]));
    if (id % 5 === 0) throw new Error(`task ${id}`);
    return [await y.array(), await tape.gradient(y, shared)!.array()];
  };

  const ids = [...Array(100).keys()];
  const outcomes = ids.map((id) =>
    ctx.device(devices[id % 4], () => ctx.tidy(() => task(id))).catch(({ message }) => message),
  );
  expect(await Promise.all(outcomes)).toEqual(ids.map((id) => (id % 5 === 0 ? `task ${id}` : [3 * id + 3, id + 1])));
  shared.dispose();
  await expectNoLeaks(ctx);
});
