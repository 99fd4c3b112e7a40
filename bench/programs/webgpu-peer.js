// Another library's side of the work on WebGPU. protocol.js states what it is told.
import { createRequire } from 'node:module';
import { create, globals } from 'webgpu';
import { each } from '../measure.js';
import { serve } from '../protocol.js';

Object.assign(globalThis, globals);
Object.defineProperty(globalThis, 'navigator', { value: { gpu: create([]), userAgent: 'Node.js' } });

const PEERS = {
  /** Does `matmulAndRead` only. */
  async 'jax-js'() {
    const jax = await import('@jax-js/jax');
    await jax.init('webgpu');
    jax.defaultDevice('webgpu');
    return ({ inputs }) => {
      const [a, b] = inputs.map(({ values, shape }) => jax.numpy.array(values, { shape }));
      const compiled = jax.jit((x, y) => jax.numpy.matmul(x, y));
      const read = () => compiled(a.ref, b.ref).data();
      return { read, repeat: each(read) };
    };
  },
  async 'tfjs-webgpu'() {
    const require = createRequire(import.meta.url);
    const tf = require('@tensorflow/tfjs-core');
    require('@tensorflow/tfjs-backend-webgpu');
    tf.enableProdMode();
    if (!(await tf.setBackend('webgpu'))) throw new Error('TF.js could not start its webgpu backend.');
    // TF.js has no public way to wait for its work without reading a result.
    function complete() {
      const backend = tf.backend();
      backend.endComputePassEncoder();
      if (backend.commandEncoder) backend.submitQueue();
      return backend.queue.onSubmittedWorkDone();
    }
    return ({ work, inputs }) => {
      const tensors = inputs.map(({ values, shape }) => tf.tensor(values, shape));
      const step = () => (work === 'softmax' ? tf.softmax(...tensors) : tf.matMul(...tensors));
      function read() {
        const result = step();
        return result.data().finally(() => result.dispose());
      }
      function queue(times) {
        for (let i = 0; i < times; i++) step().dispose();
        return complete();
      }
      return { read, repeat: work === 'matmulAndRead' ? each(read) : queue, dispose: () => tf.dispose(tensors) };
    };
  },
};

await serve(await PEERS[process.argv[2]]());
