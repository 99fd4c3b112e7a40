// Multiplies two matrices with another library on WebGPU, and reads the product back. outside.js states the protocol.
import { createRequire } from 'node:module';
import { createInterface } from 'node:readline';
import { create, globals } from 'webgpu';

Object.assign(globalThis, globals);
Object.defineProperty(globalThis, 'navigator', { value: { gpu: create([]), userAgent: 'Node.js' } });

const PEERS = {
  async 'jax-js'(inputs) {
    const jax = await import('@jax-js/jax');
    await jax.init('webgpu');
    jax.defaultDevice('webgpu');
    const [a, b] = inputs.map(({ values, shape }) => jax.numpy.array(values, { shape }));
    const compiled = jax.jit((x, y) => jax.numpy.matmul(x, y));
    return () => compiled(a.ref, b.ref).data();
  },
  async 'tfjs-webgpu'(inputs) {
    const require = createRequire(import.meta.url);
    const tf = require('@tensorflow/tfjs-core');
    require('@tensorflow/tfjs-backend-webgpu');
    tf.enableProdMode();
    if (!(await tf.setBackend('webgpu'))) throw new Error('TF.js could not start its webgpu backend.');
    const [a, b] = inputs.map(({ values, shape }) => tf.tensor(values, shape));
    return () => {
      const product = tf.matMul(a, b);
      return product.data().finally(() => product.dispose());
    };
  },
};

let multiply;
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  if (multiply) {
    const start = performance.now();
    for (let i = 0; i < request; i++) await multiply();
    console.log(JSON.stringify(performance.now() - start));
  } else {
    const valuesOf = (data) => new Float32Array(new Uint8Array(Buffer.from(data, 'base64')).buffer);
    multiply = await PEERS[process.argv[2]](request.map(({ shape, data }) => ({ shape, values: valuesOf(data) })));
    const product = await multiply();
    console.log(JSON.stringify(Buffer.from(product.buffer, product.byteOffset, product.byteLength).toString('base64')));
  }
}
process.exit();
