// After a failed step, optimizer.recover() goes back to the last one that succeeded.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { adam, defineDevice, Optimizer, runReference, sgd, StatusError, wrapDevice } from 'tensoryard';
import type { Context, Tensor, TensorData, Variable } from 'tensoryard';
import { dataParallelStep } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import * as ops from 'tensoryard/ops';
import { loadTensors, saveTensors } from 'tensoryard/plugins/checkpoint';
import { fakeDevice } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { expectFailure, failure, openContext, openMesh, replicasOf } from '../parallel/support.js';
import { addBox, addWrapper } from '../support/core-devices.js';
import { HAS_GPU } from '../support/gpu.js';

const REMEDY = 'await optimizer.recover()';
const BAD = -100;

/** Accepts every op, and tells of a failure only when a value is read. */
const lateDevice = () =>
  defineDevice<{ data?: TensorData; error?: StatusError }>({
    name: 'LATE:0',
    copyIn: ({ data }) => ({ data }),
    copyOut({ data, error }) {
      if (error) throw error;
      return data!;
    },
    execute(op, host) {
      try {
        for (const { payload } of op.inputs) if (payload?.error) throw payload.error;
        const inputs = op.inputs.map(({ value, payload }) => value ?? payload.data!);
        return runReference(host.record(op.name)!, op, inputs).map((data) => ({ data }));
      } catch (thrown) {
        const error = host.fail(op.name, thrown);
        return op.outputs.map(() => ({ error }));
      }
    },
  });

const DEVICES: Record<string, (ctx: Context) => Promise<unknown> | undefined> = {
  'CPU:0': () => undefined,
  'SLOW:0': (ctx) => ctx.register(fakeDevice({ name: 'SLOW:0', delayMs: (op) => (op.name === 'Sub' ? 1 : 0) })),
  'LATE:0': (ctx) => ctx.register(lateDevice()),
  'WRAP:0': (ctx) => addWrapper(ctx, 'WRAP:0'),
  'ASYNC:0': (ctx) => addWrapper(ctx, 'ASYNC:0', 'CPU:0', async () => {}),
  'BOX:0': (ctx) => addBox(ctx),
  ...(HAS_GPU && { 'GPU:0': (ctx: Context) => ctx.register(webgpuDevice()) }),
};
const MODES = ['eager', 'traced'] as const;

/** `idle` does not depend on the labels, so a bad one leaves it sound, but a step ahead. */
function trainer(ctx: Context, mode: (typeof MODES)[number], { device = 'CPU:0', classes = 3 } = {}) {
  const [w, idle] = [[Array.from({ length: classes }, (_, i) => i % 5)], 1].map((value) =>
    ctx.variable(value, { device }),
  );
  const optimizer = adam({ w, idle }, { learningRate: 0.1 });
  const eager = (y: Tensor) =>
    optimizer.minimize(() => ops.add(ops.mean(ops.sparseSoftmaxCrossEntropy(w, y)), ops.square(idle)));
  const step = mode === 'traced' ? ctx.fn(eager) : eager;
  return {
    w,
    optimizer,
    train(...labels: number[]) {
      for (const y of labels) ctx.tidy(() => void ctx.device(device, () => step(ctx.tensor([y], { dtype: 'int32' }))));
    },
    values: () => ctx.tidy(() => Promise.all([w, idle, ...Object.values(optimizer.state)].map((v) => v.read().data()))),
  };
}

