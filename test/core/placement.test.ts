import { setTimeout as sleep } from 'node:timers/promises';
import { attr, defineOp, type Context, type Variable } from 'tensoryard';
import { add, identity, matMul, neg, reshape } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectTensor, expectThrow, full, open, recordedCases } from '../support/core.js';
import { addAcme, addBox } from '../support/core-devices.js';

function inScopes<T>(ctx: Context, [outer, ...inner]: readonly (string | null)[], fn: () => T): T {
  return outer === undefined ? fn() : ctx.device(outer, () => inScopes(ctx, inner, fn));
}

/** Where an op on a JavaScript value runs inside `scopes`. */
const placeOf = (ctx: Context, ...scopes: (string | null)[]): string =>
  inScopes(ctx, scopes, () => ctx.execute('Neg', [1])[0].device);

test.each(recordedCases('placement.jsonl'))('recorded case $id: $op in $scopes', async (recorded) => {
  const { soft, scopes, op, inputs, expect: expected } = recorded;
  const ctx = await open({ tensorflowPlacement: true, softPlacement: soft });
  const operands = inputs.map(({ device, kind }: { device: string; kind: 'tensor' | 'variable' }) =>
    ctx[kind]([1, 2, 3, 4], { shape: [2, 2], device }),
  );
  let entered = false;
  const run = () =>
    inScopes(ctx, scopes, () => {
      entered = true;
      return ctx.execute(op, operands)[0] ?? (operands[0] as Variable).read();
    });
  if (expected.device) expect(run().device).toBe(expected.device);
  else expectThrow(run, expected.error === 'PARSE' ? 'INVALID_ARGUMENT' : expected.error);
  expect(entered).toBe(expected.error !== 'PARSE');
});

describe('scopes', () => {
  test('P1: a custom scope comes before a resource, and a resource before a physical scope', async () => {
    const ctx = await open();
    await addBox(ctx);
    const variable = ctx.variable(1, { device: 'CPU:1' });
    await expectTensor(
      ctx.device('BOX:0', () => variable.read()),
      'BOX:0',
      1,
    );
    await expectTensor(
      ctx.device('CPU:2', () => variable.read()),
      'CPU:1',
      1,
    );
  });

  test('P2: no scope asks for nothing, and any scope asks for a full name', async () => {
    const ctx = await open();
    const requested = (...scopes: string[]) => inScopes(ctx, scopes, () => ctx.explain('Neg', [1]).requested);
    expect([requested(), requested('cpu'), requested('')]).toEqual(['', full('CPU:0'), full('CPU:0')]);
  });

  test('P3: scopes merge, only the last name is matched, and a new type drops the index', async () => {
    const ctx = await open();
    expect(placeOf(ctx, 'GPU:1', 'CPU')).toBe(full('CPU:0'));
    expect(placeOf(ctx, 'CPU:2', 'CPU', '/job:localhost')).toBe(full('CPU:2'));
    expect(placeOf(await open({ tensorflowPlacement: true }), 'GPU:1', 'CPU')).toBe(full('CPU:1'));
  });

  test('P4: null empties the request, but does not excuse a malformed scope', async () => {
    const ctx = await open();
    expect(placeOf(ctx, '/job:elsewhere/cpu:2', null, 'CPU')).toBe(full('CPU:0'));
    expectThrow(() => placeOf(ctx, 'CPU:x', null), 'INVALID_ARGUMENT', 'CPU:x');
  });

  test('P5: leaving a scope restores the request, also by a throw', async () => {
    const ctx = await open();
    ctx.device('CPU:1', () => {
      expect(() => ctx.device('CPU:2', () => expect.unreachable('leaving'))).toThrow('leaving');
      expect(placeOf(ctx)).toBe(full('CPU:1'));
      expect(ctx.detached(() => placeOf(ctx))).toBe(full('CPU:0'));
    });
    expect(placeOf(ctx)).toBe(full('CPU:0'));
  });

  test('P6: an unscoped op follows its first input that is not on the host', async () => {
    const ctx = await open();
    const [a, b, c] = ['CPU:0', 'CPU:2', 'CPU:1'].map((device) => ctx.tensor(1, { device }));
    await expectTensor(ctx.execute('AddN', [a, b, c])[0], 'CPU:2', 3);
    await expectTensor(
      ctx.device('', () => neg(b)),
      'CPU:0',
      -1,
    );
  });

  test('P6: with tensorflowPlacement inputs attract nothing, and a literal lives in its scope', async () => {
    const ctx = await open({ tensorflowPlacement: true });
    const x = ctx.device('CPU:1', () => ctx.tensor(1));
    expect(x.device).toBe(full('CPU:1'));
    await expectTensor(add(x, x), 'CPU:0', 2);
  });

  test('P7: no type is preferred unless defaultDevice names it', async () => {
    const [plain, preferring] = [await open(), await open({ defaultDevice: 'GPU:0' })];
    for (const ctx of [plain, preferring]) await addAcme(ctx, { name: 'GPU:0' });
    expect([placeOf(plain), placeOf(preferring)]).toEqual([full('CPU:0'), full('GPU:0')]);
    expect(preferring.tensor(1).device).toBe(full('GPU:0'));
  });
});

