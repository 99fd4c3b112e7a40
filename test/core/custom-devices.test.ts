import { inspect } from 'node:util';
import { StatusError, type ContextOptions, type CustomDevice } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { add, identity, neg, reshape } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, open } from '../support/core.js';
import { addBox, addWrapper, boxDevice, runUnboxed, type Box } from '../support/core-devices.js';

/** Two unrelated custom devices, each holding a tensor. */
async function twoBoxes(members?: Partial<CustomDevice<Box>>, options?: ContextOptions) {
  const ctx = await open(options);
  const [box, other] = [await addBox(ctx, members), await addBox(ctx, { name: 'BOX:1' })];
  const [x, y] = [ctx.tensor(1, { device: 'BOX:0' }), ctx.tensor(2, { device: 'BOX:1' })];
  box.calls.length = other.calls.length = 0;
  return { ctx, box, other, x, y };
}

const refuse = (): never => {
  throw new StatusError('PERMISSION_DENIED', 'not today');
};

test('C1: registration takes a full or short name of any type, but no pattern', async () => {
  const ctx = await open();
  for (const name of ['GPU:0', full('LOG:3')]) await addBox(ctx, { name });
  expect(
    ctx
      .listDevices()
      .slice(3)
      .map(({ name }) => name),
  ).toEqual([full('GPU:0'), full('LOG:3')]);
  for (const name of ['BOX', '/job:a/device:BOX:0']) {
    await expectReject(ctx.register({ ...boxDevice().device, name }), 'INVALID_ARGUMENT', name);
  }
});

test('C2: a name in use is ALREADY_EXISTS in any spelling, in that context alone', async () => {
  const { ctx, x } = await twoBoxes();
  for (const name of ['BOX:0', '/task:0/device:BOX:0/job:localhost/replica:0', '/cpu:1']) {
    await expectReject(addBox(ctx, { name }), 'ALREADY_EXISTS', name);
  }
  await expectTensor(neg(x), 'BOX:0', -1);
  await expect(addBox(await open())).resolves.toBeDefined();
});

test('C3: dispose runs once: when registration fails, or else at close', async () => {
  const { ctx, box } = await twoBoxes();
  const twin = boxDevice();
  await expectReject(ctx.register(twin.device), 'ALREADY_EXISTS');
  expect([box.disposals, twin.seen.disposals]).toEqual([0, 1]);
  await Promise.all([ctx.close(), ctx.close()]);
  expect([box.disposals, twin.seen.disposals]).toEqual([1, 1]);
});

test('C4: a custom device is found by its parsed name, or by its handle', async () => {
  const ctx = await open();
  const handle = await ctx.register(boxDevice().device);
  for (const name of ['/device:BOX:0', 'box:0', handle]) await expectTensor(ctx.tensor(1).to(name), 'BOX:0', 1);
});

test('C5: custom devices are listed, but never chosen by default or softly', async () => {
  const { ctx } = await twoBoxes({}, { softPlacement: true });
  expect(ctx.listDevices()).toContainEqual({ name: full('BOX:0'), type: 'BOX', kind: 'custom', state: 'ready' });
  expect([ctx.tensor(1).device, ctx.tensor(1, { device: 'BOX:7' }).device]).toEqual([full('CPU:0'), full('CPU:0')]);
});

test('C6: copyIn, copyOut and execute are required, and pack is optional', async () => {
  const { ctx } = await twoBoxes({ pack: (parts, host) => ({ inner: host.retain(parts[1]) }) });
  for (const member of ['copyIn', 'copyOut', 'execute']) {
    expectThrow(() => boxDevice({ [member]: undefined }), 'INVALID_ARGUMENT', `${member} is missing`);
  }
  await expectTensor(ctx.pack('BOX:0', [ctx.tensor(1), ctx.tensor(2)]), 'BOX:0', 2);
  expectThrow(() => ctx.pack('BOX:1', [ctx.tensor(1)]), 'UNIMPLEMENTED', 'pack');
});

test.each([null, 'CPU:0', 'BOX:0'])('C7: inputs on unrelated custom devices are refused in scope %s', async (scope) => {
  const { ctx, box, other, x, y } = await twoBoxes();
  expectThrow(() => ctx.device(scope, () => add(x, y)), 'INVALID_ARGUMENT', 'BOX:0', 'BOX:1');
  expect([box.calls, other.calls]).toEqual([[], []]);
});

