// Waits that last for seconds.
import { setTimeout as sleep } from 'node:timers/promises';
import { mean, sum } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectTensor, keepBusy, open } from '../support/core.js';

test('a thousand queued round trips between CPU devices are collected at once', async () => {
  const ctx = await open();
  let x = sum(keepBusy(ctx, 'CPU:1', 2048), 0);
  for (let trip = 0; trip < 1000; trip++) x = x.to('CPU:2').to('CPU:1');
  await sleep(4000);
  expect((await x.data())[0]).toBe(2048 ** 2);
});

test('a CPU device is not lost for waiting on another that makes steady progress', async () => {
  const ctx = await open({ timeoutMs: 400 });
  for (const device of ['CPU:1', 'CPU:2']) await keepBusy(ctx, device).ready();
  for (let step = 0; step < 300; step++) keepBusy(ctx, 'CPU:1').dispose();
  await expectTensor(mean(keepBusy(ctx, 'CPU:1')).to('CPU:2'), 'CPU:2', 512);
});
