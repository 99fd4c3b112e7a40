// The ONNX Runtime device: what the conformance kit does not try.
import { cond, createContext, defineOp, definePlugin, grad, whileLoop } from 'tensoryard';
import type { Context, DeviceRef, Literal, Tensor, ValueType } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { onnxruntimeDevice } from 'tensoryard/plugins/onnx';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { expectReject, expectThrow, full, open } from '../support/core.js';
import { node, project } from '../support/processes.js';
import { expectClose, wavy } from './runtime-support.js';

let ctx: Context;
let ort: DeviceRef;
beforeAll(async () => {
  ctx = await createContext({ threads: 1 });
  ort = await ctx.register(onnxruntimeDevice({ threads: 2 }));
});
afterAll(() => ctx.close());

const sessions = (): number => ctx.memory({ detail: true }).devices[full('ORT:0')].detail!.sessions;
const of = (dtype: ValueType, values: Literal): Tensor => ctx.tensor(values, { dtype });

/** The engine must take all of `f` as one model, and agree with the CPU. */
function expectAsOnCpu(f: (...args: Tensor[]) => Tensor, ...args: Tensor[]): void {
  using traced = ctx.fn(f);
  const moved = args.map((x) => x.to(ort));
  expectClose(ctx.device(ort, () => traced(...moved)).dataSync(), f(...args));
  const { pieces } = ctx.device(ort, () => traced.graph(...moved));
  expect(pieces.map((piece) => ('graph' in piece ? (piece.declined ?? piece.device) : piece.node.name))).toEqual([
    full('ORT:0'),
  ]);
}

describe('where the engine, or its optimiser, differs from us', () => {
  const rows = (dtype: ValueType) =>
    of(dtype, [
      [-Infinity, -Infinity, -Infinity],
      [NaN, 1, 2],
      [1, 2, NaN],
      [Infinity, 1, 2],
      [-Infinity, 0, -90],
    ]);

  test.each(['float32', 'float64'] as const)('NaN and infinities in rows of %s', (dtype) => {
    for (const reduce of [ops.max, ops.min, ops.sum]) expectAsOnCpu((x) => reduce(x, 1), rows(dtype));
    for (const [low, high] of [
      [-1, 1],
      [1, -1],
      [0, NaN],
    ])
      expectAsOnCpu((x) => ops.clipByValue(x, low, high), rows(dtype));
    for (const f of [ops.softmax, ops.logSoftmax, ops.relu6]) expectAsOnCpu((x) => f(x), rows(dtype));
  });

  test('pooling of -Infinity, of the least float, and of padding', () => {
    for (const value of [-Infinity, -3.4028234e38])
      expectAsOnCpu((x) => ops.maxPool(x, 2), ops.fill(ctx, [1, 4, 4, 16], value));
    const padded = (x: Tensor) =>
      ops.pad(
        ops.sub(x, 5),
        [0, 1, 1, 0].map((amount) => [amount, amount]),
      );
    expectAsOnCpu((x) => ops.maxPool(padded(x), 2), wavy(ctx, [1, 4, 4, 16]));
    expectAsOnCpu((x) => ops.avgPool(padded(x), 3, { padding: 'SAME' }), wavy(ctx, [1, 4, 4, 16]));
  });

  test('resizing to a multiple, and to other sizes', () => {
    for (const size of [
      [6, 12],
      [5, 7],
    ])
      for (const options of [{}, { alignCorners: true }, { halfPixelCenters: true }])
        expectAsOnCpu((x) => ops.resizeNearestNeighbor(x, size, options), wavy(ctx, [2, 3, 4, 2]));
  });

  test('integers wrap, and divide towards zero or down', () => {
    const divisions = (x: Tensor, y: Tensor) => ops.stack([ops.div(x, y), ops.floorDiv(x, y), ops.mod(x, y)]);
    expectAsOnCpu(divisions, of('int32', [-(2 ** 31), -7, 7, -7, 6]), of('int32', [-1, 2, -2, -2, -3]));
    expectAsOnCpu(divisions, of('int64', [-(2n ** 63n), 2n ** 60n + 1n]), of('int64', [-1n, -2n]));
    expectAsOnCpu((x) => ops.sum(x), of('int32', [2 ** 31 - 1, 5, 2 ** 31 - 1]));
    expectAsOnCpu((x) => ops.stack([ops.sum(x), ops.max(x)]), of('int64', [2n ** 63n - 1n, 2n ** 63n - 2n, 7n]));
    expectAsOnCpu((x) => ops.div(ops.add(x, 200), 2), of('uint8', [100, 1]));
  });

  test('each cast, and each op on float16, rounds', () => {
    for (const through of ['float16', 'int32', 'bool'] as const)
      expectAsOnCpu((x) => ops.cast(ops.cast(x, through), 'float32'), of('float32', [1.0007, -2.7, 2049]));
    expectAsOnCpu((x) => ops.sub(ops.transpose(ops.add(x, 2048)), 2048), of('float16', [[1, 0.5, 3]]));
  });

  test('small results and float64 factors keep their digits', () => {
    expectAsOnCpu((x) => ops.log(ops.sigmoid(x)), of('float32', [-10, -17, -50]));
    expectAsOnCpu((x) => ops.mul(ops.add(ops.expm1(x), ops.log1p(x)), 1e9), of('float32', [1e-9, 1e-4, -1e-7]));
    expectAsOnCpu((x) => ops.mul(ops.matMul(x, x), 0.1), ops.cast(wavy(ctx, [2, 3, 3]), 'float64'));
  });

  test('bad data fails the call, and the device goes on', () => {
    const x = ctx.tensor([1, 2, 3], { device: ort });
    const read = (f: () => Tensor) => () => ctx.device(ort, f).dataSync();
    using last = ctx.fn((y: Tensor) => ops.gather(ops.neg(y), [-1]));
    expectThrow(
      read(() => last(x)),
      'INVALID_ARGUMENT',
      'an index is not in [0, 3)',
    );
    expectThrow(
      read(() => ops.div(ops.cast(x, 'int32'), 0)),
      'INVALID_ARGUMENT',
      'division by zero',
    );
    expectThrow(
      read(() => ops.unsortedSegmentSum(x, [0, 2, 1], 2)),
      'INVALID_ARGUMENT',
      'segment id',
    );
    expect([...read(() => ops.neg(x))()]).toEqual([-1, -2, -3]);
  });
});

