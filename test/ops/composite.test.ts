// Composite ops: who gets them whole, what is derived from a decomposition, and plugins' ops of the same names.
import {
  API_VERSION,
  attr,
  createContext,
  defineDevice,
  defineOp,
  definePlugin,
  runReference,
  STANDARD_OPS,
  wrapDevice,
  type Context,
  type DeviceHost,
  type DeviceOp,
  type Explanation,
  type OpRecord,
  type Tensor,
  type TensorData,
  type Wrapper,
} from 'tensoryard';
import { workerDevice } from 'tensoryard/devices/worker';
import * as ops from 'tensoryard/ops';
import { exportGraph, loadGraph } from 'tensoryard/plugins/graphdef';
import { checkGradients, fakeDevice } from 'tensoryard/testing';
import { describe, expect, onTestFinished, test } from 'vitest';
import { encode, node, placeholder } from '../graphdef/graphs.js';
import { dtypesOf } from './support.js';

async function open(...records: OpRecord[]): Promise<Context> {
  const ctx = await createContext({ threads: 1, blas: false });
  onTestFinished(() => ctx.close());
  for (const record of records) await ctx.use(pluginOf(record));
  return ctx;
}

const pluginOf = (record: OpRecord, name = record.name) =>
  definePlugin({ name, apiVersion: API_VERSION, setup: (host) => host.registerOp(record) });
const failure = (code: string, words: string) =>
  expect.objectContaining({ code, message: expect.stringContaining(words) });
const matrix = (ctx: Context, device?: string) => ctx.tensor([1, 2, 3, 4], { shape: [2, 2], device });
const squared = (x: Tensor) => ops.einsum('ij,jk->ik', x, x);
const UNARY = {
  inputs: [{ name: 'x', type: 'T' }],
  attrs: { T: attr.type(['float32', 'float64']) },
  infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
} satisfies Partial<OpRecord>;

describe('a device', () => {
  async function seenBy(kernels: string[], f: (x: Tensor) => Tensor) {
    const [ctx, seen] = [await open(), [] as string[]];
    const run = (op: DeviceOp<TensorData>, host: DeviceHost) => {
      seen.push(op.name);
      return runReference(
        host.record(op.name)!,
        op,
        op.inputs.map(({ payload }) => payload),
      );
    };
    await ctx.register(
      defineDevice<TensorData>({
        name: 'OWN:0',
        copyIn: ({ data }) => data,
        copyOut: (data) => data,
        kernels: Object.fromEntries(kernels.map((name) => [name, { run }])),
        execute: run,
      }),
    );
    for (const each of [f, ctx.fn(f)]) expect([...each(matrix(ctx, 'OWN:0')).dataSync()]).toEqual([7, 10, 15, 22]);
    return seen;
  }

  test('with a catch-all execute gets the pieces', async () => {
    expect(await seenBy([], squared)).toEqual(['MatMul', 'MatMul']);
  });

  test('with a kernel of that name gets the op whole', async () => {
    expect(await seenBy(['Einsum'], squared)).toEqual(['Einsum', 'Einsum']);
  });

  test('on a worker gets it whole, and has its reference kernel there', async () => {
    const ctx = await open();
    const options = { name: 'FAKE:0', supports: ['Einsum'] };
    await ctx.register(workerDevice({ module: 'tensoryard/testing', export: 'fakeDevice', options }));
    const x = matrix(ctx, 'FAKE:0');
    expect(ctx.explain('Einsum', [x, x], { equation: 'ij,jk->ik' })).toMatchObject({ by: 'kernel', device: x.device });
    expect([...(await squared(x).data())]).toEqual([7, 10, 15, 22]);
  });

  test('that lacks a piece leaves the op to the host', async () => {
    const ctx = await open();
    await ctx.register(fakeDevice({ name: 'FAKE:0', supports: ['AddV2'] }));
    expect([...(await squared(matrix(ctx, 'FAKE:0')).data())]).toEqual([7, 10, 15, 22]);
  });

  test('fuses the pieces in a traced function', async () => {
    const ctx = await open();
    expect(ctx.fn((x: Tensor) => ops.asinh(x)).graph(matrix(ctx)).nodes).toHaveLength(1);
  });
});

