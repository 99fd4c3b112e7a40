// Whole TF.js models, inferring and training, against TF.js's CPU backend. No kernel may be forwarded.
import { createContext } from 'tensoryard';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
import { afterAll, describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { MODELS } from './pretrained.js';
import { expectClose, noise, resultsOn, tf } from './support.js';

const ctx = await createContext();
const bridge = await registerTfjsBackend(tf, ctx, { forward: false });
afterAll(() => ctx.close());

test.each(Object.entries(MODELS))('pretrained: %s', { timeout: 120_000 }, async (_, { load, shape }) => {
  await tf.setBackend('cpu');
  const model = await load(tf);
  const predict = () => model.predict(noise(shape, 0, 1));
  const expected = await resultsOn('cpu', predict);
  expectClose(await resultsOn(bridge.name, predict), expected, 1e-4);

  const { tensors } = ctx.memory();
  const uploads: string[] = [];
  const stop = ctx.observe(({ op }) => void (op === 'Const' && uploads.push(op)));
  expectClose(await resultsOn(bridge.name, predict), expected, 1e-4);
  stop();
  expect(uploads, 'only the image is uploaded again').toHaveLength(1);
  expect(ctx.memory().tensors).toBe(tensors);
  expect(bridge.report().forwarded).toEqual([]);
  model.dispose();
});

test.skipIf(!HAS_GPU)(
  'a pretrained model runs on a GPU, with no op left to the host',
  { timeout: 120_000 },
  async () => {
    const { load, shape } = MODELS['ESRGAN, Layers'];
    const model = await load(tf);
    const predict = () => resultsOn(bridge.name, () => model.predict(noise(shape, 0, 1)));
    const expected = await predict();
    const gpu = await ctx.register(webgpuDevice());
    const devices = new Set<string>();
    const stop = ctx.observe(({ op, device }) => void (op !== 'Copy' && devices.add(device)));
    expectClose(await ctx.device(gpu, predict), expected, 1e-4);
    stop();
    expect([...devices]).toEqual([gpu.name]);
    model.dispose();
  },
);

describe('training', () => {
  const { layers } = tf;
  const NETWORKS: Record<string, { shape: number[]; optimizer: string; layers: () => any[]; tokens?: number }> = {
    convolutional: {
      shape: [9, 9, 2],
      optimizer: 'adam',
      layers: () => [
        layers.conv2d({ filters: 4, kernelSize: 3, padding: 'same', activation: 'relu' }),
        layers.zeroPadding2d({
          padding: [
            [0, 1],
            [1, 0],
          ],
        }),
        layers.depthwiseConv2d({ kernelSize: 3, depthMultiplier: 2, activation: 'relu6', useBias: false }),
        layers.batchNormalization({}),
        layers.maxPooling2d({ poolSize: 2, padding: 'same' }),
        layers.conv2dTranspose({ filters: 3, kernelSize: 3, strides: 2, activation: 'elu' }),
        layers.separableConv2d({ filters: 4, kernelSize: 2, strides: 2 }),
        layers.prelu({}),
        layers.upSampling2d({ interpolation: 'bilinear' }),
        layers.averagePooling2d({ poolSize: 3, strides: 2, padding: 'same' }),
        layers.globalAveragePooling2d({}),
      ],
    },
    recurrent: {
      shape: [4],
      tokens: 7,
      optimizer: 'rmsprop',
      layers: () => [
        layers.embedding({ inputDim: 7, outputDim: 5 }),
        layers.bidirectional({ layer: layers.lstm({ units: 3, returnSequences: true }) as any }),
        layers.conv1d({ filters: 4, kernelSize: 2, activation: 'selu' }),
        layers.gru({ units: 4, returnSequences: true }),
        layers.simpleRNN({ units: 4 }),
      ],
    },
    dense: {
      shape: [6],
      optimizer: 'sgd',
      layers: () => [
        layers.dense({ units: 8, activation: 'swish', kernelRegularizer: tf.regularizers.l1l2({}) }),
        layers.layerNormalization(),
        layers.leakyReLU(),
        layers.dropout({ rate: 0.25, seed: 3 }),
        layers.dense({ units: 5, activation: 'gelu' }),
      ],
    },
  };

  test.each(Object.entries(NETWORKS))('%s', async (_, { shape, optimizer, layers: hidden, tokens }) => {
    const train = async (backend: string) => {
      await tf.setBackend(backend);
      const stack = [
        layers.inputLayer({ inputShape: shape }),
        ...hidden(),
        layers.dense({ units: 3, activation: 'softmax' }),
      ];
      const model = tf.sequential({ layers: stack });
      tf.tidy(() =>
        model.trainableWeights.forEach((weight) => weight.write(noise(weight.shape as number[], -0.5, 0.5))),
      );
      model.compile({ optimizer, loss: 'sparseCategoricalCrossentropy', metrics: ['accuracy'] });
      const x = tokens ? noise([8, ...shape], 0, tokens).floor() : noise([8, ...shape]);
      const { history } = await model.fit(x, noise([8], 0, 3).floor(), {
        epochs: 3,
        batchSize: 4,
        shuffle: false,
        verbose: 0,
      });
      expect(history.loss.at(-1)).toBeLessThan(history.loss[0] as number);
      return resultsOn(backend, () => [
        tf.tensor(history.loss as number[]),
        tf.tensor(history.acc as number[]),
        model.predict(x),
      ]);
    };
    expectClose(await train(bridge.name), await train('cpu'), 1e-4);
  });
});
