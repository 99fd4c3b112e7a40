// A small training run that any mesh must repeat, whatever its devices are.
import { adam, type Context } from 'tensoryard';
import type { MeshHandle } from 'tensoryard/devices/mesh';
import * as T from 'tensoryard/ops';
import { restore, saveTensors } from 'tensoryard/plugins/checkpoint';
import { expect } from 'vitest';
import { expectClose } from './support.js';

/** Its layouts need an all-reduce, an all-gather, a reduce-scatter and an all-to-all along `axis`. No length divides. */
export async function expectTrainsAsOneDevice(ctx: Context, mesh: MeshHandle, axis: string, traced: boolean) {
  const normal = (shape, seed) => T.randomNormal(ctx, shape, { seed });
  const train = async (lay) => {
    const variables = {
      table: ctx.variable(lay(normal([7, 5], 1), [axis])),
      up: ctx.variable(lay(normal([5, 3], 2), [null, axis])),
      bias: ctx.variable(lay(normal([3], 3), [])),
    };
    const optimizer = adam(variables, { learningRate: 0.05 });
    const loss = (ids, labels) => {
      const hidden = lay(T.tanh(lay(T.gather(variables.table, ids), [null, axis])), [axis]);
      return T.mean(T.sparseSoftmaxCrossEntropy(T.add(T.matMul(hidden, variables.up), variables.bias), labels));
    };
    const eager = (ids, labels) => optimizer.minimize(() => loss(ids, labels));
    const step = traced ? ctx.fn(eager) : eager;
    const batch = [Int32Array.of(6, 0, 3, 3, 1), Int32Array.of(0, 2, 1, 1, 2)].map((x) => lay(ctx.tensor(x), [axis]));
    const results = [step(batch[0], batch[1])];
    await saveTensors(ctx, 'mem://step.safetensors', variables);
    variables.up.assign(T.zeros(ctx, [5, 3]));
    await restore(ctx, 'mem://step.safetensors', variables);
    results.push(step(batch[0], batch[1]), ...Object.values(variables).map((variable) => variable.read()));
    return Promise.all(results.map((result) => result.data() as Promise<Float32Array>));
  };
  const [want, got] = [await train((x) => x), await train(mesh.distribute)];
  got.forEach((values, i) => expectClose(values, want[i], 1e-4, `result ${i}`));
  expect(mesh.traffic()[mesh.devices[0]]).toBeGreaterThan(0);
  await ctx.sync();
}
