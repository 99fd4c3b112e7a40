import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createContext } from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as T from 'tensoryard/ops';
import { describeCheckpoint, loadNpy, loadTensors, restore, saveNpy, saveTensors } from 'tensoryard/plugins/checkpoint';
import { fakeDevice } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { afterEach, beforeEach, expect, onTestFinished, test } from 'vitest';
import { zipBytes } from '../checkpoint/zip.js';
import { openMesh } from './support.js';

const FILE = 'mem://model.safetensors';
const LAYOUTS = [[], ['a'], [null, 'b'], ['a', 'b'], ['b', null, 'a'], [['b', 'a']], [null, null, ['a', 'b']]];

let ctx, mesh;
beforeEach(async () => ({ ctx, mesh } = await openMesh({ a: 2, b: 2 })));
afterEach(() => ctx.close());

const counting = (shape, dtype: any = 'float32') =>
  T.cast(
    T.reshape(ctx.tensor(Int32Array.from({ length: shape.reduce((a, b) => a * b, 1) }, (_, i) => i + 1)), shape),
    dtype,
  );
const blank = (like, layout) => ctx.variable(mesh.distribute(T.zerosLike(like), layout));

test('a checkpoint moves between any two layouts, other meshes and one device', async () => {
  // Three rows on four devices leave one block empty.
  const x = counting([3, 5, 2]);
  const line = await ctx.register(meshDevice({ name: 'MESH:1', axes: { c: 3 }, devices: ['CPU:3', 'CPU:1', 'CPU:0'] }));
  const homes = [
    ...LAYOUTS.map((layout) => (y) => mesh.distribute(y, layout)),
    (y) => line.distribute(y, [null, 'c']),
    (y) => y,
  ];
  for (const from of homes) {
    await saveTensors(ctx, FILE, { x: from(x) });
    expect(await describeCheckpoint(ctx, FILE)).toMatchObject({ tensors: { x: { shapes: [[3, 5, 2]] } } });
    for (const to of homes) {
      using variable = ctx.variable(to(T.zerosLike(x)));
      const [{ layout }, { tensors }] = [variable.read(), ctx.memory()];
      await restore(ctx, FILE, { x: variable });
      expect(ctx.memory().tensors).toBe(tensors);
      expect([await variable.read().data(), variable.read().layout]).toEqual([await x.data(), layout]);
    }
  }
});

test.each(['float16', 'bfloat16', 'int8', 'int64', 'bool'])(
  '%s is kept, with scalars and empty tensors',
  async (dtype) => {
    const values = [counting([5, 3], dtype), counting([], dtype), counting([0, 3], dtype)];
    const lay = (x, layout) => (x.shape.length > 0 ? layout : []);
    await saveTensors(
      ctx,
      FILE,
      values.map((x) => mesh.distribute(x, lay(x, ['a', 'b']))),
    );
    const variables = values.map((x) => blank(x, lay(x, [null, 'a'])));
    await restore(ctx, FILE, variables);
    const loaded = await loadTensors(ctx, FILE, { device: mesh, keepDtypes: true });
    for (const [i, x] of values.entries())
      for (const got of [variables[i].read(), loaded[i]])
        expect([got.dtype, got.device, await got.data()]).toEqual([dtype, mesh.name, await x.data()]);
  },
);

test('partial sums are added up, a slice keeps its own cuts, and a save holds the values of its call', async () => {
  const [x, w] = [counting([5, 4]), counting([4, 3])];
  const sum = T.matMul(mesh.distribute(x, ['a', 'b']), mesh.distribute(w, ['b']));
  expect(sum).toHaveLayout({ axes: ['a'], partial: ['b'] });
  const cut = ctx.variable(T.slice(mesh.distribute(x, ['a']), [2, 0], [3, 4]));
  const saves = [saveTensors(ctx, FILE, { sum, cut }), saveNpy(ctx, 'mem://sum.npy', sum)];
  cut.assign(T.zeros(ctx, [3, 4]));
  sum.dispose();
  await Promise.all(saves);
  await restore(ctx, FILE, { cut });
  expect(await cut.read().array()).toEqual((await x.array()).slice(2));
  for (const got of [(await loadTensors(ctx, FILE)).sum, await loadNpy(ctx, 'mem://sum.npy', { device: mesh })])
    expect(await got.array()).toEqual(await T.matMul(x, w).array());
});

