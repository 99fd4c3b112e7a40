// grad, custom gradients and the optimizers, on every kind of device.
import {
  adam,
  createContext,
  customGradient,
  grad,
  PRIMITIVE_OPS,
  sgd,
  valueAndGrad,
  type Context,
  type Tensor,
  type Variable,
} from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';
import { referenceDevice } from '../ops/support.js';

let ctx: Context;
beforeEach(async () => void (ctx = await createContext({ cpus: 2, fallback: false })));
afterEach(() => ctx.close());

const near = (values: number[]) => values.map((value) => expect.closeTo(value, 5));
const refusal = (words: string) =>
  expect.objectContaining({ code: 'INVALID_ARGUMENT', message: expect.stringContaining(words) });

describe('grad', () => {
  const cube = (x: Tensor) => ops.mul(ops.square(x), x);

  test('differentiates again, and frees all but its result', async () => {
    const x = ctx.tensor([1, 2]);
    const before = ctx.memory().tensors;
    const second = grad(grad(cube))(x);
    expect(ctx.memory().tensors).toBe(before + 1);
    expect(await second.array()).toEqual([6, 12]);
  });

  test('mirrors the structure of the first argument, with zeros for what is unused', async () => {
    const model = {
      layers: [ctx.variable(ctx.tensor([2, 3])), ctx.tensor(5)],
      unused: ctx.tensor([1], { device: 'CPU:1' }),
    };
    const f = ({ layers }: typeof model, scale: number) => ops.sum(ops.mul(ops.mul(layers[0], layers[1]), scale));
    const { value, grad } = valueAndGrad(f)(model, 2);
    expect(await Promise.all([value, ...grad.layers, grad.unused].map((t) => t.array()))).toEqual([
      50,
      [10, 10],
      10,
      [0],
    ]);
    expect(grad.unused.device).toBe(model.unused.device);
  });

  test('follows an async function', async () => {
    const gradient = await grad(async (x: Tensor) => ops.mul(x, await cube(x).array()))(ctx.tensor(2));
    expect(await gradient.array()).toBe(8);
  });

  test('refuses what has no gradient', () => {
    expect(() => grad(cube)(ctx.tensor(1, { dtype: 'int32' }))).toThrow(refusal('int32'));
    expect(() => grad(cube)({ w: 3 } as any)).toThrow(refusal('w is 3'));
    expect(() => grad((() => 1) as any)(ctx.tensor(1))).toThrow(refusal('Return one tensor'));
  });

  test('uses a custom gradient', async () => {
    const straightThrough = customGradient((x: Tensor) => ({ value: ops.round(x), gradient: ([dy]) => [dy] }));
    const { value, grad } = valueAndGrad((x: Tensor) => ops.square(straightThrough(x)))(ctx.tensor([1.25, 2.75]));
    expect([await value.array(), await grad.array()]).toEqual([
      [1, 9],
      [2, 6],
    ]);
  });
});

/** An optimizer, and the same rule for one number. */
const RULES: Record<
  string,
  [(w: { w: Variable }) => ReturnType<typeof sgd<{ w: Variable }>>, () => (gradient: number) => number]
> = {
  sgd: [(model) => sgd(model, { learningRate: 0.1 }), () => (g) => 0.1 * g],
  momentum: [
    (model) => sgd(model, { learningRate: 0.1, momentum: 0.5 }),
    (v = 0) =>
      (g) =>
        0.1 * (v = 0.5 * v + g),
  ],
  nesterov: [
    (model) => sgd(model, { learningRate: 0.1, momentum: 0.5, nesterov: true }),
    (v = 0) =>
      (g) =>
        0.1 * (g + 0.5 * (v = 0.5 * v + g)),
  ],
  adam: [
    (model) => adam(model, { learningRate: 0.1, epsilon: 0.01 }),
    (m = 0, v = 0, t = 0) =>
      (g) => {
        [m, v, t] = [0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, t + 1];
        return (0.1 * m) / (1 - 0.9 ** t) / (Math.sqrt(v / (1 - 0.999 ** t)) + 0.01);
      },
  ],
};

describe.each(Object.keys(RULES))('%s', (name) => {
  const [create, plainRule] = RULES[name];
  const afterFourSteps = (w: number) => {
    const step = plainRule();
    for (let i = 0; i < 4; i++) w -= step(2 * w);
    return w;
  };

  test.each(['CPU:1', 'LOG:0', 'PARALLEL:0'])(
    'follows its rule on %s, with its state there and no leak',
    async (device) => {
      await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:0', sink() {}, strictScope: true }));
      const group = await ctx.register(
        parallelDevice({ name: 'PARALLEL:0', components: ['CPU:0', 'CPU:1'], strictScope: true }),
      );
      const starts =
        device === 'PARALLEL:0'
          ? [
              [1, -2],
              [3, 0.5],
            ]
          : [[1, -2]];
      const w = ctx.variable(starts.length > 1 ? group.pack(starts) : ctx.tensor(starts[0], { device }), { device });
      const optimizer = create({ w });
      const before = ctx.memory().tensors;
      for (let i = 0; i < 4; i++) optimizer.minimize(() => ctx.device(device, () => ops.sum(ops.square(w)))).dispose();

      expect(ctx.memory().tensors).toBe(before);
      expect(Object.values(optimizer.state).filter((slot) => slot.device !== w.device || slot.trainable)).toEqual([]);
      const result = ctx.device(device, () => w.read());
      const parts = starts.length > 1 ? group.unpack(result) : [result];
      expect(await Promise.all(parts.map((part) => part.array()))).toEqual(
        starts.map((start) => near(start.map(afterFourSteps))),
      );
    },
  );

  test('resumes from a copy of its state', async () => {
    const [first, second] = [0, 1].map(() => ({ w: ctx.variable(ctx.tensor([1])) }));
    const [original, resumed] = [create(first), create(second)];
    for (let i = 0; i < 2; i++) original.apply({ w: ops.mul(first.w, 2) });
    second.w.assign(first.w);
    for (const [slot, state] of Object.entries(original.state)) resumed.state[slot].assign(state);
    for (let i = 0; i < 2; i++) resumed.apply({ w: ops.mul(second.w, 2) });
    expect(await second.w.read().array()).toEqual(near([afterFourSteps(1)]));
  });
});

