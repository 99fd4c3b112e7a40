import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError, wrapDevice, type Wrapper } from 'tensoryard';
import { add, mul, neg, split } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, open } from '../support/core.js';
import { addWrapper, randomDelay } from '../support/core-devices.js';

async function wrappedOne(execute: Wrapper['execute']) {
  const ctx = await open();
  const device = await ctx.register(wrapDevice({ name: 'WRAP:0', execute }));
  return { ctx, x: ctx.tensor(1, { device }) };
}

describe.each([
  ['wrappers that answer at once', undefined],
  ['asynchronous wrappers', randomDelay(4)],
])('a stack of %s', (_name, delay) => {
  async function stack() {
    const ctx = await open();
    const inner = await addWrapper(ctx, 'INNER:0', 'CPU:1', delay);
    const outer = await addWrapper(ctx, 'OUTER:0', 'INNER:0', delay);
    return { ctx, inner, outer };
  }

  test('passes each op down in order, and frees every layer', async () => {
    const { ctx, inner, outer } = await stack();
    const y = ctx.tidy(() => mul(split(neg(ctx.tensor([1, 2], { device: 'OUTER:0' })), 2)[1], 3));
    expect(y.backingDevice).toBe(full('CPU:1'));
    await expectTensor(y, 'OUTER:0', [-6]);
    expect([outer, inner]).toEqual(Array(2).fill(['Neg', 'Split', 'Mul']));
    y.dispose();
    await expectNoLeaks(ctx);
  });

  test('gives an op to the outermost wrapper among its scope, inputs and resources', async () => {
    const { ctx } = await stack();
    const [low, high] = [ctx.tensor(1, { device: 'INNER:0' }), ctx.tensor(2, { device: 'OUTER:0' })];
    const variable = ctx.variable(low);
    await expectTensor(add(low, high), 'OUTER:0', 3);
    await expectTensor(
      ctx.device('INNER:0', () => neg(high)),
      'OUTER:0',
      -2,
    );
    await expectTensor(
      ctx.device('OUTER:0', () => neg(low)),
      'OUTER:0',
      -1,
    );
    variable.assignAdd(high);
    await ctx.sync();
    await expectTensor(
      ctx.device('OUTER:0', () => variable.read()),
      'OUTER:0',
      3,
    );
  });

  test('lets a tensor be copied to any layer, and off the stack', async () => {
    const { ctx } = await stack();
    const y = neg(ctx.tensor(1, { device: 'OUTER:0' }));
    for (const name of ['OUTER:0', 'INNER:0', 'CPU:1', 'CPU:2']) await expectTensor(y.to(name), name, -1);
  });

  test('keeps the updates of a variable in order', async () => {
    const { ctx } = await stack();
    const variable = ctx.variable(1, { device: 'OUTER:0' });
    await ctx.tidy(async () => {
      for (let step = 0; step < 5; step++) variable.assignAdd(variable);
      await expectTensor(variable.read(), 'OUTER:0', 32);
    });
    variable.dispose();
    await expectNoLeaks(ctx);
  });
});

test('a wrapper can rewrite an op, and the outputs that it drops are freed', async () => {
  const { ctx, x } = await wrappedOne((op, next) => next({ name: 'Mul', inputs: [next(op)[0], 10] }));
  await ctx.tidy(() => expectTensor(neg(x), 'WRAP:0', -10));
  x.dispose();
  await expectNoLeaks(ctx);
});

test('a wrapper can answer with its input', async () => {
  const { ctx, x } = await wrappedOne(({ inputs }) => inputs);
  const same = neg(x);
  x.dispose();
  await expectTensor(same, 'WRAP:0', 1);
  same.dispose();
  await expectNoLeaks(ctx);
});

test('throwing after next reaches the caller, and frees the outputs', async () => {
  const { ctx, x } = await wrappedOne((op, next) => {
    next(op);
    throw new StatusError('ABORTED', 'second thoughts');
  });
  expectThrow(() => neg(x), 'ABORTED', 'second thoughts');
  x.dispose();
  await expectNoLeaks(ctx);
});

test('rejecting after next poisons the result, and frees the outputs', async () => {
  const { ctx, x } = await wrappedOne(async (op, next) => {
    const [output] = next(op);
    await sleep(1);
    throw new Error(`saw ${await output.array()}`);
  });
  const error = await ctx.tidy(() => expectReject(add(neg(x), 1).data(), 'UNKNOWN', 'saw -1'));
  expect(error).toMatchObject({ op: 'Neg', device: full('WRAP:0') });
  x.dispose();
  await expectNoLeaks(ctx);
});

test('a wrapper that forgets to return is told what to do', async () => {
  const { x } = await wrappedOne((op, next) => void next(op) as never);
  expectThrow(() => neg(x), 'INTERNAL', 'undefined', 'next(op)');
});

test('a wrapper needs its device to exist', async () => {
  await expectReject(addWrapper(await open(), 'WRAP:0', 'GPU:0'), 'INVALID_ARGUMENT', 'WRAP:0', 'GPU:0');
});

test('two wrappers that await their outputs can feed each other', async () => {
  const ctx = await open({ timeoutMs: 1000 });
  for (const name of ['CHECK:0', 'CHECK:1']) {
    await ctx.register(
      wrapDevice({
        name,
        async execute(op, next) {
          await sleep(1);
          const outputs = next(op);
          await outputs[0].ready();
          return outputs;
        },
      }),
    );
  }
  const x = ctx.tensor(1, { device: 'CHECK:1' });
  const y = ctx.device('CHECK:0', () => neg(x));
  await expectTensor(
    ctx.device('CHECK:1', () => neg(y)),
    'CHECK:1',
    1,
  );
});
