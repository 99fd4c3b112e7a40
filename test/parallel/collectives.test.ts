// Each collective against the same result computed on one device, and what each refuses.
import { NUMBER_TYPES, type Tensor } from 'tensoryard';
import * as parallel from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectFailure, LAYOUTS, openContext, openMesh, partsOf, replicasOf, shardLengths } from './support.js';
import { REDUCE, REDUCTIONS, wholeTensor } from './reductions.js';

describe.each(LAYOUTS)('$name', ({ layout, logged }) => {
  const open = async () => {
    const opened = await openMesh(layout, { logged });
    const { ctx, mesh, scope } = opened;
    const inScope = <T>(work: () => T) => ctx.device(scope, work);
    const spread = (rows: Tensor) => inScope(() => ops.squeeze(mesh.shard(rows), 0));
    return { ...opened, inScope, spread, count: mesh.replicas.length };
  };
  const everywhere = async (count: number, tensor: Tensor) => new Array(count).fill(await tensor.array());
  const lengthsOf = (mesh: parallel.ParallelHandle, x: Tensor, axis: number) =>
    replicasOf(mesh, ops.gather(ops.shape(x), axis));

  test('shard, gather and allGather take any length and axis', async () => {
    const { ctx, mesh, inScope, count } = await open();
    for (const [shape, axis] of [
      [[11, 2], 0],
      [[2, 5, 3], 1],
      [[3, 2], -1],
      [[0, 2], 0],
    ] as [number[], number][]) {
      const whole = wholeTensor(ctx, shape);
      const shards = inScope(() => mesh.shard(whole, axis));
      expect(await lengthsOf(mesh, shards, (axis + shape.length) % shape.length)).toEqual(
        shardLengths(shape.at(axis)!, count),
      );
      const gathered = mesh.gather(shards, axis);
      expect([gathered.device, gathered.shape, await gathered.array()]).toEqual([
        whole.device,
        shape,
        await whole.array(),
      ]);
      expect(await replicasOf(mesh, parallel.allGather(shards, axis))).toEqual(await everywhere(count, whole));
    }
  });

  test.each(REDUCTIONS)('allReduce and reduceScatter of a %s agree with its op in every dtype', async (reduction) => {
    const { ctx, mesh, spread, count } = await open();
    const wholes = NUMBER_TYPES.map((dtype) => wholeTensor(ctx, [count, 2, 5], dtype));
    const values = wholes.map(spread);
    const results = parallel.allReduce(values, reduction);
    for (const [i, whole] of wholes.entries()) {
      const expected = REDUCE[reduction](whole, 0);
      expect(await replicasOf(mesh, results[i]), whole.dtype).toEqual(await everywhere(count, expected));
      const slices = parallel.reduceScatter(values[i], reduction, 1);
      expect(await lengthsOf(mesh, slices, 1)).toEqual(shardLengths(5, count));
      expect(await mesh.gather(slices, 1).array(), whole.dtype).toEqual(await expected.array());
    }
  });

  test('broadcast gives everyone the part of any root', async () => {
    const { ctx, mesh, count } = await open();
    const whole = wholeTensor(ctx, [count + 1]);
    for (const [root, part] of ops.split(whole, shardLengths(count + 1, count)).entries()) {
      expect(await replicasOf(mesh, parallel.broadcast(mesh.shard(whole), root))).toEqual(
        await everywhere(count, part),
      );
    }
  });

  test('allToAll moves the sharding to another axis, or deals out one axis', async () => {
    const { ctx, mesh, spread, count } = await open();
    const whole = wholeTensor(ctx, [7, 5]);
    const columns = parallel.allToAll(mesh.shard(whole, 0), 1, 0);
    expect(await lengthsOf(mesh, columns, 1)).toEqual(shardLengths(5, count));
    expect(await mesh.gather(columns, 1).array()).toEqual(await whole.array());
    const square = wholeTensor(ctx, [count, count]);
    expect(await replicasOf(mesh, mesh.allToAll(spread(square)))).toEqual(await ops.transpose(square).array());
  });

  test('nothing is left behind', async () => {
    const { ctx, mesh, inScope } = await open();
    const before = ctx.memory();
    ctx.tidy(() =>
      inScope(() => {
        const x = mesh.allGather(
          mesh.allToAll(
            mesh.shard([
              [1, 2, 3],
              [4, 5, 6],
            ]),
            1,
            0,
          ),
          1,
        );
        mesh.gather(mesh.reduceScatter(mesh.broadcast(mesh.allReduce([x, x], 'mean')[1])));
      }),
    );
    await ctx.sync();
    expect(ctx.memory()).toEqual(before);
  });
});

