// Models from PyTorch and TensorFlow give their recorded answers on random stacks, or name the fault.
import fc from 'fast-check';
import type { Context, Tensor } from 'tensoryard';
import { reshape } from 'tensoryard/ops';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { expect, test } from 'vitest';
import { RECORDED_GRAPHS, recordedGraph } from '../graphdef/graphs.js';
import { differenceOf, mapValues, tensorOf, type Values } from '../onnx/models.js';
import { RECORDED_MODELS, recordedModel } from '../onnx/recorded.js';
import { kindsIn, stacks, type Fault, type Stack } from './stacks.js';
import { faults, openTrial, settings } from './trial.js';

interface Loaded extends Record<'inputs' | 'outputs', Record<string, Values>> {
  readonly model: Disposable;
  /** Gives the results in the order of `outputs`. */
  run(feeds: Record<string, Tensor>): Tensor[];
}

async function load(ctx: Context, file: string, compile: boolean): Promise<Loaded> {
  if (RECORDED_MODELS.includes(file)) {
    const { path, runs } = recordedModel(file);
    const [model, names] = [await loadOnnx(ctx, path, { compile }), Object.keys(runs[0].outputs)];
    return { ...runs[0], model, run: (feeds) => Object.values(model.run(feeds, names)) };
  }
  const { path, x, outputs } = recordedGraph(file);
  const model = await loadGraph(ctx, path, { compile, devices: 'clear' });
  return { inputs: { 'x:0': x }, outputs, model, run: (feeds) => model.run(feeds, Object.keys(outputs)) };
}

/** Returns how many outputs were compared. */
async function check(stack: Stack, file: string, compile: boolean, fault: Fault | undefined): Promise<number> {
  await using trial = await openTrial(stack, fault);
  const { ctx, mesh, group, attempt } = trial;
  const { model, inputs, outputs, run } = await load(ctx, file, compile);
  const split = (x: Tensor): Tensor => (mesh && x.shape.length > 0 ? mesh.distribute(x, ['x']) : x);
  let compared = 0;
  // The second run uses the weights and the trace that the first has left.
  for (let round = 0; round < 2; round++) {
    const results = attempt(() => run(mapValues(inputs, (each) => split(tensorOf(ctx, each)))), true) ?? [];
    for (const [i, result] of results.entries()) {
      const wanted = Object.values(outputs)[i];
      expect([result.dtype, result.shape]).toEqual([wanted.dtype, wanted.shape]);
      using flat = attempt(() => reshape(result, [-1]));
      result.dispose();
      const compare = (all: Values['data']): void => {
        const { length } = wanted.data;
        for (let k = 0; k < (group?.replicas.length ?? 1); k++) {
          const data = all.slice(k * length, (k + 1) * length);
          expect(differenceOf({ ...wanted, data }, wanted, 1e-4, 1e-4)).toBeUndefined();
        }
        compared++;
      };
      if (flat) trial.later(trial.read(flat)?.then(compare));
    }
  }
  await trial.end(() => model[Symbol.dispose]());
  return compared;
}

test('a recorded model is right, or names the fault', async () => {
  let compared = 0;
  const property = fc.asyncProperty(
    // Autocast would round the results.
    stacks(2).filter((stack) => !kindsIn(stack).some((kind) => kind.includes('float16'))),
    fc.oneof(fc.constantFrom(...RECORDED_MODELS), fc.constantFrom(...RECORDED_GRAPHS)),
    fc.boolean(),
    fc.option(faults(200), { freq: 2, nil: undefined }),
    async (...drawn) => void (compared += await check(...drawn)),
  );
  await fc.assert(property, settings(10));
  expect(compared).toBeGreaterThan(0);
});
