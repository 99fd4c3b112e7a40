// What a mesh's user reads when an assertion fails, or a call is wrong.
import { meshDevice } from 'tensoryard/devices/mesh';
import { dataParallelStep, shardedInference } from 'tensoryard/devices/parallel';
import { exp, matMul, ones, sum } from 'tensoryard/ops';
import { addFakeDevices, assertCommunicates, assertLayout, assertRunsOn, record } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectThrow, open } from '../support/core.js';

async function setUp(supports?: string[]) {
  const ctx = await open();
  const devices = await addFakeDevices(ctx, { count: 2, supports });
  const mesh = await ctx.register(meshDevice({ axes: { data: 2 }, devices }));
  return { ctx, mesh, x: mesh.distribute(ones(ctx, [2, 2]), ['data']) };
}

test('a wrong layout is shown as it was given', async () => {
  const { x } = await setUp();
  expectThrow(() => assertLayout(x, 'data' as never), 'INVALID_ARGUMENT', "the layout is 'data'", "['data', null]");
  expectThrow(() => assertLayout(x, { axes: [], partial: 'data' as never }), 'INVALID_ARGUMENT', 'two arrays');
  expectThrow(() => assertLayout(x, ['dta']), 'INVALID_ARGUMENT', "assertLayout: the mesh has no axis 'dta'");
});

test('collectives that are missing or unwanted are explained', async () => {
  const { ctx, mesh, x } = await setUp();
  const partial = record(ctx, () => sum(x));
  expect(() => assertCommunicates(partial, { kinds: ['allReduce'] })).toThrow(/no collectives.*needs its total/);
  const gathered = record(ctx, () => matMul(x, x));
  expect(() => assertCommunicates(gathered, { kinds: [] })).toThrow(
    'Expected it not to communicate, but it made 1 collective of 16 bytes',
  );
  expect(new Set(gathered.ops.map(({ through }) => through.join()))).toEqual(new Set([mesh.name]));
});

test("a fallback passes through the mesh, and shows when the mesh's devices are named", async () => {
  const { ctx, mesh, x } = await setUp(['Neg']);
  const run = record(ctx, () => exp(x));
  assertRunsOn(run, mesh);
  expect(() => assertRunsOn(run, mesh.devices)).toThrow('Exp ran on CPU:0 through MESH:0 (GPU:0 declined');
});

test("the parallel device's steps point a mesh to distribute", async () => {
  const { mesh } = await setUp();
  expectThrow(() => dataParallelStep(mesh as never, {} as never), 'INVALID_ARGUMENT', 'is a mesh', 'mesh.distribute');
  expectThrow(() => shardedInference(mesh as never, exp), 'INVALID_ARGUMENT', 'is a mesh', 'mesh.distribute');
});
