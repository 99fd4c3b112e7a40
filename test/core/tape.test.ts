import type { Context, Tensor } from 'tensoryard';
import { add, cast, mul, neg, split, square, sum } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, full, memoryOn, open } from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

function watching(ctx: Context, source: Tensor, persistent = false) {
  const tape = ctx.tape({ persistent });
  tape.watch(source);
  return tape;
}

test('T1: watched floats and trainable variables get gradients; integers and frozen variables do not', async () => {
  const ctx = await open();
  const [x, count] = [ctx.tensor(2), ctx.tensor(3, { dtype: 'int32' })];
  const [trained, frozen] = [ctx.variable(5), ctx.variable(7, { trainable: false })];
  const tape = ctx.tape();
  tape.watch(x, count);
  const y = tape.record(() => mul(mul(x, cast(count, 'float32')), mul(trained, frozen)));
  const gradients = tape.gradient([y], [x, count, trained, frozen]);
  expect(gradients.map((gradient) => gradient && gradient.dataSync()[0])).toEqual([105, null, 42, null]);
});

test('T2: what is unconnected, unwatched or paused gives null or zeros, and a target is its own source', async () => {
  const ctx = await open();
  const [x, unwatched] = [ctx.tensor([1, 2]), ctx.tensor(3)];
  const tape = watching(ctx, x, true);
  const [y, paused] = tape.record(() => [mul(x, unwatched), tape.pause(() => neg(x))]);
  expect([tape.gradient(y, unwatched), tape.gradient(paused, x), tape.gradient(neg(x), x)]).toEqual([null, null, null]);
  await expectTensor(tape.gradient(paused, x, { unconnected: 'zero' }), 'CPU:0', [0, 0]);
  await expectTensor(tape.gradient(x, x), 'CPU:0', [1, 1]);
});

test('T3: the seed is ones unless given, and uses add up', async () => {
  const ctx = await open();
  const x = ctx.tensor([1, 2]);
  const tape = watching(ctx, x, true);
  const y = tape.record(() => add(mul(x, x), x));
  await expectTensor(tape.gradient(y, x), 'CPU:0', [3, 5]);
  await expectTensor(tape.gradient([y, x], x, { upstream: [ctx.tensor([10, 100]), null] }), 'CPU:0', [31, 501]);
  expectThrow(() => tape.gradient(y, x, { upstream: ctx.tensor(1) }), 'INVALID_ARGUMENT', 'float32[]', 'float32[2]');
});

test('T4: a plain tape answers once, and an outer tape gives second derivatives', async () => {
  const ctx = await open();
  const x = ctx.tensor(2);
  const [outer, inner] = [watching(ctx, x), watching(ctx, x)];
  const slope = outer.record(() =>
    inner.gradient(
      inner.record(() => mul(square(x), x)),
      x,
    ),
  )!;
  await expectTensor(slope, 'CPU:0', 12);
  await expectTensor(outer.gradient(slope, x), 'CPU:0', 12);
  expectThrow(() => outer.gradient(slope, x), 'INVALID_ARGUMENT', 'persistent: true');
});

test('T5: the backward pass uses values as they were read', async () => {
  const ctx = await open();
  const variable = ctx.variable(3);
  const tape = ctx.tape();
  const y = tape.record(() => square(variable));
  variable.assign(100);
  await expectTensor(tape.gradient(y, variable), 'CPU:0', 6);
});

test("T6: a backward op runs where its forward op ran, and the gradient lands on its source's device", async () => {
  const ctx = await open();
  const x = ctx.tensor(3, { device: 'CPU:1' });
  const tape = watching(ctx, x);
  const y = tape.record(() => ctx.device('CPU:2', () => mul(x, 5)));
  const products: string[] = [];
  ctx.observe(({ op, device }) => op === 'Mul' && products.push(device));
  const gradient = ctx.copyPolicy('explicit', () => ctx.device('CPU:0', () => tape.gradient(y, x)));
  await expectTensor(gradient, 'CPU:1', 5);
  expect(products).toEqual([full('CPU:2')]);
});

test('T7: gradients cross copies, wrappers and asynchronous devices, outside any scope', async () => {
  const ctx = await open();
  await addAcme(ctx, { delay: randomDelay(2) });
  const seen = await addWrapper(ctx, 'WRAP:0', 'ACME:0', randomDelay(3));
  const variable = ctx.variable([1, 2], { device: 'CPU:1' });
  await ctx.tidy(async () => {
    const tape = ctx.tape();
    const y = tape.record(() => sum(ctx.device('WRAP:0', () => mul(variable, variable)).to('CPU:2')));
    await expectTensor(tape.gradient(y, variable), 'CPU:1', [2, 4]);
  });
  expect(seen.filter((op) => op === 'Mul')).toHaveLength(3);
  variable.dispose();
  await expectNoLeaks(ctx);
});

test('T8: missing gradients of an op with several outputs are zeros', async () => {
  const ctx = await open();
  const x = ctx.tensor([1, 2, 3]);
  const tape = watching(ctx, x);
  await expectTensor(
    tape.gradient(
      tape.record(() => split(x, 3)[1]),
      x,
    ),
    'CPU:0',
    [0, 1, 0],
  );
});

test('T8: entries last as long as their results, or until the backward pass has used them', async () => {
  const ctx = await open();
  const x = ctx.tensor(2);
  const tape = watching(ctx, x);
  const chain = () => tape.record(() => ctx.tidy(() => square(square(square(x)))));
  chain().dispose();
  expect(memoryOn(ctx, 'CPU:0').buffers).toBe(1);
  const y = chain();
  expect(memoryOn(ctx, 'CPU:0').buffers).toBe(4);
  await expectTensor(tape.gradient(y, x), 'CPU:0', 1024);
  expect(memoryOn(ctx, 'CPU:0').buffers).toBe(3);
});

test('a very long chain is freed without overflowing the stack', async () => {
  const ctx = await open();
  ctx.tidy(() => {
    let y = ctx.tensor(1);
    watching(ctx, y).record(() => {
      for (let step = 0; step < 20_000; step++) y = neg(y);
    });
  });
  await expectNoLeaks(ctx);
});

test('a custom gradient replaces those of the ops inside it', async () => {
  const ctx = await open();
  const x = ctx.tensor(3);
  const tape = watching(ctx, x);
  const y = tape.record(() =>
    ctx.customGradient([x], (x) => ({ value: square(x), gradient: ([dy]) => [mul(dy, 42)] })),
  );
  await expectTensor(y, 'CPU:0', 9);
  await expectTensor(tape.gradient(y, x), 'CPU:0', 42);
});
