// A function of shards sees true lengths however the batch divides, and a step takes only variables with equal replicas.
import { customGradient, grad, sgd, type Tensor, type Variable } from 'tensoryard';
import { allGather, allReduce, dataParallelStep, parallelDevice, shardedInference } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { addWrapper } from '../support/core-devices.js';
import { expectClose, expectFailure, openContext, openMesh, partsOf, randomTensor, replicasOf } from './support.js';

const MODES = ['eager', 'traced'] as const;
const LAYOUTS = [
  { name: '3 components', layout: 3, logged: false },
  { name: 'nested 2x2, logged', layout: [2, 2], logged: true },
];

const average = customGradient((x: Tensor) => ({
  value: ops.mean(x),
  gradient: ([dy], { inputs: [x] }) => [ops.mul(ops.onesLike(x), ops.div(dy, x.shape[0] * x.shape[1]))],
}));

const LOSSES: Record<string, (x: Tensor, w: Variable) => Tensor> = {
  'a sum over the length': (x, w) => ops.div(ops.sum(ops.square(ops.mul(x, w))), x.shape[0]),
  "a reshape by a result's lengths": (x, w) => {
    const y = ops.sin(ops.mul(x, w));
    const [rows, columns] = y.shape;
    return ops.reshape(y, [rows * columns]);
  },
  "a gradient's length": (x, w) => ops.div(ops.sum(ops.mul(x, w)), grad((y: Tensor) => ops.square(y))(x).shape[0]),
  'a shape as an operand': (x, w) => ops.mul(ops.mul(x, w), ops.ones(x.context, x.shape, x.dtype)),
  'an unstack': (x, w) => ops.stack(ops.unstack(x).map((row) => ops.sum(ops.exp(ops.mul(row, w))))),
  'a custom gradient': (x, w) => average(ops.square(ops.mul(x, w))),
  'a read whose exception is caught': (x, w) => {
    let rows: number;
    try {
      [rows] = x.shape;
    } catch {
      rows = 100;
    }
    return ops.div(ops.sum(ops.mul(x, w)), rows);
  },
};

