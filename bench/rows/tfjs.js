// Pretrained TF.js models, with a context as the backend.
import { createRequire } from 'node:module';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';
import { MODELS } from '../../test/tfjs/pretrained.js';
import { assertClose, atMost, measure, sample } from '../measure.js';
import { tfjs } from '../peers.js';
import { nativeContext, portableContext } from '../sides.js';

export async function tfjsModel() {
  const tf = createRequire(import.meta.url)('@tensorflow/tfjs');
  await tfjs('wasm');
  const backends = { 'tfjs-wasm': 'wasm' };
  for (const [name, ctx] of Object.entries({ portable: await portableContext(), native: await nativeContext() })) {
    if (ctx) backends[name] = (await registerTfjsBackend(tf, ctx, { name, forward: false })).name;
  }

  const sides = {};
  const formats = ['Graph', 'Layers'];
  for (const format of formats) {
    const { load, shape } = MODELS[`MobileNetV2, ${format}`];
    const pixels = sample(shape).values.map((value) => value + 0.5);
    let expected;
    for (const [side, backend] of Object.entries(backends)) {
      // Each backend has a model of its own, so that no weights move between turns.
      await tf.setBackend(backend);
      const model = await load(tf);
      const classify = async () => {
        const scores = tf.tidy(() => model.predict(tf.tensor(pixels, shape)));
        return scores.data().finally(() => scores.dispose());
      };
      assertClose(await classify(), (expected ??= await classify()), 1e-4);
      sides[`${side}, ${format}`] = async (repeats) => {
        await tf.setBackend(backend);
        for (let i = 0; i < repeats; i++) await classify();
      };
    }
  }
  const figures = await measure(sides, { turnMs: 120 });
  const targets = formats.flatMap((format) => [
    atMost(figures, `portable, ${format}`, 1 / 1.2, `tfjs-wasm, ${format}`),
    atMost(figures, `native, ${format}`, 1 / 2, `tfjs-wasm, ${format}`),
  ]);
  return { figures, targets };
}
