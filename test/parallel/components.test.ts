// Every kind of component, alone and mixed, and components at work at the same time.
import { sgd, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { loadTensors, saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';
import { KINDS, type Kind } from './components.js';
import { expectClose, openContext, openMesh, randomTensor, replicasOf } from './support.js';

const ALL = Object.keys(KINDS) as Kind[];

test.each([...ALL.map((kind) => [kind, kind]), ALL, ALL.toReversed()].map((kinds) => [kinds]))(
  '%j: collectives, their gradients, training and checkpoints',
  async (kinds) => {
    const ctx = await openContext();
    const components = await Promise.all(kinds.map((kind, k) => KINDS[kind](ctx, k)));
    const mesh = await ctx.register(parallelDevice({ components }));
    const count = kinds.length;
    const x = randomTensor(ctx, [9, 4], 1, 'float32');
    const before = ctx.memory().tensors;

    await ctx.tidy(async () => {
      const ids = ops.add(mesh.replicaIds(), 1);
      expect(await replicasOf(mesh, mesh.allReduce(ids))).toEqual(kinds.map(() => (count * (count + 1)) / 2));

      const derivative = (f: () => Tensor) => {
        const tape = ctx.tape();
        tape.watch(x);
        const y = tape.record(() => ops.sin(f()));
        return ops.concat([y, tape.gradient(y, x)!]).data();
      };
      const throughAll = () => {
        const whole = mesh.allGather(mesh.allToAll(ops.square(mesh.shard(x)), 1, 0), 1);
        return mesh.gather(mesh.reduceScatter(mesh.broadcast(mesh.allReduce(whole, 'max'), 1), 'mean'));
      };
      expectClose(await derivative(throughAll), await derivative(() => ops.square(x)), 1e-5);

      const [plain, weights] = [ctx.variable([1, 2, 3, 4]), ctx.variable(mesh.replicate([1, 2, 3, 4]))];
      const loss = (rows: Tensor) => ops.square(ops.mul(rows, weights));
      dataParallelStep(mesh, { loss, variables: weights, optimizer: sgd(weights, { learningRate: 1 }) })(x);
      sgd(plain, { learningRate: 1 }).minimize(() => ops.mean(ops.square(ops.mul(x, plain))));
      await saveTensors(ctx, 'mem://a', { weights, x: mesh.shard(x) });
      expectClose(
        await (await loadTensors(ctx, 'mem://a', { names: ['weights'] })).weights.data(),
        await plain.read().data(),
        1e-6,
      );
      expect(await mesh.gather((await loadTensors(ctx, 'mem://a', { device: mesh })).x).data()).toEqual(await x.data());
      for (const variable of [plain, weights]) variable.dispose();
    });
    await ctx.sync();
    expect(ctx.memory().tensors).toBe(before);
  },
);

test('a component may be a wrapper over a group', async () => {
  const { ctx, scope, log } = await openMesh(2, { logged: true });
  const mesh = await ctx.register(parallelDevice({ name: 'OUTER:0', components: ['CPU:2', scope] }));
  const outer = await ctx.register(loggingDevice({ name: 'LOG:1', over: mesh, sink() {} }));
  const x = ctx.device(outer, () => ops.neg(mesh.shard([1, 2, 3])));
  expect(await replicasOf(mesh, mesh.allReduce(x))).toEqual([[-6], [-6], [-6]]);
  expect(log).toContain('Neg');
  await saveTensors(ctx, 'mem://a', { x });
  expect(await mesh.gather((await loadTensors(ctx, 'mem://a', { device: outer })).x).array()).toEqual([-1, -2, -3]);
});

test('CPU components work at the same time: a later one finishes while an earlier one is still inside the op', async () => {
  const { ctx, mesh } = await openMesh();
  const right = mesh.replicate(ops.ones(ctx, [1024, 1024]));
  const rows = (...lengths: number[]) => mesh.pack(lengths.map((length) => ops.ones(ctx, [length, 1024])));
  const uneven = rows(8192, 16);
  // This starts the threads.
  await ops.matMul(rows(16, 16), right).ready();
  await ctx.sync();
  const finished: number[] = [];
  const parts = mesh.unpack(ops.matMul(uneven, right));
  await Promise.all(parts.map((part, k) => part.ready().then(() => finished.push(k))));
  expect(finished).toEqual([1, 0]);
  expect(parts.map((part) => ops.min(part).dataSync()[0])).toEqual([1024, 1024]);
});