test('the mean of integers truncates towards zero and does not overflow', async () => {
  const { ctx, mesh } = await openMesh();
  const rows = ctx.tensor(
    [
      [-3, 2 ** 31 - 1],
      [0, 2 ** 31 - 3],
    ],
    { dtype: 'int32' },
  );
  expect(await partsOf(mesh, mesh.allReduce(mesh.shard(rows), 'mean'))).toEqual(new Array(2).fill([[-1, 2 ** 31 - 2]]));
  const bytes = mesh.pack([Uint8Array.of(250), Uint8Array.of(253)]);
  expect(await partsOf(mesh, mesh.allReduce(bytes, 'mean'))).toEqual([[251], [251]]);
});

test('NaN spreads through every reduction, and empty tensors and lists pass', async () => {
  const { mesh } = await openMesh(3);
  for (const reduction of REDUCTIONS) {
    expect(await partsOf(mesh, mesh.allReduce(mesh.pack([1, NaN, 2]), reduction))).toEqual([NaN, NaN, NaN]);
    expect(await partsOf(mesh, mesh.allReduce(mesh.replicate([]), reduction))).toEqual([[], [], []]);
  }
  expect(mesh.allReduce([])).toEqual([]);
});

test('strings and bools move, but are not reduced', async () => {
  const { mesh } = await openMesh();
  expect(await partsOf(mesh, mesh.allGather(mesh.shard(['a', 'b', 'c'])))).toEqual(new Array(2).fill(['a', 'b', 'c']));
  expect(await partsOf(mesh, mesh.broadcast(mesh.pack([false, true]), 1))).toEqual([true, true]);
  await expectFailure(() => mesh.allReduce(mesh.pack([false, true])), 'INVALID_ARGUMENT', 'bool');
});

test('a list is reduced by one op, and a logging device sees each collective', async () => {
  const { ctx, mesh, scope, log } = await openMesh(2, { logged: true });
  const x = ctx.device(scope, () => mesh.shard([1, 2]));
  mesh.allToAll(mesh.broadcast(mesh.reduceScatter(mesh.allGather(mesh.allReduce([x, x, x])[0]))));
  expect(log).toEqual(['Shard', 'AllReduce', 'AllGather', 'ReduceScatter', 'BroadcastPart', 'AllToAll']);
});

test('report 16: unequal shapes or dtypes are refused before anything runs, listing each', async () => {
  const { ctx, mesh } = await openMesh(3);
  const [good, bad] = [mesh.replicate([1]), mesh.pack([[[1, 2]], [[3]], [[4, 5]]])];
  const mixed = [ctx.tensor(1), ctx.tensor(1, { dtype: 'int32' }), ctx.tensor(1)];
  const before = ctx.memory();
  const kernels: string[] = [];
  const visit = ({ op, by, children }: any) => (by === 'kernel' && kernels.push(op), children.forEach(visit));
  ctx.observe(visit);
  const collectives = [
    () => mesh.allReduce([good, bad]),
    () => mesh.allGather(bad, 0),
    () => mesh.reduceScatter(bad),
    () => mesh.allToAll(bad, 1, 0),
    () => mesh.gather(bad, 0),
  ];
  const listing = 'float32[1,2] on CPU:0, float32[1,1] on CPU:1, float32[1,2] on CPU:2';
  for (const collective of collectives) await expectFailure(collective, 'INVALID_ARGUMENT', listing);
  await expectFailure(() => mesh.pack(mixed), 'INVALID_ARGUMENT', /float32.*int32.*float32/);
  expect([kernels, ctx.memory()]).toEqual([[], before]);
});

test('bad arguments say what is wrong', async () => {
  const { ctx, mesh } = await openMesh();
  const [x, plain] = [mesh.shard([1, 2, 3]), ctx.tensor([1, 2])];
  const bare = (await openContext()).tensor(1);
  const mistakes: [() => unknown, string][] = [
    [() => mesh.allReduce(x, 'avg' as never), "'mean'"],
    [() => mesh.allReduce([1, 2] as never), 'a list of them'],
    [() => mesh.allReduce(plain), 'replicate, shard or pack'],
    [() => mesh.allGather(x, 1), 'out of range'],
    [() => mesh.allToAll(x, 0, 2), 'out of range'],
    [() => mesh.shard(1), 'A scalar has no axes'],
    [() => mesh.shard(x), 'already on PARALLEL:0'],
    [() => mesh.broadcast(x, 2), 'from 0 to 1'],
    [() => mesh.broadcast(x, -1), 'at least 0'],
    [() => parallel.allReduce(plain), 'parallel'],
    [() => parallel.allReduce(bare), 'parallel'],
    [() => parallel.allGather(3 as never), 'Give a tensor'],
    [() => parallel.replicaIds(ctx), 'parallel'],
    [() => parallel.replicaIds(undefined as never), 'the context'],
    [() => parallel.parallelDevice({ components: ['CPU:0'], timeoutMs: 0 }), 'milliseconds'],
    [() => parallel.parallelDevice({ components: ['CPU:0'], timeout: 5 } as never), 'unknown option'],
  ];
  for (const [mistake, message] of mistakes) await expectFailure(mistake, 'INVALID_ARGUMENT', message);
});
