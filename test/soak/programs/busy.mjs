// Computes once, gives every kind of thread minutes of work, and goes on in the way that its argument names.
import { parentPort, workerData } from 'node:worker_threads';
import { createContext } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { matMul, mean, ones } from 'tensoryard/ops';

const say = (text) => (parentPort ? parentPort.postMessage(text) : console.log(text));

const ctx = await createContext({ cpus: 2, threads: 2 });
const worker = await ctx.register(
  workerDevice({ module: new URL('../../parallel/array-device.mjs', import.meta.url) }),
);
const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', worker] }));

function product(size, times) {
  return ctx.tidy(() => {
    const x = ctx.device(mesh, () => ones(ctx, [size, size]));
    for (let i = 1; i < times; i++) matMul(x, x).dispose();
    return mean(mesh.gather(mesh.allReduce(matMul(x, x))));
  });
}

const first = product(128, 1).dataSync()[0];
const last = product(1024, 200);
const read = () => last.array().catch(({ code }) => say(code));
const ENDINGS = {
  returns() {},
  awaits: read,
  blocks: () => last.dataSync(),
  closes: () => Promise.all([read(), ctx.close({ timeoutMs: 20 })]),
  closesOnSignal: read,
  exits: () => process.exit(),
  throws: () => Promise.reject(new Error('its own mistake')),
};
const ending = workerData ?? process.argv[2];
if (ending === 'closesOnSignal') process.once('SIGINT', () => void ctx.close({ timeoutMs: 20 }));
say(`busy after ${first}`);
await ENDINGS[ending]();
