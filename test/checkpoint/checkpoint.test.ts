// Saving, loading and restoring, of plain and parallel values.
import { join } from 'node:path';
import { loggingDevice } from 'tensoryard/devices/logging';
import * as ops from 'tensoryard/ops';
import { describeCheckpoint, loadNpy, loadTensors, restore, saveNpy, saveTensors } from 'tensoryard/plugins/checkpoint';
import { describe, expect, test } from 'vitest';
import arrayDevice from '../parallel/array-device.mjs';
import { LAYOUTS } from '../parallel/support.js';
import {
  contentsOf,
  expectFailure,
  openContext,
  openMesh,
  partsOf,
  replicasOf,
  sampleTensors,
  temporaryFolder,
} from './support.js';

const FILE = 'mem://model.safetensors';

test.each(['local', 'mem'])('every dtype and shape comes back from a %s file', async (kind) => {
  const ctx = await openContext();
  const path = kind === 'mem' ? FILE : join(temporaryFolder(), 'model.safetensors');
  const tensors = sampleTensors(ctx);
  await saveTensors(ctx, path, tensors, { metadata: { step: '12' } });
  expect(contentsOf(await loadTensors(ctx, path))).toEqual(contentsOf(tensors));
  expect(Object.keys(await loadTensors(ctx, path, { names: ['scalar', 'bool'] }))).toEqual(['scalar', 'bool']);
  const { metadata, tensors: listed } = await describeCheckpoint(ctx, path);
  expect([metadata, listed.int64]).toEqual([{ step: '12' }, { dtype: 'int64', storedAs: 'I64', shapes: [[1, 3]] }]);
  await saveTensors(ctx, path, {});
  expect(await loadTensors(ctx, path)).toEqual({});
});

test('every dtype and shape comes back from .npy in each byte order, element order and version', async () => {
  const ctx = await openContext();
  for (const tensor of Object.values(sampleTensors(ctx))) {
    for (let form = 0; form < 12; form++) {
      const options = { byteOrder: form & 1 ? 'big' : 'little', fortranOrder: !!(form & 2), version: (form >> 2) + 1 };
      await saveNpy(ctx, 'mem://a.npy', tensor, options as never);
      expect(contentsOf({ tensor: await loadNpy(ctx, 'mem://a.npy') })).toEqual(contentsOf({ tensor }));
    }
  }
});

test('any name is an ordinary key', async () => {
  const { ctx, mesh } = await openMesh();
  const names = ['__proto__', 'constructor', 'toString', 'toJSON', 'then', '', '0', 'a/b "c": {\\', '重み🙂', 'w@1'];
  const named = <T>(value: (i: number) => T) => Object.fromEntries(names.map((name, i) => [name, value(i)]));
  await saveTensors(
    ctx,
    FILE,
    named((i) => mesh.pack([i, -1])),
    { metadata: named(String) },
  );
  const loaded = await loadTensors(ctx, FILE, { device: mesh });
  const variables = named(() => ctx.variable(0));
  await restore(ctx, FILE, variables);
  expect([Object.keys(loaded).sort(), Object.getPrototypeOf(loaded)]).toEqual([names.toSorted(), Object.prototype]);
  for (const [i, name] of names.entries()) {
    expect([await partsOf(mesh, loaded[name]), await variables[name].read().array()]).toEqual([[i, -1], i]);
  }
  expect(Object.entries((await describeCheckpoint(ctx, FILE)).metadata)).toEqual(Object.entries(named(String)));
  await expectFailure(() => restore(ctx, FILE, { valueOf: variables.then } as never), 'NOT_FOUND', 'valueOf');
});

test('a save holds the values as of the call', async () => {
  const { ctx, mesh } = await openMesh();
  const [plain, parallel] = [ctx.variable(1), ctx.variable(mesh.pack([2, 3]))];
  const before = ctx.memory().tensors;
  const saves: Promise<void>[] = [];
  ctx.tidy(() => {
    const values = { plain, parallel, tensor: ctx.tensor(4) };
    saves.push(saveTensors(ctx, FILE, values), saveNpy(ctx, 'mem://a.npy', plain));
    values.tensor = ctx.tensor(-1);
  });
  plain.assign(-1);
  parallel.assign(-1);
  await Promise.all(saves);
  expect(ctx.memory().tensors).toBe(before);
  const loaded = Object.entries(await loadTensors(ctx, FILE)).map(([name, tensor]) => [name, tensor.dataSync()[0]]);
  expect(Object.fromEntries(loaded)).toEqual({ plain: 1, parallel: 2, 'parallel@1': 3, tensor: 4 });
  expect(await (await loadNpy(ctx, 'mem://a.npy')).array()).toBe(1);
});