describe('missing devices and kernels', () => {
  test('P8: a missing device is an error that lists the others, for literals too', async () => {
    const ctx = await open();
    expectThrow(() => placeOf(ctx, 'GPU:1'), 'INVALID_ARGUMENT', 'GPU:1', 'CPU:0, CPU:1, CPU:2', 'softPlacement');
    expectThrow(() => ctx.tensor(1, { device: 'CPU:7' }), 'INVALID_ARGUMENT', 'CPU:7');
  });

  test('P9: soft placement drops type and index, but not job, replica or task', async () => {
    const ctx = await open({ softPlacement: true });
    for (const name of ['GPU:1', 'CPU:7', '/device:FOO:2']) expect(placeOf(ctx, name)).toBe(full('CPU:0'));
    for (const name of ['/job:x', '/replica:1', '/task:1'])
      expectThrow(() => placeOf(ctx, name), 'INVALID_ARGUMENT', name);
  });

  test('P10: an op without a kernel runs on the host and comes back, unless fallback is off', async () => {
    const [lenient, strict] = [await open(), await open({ fallback: false, softPlacement: true })];
    for (const ctx of [lenient, strict]) await addAcme(ctx);
    const square = (ctx: Context) => matMul(ctx.tensor([[3]], { device: 'ACME:0' }), [[3]]);
    await expectTensor(square(lenient), 'ACME:0', [[9]]);
    expectThrow(() => square(strict), 'INVALID_ARGUMENT', 'ACME:0', 'no MatMul kernel', 'fallback: true');
  });

  test('P11: an unknown op or one with no kernel anywhere is NOT_FOUND, a forbidden dtype INVALID_ARGUMENT', async () => {
    const ctx = await open({ softPlacement: true });
    const inputs = [{ name: 'x', type: 'T' }];
    const ops = [defineOp({ name: 'Orphan', inputs, attrs: { T: attr.type() }, infer: (op) => op.inputs })];
    await addBox(ctx, { ops });
    expectThrow(() => ctx.execute('Orphan', [1]), 'NOT_FOUND', 'Orphan');
    expectThrow(() => ctx.execute('matmul', [1, 1]), 'NOT_FOUND', 'Did you mean MatMul?');
    expectThrow(() => neg(ctx.tensor('a')), 'INVALID_ARGUMENT', 'string');
  });

  test('P12: soft placement is off by default, and fallback is on', async () => {
    const ctx = await open();
    await addAcme(ctx, { runs: [] });
    expectThrow(() => placeOf(ctx, 'ACME:1'), 'INVALID_ARGUMENT');
    expect(ctx.device('ACME:0', () => ctx.explain('Neg', [1]).reason)).toBe('fallback');
  });

  test('P13: small integers are not pinned, and host inputs are never placed', async () => {
    const ctx = await open({ copyPolicy: 'explicit' });
    await expectTensor(
      ctx.device('CPU:1', () => neg(ctx.tensor([1], { dtype: 'int32' }))),
      'CPU:1',
      [-1],
    );
    const shape = ctx.tensor([2, 1], { dtype: 'int32', device: 'CPU:2' });
    await expectTensor(reshape(ctx.tensor([1, 2]), shape), 'CPU:0', [[1], [2]]);
  });
});

