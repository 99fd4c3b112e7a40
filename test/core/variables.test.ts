import { defineOp } from 'tensoryard';
import { add, neg } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, full, open } from '../support/core.js';
import { addAcme, addBox, addWrapper, randomDelay } from '../support/core-devices.js';

test('V1: a variable lives where it is asked to, or else with its initial value, and never moves', async () => {
  const ctx = await open();
  const initial = ctx.tensor([1, 2], { device: 'CPU:1' });
  const variable = ctx.variable(initial);
  expect(ctx.variable(initial, { device: 'CPU:2' }).device).toBe(full('CPU:2'));
  expect(ctx.device('CPU:0', () => ctx.variable(initial)).device).toBe(full('CPU:0'));
  variable.assign(ctx.tensor([3, 4], { device: 'CPU:2' }));
  await expectTensor(ctx.execute('ReadVariableOp', [variable.handle.to('CPU:2')])[0], 'CPU:1', [3, 4]);
  expect(variable.handle).toMatchObject({ dtype: 'resource', shape: [2] });
});

test('V2: an op on a handle runs with the variable whatever the scope, and its value follows the policy', async () => {
  const ctx = await open({ copyPolicy: 'explicit' });
  const variable = ctx.variable(1, { device: 'CPU:1' });
  for (const scope of ['GPU:0', '/job:elsewhere'])
    await expectTensor(
      ctx.device(scope, () => variable.read()),
      'CPU:1',
      1,
    );
  expectThrow(() => variable.assign(ctx.tensor(2)), 'INVALID_ARGUMENT', 'input 1', 'explicit');
});

test('V3: as an operand it is read on its own device, and does not pin the op', async () => {
  const ctx = await open();
  const variable = ctx.variable(1, { device: 'CPU:1' });
  await expectTensor(
    ctx.device('CPU:2', () => neg(variable)),
    'CPU:2',
    -1,
  );
  await expectTensor(neg(variable), 'CPU:1', -1);
});

test('V4: handles on two physical devices cannot meet in one op', async () => {
  const ctx = await open();
  const inputs = ['a', 'b'].map((name) => ({ name, type: 'resource' }));
  await addAcme(ctx, { ops: [defineOp({ name: 'Swap', inputs, attrs: {}, infer: () => [] })] });
  const handles = ['CPU:1', 'CPU:2'].map((device) => ctx.variable(1, { device }).handle);
  expectThrow(() => ctx.execute('Swap', handles), 'INVALID_ARGUMENT', 'CPU:1', 'CPU:2');
});

test('V5: a read is a snapshot, and the initial tensor is left alone', async () => {
  const ctx = await open();
  const initial = ctx.tensor(1);
  const variable = ctx.variable(initial);
  variable.assignAdd(4);
  const before = variable.read();
  variable.assignSub(2);
  expect(await Promise.all([initial, before, variable.read()].map((tensor) => tensor.array()))).toEqual([1, 5, 3]);
});

test('V6: without a value, a read is FAILED_PRECONDITION and an update NOT_FOUND', async () => {
  const ctx = await open();
  const [handle] = ctx.execute('VarHandleOp', [], { dtype: 'float32', shape: [] });
  expectThrow(() => ctx.execute('ReadVariableOp', [handle]), 'FAILED_PRECONDITION', 'Assign it first');
  expectThrow(() => ctx.execute('AssignAddVariableOp', [handle, 1]), 'NOT_FOUND');
  ctx.execute('AssignVariableOp', [handle, 1]);
  ctx.execute('DestroyResourceOp', [handle]);
  ctx.execute('DestroyResourceOp', [handle]);
  expectThrow(() => ctx.execute('ReadVariableOp', [handle]), 'FAILED_PRECONDITION');
  expectThrow(() => ctx.execute('DestroyResourceOp', [handle], { ignore_lookup_error: false }), 'NOT_FOUND');
});

test('V7: another dtype or shape is refused, and leaves the value as it was', async () => {
  const ctx = await open();
  const variable = ctx.variable([1, 2]);
  expectThrow(
    () => ctx.execute('ReadVariableOp', [variable], { dtype: 'int32' }),
    'INVALID_ARGUMENT',
    'float32',
    'int32',
  );
  expectThrow(() => variable.assign(ctx.tensor([1, 2], { dtype: 'int32' })), 'INVALID_ARGUMENT', 'float32', 'int32');
  expectThrow(() => variable.assignAdd(1), 'INVALID_ARGUMENT', '[2]', '[]');
  expectThrow(() => variable.assign([1, 2, 3]), 'INVALID_ARGUMENT', '[2]', '[3]');
  await expectTensor(variable.read(), 'CPU:0', [1, 2]);
});

test('V8: a custom device sees create, assign, read and destroy as ops', async () => {
  const ctx = await open();
  const box = await addBox(ctx);
  const variable = ctx.variable(1, { device: 'BOX:0' });
  await ctx.tidy(() => expectTensor(variable.read(), 'BOX:0', 1));
  variable.dispose();
  expect(box.ops.map(({ name }) => name)).toEqual([
    'VarHandleOp',
    'AssignVariableOp',
    'ReadVariableOp',
    'DestroyResourceOp',
  ]);
  await expectNoLeaks(ctx);
});

test('a plugin needs no variable kernels, and updates stay in order on an asynchronous one', async () => {
  const ctx = await open();
  const acme = await addAcme(ctx, { delay: randomDelay(1) });
  const variable = ctx.variable(0, { device: 'ACME:0' });
  await ctx.tidy(async () => {
    for (let step = 0; step < 10; step++) variable.assignAdd(add(variable, 1));
    variable.assignSub(23);
    await expectTensor(variable.read(), 'ACME:0', 1000);
  });
  variable.dispose();
  await expectNoLeaks(ctx);
  expect(acme.faults).toEqual([]);
});

test('a disposed variable refuses use, and its reads live on', async () => {
  const ctx = await open();
  const variable = ctx.variable('text');
  const value = variable.read();
  variable.dispose();
  variable.dispose();
  expectThrow(() => variable.read(), 'FAILED_PRECONDITION', 'variable was disposed');
  expect(await value.array()).toBe('text');
});

test('V5: a read through an asynchronous wrapper is a snapshot too', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'SLOW:0', 'CPU:0', randomDelay(1));
  const variable = ctx.variable(1);
  const negated = ctx.device('SLOW:0', () => neg(variable));
  variable.assign(100);
  await expectTensor(negated, 'SLOW:0', -1);
});

test('an assignment through an asynchronous wrapper is seen by the next read outside it', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'SLOW:0', 'CPU:0', randomDelay(1));
  const variable = ctx.variable(1);
  ctx.device('SLOW:0', () => variable.assign(100));
  await expectTensor(variable.read(), 'CPU:0', 100);
});