test('C8: a custom scope gets the op with its inputs as they are', async () => {
  const { ctx, box, y } = await twoBoxes();
  const physical = ctx.tensor(5, { device: 'CPU:1' });
  const sum = ctx.device('BOX:0', () => add(physical, y));
  expect(box.calls).toEqual(['AddV2']);
  expect(box.ops[0].inputs.map(({ tensor }) => tensor.device)).toEqual([full('CPU:1'), full('BOX:1')]);
  await expectTensor(sum, 'BOX:0', 7);
});

test('C8: a literal in a custom scope arrives by copyIn, marked as one', async () => {
  const { ctx, box } = await twoBoxes();
  ctx.device('BOX:0', () => ctx.tensor([1, 2]));
  expect(box.calls).toEqual(['copyIn']);
  expect(box.sources.at(-1)).toMatchObject({ literal: true, dtype: 'float32', shape: [2] });
});

test('C9: an unscoped op follows a custom input, and shows an empty request', async () => {
  const { ctx, box, x } = await twoBoxes();
  await expectTensor(add(ctx.tensor(5, { device: 'CPU:1' }), x), 'BOX:0', 6);
  expect(box.ops[0].requested).toBe('');
});

test('C10: a strict device refuses unscoped ops, and runs scoped ones', async () => {
  const ctx = await open();
  const log = await ctx.register(loggingDevice({ strictScope: true, sink: () => {} }));
  const x = ctx.tensor(1, { device: log });
  expectThrow(() => neg(x), 'INVALID_ARGUMENT', 'strictScope', "ctx.device('LOG:0'");
  await expectTensor(
    ctx.device(log, () => neg(x)),
    'LOG:0',
    -1,
  );
});

test('C11: any other scope runs physically, after one copyOut per slot, whatever the policy', async () => {
  const { ctx, box, x } = await twoBoxes({}, { copyPolicy: 'explicit' });
  await expectTensor(
    ctx.device('CPU:1', () => add(x, x)),
    'CPU:1',
    2,
  );
  expect(box.calls).toEqual(['copyOut', 'copyOut']);
  await expectTensor(
    ctx.device('/job:localhost', () => neg(x)),
    'CPU:0',
    -1,
  );
});

test('C11: a failed copyOut fails the op with its status', async () => {
  const { ctx, x } = await twoBoxes({ copyOut: refuse });
  expectThrow(() => ctx.device('CPU:0', () => neg(x)), 'PERMISSION_DENIED', 'not today');
});

test('C12: a resource on a custom device takes the op from any other scope', async () => {
  const { ctx } = await twoBoxes();
  const variable = ctx.variable(3, { device: 'BOX:0' });
  for (const scope of ['CPU:1', 'BOX:1'])
    await expectTensor(
      ctx.device(scope, () => variable.read()),
      'BOX:0',
      3,
    );
});

test('C12: a physical resource keeps the op physical, unless the scope is custom', async () => {
  const { ctx, box, x } = await twoBoxes();
  const variable = ctx.variable(3);
  variable.assignAdd(x);
  ctx.device('BOX:0', () => variable.assignAdd(x));
  expect(box.calls).toEqual(['copyOut', 'AssignAddVariableOp']);
  await expectTensor(variable.read(), 'CPU:0', 5);
});

test('C13: a pin hook is asked only when its device holds an input, and decides over the scope', async () => {
  const asked: string[] = [];
  const { ctx, x } = await twoBoxes({ pin: ({ name }) => (asked.push(name), name === 'Neg') });
  ctx.device('BOX:0', () => ctx.execute('Abs', [1]));
  await expectTensor(
    ctx.device('CPU:1', () => neg(x)),
    'BOX:0',
    -1,
  );
  await expectTensor(add(x, 1), 'CPU:0', 2);
  await expectTensor(
    ctx.device('BOX:1', () => add(x, 1)),
    'BOX:1',
    2,
  );
  expect(asked).not.toContain('Abs');
});

test('C13: a pin hook that throws counts as no', async () => {
  const warnings: string[] = [];
  const { x } = await twoBoxes({ pin: refuse }, { onWarning: (message) => warnings.push(message) });
  await expectTensor(neg(x), 'CPU:0', -1);
  expect(warnings).toEqual([expect.stringContaining('not today')]);
});

