import {
  adamW,
  clipByGlobalNorm,
  createContext,
  encodeData,
  decodeData,
  globalNorm,
  grad,
  valueAndGrad,
  wrapDevice,
} from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { add, cast, matMul, mul, round, square, sum } from 'tensoryard/ops';
import { afterEach, beforeEach, expect, test } from 'vitest';

let ctx;
beforeEach(async () => (ctx = await createContext()));
afterEach(() => ctx.close());

test('adamW decays the weights that it is told to', async () => {
  const [w, b] = [ctx.variable([2]), ctx.variable(2)];
  const optimizer = adamW({ w, b }, { learningRate: 0.1, weightDecay: ({ shape }) => (shape.length > 0 ? 0.5 : 0) });
  optimizer.minimize(() => add(sum(square(w)), square(b)));
  expect((await w.read().array())[0]).toBeCloseTo(2 * (1 - 0.05) - 0.1, 6);
  expect(await b.read().array()).toBeCloseTo(1.9, 6);
  expect(() => adamW(w, { weightDecay: -1 })).toThrow(/weightDecay is -1/);
});

test('the state of a 16-bit variable is float32, so that epsilon does not vanish', async () => {
  const w = ctx.variable([1, 0], { dtype: 'float16' });
  const optimizer = adamW(w, { learningRate: 0.25, weightDecay: 0 });
  ctx.fn(() => optimizer.minimize(() => sum(square(w))))();
  expect(await w.read().array()).toEqual([0.75, 0]);
  expect(optimizer.state.v.dtype).toBe('float32');
});

test('clipByGlobalNorm scales all gradients alike, and only if they are too large', async () => {
  const gradients = { a: ctx.tensor([300], { dtype: 'float16' }), rest: [ctx.tensor(400), null] };
  const before = ctx.memory().tensors;
  const clipped = clipByGlobalNorm(gradients, 5);
  expect(ctx.memory().tensors).toBe(before + 2);
  expect([await clipped.a.array(), await clipped.rest[0].array(), clipped.rest[1]]).toEqual([[3], 4, null]);
  expect(await globalNorm(clipByGlobalNorm(gradients, 1000)).array()).toBe(500);
  expect(() => clipByGlobalNorm(gradients, 0)).toThrow(/limit is 0/);
});

test('valueAndGrad passes an auxiliary result on', async () => {
  const { value, grad, aux } = valueAndGrad((x) => ({ value: square(x), aux: { twice: mul(x, 2), note: 'kept' } }))(
    ctx.tensor(4),
  );
  expect([await value.array(), await grad.array(), await aux.twice.array(), aux.note]).toEqual([16, 8, 8, 'kept']);
});

test.each(['float16', 'bfloat16'] as const)(
  'autocast computes products and their gradients in %s, and the rest in float32',
  async (dtype) => {
    const device = await ctx.register(autocastDevice({ name: 'AMP:0', over: 'CPU:0', dtype }));
    const rounded = (x) => decodeData(dtype, encodeData(dtype, [x]))[0] as number;
    const [w, x] = [ctx.variable([[1.2345]], { device }), ctx.tensor([[2.3456]], { device })];
    const forward = (x) => ctx.tidy(() => add(matMul(x, w), 1e-5));
    const backward = (x) => grad(() => forward(x))(w);
    const before = ctx.memory().tensors;
    for (const trace of [(f) => f, (f) => ctx.fn(f)]) {
      using y = trace(forward)(x);
      using dw = trace(backward)(x);
      expect(y.dataSync()[0]).toBe(Math.fround(rounded(rounded(1.2345) * rounded(2.3456)) + Math.fround(1e-5)));
      expect([dw.dtype, dw.dataSync()[0]]).toEqual(['float32', rounded(2.3456)]);
    }
    expect(ctx.memory().tensors).toBe(before);
  },
);

test('a wrapper can change dtypes with the typed functions, and a traceable one is called only while tracing', async () => {
  let calls = 0;
  const execute = (op, next) => (
    calls++,
    next({ ...op, inputs: op.inputs.map((x) => cast(round(x), 'int32')) }).map((y) => cast(y, 'float32'))
  );
  const x = ctx.tensor([2.6], { device: await ctx.register(wrapDevice({ name: 'Q:0', traceable: true, execute })) });
  const f = ctx.fn((x) => square(x));
  for (const each of [square, f, f, f]) {
    using y = each(x);
    expect(await y.array()).toEqual([9]);
  }
  expect([calls, ctx.memory().tensors]).toEqual([2, 1]);
});