test('tensors load onto the given or the scoped device, and belong to the tidy around the call', async () => {
  const ctx = await openContext({ cpus: 2 });
  const slow = await ctx.register(arrayDevice({ async: true }));
  const logged = await ctx.register(loggingDevice({ over: slow, sink() {}, strictScope: true }));
  const variable = ctx.variable([1, 2], { device: logged });
  await saveTensors(ctx, FILE, { variable });
  const before = ctx.memory().tensors;
  await ctx.tidy(async () => {
    expect((await loadTensors(ctx, FILE, { device: slow })).variable.device).toBe(slow.name);
    expect((await ctx.device('CPU:1', () => loadTensors(ctx, FILE))).variable.device).toMatch(/CPU:1$/);
  });
  expect(ctx.memory().tensors).toBe(before);
  ctx.device(logged, () => variable.assign([0, 0]));
  await restore(ctx, FILE, { variable });
  expect(await ctx.device(logged, () => variable.read()).array()).toEqual([1, 2]);
});

describe.each(LAYOUTS)('$name', ({ layout, logged }) => {
  test('X30: parallel variables save and restore, inside the scope and outside it', async () => {
    const { ctx, mesh, scope } = await openMesh(layout, { logged, strictScope: true });
    const rows = Array.from({ length: 11 }, (_, i) => [i, -i]);
    const make = (rows: number[][]) =>
      ctx.device(scope, () => ({ sharded: ctx.variable(mesh.shard(rows)), equal: ctx.variable(rows[1]) }));
    const saved = make(rows);
    for (const around of [ctx.device.bind(ctx, scope), ctx.device.bind(ctx, null)]) {
      const variables = make(rows.map(() => [9, 9]));
      const before = ctx.memory().tensors;
      await around(() => saveTensors(ctx, FILE, saved));
      await around(() => restore(ctx, FILE, variables));
      expect(ctx.memory().tensors).toBe(before);
      expect(await mesh.gather(variables.sharded).array()).toEqual(rows);
      expect(await replicasOf(mesh, variables.equal)).toEqual(mesh.replicas.map(() => rows[1]));
    }
    const { sharded } = await loadTensors(ctx, FILE, { device: scope });
    expect([sharded.device, await mesh.gather(sharded).array()]).toEqual([scope, rows]);
  });
});

test('X31: each component is restored, also in a later context; a plain variable gets component 0', async () => {
  const path = join(temporaryFolder(), 'model.safetensors');
  const first = await openMesh(4);
  await saveTensors(first.ctx, path, { v: first.ctx.variable(first.mesh.pack([-0, 0, 0, 0])) });
  await first.ctx.close();
  for (const layout of [4, [2, 2], [[[3, 1]]]]) {
    const { ctx, mesh } = await openMesh(layout);
    const [v, plain] = [ctx.variable(mesh.replicate(9)), ctx.variable(9)];
    await restore(ctx, path, { v });
    await restore(ctx, path, { v: plain });
    expect([await replicasOf(mesh, v), await plain.read().array()]).toEqual([[-0, 0, 0, 0], -0]);
  }
  const { ctx, mesh } = await openMesh(3);
  const mismatch = /4 replicas that differed, but PARALLEL:0 has 3/;
  await expectFailure(() => restore(ctx, path, { v: ctx.variable(mesh.replicate(9)) }), 'INVALID_ARGUMENT', mismatch);
  await expectFailure(() => loadTensors(ctx, path, { device: mesh }), 'INVALID_ARGUMENT', mismatch);
});

test('equal replicas are stored once, and restore onto any number of components', async () => {
  const path = join(temporaryFolder(), 'model.safetensors');
  const first = await openMesh(2);
  await saveTensors(first.ctx, path, {
    v: first.mesh.pack([
      [1, NaN],
      [1, NaN],
    ]),
  });
  expect(Object.keys(await loadTensors(first.ctx, path))).toEqual(['v']);
  for (const layout of [1, 3, 8, [2, 2]]) {
    const { ctx, mesh } = await openMesh(layout);
    const v = ctx.variable(mesh.replicate([0, 0]));
    await restore(ctx, path, { v });
    expect(await replicasOf(mesh, v)).toEqual(mesh.replicas.map(() => [1, NaN]));
  }
});

test('a failed value is not saved, and restoring heals its variable', async () => {
  const { ctx, mesh } = await openMesh();
  const v = ctx.variable(mesh.replicate(5));
  await saveTensors(ctx, FILE, { v });
  v.assign(ops.gather(mesh.replicate([1]), mesh.replicaIds()));
  await expectFailure(() => saveTensors(ctx, FILE, { v }), 'INVALID_ARGUMENT', /GatherV2.*CPU:1/);
  await restore(ctx, FILE, { v });
  expect(await partsOf(mesh, v)).toEqual([5, 5]);
});

