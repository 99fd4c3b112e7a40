// What one tiny op costs on each kind of device.
import { createContext, wrapDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add } from 'tensoryard/ops';
import { assertClose, atMost, measure } from '../measure.js';
import { tfjs } from '../peers.js';

const [A, B, SUM] = [
  [1, 2, 3, 4],
  [5, 6, 7, 8],
  [6, 8, 10, 12],
];

/** @param setUp Gives the device to run on, if any, and how to get a result's values. */
function tinyAdd(limit, setUp) {
  return async () => {
    const ctx = await createContext({ cpus: 2 });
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
    };
    const times = await measure(sides, { repeats: 50_000, rounds: 21 });
    return { times, targets: [atMost(times, 'tensoryard', limit, 'tfjs-cpu')] };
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
