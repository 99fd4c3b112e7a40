// Matrix products of 1024 cubed.
import { createContext } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { matMul, transpose } from 'tensoryard/ops';
import { assertClose, atMost, measure, sampleValues } from '../measure.js';
import { jaxjs, tfjs } from '../peers.js';

const N = 1024;
const shape = [N, N];
const [A, B] = [sampleValues(N * N, 1), sampleValues(N * N, 2)];
const flops = 2 * N ** 3;

const operands = (ctx, device) => [A, B].map((values) => ctx.tensor(values, { shape, device }));

async function multiply(ctx, a, b, options) {
  matMul(a, b, options).dispose();
  await ctx.sync();
}

export async function matmul1() {
  const tf = await tfjs('wasm');
  const [x, y] = [tf.tensor(A, shape), tf.tensor(B, shape)];
  const expected = tf.matMul(x, y).dataSync();
  const jax = await jaxjs();
  const [u, v] = [A, B].map((values) => jax.numpy.array(values, { shape }));
  const product = jax.jit((p, q) => jax.numpy.matmul(p, q));
  assertClose(await product(u.ref, v.ref).data(), expected);

  const ctx = await createContext({ threads: 1 });
  const [a, b] = operands(ctx);
  const [at, bt] = [transpose(a), transpose(b)];
  const forms = {
    tensoryard: [a, b],
    'A transposed': [at, b, { transposeA: true }],
    'B transposed': [a, bt, { transposeB: true }],
    'both transposed': [at, bt, { transposeA: true, transposeB: true }],
  };
  for (const form of Object.values(forms)) assertClose(await matMul(...form).data(), expected);
  const times = await measure({
    ...Object.fromEntries(Object.entries(forms).map(([name, form]) => [name, () => multiply(ctx, ...form)])),
    'tfjs-wasm': () => tf.matMul(x, y).dispose(),
    'jax-js': async () => (await product(u.ref, v.ref).blockUntilReady()).dispose(),
  });
  const transposed = Object.keys(forms).slice(1);
  const targets = [atMost(times, 'tensoryard', 1, 'tfjs-wasm'), ...transposed.map((name) => atMost(times, name, 1.15, 'tensoryard'))];
  return { times, flops, targets };
}

export async function scaling() {
  const singles = await Promise.all([0, 1].map(() => createContext({ threads: 1 })));
  const inputs = singles.map((single) => operands(single));
  const ctx = await createContext({ cpus: 2, threads: 1 });
  const parallel = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const [a, b] = operands(ctx, parallel);
  const expected = await matMul(...inputs[0]).data();
  for (const part of parallel.unpack(matMul(a, b))) assertClose(await part.data(), expected, 0);
  const times = await measure({
    tensoryard: () => multiply(ctx, a, b),
    'two contexts': () => Promise.all(singles.map((single, k) => multiply(single, ...inputs[k]))),
  });
  return { times, flops: 2 * flops, targets: [atMost(times, 'tensoryard', 1 / 0.9, 'two contexts')] };
}
