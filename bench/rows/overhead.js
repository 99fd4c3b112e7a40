// What one tiny op costs on each kind of device.
import { wrapDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add } from 'tensoryard/ops';
import { assertClose, atMost, measure } from '../measure.js';
import { tensorflow } from '../outside.js';
import { tfjs } from '../peers.js';
import { portableContext } from '../sides.js';

const [A, B, SUM] = [
  [1, 2, 3, 4],
  [5, 6, 7, 8],
  [6, 8, 10, 12],
];
const inputs = [A, B].map((values) => ({ shape: [4], values: Float32Array.from(values) }));

/** @param setUp Gives the device to run on, if any, and how to get a result's values. */
function tinyAdd(limit, setUp) {
  return async (options) => {
    const ctx = await portableContext({ cpus: 2 });
    const { device = null, partsOf = (tensor) => [tensor] } = await setUp(ctx);
    const [a, b] = ctx.device(device, () => [ctx.tensor(A), ctx.tensor(B)]);
    for (const part of partsOf(add(a, b))) assertClose(part.dataSync(), SUM);
    const tf = await tfjs('cpu');
    const [x, y] = [tf.tensor(A), tf.tensor(B)];
    assertClose(tf.add(x, y).dataSync(), SUM);
    const sides = {
      async tensoryard(repeats) {
        ctx.device(device, () => {
          for (let i = 0; i < repeats; i++) add(a, b).dispose();
        });
        await ctx.sync();
      },
      'tfjs-cpu'(repeats) {
        for (let i = 0; i < repeats; i++) tf.add(x, y).dispose();
      },
      TensorFlow: device === null ? await tensorflow(options, 'add', { inputs, expected: SUM }) : undefined,
    };
    const figures = await measure(sides, { rounds: 21 });
    return { figures, targets: [atMost(figures, 'tensoryard', limit, 'tfjs-cpu')] };
  };
}

export const dispatch = tinyAdd(0.5, () => ({}));

export const wrapped = tinyAdd(1, async (ctx) => ({
  device: await ctx.register(wrapDevice({ name: 'PASS:0', over: 'CPU:0', execute: (op, next) => next(op) })),
}));

export const fanOut = tinyAdd(2, async (ctx) => {
  const device = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  return { device, partsOf: device.unpack };
});
