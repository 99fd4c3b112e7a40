// Writes files with the installed `tensoryard`, into the folder that is its argument.
import { createContext } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, argMax, conv2d, matMul, maxPool, randomNormal, relu, reshape, softmax } from 'tensoryard/ops';
import { saveNpy, saveTensors } from 'tensoryard/plugins/checkpoint';
import { saveGraph } from 'tensoryard/plugins/graphdef';
import { GRAPH_FEEDS, METADATA, NPY_LAYOUTS, ODD_NAMES, PARTS, TENSORS } from './contents.mjs';
import { OPTIMIZERS, training } from './training.mjs';

process.chdir(process.argv[2]);
const ctx = await createContext({ cpus: 3 });
const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([key, value]) => [key, f(value, key)]));

const tensors = mapValues(TENSORS, ({ shape, data }, dtype) => ctx.tensor(data, { dtype, shape }));
const others = {
  scalar: ctx.tensor(7),
  empty: ctx.tensor([], { shape: [0, 2] }),
  ...Object.fromEntries(ODD_NAMES.map((name, i) => [name, ctx.tensor([i])])),
};
await saveTensors(ctx, 'tensors.safetensors', { ...tensors, ...others }, { metadata: METADATA });
for (const [dtype, tensor] of Object.entries(tensors)) await saveNpy(ctx, `${dtype}.npy`, tensor);
for (const [name, options] of Object.entries(NPY_LAYOUTS)) await saveNpy(ctx, `${name}.npy`, tensors.float64, options);

const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', 'CPU:2'] }));
const parallel = mapValues(PARTS, (parts) => ctx.variable(mesh.pack(parts)));
await saveTensors(ctx, 'parallel.safetensors', parallel);

for (const name of Object.keys(OPTIMIZERS)) {
  const { weights, state, step } = training(ctx, name);
  for (let i = 0; i < 3; i++) step();
  await saveTensors(ctx, `${name}.safetensors`, state);
  step();
  await saveNpy(ctx, `${name}-next.npy`, weights);
}

const filter = ctx.variable(randomNormal(ctx, [3, 3, 1, 2], { seed: 1 }));
const dense = ctx.variable(randomNormal(ctx, [8, 3], { seed: 2 }));
function model(images, shift) {
  const features = maxPool(relu(conv2d(images, filter, { padding: 'SAME' })), 2);
  const scores = softmax(add(matMul(reshape(features, [-1, 8]), dense), shift));
  return { scores, classes: argMax(scores, 1) };
}
const inputs = mapValues(GRAPH_FEEDS, ({ shape, data }) => ctx.tensor(data, { shape }));
await saveGraph(ctx, 'model.pb', model, { inputs });
await saveTensors(ctx, 'model-results.safetensors', model(inputs.images, inputs.shift));
await ctx.close();
