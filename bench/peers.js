// The other libraries, each at its best setting.
import { createRequire } from 'node:module';

const require = createRequire(import.meta.url);

/** @param {'cpu' | 'wasm'} backend */
export async function tfjs(backend) {
  const tf = require('@tensorflow/tfjs-core');
  require(`@tensorflow/tfjs-backend-${backend}`);
  tf.enableProdMode();
  if (!(await tf.setBackend(backend))) throw new Error(`TF.js could not start its ${backend} backend.`);
  return tf;
}

export async function jaxjs() {
  const jax = await import('@jax-js/jax');
  await jax.init('wasm');
  jax.defaultDevice('wasm');
  return jax;
}
