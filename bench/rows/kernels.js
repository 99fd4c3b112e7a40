// Single layers: an activation, a softmax and a convolution.
import { add, conv2d, mul, softmax as softmaxOf, tanh } from 'tensoryard/ops';
import { geluOf } from '../gpt.js';
import { atMost, defaultSide, measure, sample } from '../measure.js';
import { pytorch, SPIN_MS, tensorflow } from '../outside.js';
import { jaxSide, nativeContext, ourSide, portableContext, tfjsSide } from '../sides.js';

export async function gelu(options) {
  const [peer, task] = await tfjsSide([sample([1 << 22], 1, 8)], 1e-5, geluOf);
  const ctx = await portableContext();
  const figures = await measure({
    portable: await ourSide(
      ctx,
      task,
      ctx.fn((x) => geluOf({ add, mul, tanh }, x)),
    ),
    'tfjs-wasm': peer,
    'jax-js': await jaxSide(task, (jax, x) => jax.nn.gelu(x, { approximate: true })),
    'TensorFlow (XLA)': await tensorflow(options, 'gelu', task),
  });
  const faster = figures['jax-js'].median < figures['tfjs-wasm'].median ? 'jax-js' : 'tfjs-wasm';
  return { figures, targets: [atMost(figures, 'portable', 1 / 10, faster)] };
}

export async function softmax(options) {
  const [peer, task] = await tfjsSide([sample([1024, 1024], 1, 8)], 1e-7, (tf, x) => tf.softmax(x));
  const figures = await measure({
    portable: await ourSide(await portableContext(), task, (x) => softmaxOf(x)),
    'tfjs-wasm': peer,
    'jax-js': await jaxSide(task, (jax, x) => jax.nn.softmax(x)),
    TensorFlow: await tensorflow(options, 'softmax', task),
  });
  return { figures, targets: [atMost(figures, 'portable', 1, 'tfjs-wasm')] };
}

export async function conv(options) {
  const inputs = [sample([8, 56, 56, 64], 1), sample([3, 3, 64, 64], 2)];
  const [peer, task] = await tfjsSide(inputs, 1e-3, (tf, x, filter) => tf.conv2d(x, filter, 1, 'same'));
  const convolve = (x, filter) => conv2d(x, filter, { padding: 'SAME' });
  const figures = await measure(
    {
      native: await ourSide(await nativeContext(), task, convolve),
      portable: await ourSide(await portableContext(), task, convolve),
      'tfjs-wasm': peer,
      TensorFlow: await tensorflow(options, 'conv', task),
      PyTorch: await pytorch('conv', task),
    },
    { pauseMs: SPIN_MS },
  );
  const targets = [
    atMost(figures, 'portable', 1 / 1.4, 'tfjs-wasm'),
    atMost(figures, 'native', 1 / 3, 'tfjs-wasm'),
    atMost(figures, defaultSide(figures), 1.1, 'PyTorch'),
  ];
  return { figures, flops: 2 * task.expected.length * 3 * 3 * 64, targets };
}
