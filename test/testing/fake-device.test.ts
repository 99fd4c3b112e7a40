// Fake devices with narrow dtypes, a lower precision, or no values at all.
import { ALL_TYPES } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, attention, cast, fill, matMul } from 'tensoryard/ops';
import { addFakeDevices, fakeDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectReject, open } from '../support/core.js';

test('it stores a narrow dtype only if that is listed', async () => {
  const ctx = await open();
  const plain = await ctx.register(fakeDevice());
  const narrow = await ctx.register(fakeDevice({ name: 'GPU:1', dtypes: ALL_TYPES, properties: { model: 'X1' } }));
  const x = ctx.tensor([1, 256], { dtype: 'bfloat16' });
  for (const device of [plain, narrow]) expect(await ctx.device(device, () => add(x, 1)).array()).toEqual([2, 256]);
  expect([plain.executed(), narrow.executed()]).toEqual([[], ['AddV2']]);
  expect(ctx.listDevices().at(-1)!.properties).toEqual({ model: 'X1' });
});

test('with a precision it rounds what it is given and what it computes', async () => {
  const ctx = await open();
  const device = await ctx.register(fakeDevice({ precision: { float32: 'bfloat16' } }));
  expect(await add(ctx.tensor([1.001, 256], { device }), 1).array()).toEqual([2, 256]);
});

test('without values it plans a model of 100 GB, and refuses to be read', async () => {
  const ctx = await open();
  const device = await ctx.register(fakeDevice({ values: false, properties: { memoryBytes: 110e9 } }));
  const layer = () => ctx.device(device, () => fill(ctx, [25_000, 10_000], 0));
  const weights = Array.from({ length: 100 }, layer);
  expect(ctx.memory().devices[device.name].bytes).toBe(100e9);
  const y = matMul(weights[0], weights[1], { transposeA: true });
  await y.ready();
  expect(y.shape).toEqual([10_000, 10_000]);
  await expectReject(y.data(), 'FAILED_PRECONDITION', 'no values');
  const overflow = async () => (Array.from({ length: 10 }, layer), ctx.sync());
  await expectReject(overflow(), 'RESOURCE_EXHAUSTED');
});

test('64 of them run collectives and composite ops in any dtype', async () => {
  const ctx = await open();
  const components = await addFakeDevices(ctx, { count: 64, values: false });
  const group = await ctx.register(parallelDevice({ components }));
  const q = ctx.device(group, () => cast(fill(ctx, [8, 16, 2048, 128], 0), 'bfloat16'));
  const total = group.allReduce(attention(q, q, q, { causal: true }));
  await total.ready();
  expect(total).toMatchObject({ dtype: 'bfloat16', shape: [8, 16, 2048, 128] });
  expect(components[63].executed().at(-1)).toMatch(/Attention$/);
});

test("a near miss of an op's name in supports gets a warning", async () => {
  const warnings: string[] = [];
  const ctx = await open({ onWarning: (message) => void warnings.push(message) });
  const gpu = await ctx.register(fakeDevice({ supports: ['Add', 'MatMul', 'AnOpDefinedLater'] }));
  expect(warnings).toEqual([expect.stringContaining('Add, which is not an op. Is it meant for AddV2?')]);
  ctx.device(gpu, () => matMul(ctx.tensor([[2]]), [[3]]));
  expect(gpu.executed()).toEqual(['MatMul']);
});