describe('a wrapper', () => {
  async function watching(options: { takesComposites?: boolean } = {}) {
    const [ctx, seen] = [await open(), [] as string[]];
    const execute: Wrapper['execute'] = (op, next) => (seen.push(op.name), next(op));
    const device = await ctx.register(wrapDevice({ name: 'WRAP:0', execute, ...options }));
    return { ctx, device, products: () => seen.splice(0).filter((name) => /MatMul|Einsum/.test(name)) };
  }

  test.each([
    [{}, 'MatMul', 'decomposition'],
    [{ takesComposites: true }, 'Einsum', 'custom'],
  ])('with %o sees %s', async (options, name, by) => {
    const { ctx, device, products } = await watching(options);
    const x = matrix(ctx, device.name);
    const before = ctx.memory().tensors;
    using traced = ctx.fn(squared);
    for (const each of [squared, traced]) {
      using y = each(x);
      expect([[...y.dataSync()], y.device, products()]).toEqual([[7, 10, 15, 22], device.name, [name]]);
    }
    traced.dispose();
    expect(ctx.memory().tensors).toBe(before);
    const explained = ctx.explain('Einsum', [x, x], { equation: 'ij,jk->ik' });
    expect([explained.by, explained.children.some(({ op }) => op === name), products()]).toEqual([by, true, []]);
  });

  test('gets the pieces from a wrapper above it that took the op whole', async () => {
    const { ctx, device, products } = await watching();
    const outer = await ctx.register(wrapDevice({ name: 'OUTER:0', over: device }));
    expect([[...squared(matrix(ctx, outer.name)).dataSync()], products()]).toEqual([[7, 10, 15, 22], ['MatMul']]);
  });

  test('holds the result of an op that comes to no pieces', async () => {
    const { ctx, device } = await watching();
    const x = matrix(ctx);
    expect(ctx.device(device, () => ops.einsum('ij->ij', x)).device).toBe(device.name);
  });

  const piecesOf = ({ op, by, children }: Explanation): string[] =>
    by === 'decomposition' ? children.flatMap(piecesOf) : [op];

  test.each(STANDARD_OPS.filter(({ composite }) => composite))(
    'never sees $name, nor does explain say so',
    async (op) => {
      const [ctx, seen] = [await open(), new Set<string>()];
      const device = await ctx.register(
        wrapDevice({ name: 'WRAP:0', execute: (op, next) => (seen.add(op.name), next(op)) }),
      );
      for (const { inputs, attrs } of op.samples!(dtypesOf(op)[0])) {
        const run = (device: string) => {
          const operands = inputs.map(({ data, ...spec }) => ctx.tensor(data, { ...spec, device }));
          const tape = ctx.tape();
          tape.watch(operands);
          const [y] = ctx.copyPolicy('explicit', () => tape.record(() => ctx.execute(op.name, operands, attrs)));
          const values = [y, ...tape.gradient(y, operands)].map((each) => [
            ...((each?.dataSync() ?? []) as Float32Array),
          ]);
          return { values, pieces: piecesOf(ctx.explain(op.name, operands, attrs)) };
        };
        const [wrapped, plain] = [run(device.name), run('CPU:0')];
        expect(wrapped.values).toEqual(plain.values.map((list) => list.map((value) => expect.closeTo(value, 4))));
        expect(wrapped.pieces.filter((name) => !seen.has(name))).toEqual([]);
      }
      expect(STANDARD_OPS.filter(({ name, composite }) => composite && seen.has(name))).toEqual([]);
    },
  );
});

