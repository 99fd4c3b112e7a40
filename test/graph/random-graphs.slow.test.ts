// Random programs give the same results traced as op by op, and leave nothing behind.
import fc from 'fast-check';
import type { Context, DType, Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import * as ops from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { download } from '../ops/support.js';
import { mismatch } from '../oracle/recorded.js';
import { expectNoLeaks, open, seededRandom } from '../support/core.js';
import { runs } from '../support/soak.js';
import { addGroup, HOMES } from './homes.js';
import { pick, programs, randomIntegers, run, toleranceFor, type Program, type Size } from './random-programs.js';

test.each([
  { name: 'tiny tensors on one device', size: { min: 1, max: 9 }, homes: [], count: 100 },
  { name: 'tensors that the threads share', size: { min: 130, max: 260 }, homes: [], count: 10 },
  { name: 'layers and the moves around them', size: { min: 7, max: 70, layers: true }, homes: [], count: 40 },
  { name: 'two CPU devices', size: { min: 1, max: 90 }, homes: ['a CPU device'], count: 30 },
  {
    name: 'a device with few kernels',
    size: { min: 1, max: 5 },
    homes: ['a CPU device', 'a device with few kernels'],
    count: 30,
  },
  { name: 'a logging device', size: { min: 1, max: 5 }, homes: ['a logging device'], count: 30 },
  { name: 'a wrapper that compiles', size: { min: 1, max: 5 }, homes: ['a wrapper that compiles'], count: 30 },
  { name: 'a custom device', size: { min: 1, max: 5 }, homes: ['a custom device'], count: 30 },
])('$name', async ({ size, homes, count }) => {
  const ctx = await open({ cpus: 2, threads: 2 });
  const devices = ['CPU:0'];
  for (const home of homes) devices.push(await HOMES[home](ctx));
  await expectAgreement(ctx, size, count, (program, traces) => run(ctx, devices, program, traces));
});

test.each([false, true])('a parallel device (logged: %s)', async (logged) => {
  const ctx = await open();
  const mesh = await addGroup(ctx);
  const { name } = logged ? await ctx.register(loggingDevice({ over: mesh, sink() {} })) : mesh;
  await expectAgreement(ctx, { min: 1, max: 5 }, 30, (program, traces) =>
    ctx.device(name, () => run(ctx, [name], program, traces, mesh)),
  );
});

async function expectAgreement(
  ctx: Context,
  size: Size,
  count: number,
  resultsOf: (program: Program, traces: boolean) => ReturnType<typeof run>,
): Promise<void> {
  const property = fc.property(programs(size), (program) => {
    const [eager, traced] = [resultsOf(program, false), resultsOf(program, true)];
    expect(traced.map(({ device }) => device)).toEqual(eager.map(({ device }) => device));
    expect(traced.flatMap((got, i) => mismatch(got, eager[i], toleranceFor(program)) ?? [])).toEqual([]);
    expect(ctx.memory().tensors).toBe(0);
  });
  fc.assert(property, runs(count));
  await expectNoLeaks(ctx);
}

describe.each(HAS_BLAS ? [false, true] : [false])('fused kernels of any size (BLAS: %s)', (blas) => {
  const length = fc.oneof(
    fc.integer({ min: 0, max: 9 }),
    fc.integer({ min: 10, max: 70 }),
    fc.integer({ min: 71, max: 200 }),
  );
  const sketch = fc.record({
    lengths: fc.tuple(length, length, length),
    flags: fc.array(fc.boolean(), { minLength: 8, maxLength: 8 }),
    dtype: fc.constantFrom<DType>('float32', 'float64'),
    n: fc.nat(59),
  });
  type Sketch = typeof sketch extends fc.Arbitrary<infer Value> ? Value : never;
  /** The shapes of the operands, and the op. */
  type Core = (sketch: Sketch) => [number[][], (...operands: Tensor[]) => Tensor];

  const image: (op: typeof ops.conv2d) => Core =
    (op) =>
    ({ lengths: [a, b, c], flags, n }) => [
      [
        [1 + (n % 3), 3 + (a % 20), 3 + (b % 20), 1 + (c % 9)],
        [1 + (n % 3), 1 + (a % 3), 1 + (c % 9), 1 + (b % 19)],
      ],
      (x, w) => op(x, w, { strides: flags[0] ? 2 : 1, padding: flags[1] ? 'SAME' : 'VALID' }),
    ];
  const CORES: Record<string, Core> = {
    'a tail on matMul': ({ lengths: [m, k, n], flags: [transposeA, transposeB, batched] }) => [
      [[...(batched ? [2] : []), ...(transposeA ? [k, m] : [m, k])], transposeB ? [n, k] : [k, n]],
      (a, b) => ops.matMul(a, b, { transposeA, transposeB }),
    ],
    'a tail on conv2d': image(ops.conv2d),
    'a tail on depthwiseConv2d': image(ops.depthwiseConv2d),
    'a head on a reduction': ({ lengths: [a, b, c], flags, n }) => {
      const shape = [a % 7, b, c];
      const axes = [0, 1, 2].filter((axis) => flags[axis]);
      return [
        [shape, shape.map((each, axis) => ((n >> axis) & 1 ? each : 1))],
        (x, y) => pick([ops.sum, ops.max, ops.min, ops.mean], n >> 3)(ops.abs(ops.sub(x, y)), axes),
      ];
    },
  };

  test.each(Object.keys(CORES))('%s', async (name) => {
    const ctx = await open({ cpus: 1, threads: 2, blas: blas && { everySize: true } });
    const agrees = (sketch: Sketch) => {
      const random = seededRandom(sketch.n);
      const make = (shape: number[]) => randomIntegers(ctx, shape, sketch.dtype, random);
      const [shapes, core] = CORES[name](sketch);
      const operands = shapes.map(make);
      const { shape } = core(...operands);
      const other = make(shape.map((each, axis) => (sketch.flags[4 + axis] ? each : 1)));
      const f = (other: Tensor, ...operands: Tensor[]) => ops.abs(ops.sub(ops.mul(core(...operands), 2), other));
      using traced = ctx.fn(f);
      expect(mismatch(download(traced(other, ...operands)), download(f(other, ...operands)))).toBeUndefined();
    };
    fc.assert(
      fc.property(sketch, (sketch) => ctx.tidy(() => agrees(sketch))),
      runs(25),
    );
    await expectNoLeaks(ctx);
  });
});
