// First and second derivatives of every op, against finite differences.
import { createContext, FLOAT_TYPES, isFloat, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { checkGradients } from 'tensoryard/testing';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { dtypesOf, recordsWhere, samplesOf, upload } from './support.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext()));
afterAll(() => ctx.close());

/** Float inputs that have no gradient in TensorFlow, although the output depends on them. */
const CONSTANT_INPUTS: Record<string, number[]> = { PadV2: [2], FusedBatchNormV3: [3, 4] };
/** The same for every input. */
const STOPPING_OPS = ['StopGradient', 'OneHot', 'Range', 'Bitcast', 'Categorical'];

const differentiable = recordsWhere(
  (record) => record.gradient && record.name !== 'StatelessRandomSlice' && dtypesOf(record).some(isFloat),
);

test.each(differentiable.filter(([name]) => !STOPPING_OPS.includes(name)))('%s', async (name, record) => {
  let compared = 0;
  for (const { inputs, attrs, label } of samplesOf(
    record,
    dtypesOf(record)
      .filter((dtype) => FLOAT_TYPES.includes(dtype as 'float32'))
      .slice(-1),
  )) {
    // Finite differences see only the steps of a rounding to 16 bits. The tests of narrow dtypes have that gradient.
    if (attrs?.DstT === 'float16' || attrs?.DstT === 'bfloat16') continue;
    await ctx.tidy(async () => {
      const given = inputs.map((x) => upload(ctx, x));
      const f = (...tensors: Tensor[]) => {
        const outputs = ctx.execute(
          name,
          tensors.map((x, i) => (CONSTANT_INPUTS[name]?.includes(i) ? given[i] : x)),
          attrs,
        );
        // Squaring makes the upstream gradient vary with the inputs, so linear ops have a second derivative too.
        const floats = outputs
          .slice(0, name === 'FusedBatchNormV3' ? 1 : undefined)
          .filter(({ dtype }) => isFloat(dtype));
        return [
          ...floats,
          ...floats.map((y) => ops.mul(ops.square(y), 0.25)),
          ...(floats.length > 0 ? [] : [ops.identity(tensors.find(({ dtype }) => isFloat(dtype))!)]),
        ];
      };
      const { passed, failures } = await checkGradients(
        f,
        given.map((x) => ops.identity(x)),
        { order: 2, elements: 12 },
      );
      expect(
        failures.map(({ message }) => message),
        label,
      ).toEqual([]);
      compared += passed;
    });
  }
  expect(compared).toBeGreaterThan(0);
});

test.each(differentiable.filter(([name]) => STOPPING_OPS.includes(name)))('%s stops gradients', (name, record) => {
  const [{ inputs, attrs }] = record.samples!('float32');
  const [tensors, tape] = [inputs.map((x) => upload(ctx, x)), ctx.tape()];
  tensors.forEach((x) => tape.watch(x));
  const outputs = tape.record(() => ctx.execute(name, tensors, attrs));
  expect(tape.gradient(outputs, tensors)).toEqual(tensors.map(() => null));
});

test('a product differentiates twice at zeros', async () => {
  const x = ctx.tensor(
    [
      [0, 2, -3],
      [0, 0, 5],
      [0, 0, 0],
      [4, 2, 3],
    ],
    { dtype: 'float64' },
  );
  expect(await checkGradients((x) => ops.prod(x, 1), [x], { order: 2 })).toEqual({ passed: 24, failures: [] });
});

test('the checker reports a wrong gradient', async () => {
  const halved = (x: Tensor) => ops.mul(x, ops.stopGradient(x));
  const { passed, failures } = await checkGradients(halved, [ctx.tensor([0, 3])]);
  expect(passed).toBe(1);
  expect(failures).toMatchObject([
    { order: 1, input: 0, element: 1, message: expect.stringContaining('finite difference') },
  ]);
});

test.each(['float32', 'float64'] as const)('the checker moves large %s elements far enough', async (dtype) => {
  const x = ctx.tensor([1e4, -1e6, 1e12], { dtype });
  expect(await checkGradients((x) => ops.square(x), [x])).toEqual({ passed: 3, failures: [] });
});

test('the checker refuses a function with nothing to differentiate', async () => {
  await expect(checkGradients((x) => ops.argMax(x), [ctx.tensor([1, 2])])).rejects.toMatchObject({
    code: 'INVALID_ARGUMENT',
  });
});
