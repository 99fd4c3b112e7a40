import { formatEvent, loggingDevice, type LogEvent } from 'tensoryard/devices/logging';
import { add, exp, matMul, neg } from 'tensoryard/ops';
import { expect, onTestFinished, test, vi } from 'vitest';
import { expectNoLeaks, expectThrow, full, open } from '../support/core.js';
import { addAcme } from '../support/core-devices.js';

async function logged(over: string) {
  const ctx = await open();
  await addAcme(ctx);
  const events: LogEvent[] = [];
  const log = await ctx.register(loggingDevice({ over, sink: (event) => events.push(event) }));
  return { ctx, log, events };
}

test('an event gives the op, its attributes and specs, and where it ran, and holds no tensor', async () => {
  const { ctx, log, events } = await logged('CPU:1');
  ctx.tidy(() => void ctx.device(log, () => matMul(ctx.tensor([[1, 2]]), [[3, 4]], { transposeB: true })));
  expect(events.map(({ kind }) => kind)).toEqual(['copyIn', 'op']);
  expect(events[1]).toMatchObject({
    op: 'MatMul',
    device: log.name,
    requested: log.name,
    attrs: { transpose_b: true },
    inputs: [{ dtype: 'float32', shape: [1, 2], device: full('CPU:1') }, { shape: [1, 2] }],
    outputs: [{ dtype: 'float32', shape: [1, 1], device: full('CPU:1') }],
    ranOn: [full('CPU:1')],
  });
  await expectNoLeaks(ctx);
});

test('a line tells of fallbacks and copies', async () => {
  const { ctx, log, events } = await logged('ACME:0');
  add(exp(ctx.tensor([1], { device: log })), ctx.tensor([1], { device: 'CPU:2' }));
  expect(events.slice(1).map(formatEvent)).toEqual([
    '[LOG:0] Exp(float32[1]) -> float32[1] on CPU:0 (fell back from ACME:0: it has no Exp kernel; input 0 copied from ACME:0, 4 bytes)',
    '[LOG:0] AddV2(float32[1], float32[1]) -> float32[1] on ACME:0 (input 1 copied from CPU:2, 4 bytes)',
  ]);
});

test('an op that the device below refuses is logged with its error', async () => {
  const { ctx, log, events } = await logged('CPU:1');
  const x = ctx.tensor(1);
  expectThrow(() => ctx.copyPolicy('explicit', () => ctx.device(log, () => neg(x))), 'INVALID_ARGUMENT', 'explicit');
  expect(events.map(formatEvent)).toEqual([expect.stringContaining('Neg(float32[]) failed with INVALID_ARGUMENT')]);
});

test('by default it is LOG:0 over the host, and prints its lines', async () => {
  const print = vi.spyOn(console, 'log').mockImplementation(() => {});
  onTestFinished(() => print.mockRestore());
  const ctx = await open();
  await ctx.register(loggingDevice());
  ctx.device('LOG:0', () => ctx.execute('Neg', [[1, 2]]));
  expect(print.mock.calls).toEqual([['[LOG:0] Neg(float32[2]) -> float32[2] on CPU:0']]);
});
