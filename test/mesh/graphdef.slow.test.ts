import * as T from 'tensoryard/ops';
import { exportGraph, loadGraph, wire } from 'tensoryard/plugins/graphdef';
import 'tensoryard/testing/vitest';
import { afterEach, beforeEach, expect, test } from 'vitest';
import { encode, expectOutputs, node, placeholder, RECORDED_GRAPHS, recordedGraph } from '../graphdef/graphs.js';
import { openMesh } from './support.js';

let ctx, mesh;
beforeEach(async () => ({ ctx, mesh } = await openMesh({ data: 2 })));
afterEach(() => ctx.close());

test.each(RECORDED_GRAPHS)("%s gives TensorFlow's results from a split batch", async (name) => {
  const { path, x, outputs } = recordedGraph(name);
  const graph = await loadGraph(ctx, path, { devices: 'clear' });
  const batch = mesh.distribute(ctx.tensor(x.data, { dtype: x.dtype, shape: x.shape }), ['data']);
  await expectOutputs(graph.run({ 'x:0': batch }, Object.keys(outputs)), outputs);
});

test.each([true, false])(
  'split inputs decide shapes and assertions as whole values (compiled: %s)',
  async (compile) => {
    const nodes = [
      placeholder('x', [-1]),
      placeholder('shape', [2], 'int32'),
      node('finite', 'CheckNumerics', ['x'], { message: { s: Buffer.from('x is wild') } }),
      node('y', 'Reshape', ['finite', 'shape'], { Tshape: { type: wire.encodeType('int32') } }),
    ];
    const graph = await loadGraph(ctx, encode(nodes), { compile });
    const run = (x) =>
      graph.run({ x: mesh.distribute(x, ['data']), shape: mesh.distribute(Int32Array.of(2, 3), ['data']) }, ['y'])[0];
    expect(await run([1, 2, 3, 4, 5, 6]).array()).toEqual([
      [1, 2, 3],
      [4, 5, 6],
    ]);
    expect(run([1, 2, 3, 4, 5, 6])).toHaveLayout(['data']);
    await expect(async () => run([1, 2, 3, 4, 5, NaN]).data()).rejects.toThrow('x is wild');
  },
);

test('an export freezes whole values, and refuses by name to give a tensor on a mesh', async () => {
  const x = mesh.distribute([1, 2, 3], ['data']);
  const bytes = await ctx.device(mesh, () => exportGraph(ctx, (y) => T.sum(T.square(y)), { inputs: { x } }));
  expect(await (await loadGraph(ctx, bytes)).run({ x }, ['Identity'])[0].array()).toBe(14);
  const w = ctx.variable(x);
  for (const f of [
    (y) => T.sum(T.mul(y, x)),
    (y) => T.sum(T.mul(y, w)),
    (y) => T.sum(T.square(mesh.distribute(y, ['data']))),
  ]) {
    const graph = await loadGraph(ctx, await exportGraph(ctx, f, { inputs: { x } }));
    expect(await graph.run({ x: [3, 5, 7] }, ['Identity'])[0].array()).toBe(await f(ctx.tensor([3, 5, 7])).array());
  }
  for (const f of [(y) => mesh.distribute(y, ['data']), () => w.read()])
    await expect(exportGraph(ctx, f, { inputs: { x } })).rejects.toMatchObject({
      code: 'UNIMPLEMENTED',
      message: expect.stringContaining('MESH:0'),
    });
});
