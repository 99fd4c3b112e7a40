import { neg } from 'tensoryard/ops';
import { addFakeDevices, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { expect, test } from 'vitest';
import { ctx } from './cases.mjs';

test('the matchers', async () => {
  await addFakeDevices(ctx, { type: 'GPU', count: 2 });
  const x = ctx.tensor([1, 2], { device: 'GPU:1' });
  const run = record(ctx, () => ctx.tidy(() => neg(neg(x))));
  expect(run.value).toBeOnDevice('GPU:1');
  expect(run).toRunOn('GPU:1');
  expect(run).toMakeNoCopies();
  expect(run).toLeakNothing();

  const careless = record(ctx, () => ctx.device('GPU:0', () => neg(neg(x))));
  expect(careless.value).not.toBeOnDevice('GPU:1');
  expect(careless).not.toRunOn('GPU:1');
  expect(careless).not.toMakeNoCopies();
  expect(() => expect(careless).toLeakNothing()).toThrow('vitest.test.mjs');
});
