import { cpuDevice } from 'tensoryard/devices/cpu';
import { add, exp, mean, mul, neg, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, gate, keepBusy, open } from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

describe('dataSync', () => {
  test('waits for copies that cross both ways between busy CPU devices', async () => {
    const ctx = await open();
    let [a, b] = [keepBusy(ctx, 'CPU:1'), keepBusy(ctx, 'CPU:2')];
    for (let round = 0; round < 5; round++) [a, b] = [add(a, b), add(b, a)];
    expect(mean(a.to('CPU:0')).dataSync()).toEqual(Float32Array.of(512 * 32));
  });

  test('carries out the copies and fallbacks that need this thread', async () => {
    const ctx = await open();
    await addAcme(ctx);
    await addWrapper(ctx, 'WRAP:0', 'ACME:0');
    const result = ctx.tidy(() => {
      keepBusy(ctx, 'CPU:0');
      const fellBack = exp(mul(sum(keepBusy(ctx, 'CPU:1')).to('WRAP:0'), 0));
      return add(mean(keepBusy(ctx, 'CPU:2')), fellBack.to('CPU:2')).to('ACME:0');
    });
    expect(result.dataSync()).toEqual(Float32Array.of(513));
    result.dispose();
    await expectNoLeaks(ctx);
  });

  test('waits, through a wrapper, for a device with several threads', async () => {
    const ctx = await open();
    await ctx.register(cpuDevice({ name: 'WIDE:0', threads: 3 }));
    await addWrapper(ctx, 'WRAP:0', 'WIDE:0');
    expect(new Set(keepBusy(ctx, 'WRAP:0').dataSync() as Float32Array)).toEqual(new Set([512]));
  });

  test.each(['ACME:0', 'SLOW:0'])('refuses to wait for the promises of %s, however indirectly', async (device) => {
    const ctx = await open();
    await addAcme(ctx, { delay: randomDelay(1) });
    await addWrapper(ctx, 'SLOW:0', 'CPU:0', randomDelay(2));
    const x = neg(ctx.tensor(1, { device }));
    const derived = add(mean(keepBusy(ctx, 'CPU:1', 256)), x.to('CPU:1'));
    for (const tensor of [x, derived])
      expectThrow(() => tensor.dataSync(), 'FAILED_PRECONDITION', 'await', 'workerDevice');
    await derived.ready();
    expect(derived.dataSync()).toEqual(Float32Array.of(255));
  });
});

test('a signal ends a wait, and the work goes on', async () => {
  const ctx = await open();
  const held = gate();
  await addAcme(ctx, { delay: () => held.passed });
  const x = neg(ctx.tensor(1, { device: 'ACME:0' }));
  const controller = new AbortController();
  const { signal } = controller;
  const waits = [x.data({ signal }), x.ready({ signal }), ctx.sync({ signal })];
  controller.abort(new Error('enough'));
  await Promise.all([...waits, ctx.room({ signal })].map((wait) => expectReject(wait, 'CANCELLED', 'enough')));
  await expectReject(x.array({ signal: AbortSignal.timeout(5) }), 'DEADLINE_EXCEEDED');
  held.open();
  await expectTensor(x, 'ACME:0', -1);
});

test('a timer keeps firing while a long matmul runs', async () => {
  const ctx = await open();
  await keepBusy(ctx, 'CPU:0', 256).ready();
  let ticks = 0;
  const timer = setInterval(() => ticks++, 1);
  await keepBusy(ctx, 'CPU:0', 2048).ready();
  clearInterval(timer);
  expect(ticks).toBeGreaterThan(5);
});

describe('a caller that runs far ahead', () => {
  test('is held back by a CPU device, whose memory stays bounded', async () => {
    const ctx = await open();
    const first = mean(keepBusy(ctx, 'CPU:0', 1024));
    let arrived = false;
    await addAcme(ctx, { copyIn: ({ data }) => ((arrived = true), { data }) });
    first.to('ACME:0');
    let x = ctx.tensor(new Float32Array(1024));
    for (let step = 0; step < 5000; step++) {
      using previous = x;
      x = add(previous, 1);
    }
    // The loop never yielded, so only being held back can have let the matmul's result through.
    expect(arrived).toBe(true);
    expect(ctx.memory({ detail: true }).devices[x.device].detail!.reservedBytes).toBeLessThan(32 << 20);
    expect((await x.data())[1023]).toBe(5000);
  });

  test('does not overfill a small device with its uploads', async () => {
    const ctx = await open();
    await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 8 << 20 }));
    keepBusy(ctx, 'SMALL:0', 128).dispose();
    const batch = new Float32Array(2 ** 18).fill(1);
    for (let step = 0; step < 50; step++) {
      ctx.tidy(() => void ctx.device('SMALL:0', () => mean(add(ctx.tensor(batch), ctx.tensor(batch)))));
    }
    await expectNoLeaks(ctx);
  });

  test('can await room on an asynchronous device', async () => {
    const ctx = await open();
    const held = gate();
    const acme = await addAcme(ctx, { delay: () => held.passed });
    const x = ctx.tensor(1, { device: 'ACME:0' });
    await ctx.room();
    for (let step = 0; step < 5000; step++) neg(x).dispose();
    await expectReject(ctx.room({ signal: AbortSignal.timeout(20) }), 'DEADLINE_EXCEEDED');
    held.open();
    await ctx.room();
    expect(acme.calls.length).toBeGreaterThan(2500);
  });

  test('is stopped, and told of room, when it floods an asynchronous device', async () => {
    const ctx = await open();
    let load = 0;
    await addAcme(ctx, { load: () => load++ });
    const x = ctx.tensor(1, { device: 'ACME:0' });
    expectThrow(() => Array.from({ length: 100 }, () => neg(x)), 'RESOURCE_EXHAUSTED', 'ACME:0', 'await ctx.room()');
  });
});

test('disposed results of ops that wait for a copy do not pile up', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 8 << 20 }));
  await addAcme(ctx, { delay: randomDelay(1) });
  const x = ctx.tensor(new Float32Array(1 << 18), { device: 'SMALL:0' });
  ctx.tensor(1, { device: 'ACME:0' }).to('SMALL:0');
  for (let step = 0; step < 50; step++) neg(x).dispose();
  await expect(ctx.sync().catch(({ code }) => code)).resolves.toBeUndefined();
});

test('a finished CPU tensor can be read while an unrelated copy from an asynchronous device is pending', async () => {
  const ctx = await open();
  await addAcme(ctx, { delay: randomDelay(1) });
  const finished = ctx.tensor([1, 2]);
  ctx.tensor(3, { device: 'ACME:0' }).to('CPU:0');
  expect(finished.dataSync()).toEqual(Float32Array.of(1, 2));
});

test('sync frees what an earlier wait held, also when the device finished before it was called', async () => {
  const ctx = await open();
  const result = keepBusy(ctx, 'CPU:0');
  const ready = result.ready();
  result.dispose();
  await Promise.resolve();
  // Blocks, so that the device's answer is not collected.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 300);
  await expectNoLeaks(ctx);
  await ready;
});
