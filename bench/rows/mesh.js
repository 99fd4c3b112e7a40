// What knowing the layouts costs: the mesh beside the parallel device, on the same two CPU devices.
import { adam, createContext } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';
import { dataParallelStep, parallelDevice } from 'tensoryard/devices/parallel';
import { add, reshape } from 'tensoryard/ops';
import { gptTrainer, lossOf } from '../gpt.js';
import { assertClose, atMost, eachIn, measure } from '../measure.js';
import { portableContext } from '../sides.js';
import * as workloads from '../workloads.js';

const DEVICES = ['CPU:0', 'CPU:1'];

async function groupsOf(ctx) {
  return {
    mesh: await ctx.register(meshDevice({ axes: { data: 2 }, devices: DEVICES })),
    parallel: await ctx.register(parallelDevice({ components: DEVICES })),
  };
}

function upload(ctx, { shape, values, integers }) {
  const length = shape.reduce((a, b) => a * b);
  const data = (integers ? Int32Array : Float32Array).from({ length }, (_, i) => values[i % values.length]);
  return ctx.tensor(data, { shape });
}

/** Each side splits a batch from the host and gives the loss there, which must be that of the row gpt. */
export async function gpt({ small }) {
  const ctx = await createContext({ cpus: 2 });
  const { mesh, parallel } = await groupsOf(ctx);
  const { inputs, options, calls } = workloads.gpt(workloads.SIZES[small ? 'small' : 'full'].gpt4);
  const [tokens, flat, ...initial] = inputs.map((input) => upload(ctx, input));
  const next = reshape(flat, tokens.shape);
  const modelOn = (replicate) => {
    const variables = initial.map((tensor) => ctx.tidy(() => ctx.variable(replicate(tensor))));
    const optimizer = adam(variables, { learningRate: options.learningRate });
    return { variables, optimizer, loss: (x, y) => lossOf(variables, x, y, options.heads) };
  };
  const { optimizer, loss } = modelOn(mesh.distribute);
  const spread = (x) => mesh.distribute(x, ['data']);

  const steps = {
    mesh: (x, y) => optimizer.minimize(() => loss(spread(x), spread(y))).to('CPU:0'),
    dataParallelStep: dataParallelStep(parallel, modelOn(parallel.replicate)),
  };
  const lastLoss = (step) => {
    for (let i = 1; i < calls; i++) step().dispose();
    return ctx.tidy(() => step().data());
  };
  const expected = await lastLoss(gptTrainer(ctx, [tokens, flat, ...initial], options).step);
  const sides = {};
  for (const [name, step] of Object.entries(steps)) {
    const compiled = ctx.fn(step);
    assertClose(await lastLoss(() => compiled(tokens, next)), expected, 1e-4);
    sides[name] = eachIn(ctx, () => compiled(tokens, next));
  }
  const figures = await measure(sides, small ? { rounds: 1, turnMs: 1 } : { rounds: 11, turnMs: 100 });
  return { figures, targets: [atMost(figures, 'mesh', 1.05, 'dataParallelStep')] };
}

/** Each device adds four elements, as in the row fan-out. */
export async function tinyAdd() {
  const ctx = await portableContext({ cpus: 2 });
  const { mesh, parallel } = await groupsOf(ctx);
  const values = [1, 2, 3, 4, 5, 6, 7, 8];
  const sideOf = (device, spread, whole) => {
    const [a, b] = [spread(values), spread(values)];
    assertClose(
      whole(add(a, b)).dataSync(),
      values.map((value) => 2 * value),
    );
    return async (repeats) => {
      ctx.device(device, () => {
        for (let i = 0; i < repeats; i++) add(a, b).dispose();
      });
      await ctx.sync();
    };
  };
  const sides = {
    mesh: sideOf(
      mesh,
      (x) => mesh.distribute(x, ['data']),
      (x) => x,
    ),
    'fan-out': sideOf(parallel, parallel.shard, parallel.gather),
  };
  const figures = await measure(sides, { rounds: 21 });
  return { figures, targets: [atMost(figures, 'mesh', 3, 'fan-out')] };
}