describe.each(MODES)('%s', (mode) => {
  test.each(Object.keys(DEVICES))(
    'on %s, steps that nobody waited for are undone up to the bad one',
    async (device) => {
      const ctx = await openContext();
      await DEVICES[device](ctx);
      const [model, reference] = [0, 1].map(() => trainer(ctx, mode, { device }));
      await ctx.sync();
      for (const good of [[], [0, 1, 2, 1], [2]]) {
        reference.train(...good);
        model.train(...good, BAD, 0, 1);
        await expectFailure(() => ctx.tidy(() => model.w.read().data()), 'INVALID_ARGUMENT', REMEDY);
        expect((await model.optimizer.recover())?.message).toContain(`is ${BAD}`);
        expect(await model.values()).toEqual(await reference.values());
      }
      expect(await model.optimizer.recover()).toBeUndefined();
      await ctx.sync();
    },
  );

  test("on a CPU device's threads, a loop that never waits holds a few copies, and none once it has", async () => {
    const ctx = await openContext();
    const [model, reference] = [0, 1].map(() => trainer(ctx, mode, { classes: 1 << 16 }));
    await ctx.sync();
    const [resting, copy] = [ctx.memory().bytes, 3 * 4 * (1 << 16)];
    for (let i = 0; i < 20; i++) {
      model.train(i === 12 ? BAD : i);
      expect(ctx.memory().bytes - resting).toBeLessThan(3.1 * copy);
    }
    await model.optimizer.recover();
    for (let i = 0; i < 12; i++) reference.train(i);
    await ctx.sync();
    expect(ctx.memory().bytes - resting).toBeLessThan(0.1 * copy);
    expect(await model.values()).toEqual(await reference.values());
  });

  test('a bad label on one replica is undone on all', async () => {
    const { ctx, mesh } = await openMesh([1, 2]);
    const [model, reference] = [0, 1].map(() => {
      const w = ctx.variable(mesh.replicate([[1, 2]]));
      const optimizer = sgd(w, { momentum: 0.9 });
      const loss = (x: Tensor, y: Tensor) => ops.sparseSoftmaxCrossEntropy(ops.matMul(x, w), y);
      const step = dataParallelStep(mesh, { loss, variables: w, optimizer });
      const run = mode === 'traced' ? ctx.fn(step) : step;
      const train = (last: number) => run(ctx.tensor([[1], [2], [3], [4]]), ctx.tensor(Int32Array.of(0, 1, 0, last)));
      const values = () => Promise.all([w, optimizer.state.momentum].map((v) => replicasOf(mesh, v)));
      return { optimizer, train, values };
    });
    for (const label of [0, 1, BAD, 0]) model.train(label);
    await expectFailure(model.values, 'INVALID_ARGUMENT', REMEDY);
    await model.optimizer.recover();
    model.train(1);
    for (const label of [0, 1, 1]) reference.train(label);
    expect(await model.values()).toEqual(await reference.values());
  });

  test('a failed save names the remedy and then works, and a restored checkpoint is not undone', async () => {
    const ctx = await openContext();
    const { w, optimizer, train } = trainer(ctx, mode);
    train(0, BAD);
    await expectFailure(() => saveTensors(ctx, 'mem://w', { w }), 'INVALID_ARGUMENT', REMEDY);
    await optimizer.recover();
    await saveTensors(ctx, 'mem://w', { w });
    const saved = await w.read().array();
    train(1, 2);
    w.assign((await loadTensors(ctx, 'mem://w')).w);
    train(BAD);
    await Promise.all([optimizer.recover(), optimizer.recover()]);
    expect(await w.read().array()).toEqual(saved);
  });
});

const poison = (ctx: Context) => ops.gather(ctx.tensor([1]), 5);
const valuesOf = (...variables: Variable[]) =>
  variables[0].context.tidy(() => Promise.all(variables.map((v) => v.read().array())));

test('other variables that a traced step writes go back too', async () => {
  const ctx = await openContext();
  const [w, seen] = [ctx.variable([[1, 2]]), ctx.variable(0, { trainable: false })];
  const optimizer = sgd(w);
  const step = ctx.fn(
    (y: Tensor) => (seen.assignAdd(1), optimizer.minimize(() => ops.sparseSoftmaxCrossEntropy(w, y))),
  );
  for (const y of [0, 1, BAD, 0]) step(ctx.tensor(Int32Array.of(y)));
  await optimizer.recover();
  expect(await valuesOf(seen)).toEqual([2]);
});