describe('an optimizer', () => {
  test('names its state, updates a shared variable once, and skips null gradients', async () => {
    const [a, b] = [ctx.variable(ctx.tensor(1)), ctx.variable(ctx.tensor(1))];
    const optimizer = sgd({ layers: [a, b], tied: a }, { learningRate: 1, momentum: 0.5 });
    expect(Object.keys(optimizer.state)).toEqual(['layers/0/momentum', 'layers/1/momentum']);
    optimizer.learningRate = 0.25;
    optimizer.apply({ layers: [ctx.tensor(1), null], tied: ctx.tensor(1) });
    expect([await a.read().array(), await b.read().array()]).toEqual([0.75, 1]);
  });

  test('frees its state', () => {
    const w = ctx.variable(ctx.tensor([1, 2]));
    const before = ctx.memory().tensors;
    adam([w]).dispose();
    expect(ctx.memory().tensors).toBe(before);
  });

  test('refuses mistakes before it changes anything', async () => {
    const [a, b] = [ctx.variable(ctx.tensor(1)), ctx.variable(ctx.tensor([1, 2]))];
    expect(() => sgd({ a, b }).apply({ a: ctx.tensor(1), b: ctx.tensor(1) })).toThrow(refusal('float32[2]'));
    expect(() => sgd([a]).minimize(() => ctx.tensor(1))).toThrow(refusal('none of the variables'));
    expect(() => sgd([ctx.tensor(1)] as any)).toThrow(refusal('ctx.variable'));
    expect(() => sgd([a], { nesterov: true })).toThrow(refusal('momentum'));
    expect(() => adam([a], { lr: 1 } as any)).toThrow(refusal('learningRate'));
    expect(await a.read().array()).toBe(1);
  });
});

describe('a device with only the primitive ops', () => {
  const MODELS: Record<string, { shapes: number[][]; logits: (images: Tensor, weights: Variable[]) => Tensor }> = {
    MLP: {
      shapes: [[72, 8], [8], [8, 3]],
      logits: (images, [first, bias, last]) =>
        ops.matMul(ops.relu(ops.biasAdd(ops.matMul(ops.reshape(images, [4, -1]), first), bias)), last),
    },
    CNN: {
      shapes: [[3, 3, 2, 4], [4], [4], [2, 2, 4, 1], [2, 2, 4, 3]],
      logits(images, [first, scale, offset, depthwise, last]) {
        const { y } = ops.batchNorm(ops.conv2d(images, first, { padding: 'SAME' }), { scale, offset, training: true });
        const features = ops.tanh(ops.depthwiseConv2d(ops.maxPool(ops.relu(y), 2), depthwise, { padding: 'SAME' }));
        return ops.mean(ops.conv2d(ops.avgPool(features, 2, { strides: 1, padding: 'SAME' }), last), [1, 2]);
      },
    },
  };

  async function lossesOn(device: string, { shapes, logits }: (typeof MODELS)[string]): Promise<number[]> {
    const random = (shape: number[], seed: number) => ops.mul(ops.randomNormal(ctx, shape, { seed }), 0.3).to(device);
    const [images, labels] = [random([4, 6, 6, 2], 0), ctx.tensor([0, 1, 2, 1], { dtype: 'int32', device })];
    const weights = shapes.map((shape, i) => ctx.variable(random(shape, i + 1)));
    const optimizer = adam(weights, { learningRate: 0.02 });
    const step = () =>
      ctx.device(device, () =>
        optimizer.minimize(() => ops.mean(ops.sparseSoftmaxCrossEntropy(logits(images, weights), labels))),
      );
    return (await Promise.all([step(), step(), step()].map((loss) => loss.array()))) as number[];
  }

  test.each(Object.keys(MODELS))('trains a %s without fallback, as the CPU does', async (name) => {
    const device = referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op));
    await ctx.register({ ...device, dtypes: ['float32', 'int32', 'bool'] });
    const losses = await lossesOn('PRIMITIVE:0', MODELS[name]);
    expect(losses).toEqual(near(await lossesOn('CPU:0', MODELS[name])));
    expect(losses[2]).toBeLessThan(losses[0]);
  });
});

describe('the structure of the variables', () => {
  test('cannot hide a variable in a Map, or give two the same name', () => {
    const [a, b] = [ctx.variable(1), ctx.variable(2)];
    expect(() => adam({ a, layer: new Map([['b', b]]) } as any)).toThrow(/layer is Map/);
    expect(() => adam({ 'x/y': a, x: { y: b } })).toThrow(/both named x\/y/);
  });

  test('takes the gradient of a shared variable under any of its names', async () => {
    const shared = ctx.variable(1);
    sgd({ a: shared, b: shared }, { learningRate: 1 }).apply({ a: null, b: ctx.tensor(3) });
    expect(await shared.read().array()).toBe(-2);
  });
});
