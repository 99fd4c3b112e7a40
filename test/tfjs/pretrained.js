// Pretrained TF.js models that ship in npm packages, for the tests and the benchmark.
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';

const require = createRequire(import.meta.url);
// The packages export their own classes, and not these files.
const installed = (path) => fileURLToPath(new URL(`../../node_modules/${path}`, import.meta.url));

function load(tf, { format, modelTopology, weightsManifest }, readShard) {
  const shards = weightsManifest.flatMap(({ paths }) => paths.map(readShard));
  const artifacts = tf.io.fromMemory({
    modelTopology,
    weightSpecs: weightsManifest.flatMap(({ weights }) => weights),
    weightData: new Uint8Array(Buffer.concat(shards)).buffer,
  });
  return format === 'graph-model' ? tf.loadGraphModel(artifacts) : tf.loadLayersModel(artifacts);
}

function nsfwjs(name) {
  const file = (base) => require(installed(`nsfwjs/dist/models/${name}/${base}.min.js`));
  return (tf) => load(tf, file('model'), (shard) => Buffer.from(file(shard), 'base64'));
}

function esrgan(tf) {
  const file = (name) => readFileSync(installed(`@upscalerjs/esrgan-slim/models/x2/${name}`));
  return load(tf, JSON.parse(file('model.json')), file);
}

/** Each takes images with values from 0 to 1. */
export const MODELS = {
  'MobileNetV2, Layers': { load: nsfwjs('mobilenet_v2'), shape: [1, 224, 224, 3] },
  'MobileNetV2, Graph': { load: nsfwjs('mobilenet_v2_mid'), shape: [1, 224, 224, 3] },
  'ESRGAN, Layers': { load: esrgan, shape: [1, 32, 32, 3] },
};
