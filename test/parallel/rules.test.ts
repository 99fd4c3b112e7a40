// TensorFlow's rules for its parallel device, with this SDK's improvements. X30 and X31 are with the checkpoints.
import { inspect } from 'node:util';
import { StatusError, wrapDevice, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { allReduce, parallelDevice, replicaIds } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import arrayDevice from './array-device.mjs';
import { expectFailure, failure, openContext, openMesh, partsOf, replicasOf } from './support.js';

const short = ({ device }: { device: string }) => device.replace(/.*device:/, '');

test('X1: a custom device over an ordered, non-empty list, in which repeats hold separate values', async () => {
  const ctx = await openContext({ cpus: 2 });
  await expectFailure(() => parallelDevice({ components: [] }), 'INVALID_ARGUMENT', 'non-empty');
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:1', 'CPU:0', 'CPU:1'] }));
  expect(ctx.listDevices().at(-1)).toMatchObject({ name: mesh.name, kind: 'custom' });
  const variable = ctx.variable(mesh.pack([1, 2, 3]));
  variable.assignAdd(variable);
  expect(mesh.unpack(variable).map(short)).toEqual(['CPU:1', 'CPU:0', 'CPU:1']);
  expect(await partsOf(mesh, variable)).toEqual([2, 4, 6]);
  expect(await partsOf(mesh, mesh.allReduce(variable))).toEqual([12, 12, 12]);
});

test('X2: an op runs once per component, and output i of each run forms output i', async () => {
  const { ctx, mesh } = await openMesh();
  const outputs = ctx.device(mesh, () =>
    ops.unstack(
      mesh.pack([
        [1, 2],
        [3, 4],
      ]),
    ),
  );
  expect(await Promise.all(outputs.map((output) => partsOf(mesh, output)))).toEqual([
    [1, 3],
    [2, 4],
  ]);
  expect(mesh.unpack(outputs[1]).map(short)).toEqual(['CPU:0', 'CPU:1']);
});

test('X3: an unscoped op follows a parallel input, unless the scope is strict', async () => {
  const lenient = await openMesh();
  expect(await partsOf(lenient.mesh, ops.neg(lenient.mesh.pack([1, 2])))).toEqual([-1, -2]);
  const { ctx, mesh } = await openMesh(2, { strictScope: true });
  const x = mesh.pack([1, 2]);
  const variable = ctx.variable(x);
  await expectFailure(() => ops.neg(x), 'INVALID_ARGUMENT', 'strictScope');
  await expectFailure(() => variable.read(), 'INVALID_ARGUMENT', 'strictScope');
  expect(
    await partsOf(
      mesh,
      ctx.device(mesh, () => ops.add(x, variable)),
    ),
  ).toEqual([2, 4]);
});

test('X4: foreign tensors and variables are refused with a preview, unless implicitReplicate is set', async () => {
  const { ctx, mesh } = await openMesh();
  const [plain, variable] = [ops.range(ctx, 1000, 1090), ctx.variable(5)];
  const error = await failure(() => ctx.device(mesh, () => ops.identity(plain)));
  expect(error.code).toBe('INVALID_ARGUMENT');
  expect(error.message).toMatch(/: Tensor.{10,40}1000, 1001.{0,70}\.\.\.\. Bring it in with replicate/);
  await expectFailure(() => ctx.device(mesh, () => ops.neg(variable)), 'INVALID_ARGUMENT', 'variable on CPU:0');

  const implicit = await openMesh(2, { implicitReplicate: true });
  const [ten, five] = [implicit.ctx.tensor(10), implicit.ctx.variable(5)];
  const y = implicit.ctx.device(implicit.mesh, () => ops.add(ops.mul(implicit.mesh.pack([1, 2]), ten), five));
  expect(await partsOf(implicit.mesh, y)).toEqual([15, 25]);
});

test('X5: numbers, literals made in the scope and host inputs are replicated', async () => {
  const { ctx, mesh } = await openMesh();
  const [earlier, shape] = [ctx.tensor(2), ctx.tensor([1, 1], { dtype: 'int32' })];
  const x = mesh.pack([1, 2]);
  await ctx.device(mesh, async () => {
    expect(await partsOf(mesh, ops.mul(ops.mul(x, 2), ctx.tensor(3)))).toEqual([6, 12]);
    expect(await partsOf(mesh, ops.zeros(ctx, [2]))).toEqual([
      [0, 0],
      [0, 0],
    ]);
    expect(await partsOf(mesh, ops.reshape(x, shape))).toEqual([[[1]], [[2]]]);
    await expectFailure(() => ops.mul(x, earlier), 'INVALID_ARGUMENT', 'replicate');
  });
});

test.each([1, 2])('X6: a direct copy onto %i components is UNIMPLEMENTED', async (count) => {
  const { ctx, mesh } = await openMesh(count);
  await expectFailure(() => ctx.tensor(1).to(mesh), 'UNIMPLEMENTED', 'replicate, shard or pack');
});

test('X7: values come off it only if it has one component, and a copy ends on its target', async () => {
  const { ctx, mesh } = await openMesh();
  const x = mesh.pack([1, 2]);
  const ways = [() => x.to('CPU:0'), () => x.data(), () => x.dataSync(), () => ctx.device('CPU:0', () => ops.neg(x))];
  for (const way of ways) await expectFailure(way, 'UNIMPLEMENTED', 'unpack or gather');

  const single = await openMesh(1);
  const y = single.mesh.pack([7]);
  expect([await y.array(), y.dataSync()[0], await single.ctx.device('CPU:1', () => ops.neg(y)).array()]).toEqual([
    7, 7, -7,
  ]);
  expect([short(y.to('CPU:1')), await y.to('CPU:1').array()]).toEqual(['CPU:1', 7]);
});

test('X8: pack moves each part to its component', async () => {
  const { ctx, mesh } = await openMesh();
  const parts = mesh.unpack(mesh.pack([ctx.tensor(1, { device: 'CPU:2' }), ctx.tensor(2)]));
  expect(parts.map((part) => [short(part), part.dataSync()[0]])).toEqual([
    ['CPU:0', 1],
    ['CPU:1', 2],
  ]);
});

test('X9: pack takes numbers and arrays, but not the wrong count or its own tensors', async () => {
  const { ctx, mesh } = await openMesh();
  expect(await partsOf(mesh, mesh.pack([[1], Float32Array.of(2)]))).toEqual([[1], [2]]);
  await expectFailure(() => mesh.pack([1, 2, 3]), 'INVALID_ARGUMENT', '3 parts were given');
  await expectFailure(() => mesh.pack(1 as never), 'INVALID_ARGUMENT', 'Give an array');
  await expectFailure(() => mesh.pack([mesh.replicate(1), 2]), 'INVALID_ARGUMENT', 'part 0 is already on');
  const packLiterals = () => mesh.pack([ctx.tensor(1), ctx.tensor(2)]);
  await expectFailure(() => ctx.device(mesh, packLiterals), 'INVALID_ARGUMENT', 'literal made inside');
});

test('X10: parts of different dtypes, and unequal numbers of outputs, are refused', async () => {
  const ctx = await openContext();
  const twice = await ctx.register(wrapDevice({ name: 'TWICE:0', execute: (op, next) => [...next(op), ...next(op)] }));
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', twice] }));
  await expectFailure(() => mesh.pack([ctx.tensor(1), ctx.tensor(1n)]), 'INVALID_ARGUMENT', /float32.*int64/);
  const x = mesh.pack([1, 2]);
  const before = ctx.memory();
  // The fault is the component's, not the caller's.
  await expectFailure(() => ops.neg(x), 'INTERNAL', /one item per output.*component 1/);
  expect(ctx.memory()).toEqual(before);
});

test('X11: unpack gives the parts in order, of parallel tensors only', async () => {
  const { ctx, mesh } = await openMesh(3);
  const x = mesh.pack([5, 6, 7]);
  expect(await partsOf(mesh, x)).toEqual([5, 6, 7]);
  await expectFailure(() => mesh.unpack(ctx.tensor(1)), 'INVALID_ARGUMENT', 'is not on PARALLEL:0');
  await expectFailure(() => ctx.execute('UnpackParts', [x], { num: 2 }), 'INVALID_ARGUMENT', 'has 3');
});

test('X12: pack and unpack map over arrays and objects of one structure', async () => {
  const { ctx, mesh } = await openMesh();
  const part = (k: number) => ({ row: [k, k + 1], layers: [ctx.tensor(10 * k), { bias: -k }] });
  const [first, second] = [part(1), part(2)];
  const packed: any = mesh.pack([first, second]);
  expect(await partsOf(mesh, packed.row)).toEqual([
    [1, 2],
    [2, 3],
  ]);
  const { layers }: any = mesh.unpack(packed)[1];
  expect([await layers[0].array(), await layers[1].bias.array()]).toEqual([20, -2]);

  const before = ctx.memory();
  const unlike = [{ ...second, layers: [second.layers[0]] }, { ...second, layers: 3 }, { row: 1 }];
  for (const other of unlike) await expectFailure(() => mesh.pack([first, other]), 'INVALID_ARGUMENT', 'one structure');
  await expectFailure(() => mesh.unpack([packed.row, first.layers[0]]), 'INVALID_ARGUMENT', 'is not on');
  const loop: any = {};
  loop.self = loop;
  await expectFailure(() => mesh.pack([loop, loop]), 'INVALID_ARGUMENT', 'inside itself');
  expect(ctx.memory()).toEqual(before);
});

test('X12: an empty list unpacks as one, and a Map or a promise is refused rather than emptied', async () => {
  const { ctx, mesh } = await openMesh();
  const [plain, packed] = [ctx.tensor(1), mesh.pack([1, 2])];
  expect(mesh.unpack([])).toEqual([[], []]);
  const { none, some }: any = mesh.unpack({ none: [], some: [[], packed] })[1];
  expect([none, some[0], await some[1].array()]).toEqual([[], [], 2]);
  for (const wrap of [(x: unknown): any => new Map([['x', x]]), (x: unknown): any => Promise.resolve(x)]) {
    await expectFailure(() => mesh.pack([wrap(plain), wrap(plain)]), 'INVALID_ARGUMENT', /Map|an unawaited promise/);
    await expectFailure(
      () => mesh.unpack({ packed, other: wrap(packed) }),
      'INVALID_ARGUMENT',
      /Map|an unawaited promise/,
    );
  }
});

test('X13: packing or unpacking a variable takes a snapshot', async () => {
  const { ctx, mesh } = await openMesh();
  const plain = ctx.variable(1);
  const packed = mesh.pack([plain, plain]);
  const parallel = ctx.variable(packed);
  const [part] = mesh.unpack(parallel);
  plain.assign(8);
  parallel.assign(9);
  expect([await partsOf(mesh, packed), await part.array()]).toEqual([[1, 1], 1]);
});

test('X14: parts may differ in length, and each is checked and computed on its own', async () => {
  const { ctx, mesh } = await openMesh();
  const x = mesh.pack([[1, 2], [3]]);
  expect([x.shape, ops.neg(x).shape, ops.sum(x).shape]).toEqual([[-1], [-1], []]);
  expect(await partsOf(mesh, ops.size(x))).toEqual([2, 1]);
  expect(await partsOf(mesh, ops.fill(ctx, ops.shape(x), 4))).toEqual([[4, 4], [4]]);
  await expectFailure(() => ops.reshape(x, [2]), 'INVALID_ARGUMENT', 'component 1 of PARALLEL:0, CPU:1');
});

test('X15: parts of different rank are refused, when packed or computed', async () => {
  const { ctx, mesh } = await openMesh();
  const x = mesh.pack([[1, 2], [3]]);
  const before = ctx.memory();
  await expectFailure(() => mesh.pack([[1, 2], 3]), 'INVALID_ARGUMENT', 'float32[2], float32[]');
  await expectFailure(() => ops.squeeze(x), 'INVALID_ARGUMENT', 'one rank');
  expect(ctx.memory()).toEqual(before);
});

test('X16: shapes are known before any component has finished', async () => {
  const ctx = await openContext();
  const stuck = await ctx.register(arrayDevice({ fault: 'stall', at: 'MatMul' }));
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', stuck] }));
  const y = mesh.allGather(ops.matMul(mesh.shard([[1], [2], [3]]), [[1, 2]]));
  expect(y.shape).toEqual([3, 2]);
  await expectFailure(() => y.ready({ signal: AbortSignal.timeout(20) }), 'DEADLINE_EXCEEDED', 'signal');
  await ctx.close({ timeoutMs: 1 });
});

test('X17: replica ids are an int32 scalar that is k on component k', async () => {
  const { ctx, mesh } = await openMesh(3);
  for (const ids of [mesh.replicaIds(), ctx.device(mesh, () => replicaIds(ctx))]) {
    expect([ids.dtype, ids.shape, await partsOf(mesh, ids)]).toEqual(['int32', [], [0, 1, 2]]);
  }
  const nested = await openMesh([2, 2]);
  expect(await replicasOf(nested.mesh, nested.mesh.replicaIds())).toEqual([0, 0, 1, 1]);
});

test('X18: a variable has one buffer per component', async () => {
  const { ctx, mesh } = await openMesh();
  const variable = ctx.device(mesh, () => ctx.variable(20));
  variable.assignAdd(mesh.pack([3, -2]));
  await expectFailure(() => variable.assign(ctx.tensor(1)), 'INVALID_ARGUMENT', 'replicate');
  expect(await partsOf(mesh, variable)).toEqual([23, 18]);
});

test('X19: a component may be a parallel device, and unpack removes one level', async () => {
  const ctx = await openContext({ cpus: 3 });
  const inner = await ctx.register(parallelDevice({ name: 'PARALLEL:1', components: ['CPU:0', 'CPU:1'] }));
  const outer = await ctx.register(parallelDevice({ components: [inner, 'CPU:2'] }));
  const [pair, last] = outer.unpack(ops.mul(outer.pack([inner.pack([1, 2]), 3]), outer.pack([inner.pack([3, 3]), 3])));
  expect([pair.device, await partsOf(inner, pair), await last.array()]).toEqual([inner.name, [3, 6], 9]);
  expect([outer.components.length, outer.replicas.length]).toEqual([2, 3]);
});

test('X20: literals pass through any nesting, and sibling groups can be packed but not mixed', async () => {
  const { ctx, mesh } = await openMesh([2, 2]);
  expect(
    await replicasOf(
      mesh,
      ctx.device(mesh, () => ops.add(ctx.tensor(1), 2)),
    ),
  ).toEqual([3, 3, 3, 3]);
  const [left, right] = mesh.unpack(mesh.shard([1, 2, 3, 4]));
  expect(await mesh.gather(mesh.pack([ops.neg(left), right])).array()).toEqual([-1, -2, 3, 4]);
  await expectFailure(() => ops.add(left, right), 'INVALID_ARGUMENT', 'neither wraps the other');
});

test('X21: a collective is an ordinary op with no key, also in interleaved async scopes', async () => {
  const { ctx, mesh } = await openMesh();
  const task = (k: number) =>
    ctx.device(mesh, async () => {
      const x = mesh.pack([k, 2 * k]);
      await new Promise((resolve) => setTimeout(resolve, 5 - k));
      return partsOf(mesh, allReduce(x));
    });
  expect(await Promise.all([1, 2, 3].map(task))).toEqual([
    [3, 3],
    [6, 6],
    [9, 9],
  ]);
});

test('X23: the scope can be re-entered, and a physical scope works inside it', async () => {
  const { ctx, mesh } = await openMesh();
  const devices = ctx.device(mesh, () => [
    ctx.device(mesh, () => ctx.tensor(1)),
    ctx.device('CPU:1', () => ops.neg(ctx.tensor(1))),
    ctx.tensor(1),
  ]);
  expect(devices.map(short)).toEqual(['PARALLEL:0', 'CPU:1', 'PARALLEL:0']);
});

test('X24: when one component fails, its peers in a collective get the real cause', async () => {
  const { ctx, mesh } = await openMesh(3);
  const poisoned = () => mesh.allReduce(ops.gather(mesh.replicate([1, 2]), ops.cast(mesh.pack([0, 9, 1]), 'int32')));
  const ways: ((x: Tensor) => unknown)[] = [
    (x) => x.data(),
    (x) => x.dataSync(),
    (x) => x.ready(),
    (x) => mesh.unpack(x)[2].data(),
    (x) => mesh.gather(ops.expandDims(x)).dataSync(),
    () => ctx.sync({ device: mesh }),
  ];
  for (const way of ways) await expectFailure(() => way(poisoned()), 'INVALID_ARGUMENT', /GatherV2.*CPU:1/);
  ctx.device(mesh, () => ops.assert(ops.less(mesh.replicaIds(), 2), ['too far']));
  await expectFailure(() => ctx.sync(), 'INVALID_ARGUMENT', /Assert.*CPU:2.*too far/);
});

test('X25: every component runs, and the first failure that is not CANCELLED is reported', async () => {
  const ctx = await openContext();
  const ran: string[] = [];
  const failing = (code: 'CANCELLED' | 'ABORTED' | 'NOT_FOUND') =>
    ctx.register(
      wrapDevice({
        name: `${code}:0`,
        execute() {
          ran.push(code);
          throw new StatusError(code, 'refused');
        },
      }),
    );
  const [cancelled, ...others] = [await failing('CANCELLED'), await failing('ABORTED'), await failing('NOT_FOUND')];
  const mesh = await ctx.register(parallelDevice({ components: [cancelled, ...others] }));
  await expectFailure(() => ops.neg(mesh.replicate(1)), 'ABORTED', 'component 1 of PARALLEL:0, ABORTED:0');
  expect(ran).toEqual(['CANCELLED', 'ABORTED', 'NOT_FOUND']);
  const pair = await ctx.register(parallelDevice({ name: 'PARALLEL:1', components: ['CPU:0', cancelled] }));
  await expectFailure(() => ops.neg(pair.replicate(1)), 'CANCELLED', 'refused');
});

test('X26: the device works after a failure, and nothing is rolled back', async () => {
  const { ctx, mesh } = await openMesh();
  const variable = ctx.variable(mesh.replicate([1, 1]));
  await expectFailure(() => variable.assignAdd(mesh.pack([[1], [2, 3]])), 'INVALID_ARGUMENT', 'component 0');
  expect(await partsOf(mesh, variable)).toEqual([
    [1, 1],
    [3, 4],
  ]);
  variable.assignAdd(
    ops.gather(
      mesh.replicate([1, 2]),
      ops.cast(
        mesh.pack([
          [0, 0],
          [0, 9],
        ]),
        'int32',
      ),
    ),
  );
  const [kept, poisoned] = mesh.unpack(variable);
  expect(await kept.array()).toEqual([2, 2]);
  await expectFailure(() => poisoned.data(), 'INVALID_ARGUMENT', 'CPU:1');
  variable.assign([4, 5]);
  expect(await partsOf(mesh, mesh.allReduce(variable))).toEqual([
    [8, 10],
    [8, 10],
  ]);
  await ctx.sync();
});

test('X27: printing lists each component with its value', async () => {
  const { ctx, mesh } = await openMesh();
  expect(inspect(mesh.pack([1, 2]))).toContain('{ CPU:0: 1, CPU:1: 2 }');
  expect(inspect(ctx.variable(mesh.pack([3, 4])))).toMatch(/^Variable.*\{ CPU:0: 3, CPU:1: 4 \}/);
  const far = await ctx.register(arrayDevice({ name: '/job:far/replica:0/task:0/device:ARRAY:0' }));
  const spanning = await ctx.register(parallelDevice({ name: 'PARALLEL:1', components: ['CPU:0', far] }));
  expect(inspect(spanning.pack([1, 2]))).toContain(`${far.name}: 2`);
  const nested = await openMesh([2, 1]);
  expect(inspect(nested.mesh.replicaIds())).toContain(
    '{ PARALLEL:1: { CPU:0: 0, CPU:1: 0 }, PARALLEL:2: { CPU:2: 1 } }',
  );
});

test('X28: one seed agrees across components, and seeds from the replica ids differ', async () => {
  const { ctx, mesh } = await openMesh();
  const plain = (seed: number[]) => ops.randomUniform(ctx, [4], { seed }).array();
  const [same, own] = ctx.device(mesh, () =>
    [[7, 0], ops.stack([7, mesh.replicaIds()])].map((seed) => ops.randomUniform(ctx, [4], { seed })),
  );
  expect(await partsOf(mesh, same)).toEqual([await plain([7, 0]), await plain([7, 0])]);
  expect(await partsOf(mesh, own)).toEqual([await plain([7, 0]), await plain([7, 1])]);
  expect(await plain([7, 1])).not.toEqual(await plain([7, 0]));
});

test('X29: gradients are per part, and summing them keeps replicas equal', async () => {
  const { ctx, mesh } = await openMesh();
  const weight = ctx.variable(mesh.replicate(3));
  const gradientAt = (x: Tensor) => {
    const tape = ctx.tape();
    return tape.gradient(
      tape.record(() => ops.mul(ops.square(weight), x)),
      weight,
    )!;
  };
  expect(await partsOf(mesh, gradientAt(mesh.replicate(2)))).toEqual([12, 12]);
  const gradient = gradientAt(mesh.pack([1, 2]));
  expect(await partsOf(mesh, ops.sub(weight, gradient))).toEqual([-3, -9]);
  weight.assignSub(mesh.allReduce(gradient));
  expect(await partsOf(mesh, weight)).toEqual([-15, -15]);
});

test('X32: components are checked at registration, and ignore the copy policy', async () => {
  const ctx = await openContext({ cpus: 2, softPlacement: true, copyPolicy: 'explicit' });
  await expectFailure(
    () => ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:7'] })),
    'INVALID_ARGUMENT',
    'CPU:7',
  );
  const logged = await ctx.register(loggingDevice({ over: 'CPU:1', sink() {} }));
  const floatsOnly = await ctx.register(arrayDevice({ dtypes: ['float32'] }));
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', logged, floatsOnly] }));
  const x = ops.add(mesh.shard(ctx.tensor([1, 2, 3])), ops.cast(mesh.replicaIds(), 'float32'));
  expect(await partsOf(mesh, mesh.allReduce(x))).toEqual([[9], [9], [9]]);
});