test('a step that throws half way is undone, and so is a poisoned assignment', async () => {
  const ctx = await openContext();
  const [a, b] = [ctx.variable(1), ctx.variable(2)];
  let left = 3;
  const step = (gradient: Tensor) => (left-- > 0 ? gradient : ops.reshape(gradient, [7]));
  const optimizer = new Optimizer([a, b], 1, { name: 'fragile', slots: {}, step });
  const apply = () => optimizer.apply([ctx.tensor(1), ctx.tensor(1)]);
  apply();
  const thrown = await failure(apply);
  await failure(apply);
  expect([await optimizer.recover(), await valuesOf(a, b)]).toEqual([thrown, [0, 1]]);
  b.assign(poison(ctx));
  await expectFailure(() => valuesOf(b), 'INVALID_ARGUMENT', REMEDY);
  await optimizer.recover();
  expect(await valuesOf(a, b)).toEqual([0, 1]);
});

test("a gradient that a wrapper rejects poisons nothing, but leaves Adam's counts to undo", async () => {
  const ctx = await openContext();
  const device = await ctx.register(
    wrapDevice({
      name: 'GUARD:0',
      async execute(op, next) {
        if (op.name === 'Log') throw new StatusError('OUT_OF_RANGE', 'no logarithms.');
        return next(op);
      },
    }),
  );
  const w = ctx.variable(1, { device });
  const optimizer = adam(w);
  optimizer.apply(ops.exp(w));
  const before = await valuesOf(w, optimizer.state.mWeight);
  optimizer.apply(ops.log(w));
  expect((await optimizer.recover())?.code).toBe('OUT_OF_RANGE');
  expect(await valuesOf(w, optimizer.state.mWeight)).toEqual(before);
});

test('optimizers that share a variable both recover, and those that are dropped hold nothing', async () => {
  const ctx = await openContext();
  const [w, one] = [ctx.variable(10), ctx.tensor(1)];
  const resting = ctx.memory().bytes;
  for (let i = 0; i < 5; i++) sgd(w, { learningRate: 1 }).apply(one);
  expect(ctx.memory().bytes).toBe(resting);
  const [first, second] = [0, 1].map(() => sgd(w, { learningRate: 1 }));
  first.apply(one);
  ctx.tidy(() => second.apply(poison(ctx)));
  first.apply(one);
  await Promise.all([first.recover(), second.recover()]);
  expect(await valuesOf(w)).toEqual([4]);
  ctx.tidy(() => first.apply(poison(ctx)));
  for (const value of [w, one]) value.dispose();
  expect(ctx.memory().bytes).toBe(0);
});

test('what cannot be recovered is refused, and a wait can be ended', async () => {
  const ctx = await openContext();
  const [lost, stuck] = await Promise.all([
    ctx.register(fakeDevice({ name: 'LOST:0' })),
    ctx.register(fakeDevice({ name: 'STUCK:0', delayMs: 60_000 })),
  ]);
  const stepped = (device: { name: string }) => {
    const w = ctx.variable(1, { device });
    const optimizer = sgd(w);
    optimizer.apply(w.read());
    return optimizer;
  };
  const [unplugged, waiting] = [stepped(lost), stepped(stuck)];
  lost.lose();
  await expectFailure(() => unplugged.recover(), 'FAILED_PRECONDITION', /Restore a checkpoint.*LOST:0 is lost/);
  const controller = new AbortController();
  void nextTurn().then(() => controller.abort());
  await expectFailure(() => waiting.recover({ signal: controller.signal }), 'CANCELLED', 'signal');
  stuck.lose();
  await expectFailure(() => sgd(ctx.variable(poison(ctx))).recover(), 'FAILED_PRECONDITION', 'no sound values');
  unplugged.dispose();
  await expectFailure(() => unplugged.recover(), 'FAILED_PRECONDITION', 'disposed');
});
