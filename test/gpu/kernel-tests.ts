// A GPU's kernels against the records' reference kernels: random calls, special values, and sizes that cross every tile.
import fc from 'fast-check';
import type { Context } from 'tensoryard';
import { isFloat } from 'tensoryard/sdk';
import { expect, test } from 'vitest';
import { CALLS } from '../cpu/kernels/calls.js';
import { Draw, ints, scalar, streamFrom, tensorOf, type Call } from '../cpu/kernels/draw.js';
import { difference, referenceOf, runOn } from '../cpu/kernels/reference.js';
import { SEED, SOAK } from '../support/soak.js';

interface GpuFixture {
  ctx: Context;
  gpu: { name: string };
}

const SMALLEST_NORMAL = 2 ** -126;

export async function check({ ctx, gpu }: GpuFixture, call: Call): Promise<void> {
  const running = ctx.device(gpu, () => runOn(ctx, call));
  const wanted = referenceOf(call);
  const label = `${call.name} ${call.inputs.map(({ dtype, shape }) => `${dtype}[${shape}]`).join(' ')} ${JSON.stringify(call.attrs)}`;
  (await running).forEach(({ shape, data }, i) => {
    expect(shape, label).toEqual(wanted[i].shape);
    expect(difference(data, wanted[i], call.exact), label).toBeUndefined();
  });
}

function noise(...shape: number[]) {
  const next = streamFrom(shape.length + shape[0]);
  return tensorOf('float32', shape, () => (next() - 0.5) / 2);
}

const floats = (values: readonly number[], shape = [values.length]) => tensorOf('float32', shape, (i) => values[i]);

/** @param adapt Makes a call one that the device has a kernel for. */
export function testRandomCalls(
  fixture: GpuFixture,
  names: readonly string[],
  large: boolean,
  numRuns: number,
  adapt = (call: Call) => call,
): void {
  test.each(names.map((name, index) => ({ name, index })))('$name', { timeout: 60_000 * SOAK }, ({ name, index }) => {
    const property = fc.asyncProperty(fc.noBias(fc.gen()), (generate) =>
      check(fixture, adapt({ name, ...CALLS[name](new Draw(generate, large), name) })),
    );
    return fc.assert(property, { seed: SEED + index, numRuns, endOnFailure: true });
  });
}

export function testValues(fixture: GpuFixture): void {
  const SPECIAL = [0, -0, 1, -1, 0.5, -0.5, 2, -2.5, 3, -3, 17, -17, 1e-30, 1e30, -1e30, Infinity, -Infinity, NaN];

  test.each('Pow FloorMod RealDiv Mul Sub Maximum Minimum Less LessEqual Equal NotEqual'.split(' '))(
    '%s of every pair of special values',
    (name) => check(fixture, { name, inputs: [floats(SPECIAL, [SPECIAL.length, 1]), floats(SPECIAL)] }),
  );

  // The bounds of docs/gpu.md, which are relative but for those of the waves.
  test.each([
    ...Object.entries({ Exp: 1e-5, Expm1: 1e-5, Log: 1e-6, Log1p: 1e-6, Tanh: 1e-6, Erf: 1e-6, Sqrt: 1e-6, Round: 0 }),
    ...Object.entries({ RealDiv: 1e-6, Pow: 2e-5, Sin: 2e-7, Cos: 2e-7 }),
  ] as [string, number][])('%s is within %d at every magnitude', async (name, bound) => {
    const next = streamFrom(1);
    const spread = Array.from({ length: 20_000 }, (_, i) => (next() - 0.5) * (i % 2 ? 2 ** (240 * next() - 120) : 16));
    const x = floats([...SPECIAL, ...spread.filter((value) => Math.abs(value) >= SMALLEST_NORMAL)]);
    const second = floats(Array.from(x.data, () => 8 * (next() - 0.5)));
    const call = { name, inputs: name === 'Pow' || name === 'RealDiv' ? [x, second] : [x] };
    const [[{ data }], [wanted]] = [
      await fixture.ctx.device(fixture.gpu, () => runOn(fixture.ctx, call)),
      referenceOf(call),
    ];
    const scaleOf = (want: number) => (name === 'Sin' || name === 'Cos' ? 1 : Math.abs(want));
    const wrong = [...(wanted.data as Float32Array)].flatMap((want, i) => {
      const got = data[i] as number;
      const isClose = Math.abs(got - want) <= bound * scaleOf(want) + SMALLEST_NORMAL && Number.isFinite(want);
      return Object.is(got, want) || isClose ? [] : `${name}(${call.inputs[0].data[i]}) is ${got}, not ${want}`;
    });
    expect(wrong.slice(0, 5)).toEqual([]);
  });

  test('long sums keep their accuracy', async () => {
    await check(fixture, { name: 'Sum', inputs: [tensorOf('float32', [1_000_000], () => 0.1), scalar(0)] });
    await check(fixture, {
      name: 'Mean',
      inputs: [tensorOf('int32', [300, 3], (i) => (i % 3 ? 1 : -1) * (2e9 + i)), scalar(0)],
    });
    await check(fixture, { name: 'Softmax', inputs: [tensorOf('float32', [200_000], (i) => (i === 0 ? 17 : 0))] });
    await check(fixture, { name: 'ArgMax', inputs: [noise(3, 9000), scalar(1)], attrs: { output_type: 'int32' } });
    const steps = tensorOf('int32', [2, 17_000, 3], (i) => i % 7);
    await check(fixture, { name: 'Cumsum', inputs: [steps, scalar(1)], attrs: { reverse: true, exclusive: true } });
  });

  test.each(['float32', 'int32'] as const)('many segments of %s are summed', (dtype) => {
    const data = isFloat(dtype) ? noise(3000, 5) : tensorOf(dtype, [3000, 5], (i) => i - 99);
    const ids = tensorOf('int32', [3000], (i) => ((i * 7) % 101) - 1);
    return check(fixture, { name: 'UnsortedSegmentSum', inputs: [data, ids, scalar(100)] });
  });

  test('sums of many segments do not depend on the order of the rows', async () => {
    const next = streamFrom(2);
    const values = Array.from({ length: 4000 }, (_, i) => (next() - 0.5) * 2 ** (12 * next() + 5 * (i % 40) - 100));
    const sums = async (rows: number[]) => {
      const inputs = [floats(rows.map((row) => values[row])), ints(rows.map((row) => row % 40)), scalar(40)];
      const [{ data }] = await fixture.ctx.device(fixture.gpu, () =>
        runOn(fixture.ctx, { name: 'UnsortedSegmentSum', inputs }),
      );
      return [...(data as Float32Array)];
    };
    const forwards = await sums([...values.keys()]);
    expect(await sums([...values.keys()].reverse())).toEqual(forwards);
    const exact = (id: number) => values.reduce((sum, x, row) => (row % 40 === id ? sum + Math.fround(x) : sum), 0);
    expect(forwards.map((sum, id) => sum / exact(id))).toEqual(forwards.map(() => expect.closeTo(1, 6)));
  });

  test('every pair of special values is summed as a segment', () => {
    const pairs = [...SPECIAL, 3e38].flatMap((x, _, all) => all.flatMap((y) => [x, y]));
    const inputs = [floats(pairs), ints(pairs.map((_, i) => i >> 1)), scalar(pairs.length / 2)];
    return check(fixture, { name: 'UnsortedSegmentSum', inputs, exact: true });
  });

  test('a cast to int32 saturates, and takes NaN for zero', async () => {
    const inputs = [floats([-2.5, 2 ** 31 - 128, 2 ** 31, Infinity, -(2 ** 32), -Infinity, NaN])];
    const call = { name: 'Cast', inputs, attrs: { DstT: 'int32' } };
    const [{ data }] = await fixture.ctx.device(fixture.gpu, () => runOn(fixture.ctx, call));
    expect([...data]).toEqual([-2, 2 ** 31 - 128, 2 ** 31 - 1, 2 ** 31 - 1, -(2 ** 31), -(2 ** 31), 0]);
  });
}

