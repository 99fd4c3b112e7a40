// Gradients across the parallel boundary and through collectives, against the same program on one device.
import type { Context, Tensor } from 'tensoryard';
import type { ParallelHandle, Reduction } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { expectClose, LAYOUTS, openMesh, partsOf, randomTensor, shardLengths } from './support.js';

/** Both take `[5 * replicas + 1, 3]` values, so that shards are uneven, and give one ordinary tensor. */
interface Program {
  parallel(mesh: ParallelHandle, x: Tensor): Tensor;
  plain(x: Tensor, replicas: number): Tensor;
}

const REDUCE = { sum: ops.sum, mean: ops.mean, product: ops.prod, min: ops.min, max: ops.max };
const copies = (x: Tensor, count: number) => ops.concat(new Array(count).fill(x));
const pieces = (x: Tensor, count: number, axis = 0) => ops.split(x, shardLengths(x.shape[axis], count), axis);
const onHost = <T>(x: Tensor, work: () => T) => x.context.device('CPU:0', work);
const equalRows = (x: Tensor) => onHost(x, () => ops.slice(x, [1, 0], [-1, -1]));
const reduced = (x: Tensor, how: Reduction, count: number) => REDUCE[how](ops.reshape(equalRows(x), [count, 5, 3]), 0);

const PROGRAMS: Record<string, Program> = {
  'shard and gather': {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.shard(x, 1)), 1),
    plain: (x) => ops.sin(x),
  },
  replicate: {
    parallel: (mesh, x) => mesh.gather(ops.matMul(mesh.shard(x), mesh.replicate(x), { transposeB: true })),
    plain: (x) => ops.matMul(x, x, { transposeB: true }),
  },
  'unpack and pack': {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.pack(mesh.unpack(ops.square(mesh.shard(x)))))),
    plain: (x) => ops.sin(ops.square(x)),
  },
  allGather: {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.allGather(ops.square(mesh.shard(x))))),
    plain: (x, count) => copies(ops.sin(ops.square(x)), count),
  },
  broadcast: {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.broadcast(mesh.shard(x), mesh.replicas.length - 1))),
    plain: (x, count) => copies(ops.sin(pieces(x, count).at(-1)!), count),
  },
  'allToAll between axes': {
    parallel: (mesh, x) => mesh.gather(ops.cumsum(ops.sin(mesh.allToAll(mesh.shard(x), 1, 0))), 1),
    plain: (x) => ops.cumsum(ops.sin(x)),
  },
  'allToAll on one axis': {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.allToAll(mesh.shard(x), 0, -2))),
    plain(x, count) {
      const sent = pieces(x, count).map((piece) => pieces(piece, count));
      return ops.sin(ops.concat(sent.flatMap((_, k) => sent.map((each) => each[k]))));
    },
  },
  'allReduce of a list with an integer and an unused result': {
    parallel(mesh, x) {
      const shards = mesh.shard(x);
      const [total, size] = mesh.allReduce([ops.sum(shards, 0), ops.size(shards), ops.sum(shards)]);
      return mesh.gather(ops.sin(ops.sub(shards, ops.div(total, ops.cast(size, 'float64')))));
    },
    plain: (x) => ops.sin(ops.sub(x, ops.div(ops.sum(x, 0), x.shape[0] * 3))),
  },
};
for (const how of Object.keys(REDUCE) as Reduction[]) {
  PROGRAMS[`allReduce ${how}`] = {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.allReduce(mesh.shard(equalRows(x)), how))),
    plain: (x, count) => copies(ops.sin(reduced(x, how, count)), count),
  };
  PROGRAMS[`reduceScatter ${how}`] = {
    parallel: (mesh, x) => mesh.gather(ops.sin(mesh.reduceScatter(mesh.shard(equalRows(x)), how, 1)), 1),
    plain: (x, count) => ops.sin(reduced(x, how, count)),
  };
}

/** Each element of the result counts differently, so that a gradient sent to the wrong place shows. */
function weighted(y: Tensor, seed: number): Tensor {
  return ops.sum(ops.mul(y, randomTensor(y.context, [...y.shape], seed)));
}

function gradientOf(ctx: Context, f: (x: Tensor) => Tensor, x: Tensor, seed = 2): Tensor {
  const tape = ctx.tape();
  tape.watch(x);
  return tape.gradient(
    tape.record(() => weighted(f(x), seed)),
    x,
  )!;
}