test('C14: execute sees name, attributes, inputs and the original request', async () => {
  const { ctx, box, x } = await twoBoxes({ pin: () => true });
  ctx.device('CPU:2', () => ctx.execute('LeakyRelu', [x], { alpha: 0.5 }));
  expect(box.ops[0]).toMatchObject({
    name: 'LeakyRelu',
    attrs: { alpha: 0.5, T: 'float32' },
    inputs: [{ dtype: 'float32', shape: [], payload: expect.any(Object) }],
    requested: full('CPU:2'),
  });
});

test('C14: the status of execute reaches the caller unchanged', async () => {
  const { x } = await twoBoxes({ execute: refuse });
  const error = expectThrow(() => neg(x), 'PERMISSION_DENIED');
  expect(error).toMatchObject({ message: 'not today', op: 'Neg', device: full('BOX:0') });
});

test('C15: execute runs outside all scopes, and outputs that it leaves bare stay physical', async () => {
  const { ctx, x } = await twoBoxes({
    execute(op, host) {
      expect(host.context.explain('Neg', [1]).requested).toBe('');
      return runUnboxed(op, host);
    },
  });
  await expectTensor(
    ctx.device('BOX:0', () => neg(x)),
    'CPU:0',
    -1,
  );
});

test("C16: a direct copy calls the target's copyIn alone, with the tensor as it is", async () => {
  const given: string[] = [];
  const { box, other, x, y } = await twoBoxes({
    copyIn: ({ tensor, literal }, host) => {
      if (!literal) given.push(tensor.device);
      return { inner: host.context.tensor(0) };
    },
  });
  for (const tensor of [y, x]) tensor.to('BOX:0');
  expect(given).toEqual([full('BOX:1'), full('BOX:0')]);
  expect([box.calls, other.calls]).toEqual([[], []]);
});

test('C17: copies off the device and reads call copyOut, and a copy ends on its target', async () => {
  const { box, x } = await twoBoxes();
  await expectTensor(x.to('CPU:2'), 'CPU:2', 1);
  expect(x.dataSync()).toEqual(Float32Array.of(1));
  expect(box.calls).toEqual(['copyOut', 'copyOut']);
});

test('C18: a copy onto the logging device runs no op, outputs are wrapped, and values can be read', async () => {
  const ctx = await open();
  const kinds: string[] = [];
  await ctx.register(loggingDevice({ sink: ({ kind }) => kinds.push(kind) }));
  await expectTensor(neg(ctx.tensor(1).to('LOG:0')), 'LOG:0', -1);
  expect(kinds).toEqual(['copyIn', 'op', 'copyOut']);
});

test('C19: a custom tensor has its device name, and prints by its summary or else by its values', async () => {
  const { box, other, x, y } = await twoBoxes({ summary: () => '<boxed>' });
  expect([inspect(x), inspect(y)]).toEqual(['Tensor float32[] on BOX:0 <boxed>', 'Tensor float32[] on BOX:1 2']);
  expect([box.calls, other.calls]).toEqual([[], ['copyOut']]);
});

test('C20: a payload is released once, when the last tensor that shares it goes', async () => {
  const { ctx, box, x, y } = await twoBoxes({ execute: ({ inputs }) => [inputs[0].payload!] });
  const alias = identity(x);
  x.dispose();
  x.dispose();
  expect(box.releases).toBe(0);
  await expectTensor(alias, 'BOX:0', 1);
  alias.dispose();
  expect(box.releases).toBe(1);
  y.dispose();
  await expectNoLeaks(ctx);
});

test('C21: nothing of one request carries over to the next call of the same op', async () => {
  const ctx = await open();
  await addWrapper(ctx, 'WRAP:0');
  const inputs = [ctx.tensor(1)];
  for (const name of ['WRAP:0', 'CPU:1', 'WRAP:0', 'CPU:0']) {
    await expectTensor(
      ctx.device(name, () => ctx.execute('Neg', inputs)[0]),
      name,
      -1,
    );
  }
});

test('a copy keeps its shape when copyOut answers with a payload that a reshape shared', async () => {
  const ctx = await open();
  await addBox(ctx, { execute: ({ inputs }) => [inputs[0].payload!] });
  const column = reshape(ctx.tensor([1, 2], { device: 'BOX:0' }), [2, 1]);
  await expectTensor(column.to('CPU:0'), 'CPU:0', [[1], [2]]);
});