test('uneven shards restore only from parts of their own lengths, also after a failure', async () => {
  const { ctx, mesh } = await openMesh();
  const v = ctx.variable(mesh.shard([1, 2, 3]));
  await saveTensors(ctx, FILE, { v, whole: mesh.gather(v), swapped: mesh.pack([[1], [2, 3]]) });
  const before = ctx.memory().tensors;
  await expectFailure(() => restore(ctx, FILE, { whole: v }), 'INVALID_ARGUMENT', /\[3\].*\[2\] on replica 0/);
  await expectFailure(() => restore(ctx, FILE, { swapped: v }), 'INVALID_ARGUMENT', /\[1\].*\[2\] on replica 0/);
  expect(ctx.memory().tensors).toBe(before);
  v.assignAdd(ops.gather(v, mesh.shard(Int32Array.of(0, 1, 9))));
  await restore(ctx, FILE, { v });
  expect(await partsOf(mesh, v)).toEqual([[1, 2], [3]]);
});

test('a restore that cannot be completed changes nothing', async () => {
  const ctx = await openContext();
  await saveTensors(ctx, FILE, { a: ctx.tensor(1), b: ctx.tensor([2, 3]) });
  const [a, short, whole, gone] = [0, [0], Int32Array.of(0, 0), [0, 0]].map((value) => ctx.variable(value));
  const tensor = ctx.tensor([0, 0]);
  const restoring = restore(ctx, FILE, { a, b: gone });
  gone.dispose();
  await expectFailure(() => restoring, 'FAILED_PRECONDITION', "'b' was disposed");
  const before = ctx.memory();
  await expectFailure(() => restore(ctx, FILE, { a, c: short }), 'NOT_FOUND', /no tensor 'c'.*'a', 'b'/);
  await expectFailure(() => restore(ctx, FILE, { a, b: short }), 'INVALID_ARGUMENT', /float32\[2\].*float32\[1\]/);
  await expectFailure(() => restore(ctx, FILE, { a, b: whole }), 'INVALID_ARGUMENT', /float32\[2\].*int32\[2\]/);
  await expectFailure(() => restore(ctx, FILE, { a, b: tensor as never }), 'INVALID_ARGUMENT', 'loadTensors');
  expect([ctx.memory(), await a.read().array()]).toEqual([before, 0]);
});

test('bad arguments are refused, and write nothing', async () => {
  const { ctx, mesh } = await openMesh();
  const [x, parallel, text, gone] = [ctx.tensor(1), mesh.pack([1, 2]), ctx.tensor('a'), ctx.tensor(1)];
  const foreign = (await openContext()).tensor(1);
  gone.dispose();
  const before = ctx.memory();
  const save = (values: any, options?: any) => () => saveTensors(ctx, FILE, values, options);
  const mistakes: [() => unknown, string][] = [
    [() => saveTensors(FILE as never, { x } as never, {}), 'the context first'],
    [() => saveTensors(ctx, '', { x }), 'a path or a URL'],
    [save(x), 'an object of names'],
    [save(new Map([['x', x]])), 'an object of names'],
    [save({ x, y: [1] }), "'y/0' is 1"],
    [save({ x, text }), 'dtype string'],
    [save({ x, foreign }), 'another context'],
    [save({ __metadata__: x }), 'reserved for the format'],
    [save({ w: parallel, 'w@1': x }), 'reserved for a part'],
    [save({ '\ud800': x }), 'valid Unicode'],
    [save({ x }, { metadata: { step: 1 } }), 'values are strings'],
    [save({ x }, { metadata: { 'tensoryard.parts': '{}' } }), 'reserved'],
    [save({ x }, { metadata: new Map([['step', '1']]) }), 'values are strings'],
    [save({ x }, { meta: {} }), 'unknown option'],
    [() => saveNpy(ctx, FILE, parallel), 'Gather it'],
    [() => saveNpy(ctx, FILE, x, { version: 4 as never }), 'one of 1, 2, 3'],
    [() => loadTensors(ctx, FILE, { names: 'x' as never }), 'array of strings'],
  ];
  for (const [mistake, message] of mistakes) await expectFailure(mistake, 'INVALID_ARGUMENT', message);
  await expectFailure(save({ x, gone }), 'FAILED_PRECONDITION', 'disposed');
  await expectFailure(() => loadTensors(ctx, FILE), 'NOT_FOUND', FILE);
  expect(ctx.memory()).toEqual(before);
});
