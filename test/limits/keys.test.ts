// A name such as `__proto__` is an ordinary key wherever a user's name is one.
import { adam, grad, type Context, type Plugin, type Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import * as ops from 'tensoryard/ops';
import { describeCheckpoint, loadTensors, restore, saveTensors } from 'tensoryard/plugins/checkpoint';
import { profiler } from 'tensoryard/plugins/profiler';
import { checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectReject, expectThrow, open } from '../support/core.js';
// @ts-expect-error It is JavaScript, so that threads can load it.
import * as fixture from './fixtures/inherited.mjs';

const module = new URL('./fixtures/inherited.mjs', import.meta.url);
const NAMES: string[] = fixture.INHERITED;
const byName: <T>(valueOf: (name: string, i: number) => T) => Record<string, T> = fixture.byName;
const valuesOf = (tensors: object) => Object.entries(tensors).map(([name, x]) => [name, (x as Tensor).dataSync()[0]]);
const counting = (from: number, step = 1) => NAMES.map((name, i) => [name, from + step * i]);

const plugin: Plugin = {
  name: '__proto__',
  apiVersion: 1,
  setup: (host) => Promise.all(NAMES.map((name) => host.registerOp({ module, export: 'record', options: { name } }))),
};

test('ops, attributes, kernels, device types and methods, on this thread and on others', async () => {
  const profile = profiler();
  const ctx = await open({ plugins: [plugin, profile] });
  const here: any = await ctx.register(fixture.default());
  const there: any = await ctx.register(workerDevice({ module, name: 'toString:0' }));
  await ctx.register(fixture.default({ name: 'valueOf:0', ops: [] }));
  for (const device of ['CPU:0', 'constructor:0', 'toString:0', 'valueOf:0']) {
    const x = ctx.tensor([0.5], { dtype: 'float64', device });
    for (const [i, op] of NAMES.entries()) {
      const traced = ctx.fn((x: Tensor, attrs: Record<string, number>) => ctx.execute(op, [x], attrs)[0]);
      const given = [ctx.execute(op, [x], {})[0], traced(x, { [op]: 0 }), traced(x, { [op]: 9 })];
      const expected = [i + 1, 0, 9].map((digit) => Number([...'123456'].with(i, `${digit}`).join('')) + 0.5);
      expect(given.map((y) => y.dataSync()[0])).toEqual(expected);
      expect(ctx.explain(op, [x]).reason === 'fallback').toBe(device === 'valueOf:0');
    }
    expect(await ctx.execute('toJSON', [x], { text: '\ud800' })[0].array()).toEqual([0xd800 * 1e6 + 123456.5]);
  }
  for (const handle of [here, there]) {
    for (const name of NAMES) {
      const [method, given] = await handle[name](byName((_, i) => i));
      expect([method, Object.entries(given)]).toEqual([name, counting(0)]);
    }
  }
  await ctx.sync();
  const rows = profile.rows().filter(({ device, op }) => device === there.name && NAMES.includes(op));
  expect(rows.map(({ op }) => op).sort()).toEqual(NAMES.toSorted());
  expect(profile.table()).toMatch(/^__proto__ +constructor:0 +3 /m);
});

test('where nobody has given such a name, it is as unknown as any other', async () => {
  const ctx = await open();
  const x = ctx.tensor(1);
  await saveTensors(ctx, 'mem://x', { x });
  for (const name of NAMES) {
    expectThrow(() => ctx.execute(name, [x]), 'NOT_FOUND');
    expectThrow(() => ctx.execute('Neg', [x], { [name]: 1 }), 'INVALID_ARGUMENT', 'no attribute');
    expectThrow(() => ctx.tensor(1, { [name]: 1 }), 'INVALID_ARGUMENT', 'unknown option');
    expectThrow(() => ctx.tensor(1, { dtype: name as never }), 'INVALID_ARGUMENT');
    expectThrow(() => ctx.tensor(1, { device: `${name}:0` }), 'INVALID_ARGUMENT');
    expect(ctx.fileSystem(name)).toBeUndefined();
    await expectReject(loadTensors(ctx, 'mem://x', { names: [name] }), 'NOT_FOUND');
  }
  await expectReject(loadTensors(ctx, 'constructor://x'), 'UNIMPLEMENTED');
});

test('a method named then is refused, since awaiting the handle would call it', async () => {
  const ctx = await open();
  const device = { ...fixture.default(), methods: () => ({ then() {} }) };
  await expectReject(ctx.register(device), 'INVALID_ARGUMENT', 'named then');
});

test('structures of traced functions, gradients and parallel devices', async () => {
  const ctx = await open();
  const tree = byName((_, i) => ctx.tensor(i));
  const doubled = ctx.fn((given: typeof tree) => byName((name) => ops.mul(given[name], 2)));
  expect(valuesOf(doubled(tree))).toEqual(counting(0, 2));
  const squares = (given: typeof tree) => ops.addN(Object.values(given).map((x) => ops.square(x)));
  expect(valuesOf(grad(squares)(tree))).toEqual(counting(0, 2));
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  expect(mesh.unpack(mesh.pack([tree, doubled(tree)])).map(valuesOf)).toEqual([counting(0), counting(0, 2)]);
  expect(valuesOf(ctx.tidy(() => byName((_, i) => ctx.tensor(i))))).toEqual(counting(0));
});

test('variables, optimizer state, checkpoint keys, metadata and schemes', async () => {
  const ctx = await open();
  const variables = byName((_, i) => ctx.variable(i));
  const optimizer = adam(variables, { learningRate: 1, epsilon: 1e-30 });
  expectThrow(() => optimizer.apply({}), 'INVALID_ARGUMENT', 'the gradient of __proto__ is undefined');
  optimizer.apply(byName(() => ctx.tensor(-1)));
  const rounded = () =>
    Object.entries(variables).map(([name, v]) => [name, Math.round(v.read().dataSync()[0] as number)]);
  expect(rounded()).toEqual(counting(1));

  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const path = 'mem://__proto__/constructor';
  const parts = byName((_, i) => mesh.pack([10 + i, 20 + i]));
  await saveTensors(ctx, path, { ...parts, ...optimizer.state }, { metadata: byName((name) => name) });
  const { metadata, tensors } = await describeCheckpoint(ctx, path);
  expect(Object.entries(metadata)).toEqual(NAMES.map((name) => [name, name]));
  expect(Object.keys(tensors).sort()).toEqual([...NAMES, ...Object.keys(optimizer.state)].sort());
  const loaded = await loadTensors(ctx, path, { device: mesh, names: NAMES });
  expect(mesh.unpack(loaded).map(valuesOf)).toEqual([counting(10), counting(20)]);
  await restore(ctx, path, { ...variables, ...optimizer.state });
  expect(rounded()).toEqual(counting(10));

  const files = { open: () => Promise.reject(), create: () => Promise.reject() };
  await ctx.use({ name: 'toString', apiVersion: 1, setup: (host) => host.registerFileSystem('constructor', files) });
  expect(ctx.fileSystem('constructor')).toBe(files);
});

test("the conformance kit's coverage, and the code that it gives to paste", async () => {
  const faulty = () => fixture.default({ error: 1000 });
  const report = await checkDevice(faulty, { context: { plugins: [plugin] }, only: NAMES.map((name) => `op/${name}`) });
  expect(Object.keys(report.coverage.native).sort()).toEqual(NAMES.toSorted());
  const { code } = report.failures.find(({ id }) => id.startsWith('op/__proto__/'))!;
  const ctx = await open({ plugins: [plugin] });
  await ctx.register(faulty());
  const printed: unknown[] = [];
  const paste = new Function('ctx', 'console', `return (async () => {${code}\n})()`) as (
    ctx: Context,
    console: object,
  ) => Promise<void>;
  await paste(ctx, { log: (values: unknown) => printed.push(values) });
  expect(printed).toEqual([Float64Array.of(777777.5 + 1000)]);
});
