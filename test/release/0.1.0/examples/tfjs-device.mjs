// TF.js's backends as devices. It needs: npm install @tensorflow/tfjs-core @tensorflow/tfjs-backend-cpu @tensorflow/tfjs-backend-wasm
import '@tensorflow/tfjs-backend-cpu';
import * as tf from '@tensorflow/tfjs-core';
import { createContext, shortName } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { square, sum } from 'tensoryard/ops';
import { tfjsDevice } from 'tensoryard/plugins/tfjs';

const ctx = await createContext();
const here = await ctx.register(tfjsDevice(tf, { backend: 'cpu' }));
const inWorker = await ctx.register(
  workerDevice({ module: 'tensoryard/plugins/tfjs', options: { name: 'TFJS:1', backend: 'wasm' } }),
);

const x = ctx.tensor([[1]], { device: here });
for (const [op, inputs] of Object.entries({ MatMul: [x, x], LogSoftmax: [x] })) {
  const { device, by } = ctx.explain(op, inputs);
  console.log(`${op} runs on ${shortName(device)}, by ${by}`);
}

const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', here, inWorker] }));
const total = mesh.allReduce(sum(square(mesh.shard([1, 2, 3, 4]))));
await total.ready();
console.log(total);
await ctx.close();
