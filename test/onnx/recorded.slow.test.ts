// Models that PyTorch exported give ONNX Runtime's answers, on every kind of device.
import { createContext, sgd, type Context, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice, shardedInference } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { mean, relu, square, sum } from 'tensoryard/ops';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { fakeDevice } from 'tensoryard/testing';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { expectNoLeaks, full } from '../support/core.js';
import { HAS_GPU } from '../support/gpu.js';
import { expectResults, mapValues, tensorOf, type Values } from './models.js';
import { RECORDED_MODELS, recordedModel } from './recorded.js';

let ctx: Context;
let mesh: any;
let parallel: any;
let logged: string[] = [];

beforeAll(async () => {
  ctx = await createContext({ cpus: 2, threads: 1 });
  mesh = await ctx.register(meshDevice({ name: 'MESH:0', axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'] }));
  parallel = await ctx.register(parallelDevice({ name: 'PAR:0', components: ['CPU:0', 'CPU:1'] }));
  await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:1', sink: ({ op }) => logged.push(op) }));
  await ctx.register(fakeDevice({ name: 'NARROW:0', dtypes: ['float32', 'int32', 'bool'] }));
  if (HAS_GPU) await ctx.register(webgpuDevice());
});
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

const feedsOf = (inputs: Record<string, Values>) => mapValues(inputs, (each) => tensorOf(ctx, each));

describe.each(RECORDED_MODELS)('%s', (name) => {
  const { path, runs } = recordedModel(name);
  const devices: [string, boolean][] = [
    ['CPU:0', true],
    ['CPU:1', false],
    ['LOG:0', true],
    ['NARROW:0', true],
  ];

  test.each(HAS_GPU ? [...devices, ['GPU:0', true] as const] : devices)(
    'on %s, compiled: %s',
    async (device, compile) => {
      using model = await loadOnnx(ctx, path, { compile });
      for (const { inputs, outputs } of runs)
        await ctx.tidy(async () => {
          const results = ctx.device(device, () => model.run(feedsOf(inputs)));
          expect(results[model.outputs[0]].device).toBe(full(device));
          await expectResults(results, outputs);
        });
    },
  );

  test('on a mesh, with the batch split', async () => {
    using model = await loadOnnx(ctx, path);
    for (const { inputs, outputs } of runs)
      await ctx.tidy(async () => {
        const results = model.run(
          mapValues(feedsOf(inputs), (x) =>
            mesh.distribute(
              x,
              x.shape.map((_, axis) => (axis === 0 ? 'data' : null)),
            ),
          ),
        );
        expect(results[model.outputs[0]].device).toBe(full('MESH:0'));
        await expectResults(results, outputs);
      });
  });

  test('inside a traced function', async () => {
    using model = await loadOnnx(ctx, path);
    using outer = ctx.fn((feeds: Record<string, Tensor>) => model.run(feeds));
    await ctx.tidy(() => expectResults(outer(feedsOf(runs[0].inputs)), runs[0].outputs));
  });

  // The Newton model's loop ends when the whole batch has converged, and the ResNeXt of one exporter has a fixed batch.
  if (!/newton|resnext-dynamo/.test(name))
    test('sharded over a parallel device', async () => {
      using model = await loadOnnx(ctx, path);
      const predict = shardedInference(parallel, (feeds: Record<string, Tensor>) => model.run(feeds));
      for (const { inputs, outputs } of runs) await ctx.tidy(() => expectResults(predict(feedsOf(inputs)), outputs));
    });
});

async function opsOf(name: string): Promise<Record<string, number>> {
  const { path, runs } = recordedModel(name);
  using model = await loadOnnx(ctx, path);
  logged = [];
  ctx.tidy(() => void ctx.device('LOG:0', () => model.run(feedsOf(runs[0].inputs))));
  return logged.reduce((counts, op) => ({ ...counts, [op]: (counts[op] ?? 0) + 1 }), {} as Record<string, number>);
}

test.each([
  ['bert-dynamo', { Attention: 2, LayerNorm: 5, Gelu: 2 }],
  ['bert-script', { Attention: 2, LayerNorm: 5, Gelu: 2 }],
  ['llama-dynamo', { Attention: 2, RmsNorm: 5, Silu: 2 }],
  ['llama-script', { Attention: 2, RmsNorm: 5, Silu: 2 }],
])('%s reaches the device as fused ops, with no shape arithmetic', async (name, fused) => {
  const counts = await opsOf(name);
  expect(counts).toMatchObject(fused);
  for (const op of ['Softmax', 'Erf', 'Mean', 'Sigmoid', 'Shape', 'Range']) expect(counts).not.toHaveProperty(op);
});

test.each(['resnext-dynamo', 'resnext-script'])('%s is turned channels-last once', async (name) => {
  expect(await opsOf(name)).toMatchObject({ Transpose: 1 });
});

test.each(['resnext-script', 'lstm-script', 'newton-script'])('a tape differentiates %s', async (name) => {
  const { path, runs } = recordedModel(name);
  const [[input, x]] = Object.entries(runs[0].inputs);
  for (const compile of [true, false]) {
    using model = await loadOnnx(ctx, path, { compile });
    await ctx.tidy(async () => {
      const loss = (tensor: Tensor) => sum(square(model.run({ [input]: tensor })[model.outputs[0]]));
      const at = (shift: number) => tensorOf(ctx, { ...x, data: x.data.with(1, x.data[1] + shift) });
      using tape = ctx.tape();
      const start = at(0);
      tape.watch(start);
      const gradient = tape.gradient(
        tape.record(() => loss(start)),
        start,
      )!;
      const [above, below] = await Promise.all([0.02, -0.02].map((shift) => loss(at(shift)).array()));
      expect((await gradient.data())[1]).toBeCloseTo(((above as number) - (below as number)) / 0.04, 2);
    });
  }
});

test.each(['bert-dynamo', 'llama-script', 'resnext-dynamo'])('the weights of %s can be trained', async (name) => {
  const { path, runs } = recordedModel(name);
  using model = await loadOnnx(ctx, path);
  const names = model.weights
    .filter(({ dtype, shape }) => dtype === 'float32' && shape!.length > 1)
    .map((weight) => weight.name);
  const variables = ctx.tidy(() => mapValues(model.run({}, names), (initial) => ctx.variable(initial)));
  using optimizer = sgd(Object.values(variables), { learningRate: 0.01 });
  const step = () =>
    optimizer.minimize(() =>
      mean(square(relu(model.run({ ...feedsOf(runs[0].inputs), ...variables })[model.outputs[0]]))),
    );
  const losses: number[] = [];
  for (let i = 0; i < 3; i++) losses.push((await ctx.tidy(() => step().array())) as number);
  expect(losses[2]).toBeLessThan(losses[1]);
  expect(losses[1]).toBeLessThan(losses[0]);
  for (const variable of Object.values(variables)) variable.dispose();
});
