// Recording a block, the assertions and matchers on it, and fake devices.
import { AssertionError } from 'node:assert';
import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError, wrapDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, exp, neg, ones, sub } from 'tensoryard/ops';
import { addFakeDevices, assertNoCopies, assertNoLeaks, assertOnDevice, assertRunsOn } from 'tensoryard/testing';
import { fakeDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { describe, expect, test } from 'vitest';
import { expectReject, expectThrow, full, open } from '../support/core.js';

describe('record', () => {
  test("follows its block's awaits, and leaves out the ops and tensors of other tasks", async () => {
    const ctx = await open();
    const task = (device: string, op: typeof neg) => async () => {
      const x = ctx.tensor([1], { device });
      for (let i = 0; i < 3; i++) await sleep(1).then(() => op(x));
    };
    const [first, second] = await Promise.all([
      record(ctx, task('CPU:1', neg)),
      record(ctx, task('CPU:2', exp)),
      task('CPU:0', neg)(),
    ]);
    expect(first.ops.map(({ op }) => op)).toEqual(['Const', 'Neg', 'Neg', 'Neg']);
    expect(second.ops.map(({ op }) => op)).toEqual(['Const', 'Exp', 'Exp', 'Exp']);
    expect(first.leaks.map(({ device }) => device)).toEqual(Array(4).fill(full('CPU:1')));
    expect(second.leaks.map(({ device }) => device)).toEqual(Array(4).fill(full('CPU:2')));
  });

  test('nests, and stops at the end of its block', async () => {
    const ctx = await open();
    const x = ctx.tensor([1]);
    let late!: Promise<unknown>;
    const outer = record(ctx, () => {
      late = sleep(1).then(() => neg(x));
      exp(x);
      return record(ctx, () => neg(x));
    });
    await late;
    expect(outer.ops.map(({ op }) => op)).toEqual(['Exp', 'Neg']);
    expect(outer.value.ops.map(({ op }) => op)).toEqual(['Neg']);
  });

  test("passes on the block's error", async () => {
    const ctx = await open();
    expectThrow(() => record(ctx, () => add(ctx.tensor([1, 2]), [1, 2, 3])), 'INVALID_ARGUMENT', 'broadcast');
    await expect(record(ctx, () => Promise.reject(new Error('late')))).rejects.toThrow('late');
    expectThrow(() => record(undefined as never, () => 1), 'INVALID_ARGUMENT', 'a context from createContext');
  });

  test('looks through wrappers and groups', async () => {
    const ctx = await open();
    const mesh = await ctx.register(parallelDevice({ components: ['CPU:1', 'CPU:2'] }));
    const wrapper = await ctx.register(wrapDevice({ name: 'WRAP:0', over: mesh }));
    const x = ctx.tensor([1], { device: wrapper });
    const run = record(ctx, () => neg(x));
    const through = [wrapper.name, mesh.name];
    expect(run.ops).toMatchObject([1, 2].map((k) => ({ op: 'Neg', actual: full(`CPU:${k}`), through })));
    expect(run).toRunOn(mesh);
    expect(run).toRunOn(['CPU:1', 'CPU:2']);
    expect(run).not.toRunOn('CPU:1');
  });

  test("counts a decomposed op's copies once, and a mirror not at all", async () => {
    const ctx = await open();
    const [gpu] = await addFakeDevices(ctx, { supports: ['AddV2', 'Neg'] });
    const [x, y] = [ctx.tensor([1, 2]), ctx.tensor([3, 4])];
    const subtract = () => ctx.device(gpu, () => sub(x, y));
    expect(record(ctx, subtract)).toMatchObject({ bytesCopied: 16, ops: [{ op: 'Sub', by: 'decomposition' }] });
    expect(record(ctx, subtract)).toMakeNoCopies();
  });

  test('spares what the block returns, however nested, but not a variable that it drops', async () => {
    const ctx = await open();
    const clean = record(ctx, () => ({ list: [ctx.tensor(1)], map: new Map([['v', ctx.variable(1)]]) }));
    expect(clean).toLeakNothing();
    expect(() => assertNoLeaks(record(ctx, () => void ctx.variable(1)))).toThrow('a variable on CPU:0');
  });
});

test('assertions and matchers explain a failure alike', async () => {
  const ctx = await open();
  await addFakeDevices(ctx, { count: 2, supports: ['Neg'] });
  const x = ctx.tensor([1, 2], { device: 'GPU:1' });
  const run = record(ctx, () => neg(exp(x)));
  const cases: [() => void, () => void, string | RegExp][] = [
    [() => assertOnDevice(x, 'GPU:0'), () => expect(x).toBeOnDevice('GPU:0'), 'to be on GPU:0, but it is on GPU:1'],
    [
      () => assertRunsOn(run, 'GPU'),
      () => expect(run).toRunOn('GPU'),
      'Exp ran on CPU:0 (GPU:1 declined: it has no Exp',
    ],
    [() => assertNoCopies(run), () => expect(run).toMakeNoCopies(), '8 bytes copied from CPU:0 to GPU:1'],
    [
      () => assertNoLeaks(run),
      () => expect(run).toLeakNothing(),
      /float32\[2\] on GPU:1, made\n.*placement\.test\.ts:\d+/,
    ],
  ];
  for (const [assertion, matcher, message] of cases) {
    expect(assertion).toThrow(AssertionError);
    expect(assertion).toThrow(message);
    expect(matcher).toThrow(message);
  }
  assertOnDevice(x, 'gpu');
  assertRunsOn(run, 'GPU:1', { op: 'Neg' });
  expect(() => expect(x).not.toBeOnDevice('GPU')).toThrow('not to be on GPU, but it is on GPU:1');
});

test('an assertion that could only pass by accident is refused, even when negated', async () => {
  const ctx = await open();
  const x = ctx.tensor(1);
  expectThrow(() => expect(x).not.toBeOnDevice('CPU:9'), 'INVALID_ARGUMENT', 'no device CPU:9');
  expectThrow(() => expect(record(ctx, () => x)).toRunOn('CPU:0'), 'INVALID_ARGUMENT', 'ran no op');
  expectThrow(() => expect(record(ctx, async () => x)).not.toLeakNothing(), 'INVALID_ARGUMENT', 'awaited');
  expectThrow(() => expect(() => neg(x)).toMakeNoCopies(), 'INVALID_ARGUMENT', 'record(ctx, block)');
});

describe('fake devices', () => {
  test('come in any type and count, all or none', async () => {
    const ctx = await open({ cpus: 1 });
    await ctx.register(fakeDevice({ name: 'TPU:2' }));
    await expectReject(addFakeDevices(ctx, { type: 'TPU', count: 4 }), 'ALREADY_EXISTS', 'TPU:2');
    await addFakeDevices(ctx, { type: 'NPU', count: 2 });
    expect(ctx.listDevices().map(({ name }) => name)).toEqual(['CPU:0', 'TPU:2', 'NPU:0', 'NPU:1'].map(full));
    await expectReject(addFakeDevices(ctx, { delayMs: -1 }), 'INVALID_ARGUMENT', 'delayMs is -1');
  });

  test('finish in the order of their delays', async () => {
    const ctx = await open();
    const slow = await ctx.register(fakeDevice({ name: 'GPU:0', delayMs: ({ name }) => (name === 'Neg' ? 60 : 0) }));
    const quick = await ctx.register(fakeDevice({ name: 'GPU:1', delayMs: 1 }));
    const finished: unknown[] = [];
    await Promise.all(
      [slow, quick].map(async (device, i) => finished.push(await neg(ctx.tensor(i + 1, { device })).array())),
    );
    expect(finished).toEqual([-2, -1]);
  });

  test('fail the chosen op alone, or are lost', async () => {
    const ctx = await open();
    const [gpu] = await addFakeDevices(ctx, { fail: (_, index) => index === 1 && new StatusError('DATA_LOSS', 'ECC') });
    const x = ctx.tensor(1, { device: gpu });
    expect(await neg(x).array()).toBe(-1);
    await expectReject(exp(x).data(), 'DATA_LOSS', 'Exp failed on GPU:0', 'ECC');
    gpu.failNext();
    await expectReject(neg(x).data(), 'INTERNAL', 'injected');
    expect(await neg(x).array()).toBe(-1);
    expect(gpu.executed()).toEqual(['Neg', 'Exp', 'Neg', 'Neg']);
    gpu.lose('unplugged');
    await expectReject(x.data(), 'UNAVAILABLE', 'unplugged');
  });

  test('run out of memory at their limit, and recover', async () => {
    const ctx = await open();
    const [gpu] = await addFakeDevices(ctx, { memoryLimit: 64 });
    const fill = () => ctx.device(gpu, () => ones(ctx, [10]));
    const first = fill();
    expectThrow(fill, 'RESOURCE_EXHAUSTED', 'limit of 64');
    first.dispose();
    expect(await fill().array()).toEqual(Array(10).fill(1));
  });
});
