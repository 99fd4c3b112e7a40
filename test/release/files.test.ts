// Files that the release wrote open whole.
import { readFileSync } from 'node:fs';
import type { Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { zerosLike } from 'tensoryard/ops';
import { describeCheckpoint, loadNpy, loadTensors, restore } from 'tensoryard/plugins/checkpoint';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { expect, test } from 'vitest';
import { open } from '../support/core.js';
import { GRAPH_FEEDS, METADATA, NPY_LAYOUTS, ODD_NAMES, PARTS, TENSORS } from './record/contents.mjs';
import { OPTIMIZERS, training } from './record/training.mjs';
import { recorded } from './support.js';

const file = (name: string) => recorded('files', name);
const contentsOf = async (tensor: Tensor) => ({ dtype: tensor.dtype, shape: tensor.shape, data: await tensor.data() });

async function expectClose(actual: Tensor, expected: Tensor): Promise<void> {
  expect([actual.dtype, actual.shape]).toEqual([expected.dtype, expected.shape]);
  const numbersOf = async (tensor: Tensor) => Array.from<unknown, number>(await tensor.data(), Number);
  expect(await numbersOf(actual)).toEqual((await numbersOf(expected)).map((value) => expect.closeTo(value, 5)));
}

test('safetensors: every dtype, odd shapes and names, and metadata', async () => {
  const ctx = await open();
  const loaded = await loadTensors(ctx, file('tensors.safetensors'));
  expect(Object.keys(loaded).sort()).toEqual([...Object.keys(TENSORS), 'scalar', 'empty', ...ODD_NAMES].sort());
  for (const [dtype, tensor] of Object.entries(TENSORS))
    expect(await contentsOf(loaded[dtype])).toEqual({ dtype, ...tensor });
  expect([await loaded.scalar.array(), loaded.empty.shape]).toEqual([7, [0, 2]]);
  expect((await describeCheckpoint(ctx, file('tensors.safetensors'))).metadata).toEqual(METADATA);

  const variables = Object.fromEntries(ODD_NAMES.map((name) => [name, ctx.variable([-1])]));
  await restore(ctx, file('tensors.safetensors'), variables);
  for (const [i, name] of ODD_NAMES.entries())
    expect([await loaded[name].array(), await variables[name].read().array()], name).toEqual([[i], [i]]);
});

test('safetensors: parallel variables get the part of each replica', async () => {
  const ctx = await open();
  const path = file('parallel.safetensors');
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1', 'CPU:2'] }));
  const partsOf = (tensor: Tensor) => Promise.all(mesh.unpack(tensor).map((part) => part.array()));
  const loaded = await loadTensors(ctx, path, { device: mesh });
  expect(Object.keys(loaded).sort()).toEqual(Object.keys(PARTS).sort());

  const variables = Object.fromEntries(Object.entries(loaded).map(([name, x]) => [name, ctx.variable(zerosLike(x))]));
  await restore(ctx, path, variables);
  for (const [name, parts] of Object.entries(PARTS)) {
    expect(await partsOf(loaded[name]), name).toEqual(parts);
    expect(await partsOf(variables[name].read()), name).toEqual(parts);
  }

  const plain = { mirrored: ctx.variable([0, 0]), different: ctx.variable([0, 0]) };
  await restore(ctx, path, plain);
  expect(await plain.mirrored.read().array()).toEqual(PARTS.mirrored[0]);
  expect(await plain.different.read().array()).toEqual(PARTS.different[0]);
});

test.each(Object.keys(OPTIMIZERS))('training with %s resumes, to the step that the release took next', async (name) => {
  const ctx = await open();
  const { weights, state, step } = training(ctx, name);
  const { tensors } = await describeCheckpoint(ctx, file(`${name}.safetensors`));
  expect(Object.keys(state).sort()).toEqual(Object.keys(tensors).sort());
  await restore(ctx, file(`${name}.safetensors`), state);
  step();
  await expectClose(weights.read(), await loadNpy(ctx, file(`${name}-next.npy`)));
});

test('.npy: every dtype and layout', async () => {
  const ctx = await open();
  for (const name of [...Object.keys(TENSORS), ...Object.keys(NPY_LAYOUTS)]) {
    const dtype = name in TENSORS ? name : 'float64';
    expect(await contentsOf(await loadNpy(ctx, file(`${name}.npy`))), name).toEqual({ dtype, ...TENSORS[dtype] });
  }
});

test.each([true, false])('an exported graph gives what its function gave, with compile: %s', async (compile) => {
  const ctx = await open();
  const graph = await loadGraph(ctx, readFileSync(file('model.pb')), { compile });
  expect(graph.inputs.map(({ name }) => name)).toEqual(['images:0', 'shift:0']);
  expect([...graph.outputs].sort()).toEqual(['classes:0', 'scores:0']);
  const feeds = Object.entries(GRAPH_FEEDS).map(([name, { shape, data }]) => [name, ctx.tensor(data, { shape })]);
  const [scores, classes] = graph.run(Object.fromEntries(feeds), ['scores', 'classes']);
  const expected = await loadTensors(ctx, file('model-results.safetensors'));
  await expectClose(scores, expected.scores);
  await expectClose(classes, expected.classes);
});