describe("a plugin's op with only a decomposition", () => {
  const cube = defineOp({
    ...UNARY,
    name: 'Cube',
    decompose({ inputs: [x] }) {
      using square = ops.einsum('...,...->...', x, x);
      return [ops.mul(square, ops.mul(x, x.context.tensor(1, { dtype: x.dtype as 'float32' })))];
    },
  });
  const call = (name: string) => {
    const spec = { dtype: 'float32', shape: [2] } as const;
    return { name, attrs: { T: 'float32' }, inputs: [spec], outputs: [spec] };
  };

  test('runs by runReference, without a context', () => {
    expect(runReference(cube, call('Cube'), [Float32Array.of(2, -3)])).toEqual([Float32Array.of(8, -27)]);
  });

  test.each<[string, OpRecord['decompose'], string, string]>([
    ['declines', () => undefined, 'NOT_FOUND', 'no decomposition for this call'],
    ['has the wrong shape', ({ inputs: [x] }) => [ops.sum(x)], 'INTERNAL', 'not float32[2]'],
    ["needs another plugin's op", ({ inputs }) => inputs[0].context.execute('Cube', inputs), 'NOT_FOUND', 'composite'],
  ])('is refused there if that %s', (_, decompose, code, words) => {
    expect(() => runReference({ ...cube, decompose }, call('Cube'), [new Float32Array(2)])).toThrow(
      failure(code, words),
    );
  });

  test("as a composite has a gradient, and a reference kernel that may use other plugins' ops", async () => {
    const ninth = defineOp({
      ...UNARY,
      name: 'Ninth',
      composite: true,
      decompose: ({ inputs }) => inputs[0].context.execute('Cube', inputs[0].context.execute('Cube', inputs)),
    });
    const ctx = await open({ ...cube, composite: true }, ninth);
    const x = ctx.tensor([1.1, -0.9], { dtype: 'float64' });
    expect(await checkGradients((x) => ctx.execute('Ninth', [x]), [x], { order: 2 })).toEqual({
      passed: 4,
      failures: [],
    });
    expect(runReference(ctx.findOp('Ninth')!, call('Ninth'), [Float32Array.of(2, -1)])).toEqual([
      Float32Array.of(512, -1),
    ]);
  });

  test('is refused if it leads back to itself, or is composite without one', async () => {
    const decompose: OpRecord['decompose'] = ({ inputs }) => inputs[0].context.execute('Cube', inputs);
    const ctx = await open({ ...cube, composite: true, decompose });
    expect(() => runReference(ctx.findOp('Cube')!, call('Cube'), [new Float32Array(2)])).toThrow(
      failure('NOT_FOUND', 'Cube'),
    );
    await expect(ctx.use(pluginOf({ ...UNARY, name: 'Bare', composite: true }))).rejects.toEqual(
      failure('INVALID_ARGUMENT', 'decompose'),
    );
  });
});

describe("a plugin's own op under a composite op's name", () => {
  const own = (name: string) =>
    defineOp({
      ...UNARY,
      name,
      reference: ({ inputs: [x] }) => [(x.data as Float32Array).map((value) => value + 100)],
    });

  test.each(STANDARD_OPS.filter(({ composite }) => composite).map(({ name }) => name))(
    '%s is what execute runs',
    async (name) => {
      const ctx = await open(own(name));
      const f = (x: Tensor) => ctx.execute(name, [x])[0];
      for (const each of [f, ctx.fn(f)]) expect(await each(ctx.tensor([1])).array()).toEqual([101]);
    },
  );

  test('leaves the typed functions and the gradients as they are, under a wrapper too', async () => {
    const ctx = await open();
    const wrapper = await ctx.register(wrapDevice({ name: 'WRAP:0' }));
    const traced = ctx.fn((x: Tensor) => ops.cosh(x));
    const x = ctx.tensor(0, { device: wrapper });
    traced(x);
    await ctx.use(pluginOf(own('Cosh')));
    const tape = ctx.tape();
    tape.watch(x);
    const slope = tape.gradient(
      tape.record(() => ops.sinh(x)),
      x,
    )!;
    const results = [ops.cosh(x), traced(x), slope, ...ctx.execute('Cosh', [x])];
    expect(results.map((y) => y.dataSync()[0])).toEqual([1, 1, 1, 100]);
  });

  test('serves the nodes of a loaded graph, and is not exported as the standard op', async () => {
    const ctx = await open(own('Conv3D'));
    using graph = await loadGraph(ctx, encode([placeholder('x'), node('y', 'Conv3D', ['x'])]));
    expect(await graph.run({ x: [1] })[0].array()).toEqual([101]);
    const exporting = exportGraph(ctx, (x) => ctx.execute('Conv3D', [x]), { inputs: { x: matrix(ctx) } });
    await expect(exporting).rejects.toEqual(failure('UNIMPLEMENTED', "plugin's op"));
  });

  test.each([
    ['fake', { module: 'tensoryard/testing', export: 'fakeDevice', options: { name: 'FAR:0' } }],
    ['CPU', { module: 'tensoryard/devices/cpu', export: 'cpuDevice', options: { name: 'FAR:0', threads: 1 } }],
  ])('is not taken for the standard op by a %s device on a worker', async (_, options) => {
    const ctx = await open(own('Cumprod'));
    await ctx.register(workerDevice(options));
    expect(await ctx.execute('Cumprod', [ctx.tensor([1], { device: 'FAR:0' })])[0].array()).toEqual([101]);
  });

  test('can be defined once, and goes with a plugin that fails', async () => {
    const ctx = await open(own('Sinh'));
    await expect(ctx.use(pluginOf(own('Sinh'), 'second'))).rejects.toEqual(failure('ALREADY_EXISTS', 'Sinh'));
    const setup = async (host: { registerOp(record: OpRecord): unknown }) => {
      await host.registerOp(own('Cosh'));
      throw new Error('no licence');
    };
    await expect(ctx.use(definePlugin({ name: 'failing', apiVersion: API_VERSION, setup }))).rejects.toThrow(
      'no licence',
    );
    expect(await ctx.execute('Cosh', [0])[0].array()).toBe(1);
  });
});

