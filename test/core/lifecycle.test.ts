import { setTimeout as sleep } from 'node:timers/promises';
import { wrapDevice } from 'tensoryard';
import { add, neg, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, gate, keepBusy, open } from '../support/core.js';
import { acmeDevice, addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

const device = 'ACME:0';

describe('register', () => {
  test('awaits an asynchronous factory, and gives a handle with the full name and the methods', async () => {
    const ctx = await open();
    const handle = await ctx.register(sleep(1, acmeDevice({ methods: ({ name }) => ({ greet: () => name }) }).device));
    expect(handle).toEqual({ name: full(device), greet: expect.any(Function) });
    await expectTensor(
      ctx.device(handle, () => ctx.tensor(1)),
      device,
      1,
    );
  });

  test('disposes of a device whose open fails, and leaves its name free', async () => {
    const ctx = await open();
    const broken = acmeDevice({ open: () => Promise.reject(new Error('no driver')) });
    await expectReject(ctx.register(broken.device), 'UNKNOWN', 'open', 'no driver');
    expect(broken.seen.disposals).toBe(1);
    await expect(addAcme(ctx)).resolves.toBeDefined();
  });

  test('lets only one of two racing devices have a name', async () => {
    const ctx = await open();
    const first = addAcme(ctx, { open: () => sleep(5) });
    await expectReject(addAcme(ctx), 'ALREADY_EXISTS');
    expect((await first).disposals).toBe(0);
  });

  test('leaves a device usable when it is offered twice', async () => {
    const ctx = await open();
    const acme = acmeDevice();
    await ctx.register(acme.device);
    await expectReject(ctx.register(acme.device), 'ALREADY_EXISTS');
    expect(acme.seen.disposals).toBe(0);
  });
});

describe('unregister', () => {
  test('lets queued work end, loses the tensors, and frees the name for a replacement', async () => {
    const ctx = await open();
    const first = await addAcme(ctx, { delay: randomDelay(1) });
    const [old, mirrored, variable] = [ctx.tensor(1, { device }), ctx.tensor(5), ctx.variable(1, { device })];
    const rescued = add(old, mirrored).to('CPU:1');
    await ctx.unregister(device);
    expect(first).toMatchObject({ disposals: 1, faults: [] });
    expectThrow(() => mirrored.to(device), 'INVALID_ARGUMENT', 'no device');

    const second = await addAcme(ctx);
    await expectTensor(rescued, 'CPU:1', 6);
    await expectTensor(
      ctx.device(device, () => neg(mirrored)),
      device,
      -5,
    );
    await expectReject(old.data(), 'UNAVAILABLE', 'unregistered');
    await ctx.tidy(() => expectReject(ctx.device(device, () => neg(old)).data(), 'UNAVAILABLE', 'unregistered'));
    expectThrow(() => variable.read(), 'UNAVAILABLE', 'unregistered');
    for (const value of [old, variable]) value.dispose();
    expect([first.faults, second.faults]).toEqual([[], []]);
  });

  test('lets another CPU device finish a copy from the one that goes', async () => {
    const ctx = await open();
    await ctx.tidy(async () => {
      keepBusy(ctx, 'CPU:2', 1024);
      const copy = keepBusy(ctx, 'CPU:1').to('CPU:2');
      await ctx.unregister('CPU:1');
      await expectTensor(sum(copy), 'CPU:2', 512 ** 3);
    });
    await expectNoLeaks(ctx);
  });

  test('refuses the host, and a device that another is built on', async () => {
    const ctx = await open();
    await addWrapper(ctx, 'WRAP:0', 'CPU:1');
    await expectReject(ctx.unregister('CPU:0'), 'FAILED_PRECONDITION', 'host');
    await expectReject(ctx.unregister('CPU:1'), 'FAILED_PRECONDITION', 'WRAP:0');
    for (const name of ['WRAP:0', 'CPU:1']) await ctx.unregister(name);
    expect(ctx.listDevices().map(({ name }) => name)).toEqual([full('CPU:0'), full('CPU:2')]);
  });
});

describe('close', () => {
  test('lets reads in flight finish, and then refuses all use', async () => {
    const ctx = await open();
    await addAcme(ctx, { delay: randomDelay(2) });
    const total = sum(keepBusy(ctx, 'CPU:1'));
    const read = neg(total.to(device)).array();
    await ctx.close();
    expect(await read).toBe(-(512 ** 3));
    for (const use of [() => ctx.tensor(1), () => neg(total), () => total.dataSync(), () => ctx.tidy(() => 1)]) {
      expectThrow(use, 'FAILED_PRECONDITION', 'closed');
    }
    await expectReject(addAcme(ctx), 'FAILED_PRECONDITION', 'closed');
  });

  test('cancels what outlasts its deadline', async () => {
    const ctx = await open();
    const acme = await addAcme(ctx, { delay: () => gate().passed });
    const read = expectReject(ctx.tensor(1, { device }).to('CPU:1').data(), 'CANCELLED', 'closed');
    await ctx.close({ timeoutMs: 20 });
    await read;
    expect(acme.disposals).toBe(1);
  });

  test('awaits an asynchronous dispose, newest device first', async () => {
    const ctx = await open();
    const order: string[] = [];
    for (const name of ['ACME:0', 'ACME:1'])
      await addAcme(ctx, { name, dispose: async () => void order.push(await sleep(2, name)) });
    await ctx.close();
    expect(order).toEqual(['ACME:1', 'ACME:0']);
  });

  test('leaves another context untouched', async () => {
    const [ctx, other] = [await open(), await open()];
    const kept = keepBusy(ctx, 'CPU:0');
    await keepBusy(other, 'CPU:0').ready();
    await other.close();
    await keepBusy(await open(), 'CPU:0', 256).ready();
    await expectTensor(sum(kept), 'CPU:0', 512 ** 3);
  });
});

test('close lets a wrapper finish an op whose outputs it reads', async () => {
  const ctx = await open();
  const [held, checked] = [gate(), [] as unknown[]];
  await ctx.register(
    wrapDevice({
      name: 'CHECK:0',
      async execute(op, next) {
        await held.passed;
        const outputs = next(op);
        checked.push(await outputs[0].array());
        return outputs;
      },
    }),
  );
  neg(ctx.tensor(1, { device: 'CHECK:0' }));
  const closing = ctx.close();
  held.open();
  await closing;
  expect(checked).toEqual([-1]);
});

test('a factory that rejects gives a StatusError', async () => {
  const ctx = await open();
  await expectReject(ctx.register(Promise.reject(new Error('no driver'))), 'UNKNOWN', 'no driver');
});