test('wrappers over a mesh, and inside one, change nothing', async () => {
  const x = T.div(counting([5, 3]), 7);
  const inner = await ctx.register(loggingDevice({ name: 'LOG:1', over: 'CPU:1', sink() {} }));
  const watched = await ctx.register(meshDevice({ name: 'MESH:1', axes: { a: 2 }, devices: ['CPU:0', inner] }));
  const cases = [
    [mesh, await ctx.register(autocastDevice({ over: mesh }))],
    [mesh, await ctx.register(loggingDevice({ over: mesh, sink() {} }))],
    [watched, watched],
  ];
  for (const [on, device] of cases) {
    const [from, to] = [on.distribute(x, ['a']), on.distribute(T.zerosLike(x), [null, 'a'])].map((value) =>
      ctx.variable(value, { device }),
    );
    await ctx.device(device, () => saveTensors(ctx, FILE, { x: from }));
    await ctx.device(device, () => restore(ctx, FILE, { x: to }));
    expect(await to.read().data()).toEqual(await x.data());
    expect(to).toHaveLayout([null, 'a']);
  }
});

test('files pass between a parallel device and a mesh', async () => {
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const x = counting([4]);
  await saveTensors(ctx, FILE, { same: group.replicate(x), parts: group.shard(x) });
  const variables = { same: blank(x, ['a']), parts: blank(counting([2]), ['b']) };
  await restore(ctx, FILE, variables);
  expect([await variables.same.read().array(), await variables.parts.read().array()]).toEqual([
    [1, 2, 3, 4],
    [1, 2],
  ]);
  await saveTensors(ctx, FILE, variables);
  const { same } = await loadTensors(ctx, FILE, { device: group });
  expect(group.unpack(same).map((part) => part.dataSync())).toEqual([x.dataSync(), x.dataSync()]);
});

test("NumPy's archives and the shards of an index restore onto a mesh", async () => {
  const x = counting([3, 5]);
  const folder = mkdtempSync(join(tmpdir(), 'tensoryard-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  await saveNpy(ctx, join(folder, 'x.npy'), mesh.distribute(x, ['b', 'a']), { fortranOrder: true });
  writeFileSync(join(folder, 'all.npz'), zipBytes([['x.npy', readFileSync(join(folder, 'x.npy'))]], 8));
  await saveTensors(ctx, join(folder, 'one.safetensors'), { x });
  writeFileSync(join(folder, 'index.json'), JSON.stringify({ weight_map: { x: 'one.safetensors' } }));
  for (const file of ['all.npz', 'index.json']) {
    const variable = blank(x, ['a', 'b']);
    await restore(ctx, join(folder, file), { x: variable });
    expect(await variable.read().data()).toEqual(await x.data());
  }
});

test('a restore that fails in a late block changes no variable, and leaves nothing behind', async () => {
  await saveTensors(ctx, FILE, { good: counting([4]), bad: ctx.tensor([1, 2, 3, 1e6]) });
  const variables = { good: blank(counting([4]), ['a']), bad: blank(counting([4], 'float16'), ['a']) };
  const { tensors } = ctx.memory();
  await expect(restore(ctx, FILE, variables)).rejects.toMatchObject({ code: 'OUT_OF_RANGE' });
  await expect(restore(ctx, FILE, { good: variables.good, absent: variables.bad })).rejects.toMatchObject({
    code: 'NOT_FOUND',
  });
  expect(ctx.memory().tensors).toBe(tensors);
  expect(await variables.good.read().array()).toEqual([0, 0, 0, 0]);
});

test.each([
  [[1501, 1499], ['all'], [null, 'all']],
  [
    [1, 2_250_001],
    [null, 'all'],
    [null, 'all'],
  ],
])('a tensor of shape %j that fits on no device, nor on the host, is saved and restored', async (shape, from, to) => {
  const [size, room] = [shape[0] * shape[1], 7e6];
  await using own = await createContext({ memoryLimit: 2 ** 20, threads: 1 });
  const devices = await Promise.all(
    [0, 1, 2, 3].map((k) => own.register(fakeDevice({ name: `SMALL:${k}`, properties: { memoryBytes: room } }))),
  );
  const small = await own.register(meshDevice({ axes: { all: 4 }, devices }));
  const blockOf = ({ begin, shape: [rows, columns] }: any) => {
    const values = new Float32Array(rows * columns);
    for (let i = 0; i < values.length; i++)
      values[i] = (begin[0] + Math.floor(i / columns)) * shape[1] + begin[1] + (i % columns);
    return values;
  };
  const zeros = (layout) => small.distribute(() => T.zeros(own, shape), layout);
  expect(4 * size).toBeGreaterThan(room);
  await own.tidy(async () => {
    const like = zeros(from);
    const parts = small
      .blocksOf(like)
      .map((block) => own.tensor(blockOf(block), { shape: block.shape, device: block.device }));
    await saveTensors(own, FILE, { x: small.fromBlocks(parts, like) });
  });
  const x = own.tidy(() => own.variable(zeros(to)));
  await restore(own, FILE, { x });
  const parts = own.device(small, () => own.execute('UnpackParts', [x.read()], { num: 4 }));
  for (const [k, block] of small.blocksOf(x).entries())
    expect(
      Buffer.from(((await parts[k].data()) as Float32Array).buffer).equals(Buffer.from(blockOf(block).buffer)),
    ).toBe(true);
});
