// Freezes a small model into a GraphDef, loads that, and runs it on one device and sharded over two.
// To run a graph of your own on zeros instead: node examples/graphdef.mjs model.pb
import { createContext, formatSpec } from 'tensoryard';
import { parallelDevice, shardedInference } from 'tensoryard/devices/parallel';
import { abs, biasAdd, matMul, max, randomNormal, relu, softmax, sub, zeros } from 'tensoryard/ops';
import { exportGraph, loadGraph } from 'tensoryard/plugins/graphdef';

const ctx = await createContext({ cpus: 2 });
const [path] = process.argv.slice(2);

if (path) {
  const graph = await loadGraph(ctx, path, { devices: 'clear' });
  const needed = graph.inputs.filter(({ optional }) => !optional);
  const feeds = needed.map(({ name, dtype, shape = [] }) => [name, zeros(ctx, shape.map(Math.abs), dtype)]);
  graph.run(Object.fromEntries(feeds)).forEach((result, i) => console.log(graph.outputs[i], formatSpec(result)));
  await ctx.sync();
} else {
  const random = (shape, seed) => randomNormal(ctx, shape, { seed: [seed, 0] });
  const [hidden, bias, last] = [[16, 32], [32], [32, 4]].map((shape, i) => ctx.variable(random(shape, i)));
  const model = (x) => ({ scores: softmax(matMul(relu(biasAdd(matMul(x, hidden), bias)), last)) });
  const batch = random([6, 16], 9);

  const graph = await loadGraph(ctx, await exportGraph(ctx, model, { inputs: { x: batch } }));
  console.log(`${graph.inputs[0].name} -> ${graph.outputs}`);

  const mesh = await ctx.register(parallelDevice({ name: 'MESH:0', components: ['CPU:0', 'CPU:1'] }));
  const predict = (x) => graph.run({ x })[0];
  const results = {
    'on CPU:1': ctx.device('CPU:1', () => predict(batch)),
    sharded: shardedInference(mesh, predict)(batch),
  };
  for (const [how, scores] of Object.entries(results)) {
    const error = await max(abs(sub(scores, model(batch).scores))).array();
    console.log(`${how}: ${formatSpec(scores)}, ${error < 1e-5 ? 'as the model gives' : `off by ${error}`}`);
  }
}
await ctx.close();
