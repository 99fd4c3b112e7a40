// float16, bfloat16 and int8 on CPU devices, against the reference kernels.
import fc from 'fast-check';
import { createContext, type DType } from 'tensoryard';
import { hasFastKernel } from 'tensoryard/devices/cpu';
import { decodeData, DTYPES, encodeData, widen, type HostTensor, type ValueType } from 'tensoryard/sdk';
import { afterAll, describe, expect, test } from 'vitest';
import { runs } from '../support/soak.js';
import { CALLS } from './kernels/calls.js';
import { Draw, ints, streamFrom, tensorOf, type Call } from './kernels/draw.js';
import { referenceOf, resolve } from './kernels/reference.js';

const ctx = await createContext({ threads: 2, blas: false });
afterAll(() => ctx.close());

const HALVES = ['float16', 'bfloat16'] as const;
const isHalf = (dtype: DType) => dtype === 'float16' || dtype === 'bfloat16';
const upload = ({ dtype, shape, data }: HostTensor) => ctx.tensor(data, { dtype, shape, bits: isHalf(dtype) });

/** The outputs as the device stores them. */
function run({ name, inputs, attrs }: Call) {
  return ctx.tidy(() =>
    Promise.all(ctx.execute(name, inputs.map(upload), attrs).map((y) => y.data({ bits: isHalf(y.dtype) }))),
  );
}

function isGenerated(call: Call): boolean {
  const { record, inputs, attrs } = resolve(call);
  return hasFastKernel(record, { name: call.name, inputs, attrs, outputs: record.infer({ inputs, attrs }) });
}

async function expectSameBits(call: Call): Promise<void> {
  expect(isGenerated(call)).toBe(true);
  const [[got], [{ data }]] = [await run(call), referenceOf(call)];
  expect((data as Uint16Array).findIndex((want, i) => !Object.is(got[i], want))).toBe(-1);
}

describe.each(HALVES)('a cast', (dtype) => {
  const patterns = tensorOf(dtype, [65_536], (i) => i);

  test.each(['float32', 'float64', 'float16', 'bfloat16', 'int32', 'int8', 'bool'])(`of every ${dtype} to %s`, (DstT) =>
    expectSameBits({ name: 'Cast', inputs: [patterns], attrs: { DstT } }),
  );

  test(`to ${dtype} rounds every value, every tie and their neighbours`, async () => {
    const values = decodeData(dtype, patterns.data) as Float32Array;
    // The last tie is with the value that would follow the greatest.
    const stepAfter = (i: number) =>
      Number.isFinite(values[i + 1]) ? values[i + 1] - values[i] : values[i] - values[i - 1];
    const ties = values.map((value, i) => value + stepAfter(i) / 2);
    const anywhere = new Uint32Array(values.length).map((_, i) => Math.imul(i, 0x9e3779b1));
    for (const centres of [values, ties, anywhere]) {
      const words = new Uint32Array(centres.buffer);
      const data = new Float32Array(
        new Uint32Array(3 * words.length).map((_, i) => words[Math.floor(i / 3)] + (i % 3) - 1).buffer,
      );
      await expectSameBits({
        name: 'Cast',
        inputs: [{ dtype: 'float32', shape: [data.length], data }],
        attrs: { DstT: dtype },
      });
    }
  });
});

test.each([...HALVES, 'float32', 'int32', 'uint8'])('every int8 is cast to %s', (DstT) =>
  expectSameBits({ name: 'Cast', inputs: [tensorOf('int8', [259], (i) => i)], attrs: { DstT } }),
);

test.each(HALVES)('a large %s matrix is transposed', (dtype) =>
  expectSameBits({ name: 'Transpose', inputs: [tensorOf(dtype, [3, 45, 27], (i) => i), ints([0, 2, 1])] }),
);

test.each(HALVES)('uniform %s values are those of the reference', (dtype) =>
  expectSameBits({ name: 'StatelessRandomUniform', inputs: [ints([5003]), ints([3, 4])], attrs: { dtype } }),
);

/** The call with `dtype` as its main type, if it was drawn for the wide one. */
function narrowed(call: Call, dtype: ValueType): Call | undefined {
  const { record, attrs } = resolve(call);
  if (attrs.T !== widen(dtype) || !record.attrs.T.allowed?.includes(dtype)) return undefined;
  const listLength = call.inputs.length - record.inputs.length + 1;
  const types = record.inputs.flatMap(({ type, count }) => Array<string>(count ? listLength : 1).fill(type));
  const convert = (x: HostTensor) => ({ ...x, dtype, data: encodeData(dtype, x.data as Float32Array) });
  return { ...call, inputs: call.inputs.map((x, i) => (types[i] === 'T' ? convert(x) : x)) };
}

test.each(Object.keys(CALLS))('%s is right in narrow dtypes, and is not left to its reference kernel', async (name) => {
  const property = fc.asyncProperty(fc.noBias(fc.gen()), async (generate) => {
    const wide = { name, ...CALLS[name](new Draw(generate, false), name) };
    for (const dtype of [...HALVES, 'int8'] as const) {
      const call = narrowed(wide, dtype);
      if (!call) continue;
      if (isGenerated(wide) && !isGenerated(call))
        expect(ctx.tidy(() => ctx.explain(name, call.inputs.map(upload), call.attrs).by)).toBe('decomposition');
      const results = await run(call);
      referenceOf(call).forEach((want, k) => {
        const [got, values] = [results[k], want.data].map((data) => decodeData(want.dtype, data) as Float32Array);
        // An error of float32's size can move a result to the next narrow value.
        const step = call.exact ? 0 : (DTYPES[want.dtype as ValueType].epsilon ?? 0);
        const isClose = (value: number, i: number) =>
          Object.is(value, got[i]) || (step > 0 && Math.abs(value - got[i]) <= (step + 1e-5) * Math.abs(value) + 1e-5);
        expect(
          values.findIndex((value, i) => !isClose(value, i)),
          `${dtype} ${call.inputs.map(({ shape }) => `[${shape}]`)}`,
        ).toBe(-1);
      });
    }
  });
  await fc.assert(property, { ...runs(8), endOnFailure: true });
});

test.each(HALVES)('a long sum of %s accumulates in float32', async (dtype) => {
  const next = streamFrom(1);
  const x = {
    dtype,
    shape: [1, 20_000],
    data: encodeData(
      dtype,
      Array.from({ length: 20_000 }, () => Math.floor(next() * 3)),
    ),
  };
  for (const call of [
    { name: 'Sum', inputs: [x, ints([1])] },
    { name: 'MatMul', inputs: [x, x], attrs: { transpose_b: true } },
  ])
    expect((await run(call))[0]).toEqual(referenceOf(call)[0].data);
});

test.each(HALVES)('in %s, a NaN is the extreme only if it comes first', async (dtype) => {
  const rows = [
    [1, 5, NaN, -2, 0],
    [NaN, 5, 1, -2, 0],
    [-Infinity, NaN, -Infinity, -Infinity, NaN],
  ];
  const found = (name: string) =>
    ctx.tidy(() => ctx.execute(name, [ctx.tensor(rows, { dtype }), 1], { output_type: 'int32' })[0].array());
  expect(await found('ArgMax')).toEqual([1, 0, 0]);
  expect(await found('ArgMin')).toEqual([3, 0, 0]);
});
