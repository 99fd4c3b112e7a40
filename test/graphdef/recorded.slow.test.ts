// Graphs that TensorFlow froze give TensorFlow's answers, on every kind of device.
import { createContext, type Context, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice, shardedInference, type ParallelHandle } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { square, sum } from 'tensoryard/ops';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { fakeDevice } from 'tensoryard/testing';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { expectNoLeaks, expectThrow, full } from '../support/core.js';
import { HAS_GPU } from '../support/gpu.js';
import { expectOutputs, RECORDED_GRAPHS, recordedGraph } from './graphs.js';

const FIXED_BATCH = ['convnet', 'mobilenet', 'transformer', 'rewrites', 'reorderings'];
const DATA_DEPENDENT = ['data_dependent'];
const LOOPS = RECORDED_GRAPHS.filter((name) => name.startsWith('loop_'));
const ON_GPU = ['mlp', 'convnet', 'mobilenet', 'transformer', 'shape_arithmetic', 'branches', ...LOOPS];

let ctx: Context;
let mesh: ParallelHandle;
const logged: unknown[] = [];

beforeAll(async () => {
  ctx = await createContext({ cpus: 2, threads: 1 });
  mesh = await ctx.register(parallelDevice({ name: 'MESH:0', components: ['CPU:0', 'CPU:1'] }));
  await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:1', sink: (event) => logged.push(event) }));
  await ctx.register(fakeDevice({ name: 'NARROW:0', dtypes: ['float32', 'int32', 'bool'] }));
});
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

describe.each(RECORDED_GRAPHS)('%s', (name) => {
  const { path, x, outputs } = recordedGraph(name);
  const fetches = Object.keys(outputs);
  const input = (): Tensor => ctx.tensor(x.data, { dtype: x.dtype, shape: x.shape });

  test.each([
    ['CPU:0', true],
    ['CPU:1', false],
    ['LOG:0', true],
    ['NARROW:0', true],
  ])('on %s, compiled: %s', async (device, compile) => {
    using graph = await loadGraph(ctx, path, { compile });
    expect(graph.outputs).toEqual(fetches);
    await ctx.tidy(async () => {
      const results = ctx.device(device, () => graph.run({ 'x:0': input() }, fetches));
      expect(results[0].device).toBe(full(device));
      await expectOutputs(results, outputs);
    });
  });

  test('on each replica of a parallel device', async () => {
    using graph = await loadGraph(ctx, path);
    await ctx.tidy(async () => {
      const parts = graph.run({ x: mesh.replicate(input()) }).map((result) => mesh.unpack(result));
      for (const k of [0, 1])
        await expectOutputs(
          parts.map((each) => each[k]),
          outputs,
        );
    });
  });

  // The scans' results have the batch on their second axis.
  if (!FIXED_BATCH.includes(name) && !name.startsWith('loop_scan'))
    test('sharded unevenly', async () => {
      using graph = await loadGraph(ctx, path);
      const model = shardedInference(mesh, (shard: Tensor) => graph.run({ x: shard }));
      await ctx.tidy(() => expectOutputs(model(input()), outputs));
      if (name !== 'shape_arithmetic') return;
      using traced = ctx.fn(model);
      await ctx.tidy(() => expectOutputs(traced(input()), outputs));
    });

  if (!DATA_DEPENDENT.includes(name))
    test('can be traced whole', async () => {
      using graph = await loadGraph(ctx, path);
      using outer = ctx.fn((x: Tensor) => graph.run({ x }));
      await ctx.tidy(() => expectOutputs(outer(input()), outputs));
    });
});

describe.skipIf(!HAS_GPU)('on a GPU', () => {
  beforeAll(async () => void (await ctx.register(webgpuDevice())));

  test.each(ON_GPU)('%s', async (name) => {
    const { path, x, outputs } = recordedGraph(name);
    using graph = await loadGraph(ctx, path);
    await ctx.tidy(async () => {
      const results = graph.run({ x: ctx.tensor(x.data, { shape: x.shape, device: 'GPU:0' }) });
      expect(results[0].device).toBe(full('GPU:0'));
      await expectOutputs(results, outputs);
    });
  });
});

test('a graph whose batch size is in its reshapes is not sharded', async () => {
  const { path, x } = recordedGraph('convnet');
  using graph = await loadGraph(ctx, path);
  using input = ctx.tensor(x.data, { shape: x.shape });
  const model = shardedInference(mesh, (shard: Tensor) => graph.run({ x: shard }));
  expectThrow(() => model(input), 'INVALID_ARGUMENT', "'x:0' has a fixed batch of 2", 'freeze it with None');
});

test.each(['transformer', 'keras_unet', 'functions'])('a tape differentiates %s', async (name) => {
  const { path, x } = recordedGraph(name);
  const values = x.data as Float32Array;
  for (const compile of [true, false]) {
    using graph = await loadGraph(ctx, path, { compile });
    await ctx.tidy(async () => {
      const loss = (input: Tensor) => sum(square(graph.run({ x: input })[0]));
      const at = (shift: number) => ctx.tensor(values.with(1, values[1] + shift), { shape: x.shape });
      using tape = ctx.tape();
      const input = at(0);
      tape.watch(input);
      const [gradient] = tape.gradient([tape.record(() => loss(input))], [input]);
      const [above, below] = await Promise.all([0.02, -0.02].map((shift) => loss(at(shift)).array()));
      expect((await gradient!.data())[1]).toBeCloseTo(((above as number) - (below as number)) / 0.04, 2);
    });
  }
});
