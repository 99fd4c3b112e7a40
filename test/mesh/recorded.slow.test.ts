// Every recorded case, with its gradients, under random layouts.
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { upload } from '../ops/support.js';
import { faultsOfOp, RECORDED_OPS } from '../oracle/faults.js';
import { GRIDS, openMesh, randomLayout, seeded } from './support.js';

describe.each(Object.entries(GRIDS))('on a %s mesh', (name, axes) => {
  let ctx, mesh;
  beforeAll(async () => ({ ctx, mesh } = await openMesh(axes)));
  afterAll(() => ctx.close());

  test.each(RECORDED_OPS)('%s', async (op) => {
    const draw = seeded(RECORDED_OPS.indexOf(op) + 1000 * parseInt(name) + Number(process.env.MESH_SEED ?? 0));
    const put = (value) => mesh.distribute(upload(ctx, value, 'CPU:0'), randomLayout(draw, axes, value.shape.length));
    const target = { name: mesh.name, put, partsOf: (tensor) => [tensor] };
    // A shape needs no device, so it stays on the host.
    const isMeasure = ['Shape', 'Size', 'Rank'].includes(op);
    expect((await faultsOfOp(ctx, target, op)).filter((fault) => !(isMeasure && fault.endsWith('CPU:0')))).toEqual([]);
  });
});