test('a network and its gradient are one model each', () => {
  const [filter, grouped, scale, dense] = [[3, 3, 3, 8], [3, 3, 2, 8], [8], [8, 5]].map((shape) => wavy(ctx, shape));
  const network = (x: Tensor): Tensor => {
    const pooled = ops.maxPool(ops.relu(ops.conv2d(x, filter, { strides: 2, padding: 'SAME' })), 2);
    const features = ops.mean(ops.gelu(ops.conv2d(pooled, grouped, { padding: 'SAME' })), [1, 2]);
    return ops.logSoftmax(ops.matMul(ops.layerNorm(features, scale, scale), dense));
  };
  expectAsOnCpu(network, wavy(ctx, [2, 10, 9, 3]));
  expectAsOnCpu((image) => grad((x: Tensor) => ops.sum(network(x)))(image), wavy(ctx, [2, 10, 9, 3]));
});

test('blocking uses work', () => {
  const x = ctx.tensor([1, 2], { device: ort });
  const doubled = (start: Tensor) =>
    whileLoop(
      (y) => ops.less(ops.sum(y), 20),
      (y) => ops.add(y, y),
      start,
    );
  using traced = ctx.fn(doubled);
  const results = ctx.device(ort, () => [
    cond(
      ops.less(ops.sum(x), 0),
      () => x,
      () => ops.neg(x),
    ),
    doubled(x),
    traced(x),
  ]);
  expect(results.map((y) => [y.device, ...y.dataSync()])).toEqual([
    [full('ORT:0'), -1, -2],
    [full('ORT:0'), 8, 16],
    [full('ORT:0'), 8, 16],
  ]);
});

test('a session ends with its function, and a variable is not frozen into it', async () => {
  const [x, weights] = [ctx.tensor([1, 2], { device: ort }), ctx.variable([3, 4], { device: ort })];
  const before = sessions();
  const f = ctx.fn((y: Tensor) => ops.neg(ops.mul(y, weights)));
  expect(await f(x).array()).toEqual([-3, -8]);
  weights.assign([5, 6]);
  expect(await f(x).array()).toEqual([-5, -12]);
  expect(sessions()).toBe(before + 1);
  f.dispose();
  expect(sessions()).toBe(before);
});