export function testTiles(fixture: GpuFixture): void {
  test.each([false, true])('products that cross every tile (transposed: %s)', async (flips) => {
    for (const [rows, depth, columns] of [
      [70, 259, 67],
      [131, 37, 13],
      [19, 4500, 21],
      [1, 300, 131],
    ]) {
      const inputs = flips ? [noise(depth, rows), noise(columns, depth)] : [noise(rows, depth), noise(depth, columns)];
      await check(fixture, { name: 'MatMul', inputs, attrs: { transpose_a: flips, transpose_b: flips } });
    }
  });

  test('broadcast batches of integers', () => {
    const [a, b] = [tensorOf('int32', [2, 1, 9, 20], (i) => i * 99_991), tensorOf('int32', [3, 20, 7], (i) => 77 - i)];
    return check(fixture, { name: 'BatchMatMulV2', inputs: [a, b] });
  });

  test('so many tiles that each is larger', () => {
    const [a, b] = [tensorOf('int32', [256, 65, 3], (i) => i % 1009), tensorOf('int32', [3, 17], (i) => 20 - i)];
    return check(fixture, { name: 'BatchMatMulV2', inputs: [a, b] });
  });

  test.each([
    { result: [3, 7, 5, 19], attrs: { strides: [1, 2, 3, 1], padding: 'SAME' } },
    { result: [3, 9, 12, 19], attrs: { strides: [1, 1, 1, 1], dilations: [1, 2, 3, 1], padding: 'VALID' } },
  ])('convolutions with $attrs', async ({ result, attrs }) => {
    const [x, w, dy] = [noise(3, 13, 15, 5), noise(3, 2, 5, 19), noise(...result)];
    await check(fixture, { name: 'Conv2D', inputs: [x, w], attrs });
    await check(fixture, { name: 'Conv2DBackpropInput', inputs: [ints(x.shape), w, dy], attrs });
    await check(fixture, { name: 'Conv2DBackpropFilter', inputs: [x, ints(w.shape), dy], attrs });
  });

  test.each([5, 44, 724])('each way to broadcast, in maps with %i columns', async (columns) => {
    const whole = [4, 6, columns];
    for (const shape of [whole, [], [columns], [6, 1], [4, 1, 1], [4, 1, columns]])
      await check(fixture, { name: 'Sub', inputs: [noise(...whole), tensorOf('float32', shape, (i) => i)] });
  });

  test('transpositions', async () => {
    await check(fixture, { name: 'Transpose', inputs: [noise(70, 45), ints([1, 0])], exact: true });
    await check(fixture, { name: 'Transpose', inputs: [noise(2, 33, 3, 17), ints([2, 3, 0, 1])], exact: true });
  });
}
