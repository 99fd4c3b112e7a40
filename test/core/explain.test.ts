import type { Context, Explanation } from 'tensoryard';
import { add, neg, square } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectThrow, full, open } from '../support/core.js';
import { addAcme, addBox, addWrapper } from '../support/core-devices.js';

function observed(ctx: Context, fn: () => unknown): Explanation[] {
  const records: Explanation[] = [];
  const stop = ctx.observe((record) => records.push(record));
  fn();
  stop();
  return records;
}

describe.each([
  ['explain', (ctx: Context, ...call: Parameters<Context['explain']>) => ctx.explain(...call)],
  ['observe', (ctx: Context, ...call: Parameters<Context['explain']>) => observed(ctx, () => ctx.execute(...call))[0]],
])('%s', (_name, describeOp) => {
  test.each([
    { reason: 'default', scope: null, home: 'CPU:0', device: 'CPU:0' },
    { reason: 'scope', scope: 'CPU:2', home: 'CPU:1', device: 'CPU:2' },
    { reason: 'input', scope: null, home: 'CPU:1', device: 'CPU:1' },
    { reason: 'soft', scope: 'GPU:3', home: 'CPU:1', device: 'CPU:0' },
    { reason: 'pin', scope: 'CPU:1', home: 'BOX:0', device: 'BOX:0' },
    { reason: 'fallback', scope: 'ACME:0', home: 'CPU:0', device: 'CPU:0' },
    { reason: 'resource', scope: 'CPU:2', home: 'CPU:1', device: 'CPU:1' },
  ])('gives the reason $reason', async ({ reason, scope, home, device }) => {
    const ctx = await open({ softPlacement: true });
    await addAcme(ctx);
    await addBox(ctx, { pin: () => true });
    const [op, kind] = reason === 'resource' ? (['ReadVariableOp', 'variable'] as const) : (['Exp', 'tensor'] as const);
    const input = ctx[kind](1, { device: home });
    const record = ctx.device(scope, () => describeOp(ctx, op, [input]));
    expect(record).toMatchObject({ op, reason, device: full(device), requested: scope ? full(scope) : '' });
  });

  test('lists each copy once, and none for a JavaScript value or a mirrored input', async () => {
    const ctx = await open();
    const x = ctx.tensor([1, 2, 3], { device: 'CPU:1' });
    ctx.device('CPU:2', () => {
      const { copies } = describeOp(ctx, 'AddN', [[1, 1, 1], x, x]);
      expect(copies).toEqual([{ input: 1, from: full('CPU:1'), to: full('CPU:2'), bytes: 12 }]);
      neg(x);
      expect(describeOp(ctx, 'Neg', [x]).copies).toEqual([]);
    });
  });

  test('says who declined a fallback, why, and what moves each way', async () => {
    const ctx = await open();
    await addAcme(ctx);
    expect(describeOp(ctx, 'Sum', [ctx.tensor([1, 2], { device: 'ACME:0' }), [0]])).toMatchObject({
      device: full('CPU:0'),
      declined: { device: full('ACME:0'), why: expect.stringContaining('no Sum kernel'), bytesBack: 4 },
      copies: [{ input: 0, from: full('ACME:0'), to: full('CPU:0'), bytes: 8 }],
    });
  });

  test('shows the steps of a decomposition', async () => {
    const ctx = await open();
    await addAcme(ctx);
    const device = full('ACME:0');
    expect(describeOp(ctx, 'Square', [ctx.tensor(2, { device })])).toMatchObject({
      by: 'decomposition',
      device,
      children: [{ op: 'Mul', by: 'kernel', device }],
    });
  });

  test('follows an op down a stack of wrappers', async () => {
    const ctx = await open();
    await addWrapper(ctx, 'INNER:0', 'CPU:1');
    await addWrapper(ctx, 'OUTER:0', 'INNER:0');
    expect(describeOp(ctx, 'Neg', [ctx.tensor(1, { device: 'OUTER:0' })])).toMatchObject({
      device: full('OUTER:0'),
      by: 'custom',
      children: [{ device: full('INNER:0'), children: [{ device: full('CPU:1'), by: 'kernel', copies: [] }] }],
    });
  });
});

test('explain runs nothing and keeps nothing', async () => {
  const ctx = await open();
  const acme = await addAcme(ctx);
  const seen = await addWrapper(ctx, 'WRAP:0', 'ACME:0');
  const [x, variable] = [ctx.tensor(1), ctx.variable(1)];
  const before = ctx.memory();
  ctx.device('WRAP:0', () => [ctx.explain('AddV2', [x, variable]), ctx.explain('Square', [2])]);
  expect([seen, acme.calls, ctx.memory()]).toEqual([[], [], before]);
});

test('explain throws what the op would', async () => {
  const ctx = await open({ copyPolicy: 'explicit' });
  expectThrow(() => ctx.explain('MatMul', [[[1, 2]], [[1, 2]]]), 'INVALID_ARGUMENT', 'MatMul', '[1,2]');
  expectThrow(
    () => ctx.explain('AddV2', [ctx.tensor(1), ctx.tensor(1, { device: 'CPU:1' })]),
    'INVALID_ARGUMENT',
    'explicit',
  );
});

test('observers hear of literals, ops and copies in order, until they are stopped', async () => {
  const ctx = await open();
  const records = observed(ctx, () => add(ctx.tensor(1), 1).to('CPU:1'));
  ctx.tensor(2);
  expect(records.map(({ op }) => op)).toEqual(['Const', 'AddV2', 'Copy']);
});

test('an observer that throws is a warning, and the op goes on', async () => {
  const warnings: string[] = [];
  const ctx = await open({ onWarning: (message) => warnings.push(message) });
  const x = ctx.tensor(3);
  ctx.observe(() => expect.unreachable('full disk'));
  expect(await square(x).array()).toBe(9);
  expect(warnings).toEqual([expect.stringMatching(/Square.*full disk/)]);
});
