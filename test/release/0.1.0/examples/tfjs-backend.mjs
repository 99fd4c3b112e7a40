// An ordinary TF.js program, run on a context. It needs: npm install @tensorflow/tfjs
import * as tf from '@tensorflow/tfjs';
import { createContext } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';

const ctx = await createContext();
const bridge = await registerTfjsBackend(tf, ctx);

/** Noisy 8x8 images with a line across (class 0) or a line down (class 1). */
function lines(count, seed) {
  return tf.tidy(() => {
    const labels = tf.range(0, count).mod(2);
    const places = tf.oneHot(tf.randomUniformInt([count], 0, 8, seed), 8).toFloat();
    const isDown = labels.reshape([count, 1, 1]).toBool();
    const images = tf.where(isDown, places.expandDims(1), places.expandDims(2));
    return [images.add(tf.randomNormal([count, 8, 8], 0, 0.1, 'float32', seed)).expandDims(3), labels];
  });
}

const kernelInitializer = tf.initializers.glorotUniform({ seed: 1 });
const model = tf.sequential({
  layers: [
    tf.layers.conv2d({
      inputShape: [8, 8, 1],
      filters: 8,
      kernelSize: 3,
      padding: 'same',
      activation: 'relu',
      kernelInitializer,
    }),
    tf.layers.globalMaxPooling2d({}),
    tf.layers.dense({ units: 2, activation: 'softmax', kernelInitializer }),
  ],
});
model.compile({ optimizer: tf.train.adam(0.03), loss: 'sparseCategoricalCrossentropy', metrics: ['accuracy'] });
await model.fit(...lines(256, 1), { epochs: 4, shuffle: false, verbose: 0 });
const [, accuracy] = model.evaluate(...lines(100, 2));
console.log(`Accuracy on new images: ${Math.round(100 * (await accuracy.array()))}%`);

// A scope sends the model's kernels to any other device. This one prints them.
const log = await ctx.register(loggingDevice());
const [image] = lines(1, 3);
await ctx.device(log, () => model.predict(image)).data();

console.log(String(bridge.report()));
await ctx.close();