test('large eager ops hold a bounded number of threads', async () => {
  const own = await open();
  const device = await own.register(onnxruntimeDevice({ threads: 64 }));
  for (const length of [...Array(10).keys(), 0]) {
    const x = own.tensor(new Float32Array(40_000 + length).fill(length + 1), { device });
    expect(ops.neg(x).dataSync().at(-1)).toBe(-length - 1);
  }
  expect(own.memory({ detail: true }).devices[full('ORT:0')].detail).toEqual({ sessions: 8 });
});

test("a plugin's op does not get the rule of the composite op whose name it has taken", async () => {
  const Gelu = defineOp({
    name: 'Gelu',
    inputs: [{ name: 'x', type: 'float32' }],
    attrs: {},
    infer: ({ inputs }) => inputs,
    reference: ({ inputs }) => [new Float32Array(inputs[0].data.length).fill(7)],
  });
  const own = await open({
    plugins: [definePlugin({ name: 'own', apiVersion: 1, setup: (host) => host.registerOp(Gelu) })],
  });
  const x = own.tensor([0, 100], { device: await own.register(onnxruntimeDevice()) });
  using traced = own.fn((y: Tensor) => ops.add(own.execute('Gelu', [y])[0], ops.gelu(y)));
  expect(await own.execute('Gelu', [x])[0].array()).toEqual([7, 7]);
  expect(await traced(x).array()).toEqual([7, 107]);
});

describe('opening', () => {
  test('the device says what it is', () => {
    expect(ctx.listDevices().at(-1)!.properties).toEqual({
      model: 'ONNX Runtime',
      driver: expect.stringMatching(/^1\.\d+/),
      executionProviders: 'cpu',
      threads: 2,
    });
  });

  test('options are checked', async () => {
    for (const options of [
      { executionProviders: [] },
      { executionProviders: [null] },
      { threads: 0 },
      { env: { A: 1 } },
      { provider: 1 },
    ])
      expectThrow(() => onnxruntimeDevice(options as never), 'INVALID_ARGUMENT', Object.keys(options)[0]);
    await expectReject(
      onnxruntimeDevice({ executionProviders: ['abacus', 'cpu'] }),
      'NOT_FOUND',
      'abacus',
      'knows cpu',
    );
  });

  test.runIf(process.platform === 'linux' && process.arch === 'x64')(
    'a provider that cannot start is named',
    async () => {
      const executionProviders = [{ name: 'cuda', deviceId: 999 }, 'cpu'];
      await expectReject(onnxruntimeDevice({ executionProviders }), 'UNAVAILABLE', 'cannot start with cuda, cpu');
    },
  );

  test('without onnxruntime-node, the error says what to install', async () => {
    const folder = project({
      'hide.cjs': `const Module = require('node:module'), resolve = Module._resolveFilename;
        Module._resolveFilename = (name, ...rest) => resolve(name.replace(/^onnxruntime-node$/, '$&/absent'), ...rest);`,
    });
    const opening = onnxruntimeDevice({ execArgv: ['--require', `${folder}/hide.cjs`] });
    await expectReject(opening, 'FAILED_PRECONDITION', 'npm install onnxruntime-node', '--ignore-scripts');
  });
});

test('a program never loads the engine itself, and may stop a worker or exit while the engine is busy', async () => {
  const folder = project({
    'busy.mjs': `
      import { once } from 'node:events';
      import { isMainThread, parentPort, Worker } from 'node:worker_threads';
      import { createContext } from 'tensoryard';
      import { matMul, ones } from 'tensoryard/ops';
      import { onnxruntimeDevice } from 'tensoryard/plugins/onnx';

      if (isMainThread) {
        const worker = new Worker(new URL(import.meta.url));
        await once(worker, 'message');
        await worker.terminate();
      }
      const ctx = await createContext({ threads: 1 });
      const x = ones(ctx, [512, 512]).to(await ctx.register(onnxruntimeDevice({ threads: 1 })));
      const [first] = matMul(x, x).dataSync();
      for (let i = 0; i < 500; i++) matMul(x, x).dispose();
      if (isMainThread) {
        console.log(first, process.report.getReport().sharedObjects.some((path) => /libonnxruntime/.test(path)));
        process.exit(0);
      }
      parentPort.postMessage('busy');`,
  });
  expect(await node(folder, 'busy.mjs')).toEqual({ status: 0, stdout: '512 false\n', stderr: '' });
});
