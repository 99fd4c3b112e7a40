import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
import 'tensoryard/testing/vitest';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { noise, tf } from '../tfjs/support.js';
import { expectClose, openMesh, seeded } from './support.js';

let ctx, mesh, bridge;
beforeEach(async () => {
  ({ ctx, mesh } = await openMesh({ data: 2, spare: 2 }));
  bridge = await registerTfjsBackend(tf, ctx);
});
afterEach(() => (vi.restoreAllMocks(), bridge.dispose(), ctx.close()));

const { layers } = tf;
const dropout = () => layers.dropout({ rate: 0.25, seed: 3 });
// A bias before a batch norm has a gradient of pure rounding noise, which Adam would blow up.
const MODELS = {
  dense: () => [
    layers.dense({ inputShape: [5], units: 6, useBias: false }),
    layers.batchNormalization(),
    layers.reLU(),
    dropout(),
  ],
  convolutional: () => [
    layers.conv2d({ inputShape: [6, 6, 2], filters: 3, kernelSize: 3, padding: 'same', useBias: false }),
    layers.batchNormalization(),
    layers.maxPooling2d({ poolSize: 2 }),
    layers.depthwiseConv2d({ kernelSize: 2, activation: 'tanh' }),
    layers.flatten(),
    dropout(),
  ],
};

/** Nineteen examples in batches of eight. */
async function train(name: string) {
  const model = tf.sequential({ layers: [...MODELS[name](), layers.dense({ units: 7, activation: 'softmax' })] });
  model.setWeights(model.getWeights().map(({ shape }) => (shape.length > 1 ? noise(shape) : noise(shape, 0.5, 1))));
  model.compile({ optimizer: tf.train.adam(0.01), loss: 'categoricalCrossentropy', metrics: ['accuracy'] });
  const [x, y] = [noise([19, ...(model.inputs[0].shape.slice(1) as number[])]), tf.oneHot(noise([19, 7]).argMax(1), 7)];
  const draw = seeded(1);
  vi.spyOn(Math, 'random').mockImplementation(() => draw(1e6) / 1e6);
  const { history } = await model.fit(x, y, {
    batchSize: 8,
    epochs: 2,
    shuffle: true,
    verbose: 0,
    validationData: [x, y],
  });
  const results: any[] = [
    model.predict(x, { batchSize: 8 }),
    model.evaluate(x, y, { batchSize: 8 }),
    model.getWeights(),
  ].flat();
  return {
    model,
    values: [...Object.values(history), ...(await Promise.all(results.map((t) => t.data())))] as number[][],
  };
}

test.each(Object.keys(MODELS))('a %s model trains on split batches as it does on one device', async (name) => {
  const want = await train(name);
  const products: number[][] = [];
  const sink = ({ op, inputs }: any) => /MatMul|Conv/.test(op) && products.push(inputs.flatMap(({ shape }) => shape));
  const watched = await ctx.register(loggingDevice({ over: 'CPU:1', sink }));

  const grid = await ctx.register(meshDevice({ name: 'MESH:1', axes: { data: 2 }, devices: ['CPU:0', watched] }));
  bridge.distribute(grid);
  const got = await train(name);
  got.values.forEach((values, i) => expectClose(values, want.values[i], 1e-4, `result ${i}`));
  // No other axis of these models has the length of a batch, or of half of one.
  expect(products.filter((lengths) => lengths.includes(4)).length).toBeGreaterThan(20);
  expect(products.filter((lengths) => lengths.includes(8))).toEqual([]);
  for (const weight of got.model.getWeights()) {
    expect(bridge.fromTfjs(weight).device).toBe(grid.name);
    expect(bridge.fromTfjs(weight)).toHaveLayout([]);
  }
});

test('a batch is split along one axis or all, and tensors leave the mesh again', async () => {
  const [x, w] = [noise([7, 3]), noise([3, 2])];
  const want = tf.matMul(x, w).dataSync();
  bridge.distribute(mesh);
  expect(bridge.fromTfjs(tf.matMul(x, w))).toHaveLayout([['data', 'spare']]);
  bridge.distribute(mesh, { axis: 'data' });
  const y = tf.matMul(x, w);
  expect(bridge.fromTfjs(y)).toHaveLayout(['data']);
  const { tensors } = ctx.memory();
  tf.tidy(() => void tf.matMul(x, w));
  expect(ctx.memory().tensors).toBe(tensors);
  bridge.distribute(null);
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  for (const device of [null, group]) expectClose(ctx.device(device, () => y.neg().neg()).dataSync(), want);
  expect(bridge.fromTfjs(y.neg()).device).toMatch(/CPU:0$/);
  expect(() => bridge.distribute(group)).toThrow(/handle of a mesh/);
  expect(() => bridge.distribute(mesh, { axis: 'batch' })).toThrow(/'batch'.*data/);
});

test('kernels go through a wrapper over the mesh', async () => {
  const events: any[] = [];
  const device = await ctx.register(loggingDevice({ over: mesh, sink: (event) => events.push(event) }));
  using wrapped = await registerTfjsBackend(tf, ctx, { name: 'wrapped', device });
  wrapped.distribute(mesh, { axis: 'data' });
  expect(await tf.matMul(tf.tensor([[1], [2], [3]]), tf.tensor([[2]])).array()).toEqual([[2], [4], [6]]);
  expect(events.find(({ op }) => /MatMul/.test(op)).inputs[0].layout).toBe('[data,_]');
});