describe.each(MODES)('%s', (mode) => {
  describe.each(LAYOUTS)('$name', ({ layout, logged }) => {
    test.each(Object.keys(LOSSES))('%s trains as on one device', async (name) => {
      const { ctx, mesh, scope } = await openMesh(layout, { logged });
      const plain = ctx.variable([1, -0.5], { dtype: 'float64' });
      const w = ctx.variable(mesh.replicate(plain));
      const [reference, optimizer] = [plain, w].map((each) => sgd(each, { learningRate: 0.1 }));
      const step = dataParallelStep(mesh, { loss: (x) => LOSSES[name](x, w), variables: w, optimizer });
      const run = mode === 'traced' ? ctx.fn(step) : step;
      const before = ctx.memory().tensors;
      for (const size of [7, 2, 7]) {
        await ctx.tidy(async () => {
          const x = randomTensor(ctx, [size, 2], size);
          const expected = reference.minimize(() => ops.mean(LOSSES[name](x, plain)));
          expectClose(await ctx.device(scope, () => run(x)).data(), await expected.data(), 1e-12);
        });
      }
      if (mode === 'eager') expect(ctx.memory().tensors).toBe(before);
      for (const replica of await replicasOf(mesh, w)) expectClose(replica, await plain.read().data(), 1e-12);
    });

    test('a model for inference sees them too, and its rows stay in order', async () => {
      const { ctx, mesh, scope } = await openMesh(layout, { logged });
      const model = (x: Tensor) => ({ flat: ops.reshape(x, [x.shape[0] * 2]), total: ops.sum(x, 1) });
      const infer = shardedInference(mesh, model);
      const run = mode === 'traced' ? ctx.fn(infer) : infer;
      const arrays = (result: object) => Promise.all(Object.values(result).map((each) => each.array()));
      for (const size of [1, 7]) {
        const x = randomTensor(ctx, [size, 2], size);
        expect(await arrays(ctx.device(scope, () => run(x)))).toEqual(await arrays(model(x)));
      }
    });
  });

  test('a loss runs once unless it reads an uneven length, and then sees each true one', async () => {
    const { ctx, mesh } = await openMesh(3);
    const w = ctx.variable(mesh.replicate(1));
    const seenBy = (axis: number) => {
      const seen: number[] = [];
      const loss = (x: Tensor) => (seen.push(x.shape[axis]), ops.mul(x, w));
      const step = dataParallelStep(mesh, { loss, variables: w, optimizer: sgd(w) });
      (mode === 'traced' ? ctx.fn(step) : step)(new Array(7).fill([1, 2, 3, 4]));
      return seen;
    };
    expect([seenBy(1), seenBy(0)]).toEqual([[4], [3, 2]]);
  });

  test('an uneven length is refused beside a collective or an assignment', async () => {
    const { ctx, mesh } = await openMesh();
    const [w, calls] = [1, 0].map((value) => ctx.variable(mesh.replicate(value)));
    const x = ctx.tensor([1, 2, 3]);
    const losses: [(x: Tensor) => Tensor, string][] = [
      [(x) => ops.div(allReduce(ops.sum(ops.mul(x, w))), x.shape[0]), 'with AllReduce'],
      [(x) => allGather(ops.div(ops.mul(x, w), x.shape[0])), 'with AllGather'],
      [(x) => (calls.assignAdd(x.shape[0]), ops.mul(x, w)), 'with AssignAddVariableOp'],
    ];
    for (const [loss, words] of losses) {
      const step = dataParallelStep(mesh, { loss, variables: w, optimizer: sgd(w) });
      const before = ctx.memory();
      await expectFailure(() => (mode === 'traced' ? ctx.fn(step) : step)(x), 'INVALID_ARGUMENT', words);
      expect([await partsOf(mesh, w), await partsOf(mesh, calls)].flat()).toEqual([1, 1, 0, 0]);
      expect(ctx.memory().tensors).toBe(before.tensors);
    }
  });

  test('replicas that differ are refused, at the first step or after an assignment', async () => {
    const { ctx, mesh } = await openMesh([1, 2]);
    const unequal = ops.identity(mesh.shard([1, 1, 2]));
    const w = ctx.variable(unequal);
    const step = dataParallelStep(mesh, { loss: (x) => ops.mul(x, w), variables: { w }, optimizer: sgd({ w }) });
    const run = mode === 'traced' ? ctx.fn(step) : step;
    const x = ctx.tensor([[1], [1], [1]]);
    for (let round = 0; round < 2; round++) {
      await expectFailure(() => run(x), 'INVALID_ARGUMENT', /replicas of variable 0, float32\[1\], differ.*CPU:2/);
      expect(await replicasOf(mesh, w)).toEqual([[1], [1], [2]]);
      w.assign(mesh.broadcast(w));
      expect(await run(x).array()).toBeCloseTo(1);
      w.assign(unequal);
    }
  });
});

test('shards, even equal ones, and replicas of different lengths are refused, and equal ones with NaN or Infinity are not', async () => {
  const { ctx, mesh } = await openMesh();
  const stepOn = (initial: Tensor) => {
    const w = ctx.variable(initial);
    return dataParallelStep(mesh, { loss: (x) => ops.mul(x, ops.sum(w)), variables: w, optimizer: sgd(w) })([1, 2]);
  };
  await expectFailure(() => stepOn(mesh.pack([[1, 1], [1]])), 'INVALID_ARGUMENT', 'differ');
  await expectFailure(() => stepOn(mesh.shard([1, 1])), 'INVALID_ARGUMENT', 'is sharded');
  await expectFailure(() => stepOn(mesh.pack([[NaN], [1]])), 'INVALID_ARGUMENT', 'differ');
  expect(await stepOn(mesh.replicate([NaN, Infinity])).array()).toBeNaN();
});

test('where the comparison cannot be waited for, sync and the next step tell of it', async () => {
  const ctx = await openContext({ cpus: 2 });
  await addWrapper(ctx, 'ASYNC:0', 'CPU:1', async () => {});
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'ASYNC:0'] }));
  const w = ctx.variable(mesh.pack([[1], [2]]));
  const step = dataParallelStep(mesh, { loss: (x) => ops.mul(x, w), variables: w, optimizer: sgd(w) });
  step([1, 2]);
  await expectFailure(() => ctx.sync(), 'INVALID_ARGUMENT', 'differ');
  await expectFailure(() => step([1, 2]), 'INVALID_ARGUMENT', 'differ');
});