describe('values', () => {
  test('a running product has its true gradient at zeros', async () => {
    const ctx = await open();
    const x = ctx.tensor([2, 0, -3, 0, 0, 5, 4, 2, 0], { shape: [3, 3], dtype: 'float64' });
    for (const options of [{}, { exclusive: true, reverse: true }])
      expect(await checkGradients((x) => ops.cumprod(x, 1, options), [x], { order: 2 })).toEqual({
        passed: 18,
        failures: [],
      });
  });

  test('on a CPU device it overflows only where the product so far does', async () => {
    const ctx = await open();
    const x = ctx.tensor([0, 2 ** -100, 2 ** 100].map((first) => [first, 2 ** 100, 2 ** 100, 2 ** -100]));
    expect(await ops.cumprod(x, 1).array()).toEqual([
      [0, 0, 0, 0],
      [2 ** -100, 1, 2 ** 100, 1],
      [2 ** 100, Infinity, Infinity, Infinity],
    ]);
  });

  test('a tensor that is both operands gets both gradients, and nothing is left behind', async () => {
    const ctx = await open();
    const x = matrix(ctx);
    const gradient = (x: Tensor) => {
      using tape = ctx.tape();
      tape.watch(x);
      using y = tape.record(() => ops.einsum('ij,ij->', x, x));
      return tape.gradient(y, x)!;
    };
    for (const each of [gradient, ctx.fn(gradient)]) {
      each(x).dispose();
      const before = ctx.memory().tensors;
      using result = each(x);
      expect([[...result.dataSync()], ctx.memory().tensors]).toEqual([[2, 4, 6, 8], before + 1]);
    }
  });

  test('one that comes to no pieces stays on the host if the device does not store its dtype', async () => {
    const ctx = await open();
    const device = await ctx.register(fakeDevice({ name: 'FAKE:0', dtypes: ['float32', 'int32'] }));
    const x = ctx.tensor([1, 2], { dtype: 'float64' });
    expect(await ctx.device(device, () => ops.dropout(x, 0, 1)).array()).toEqual([1, 2]);
  });

  test('one on a shape is worked out without a device', async () => {
    const ctx = await open();
    const device = await ctx.register(fakeDevice({ name: 'FAKE:0' }));
    const x = ctx.tensor(new Float32Array(6), { shape: [2, 3], device });
    const last = ctx.device(device, () => ops.gatherNd(ops.cumprod(ops.shape(x)), [1]));
    expect([last.dataSync()[0], device.executed()]).toEqual([6, []]);
  });
});