describe.each(LAYOUTS)('$name', ({ layout, logged }) => {
  test.each(Object.keys(PROGRAMS))('%s: values, and first and second derivatives', async (name) => {
    const { ctx, mesh, scope } = await openMesh(layout, { logged });
    const count = mesh.replicas.length;
    const x = randomTensor(ctx, [5 * count + 1, 3], 1);
    const before = ctx.memory().tensors;
    await ctx.tidy(async () => {
      let parallel = (x: Tensor) => ctx.device(scope, () => PROGRAMS[name].parallel(mesh, x));
      let plain = (x: Tensor) => PROGRAMS[name].plain(x, count);
      for (let order = 0; order <= 2; order++) {
        const [actual, expected] = [parallel(x), plain(x)];
        expect([actual.device, actual.shape]).toEqual([x.device, expected.shape]);
        expectClose(await actual.data(), await expected.data(), 1e-11);
        [parallel, plain] = [parallel, plain].map((f) => (x: Tensor) => gradientOf(ctx, f, x, order + 2));
      }
    });
    expect(ctx.memory().tensors).toBe(before);
  });
});

test.each([1, 2, 3, 8])(
  'ordinary tensors get their gradients through pack and unpack on %i components',
  async (count) => {
    const { ctx, mesh } = await openMesh(count);
    const x = randomTensor(ctx, [11, 2], 1).to(`CPU:${count}`);
    const parallel = (x: Tensor) =>
      onHost(x, () =>
        ops.concat(mesh.unpack(ctx.device(mesh, () => ops.sin(mesh.pack(onHost(x, () => pieces(x, count))))))),
      );
    const gradient = gradientOf(ctx, parallel, x);
    expect(gradient.device).toBe(x.device);
    expectClose(await gradient.data(), await gradientOf(ctx, ops.sin, x).data(), 1e-12);
  },
);

test.each([1, 2, 3])(
  'report 17: the gradient of a sum across %i components matches finite differences',
  async (count) => {
    const { ctx, mesh } = await openMesh(count);
    const x = randomTensor(ctx, [7], 1);
    const f = (x: Tensor) => ops.sin(mesh.unpack(mesh.allReduce(ops.sum(ops.square(mesh.shard(x)))))[0]);
    const step = 1e-6;
    const at = (i: number, delta: number) =>
      weighted(
        f(
          ops.add(
            x,
            Array.from({ length: 7 }, (_, j) => (i === j ? delta : 0)),
          ),
        ),
        2,
      ).dataSync()[0] as number;
    const differences = Array.from({ length: 7 }, (_, i) => (at(i, step) - at(i, -step)) / (2 * step));
    const gradient = await gradientOf(ctx, f, x).data();
    expectClose(gradient, differences, 1e-7);
    expectClose(gradient, await gradientOf(ctx, (x) => ops.sin(ops.sum(ops.square(x))), x).data(), 1e-12);
  },
);

test('ties share the gradient, and zeros in a product are not divided by', async () => {
  const { ctx, mesh } = await openMesh(3);
  const x = ctx.tensor(
    [
      [2, 0, 0],
      [2, 3, 0],
      [1, 4, 5],
    ],
    { dtype: 'float64' },
  );
  for (const how of ['min', 'max', 'product'] as const) {
    const programs = [
      (x: Tensor) => REDUCE[how](x, 0),
      (x: Tensor) => mesh.unpack(mesh.allReduce(mesh.shard(x), how))[0],
      (x: Tensor) => mesh.gather(mesh.reduceScatter(mesh.shard(x), how, 1), 1),
    ];
    const first = (f: (x: Tensor) => Tensor) => gradientOf(ctx, f, x);
    const second = (f: (x: Tensor) => Tensor) => gradientOf(ctx, (x) => gradientOf(ctx, f, x), x, 3);
    for (const derivative of how === 'product' ? [first, second] : [first]) {
      const [expected, ...others] = programs.map((f) => derivative(f).dataSync());
      for (const actual of others) expectClose(actual, expected, 1e-12);
    }
  }
});

test('a parallel target is the sum of its parts, so an all-reduced loss counts once per component', async () => {
  const { ctx, mesh } = await openMesh(3);
  const x = mesh.pack([1, 2, 3]);
  const tape = ctx.tape();
  tape.watch(x);
  expect(
    await partsOf(
      mesh,
      tape.gradient(
        tape.record(() => mesh.allReduce(ops.square(x))),
        x,
      )!,
    ),
  ).toEqual([6, 12, 18]);
});

test('a value that is replicated implicitly gets the sum of the gradients', async () => {
  const { ctx, mesh } = await openMesh([2, 1], { implicitReplicate: true });
  const weight = ctx.variable(2);
  const tape = ctx.tape();
  const y = tape.record(() => ctx.device(mesh, () => ops.mul(mesh.shard([1, 2, 3, 4]), weight)));
  expect(await tape.gradient(y, weight)!.array()).toBe(10);
});