describe('copies', () => {
  const doubleOnCpu2 = (ctx: Context, dtype: 'float32' | 'int32' | 'int64' = 'float32') => {
    const x = ctx.tensor(1, { dtype, device: 'CPU:1' });
    return ctx.device('CPU:2', () => add(x, x));
  };

  test('P14: silent copies an input and leaves the original where it was', async () => {
    const ctx = await open({ onWarning: () => expect.unreachable() });
    const x = ctx.tensor(1, { device: 'CPU:1' });
    await expectTensor(
      ctx.device('CPU:2', () => neg(x)),
      'CPU:2',
      -1,
    );
    await expectTensor(x, 'CPU:1', 1);
  });

  test('P15: warn copies, with one warning for each misplaced input', async () => {
    const warnings: string[] = [];
    const ctx = await open({ copyPolicy: 'warn', onWarning: (message) => warnings.push(message) });
    await expectTensor(doubleOnCpu2(ctx), 'CPU:2', 2);
    expect(warnings).toEqual([0, 1].map((i) => expect.stringMatching(`AddV2: input ${i} .*CPU:1.*CPU:2`)));
  });

  test('P16: explicit refuses, naming op, input and devices, but lets Identity copy', async () => {
    const ctx = await open({ copyPolicy: 'explicit' });
    expectThrow(() => doubleOnCpu2(ctx), 'INVALID_ARGUMENT', 'AddV2', 'input 0', full('CPU:1'), full('CPU:2'));
    const x = ctx.tensor(1);
    await expectTensor(
      ctx.device('CPU:2', () => add(identity(x), 1)),
      'CPU:2',
      2,
    );
  });

  test('P17: silent_for_int32 copies int32 alone', async () => {
    const ctx = await open({ copyPolicy: 'silent_for_int32' });
    await expectTensor(doubleOnCpu2(ctx, 'int32'), 'CPU:2', 2);
    for (const dtype of ['int64', 'float32'] as const)
      expectThrow(() => doubleOnCpu2(ctx, dtype), 'INVALID_ARGUMENT', dtype);
  });

  test('P18: a task can override the policy without affecting others', async () => {
    const ctx = await open();
    const strict = ctx.copyPolicy('explicit', async () => {
      await sleep(1);
      expectThrow(() => doubleOnCpu2(ctx), 'INVALID_ARGUMENT', 'explicit');
    });
    await expectTensor(doubleOnCpu2(ctx), 'CPU:2', 2);
    await strict;
  });

  test('P19: a direct copy takes a full or local name of one device that exists', async () => {
    const ctx = await open({ copyPolicy: 'explicit', softPlacement: true });
    const x = ctx.tensor(1);
    await expectTensor(x.to(full('CPU:1')), 'CPU:1', 1);
    await expectTensor(x.to('CPU:0'), 'CPU:0', 1);
    for (const name of ['CPU:7', 'CPU:*', 'CPU']) expectThrow(() => x.to(name), 'INVALID_ARGUMENT', name);
  });
});

test('defaultDevice may be the bare type of a device that is registered later', async () => {
  const ctx = await open({ defaultDevice: 'ACME' });
  await addAcme(ctx);
  await expectTensor(ctx.tensor(1), 'ACME:0', 1);
});
