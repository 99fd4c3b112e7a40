import { add, argWhere, cast, concat, mul, rank, reshape, shape, size, stack, sub, sum } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectTensor, expectThrow, keepBusy, open, poisoned } from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

// Blocking on an asynchronous device throws, so whatever succeeds here has not blocked.
async function pendingMatrix() {
  const ctx = await open();
  const acme = await addAcme(ctx, { delay: randomDelay(1), runs: ['AddV2', 'Sum', 'Cast'] });
  return { ctx, acme, x: ctx.tensor([1, 2, 3, 4, 5, 6], { shape: [2, 3], device: 'ACME:0' }) };
}

test('Shape, Size, Rank and arithmetic on them neither block nor reach the device', async () => {
  const { acme, x } = await pendingMatrix();
  expect(reshape(x, concat([[1], shape(x)])).shape).toEqual([1, 2, 3]);
  expect(reshape(x, stack([size(x), sub(rank(x), 1)])).shape).toEqual([6, 1]);
  expect(mul(shape(x), 2).dataSync()).toEqual(Int32Array.of(4, 6));
  await x.ready();
  expect(acme.calls).toEqual(['copyIn']);
});

test('small integer literals, and ops solely on them, do not block', async () => {
  const { ctx, x } = await pendingMatrix();
  const lengths = ctx.tensor([2, 1], { dtype: 'int32', device: 'ACME:0' });
  expect(reshape(x, add(lengths, 1)).shape).toEqual([3, 2]);
});

test('a shape does not block through a wrapper', async () => {
  const { ctx, x } = await pendingMatrix();
  await addWrapper(ctx, 'WRAP:0', 'ACME:0');
  const wrapped = x.to('WRAP:0');
  expect(reshape(wrapped, concat([shape(wrapped), [1]])).shape).toEqual([2, 3, 1]);
});

test('a kernel gets a host input as a value, without a copy', async () => {
  const { acme, x } = await pendingMatrix();
  await expectTensor(sum(x, [1]), 'ACME:0', [6, 15]);
  expect(acme.calls).toEqual(['copyIn', 'Sum', 'copyOut']);
});

test('any other tensor used as a host input is a blocking read', async () => {
  const { ctx, x } = await pendingMatrix();
  const computed = cast(ctx.tensor([3, 2], { device: 'ACME:0' }), 'int32');
  expectThrow(() => reshape(x, computed), 'FAILED_PRECONDITION', 'decides a shape', 'await');
  const onThread = ctx.tidy(() => (keepBusy(ctx, 'CPU:1'), cast(ctx.tensor([3, 2], { device: 'CPU:1' }), 'int32')));
  expect(reshape(x, onThread).shape).toEqual([3, 2]);
});

test('an op whose shape depends on data waits for it', async () => {
  const ctx = await open();
  keepBusy(ctx, 'CPU:0');
  expect(argWhere(sub(ctx.tensor([1, 2, 1, 3]), 1)).shape).toEqual([2, 1]);
});

test('a poisoned host input throws at the call, and counts as observed', async () => {
  const ctx = await open();
  expectThrow(() => reshape(ctx.tensor([1]), poisoned(ctx)), 'INVALID_ARGUMENT', 'FloorDiv');
  await expect(ctx.sync()).resolves.toBeUndefined();
});

test('a shape taken on an asynchronous wrapper does not block', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'SLOW:0', 'CPU:0', randomDelay(1));
  const x = ctx.tensor([[1], [2]], { device: 'SLOW:0' });
  expect(reshape(ctx.tensor([3, 4]), shape(x)).shape).toEqual([2, 1]);
});

test('arithmetic on small integer literals does not block on an asynchronous wrapper', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'SLOW:0', 'CPU:0', randomDelay(1));
  const lengths = add(ctx.tensor([1, 0], { dtype: 'int32', device: 'SLOW:0' }), 1);
  expect(reshape(ctx.tensor([3, 4]), lengths).shape).toEqual([2, 1]);
});
