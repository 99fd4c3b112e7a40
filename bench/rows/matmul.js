// Matrix products of 1024 cubed.
import { parallelDevice } from 'tensoryard/devices/parallel';
import { matMul } from 'tensoryard/ops';
import { assertClose, atMost, defaultSide, each, eachIn, fastest, measure, sample } from '../measure.js';
import { LONG_SPIN_MS, directBlas, pytorch, tensorflow } from '../outside.js';
import { jaxSide, nativeContext, ourSide, portableContext, tfjsSide, upload } from '../sides.js';

const N = 1024;
const [A, B] = [sample([N, N], 1), sample([N, N], 2)];
const flops = 2 * N ** 3;

const tfjsProduct = () => tfjsSide([A, B], 1e-3, (tf, a, b) => tf.matMul(a, b));
const transposed = ({ shape, values }) => ({
  shape,
  values: values.map((_, i) => values[(i % N) * N + Math.floor(i / N)]),
});

export async function matmul1() {
  const [peer, task] = await tfjsProduct();
  const ctx = await portableContext({ threads: 1 });
  const form = (transposeA, transposeB) => {
    const inputs = [transposeA ? transposed(A) : A, transposeB ? transposed(B) : B];
    return ourSide(ctx, { ...task, inputs }, (a, b) => matMul(a, b, { transposeA, transposeB }));
  };
  const forms = {
    'A transposed': await form(true, false),
    'B transposed': await form(false, true),
    'both transposed': await form(true, true),
  };
  const figures = await measure({
    portable: await form(false, false),
    ...forms,
    'tfjs-wasm': peer,
    'jax-js': await jaxSide(task, (jax, a, b) => jax.numpy.matmul(a, b)),
  });
  const targets = Object.keys(forms).map((name) => atMost(figures, name, 1.15, 'portable'));
  return { figures, flops, targets: [atMost(figures, 'portable', 1, 'tfjs-wasm'), ...targets] };
}

export async function matmul(options) {
  const [peer, task] = await tfjsProduct();
  const sides = {
    native: await ourSide(await nativeContext(), task, matMul),
    portable: await ourSide(await portableContext(), task, matMul),
    'tfjs-wasm': peer,
    TensorFlow: await tensorflow(options, 'matmul', task),
    PyTorch: await pytorch('matmul', task),
    cblas_sgemm: await directBlas(task),
  };
  const figures = await measure(sides, { rounds: 11, turnMs: 100, pauseMs: LONG_SPIN_MS });
  const faster = fastest(figures, ['PyTorch', 'cblas_sgemm']);
  const overhead = faster === 'cblas_sgemm' ? undefined : atMost(figures, 'native', 1 / 0.9, 'cblas_sgemm');
  return { figures, flops, targets: [overhead, atMost(figures, defaultSide(figures), 1.05, faster)] };
}

export async function scaling() {
  const singles = await Promise.all([0, 1].map(() => portableContext({ threads: 1 })));
  const inputs = singles.map((single) => upload(single, [A, B]));
  const ctx = await portableContext({ cpus: 2, threads: 1 });
  const parallel = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const [a, b] = upload(ctx, [A, B], parallel);
  const expected = await matMul(...inputs[0]).data();
  for (const part of parallel.unpack(matMul(a, b))) assertClose(await part.data(), expected, 0);
  const alone = singles.map((single, k) => eachIn(single, () => matMul(...inputs[k])));
  const figures = await measure({
    portable: eachIn(ctx, () => matMul(a, b)),
    'two contexts': each(() => Promise.all(alone.map((run) => run(1)))),
  });
  return { figures, flops: 2 * flops, targets: [atMost(figures, 'portable', 1 / 0.9, 'two contexts')] };
}
