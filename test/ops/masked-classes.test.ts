// A class that is masked with -Infinity, and whose label is 0, adds nothing to a cross-entropy or its gradients.
import { createContext, grad, PRIMITIVE_OPS, valueAndGrad, type Context, type Tensor } from 'tensoryard';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { mul, softmax, softmaxCrossEntropy, square, sum } from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';
import { referenceDevice } from './support.js';

let ctx: Context;
beforeAll(async () => {
  ctx = await createContext({ threads: 1 });
  await ctx.register(referenceDevice('REFERENCE:0', () => true));
  await ctx.register(referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op)));
  if (HAS_GPU) await ctx.register(webgpuDevice({ name: 'GPU:0' }));
});
afterAll(() => ctx.close());

const near = (values: number[]) => values.map((value) => expect.closeTo(value, 4));
const flat = async (tensor: Tensor) => Array.from((await tensor.data()) as Float32Array);

describe.each(['CPU:0', 'REFERENCE:0', 'PRIMITIVE:0', ...(HAS_GPU ? ['GPU:0'] : [])])('on %s', (device) => {
  const on = (values: number[][]) => ctx.tensor(values, { device });

  test.each([3, 8, 1030])('the loss of %i classes is that of the two that are left', async (classes) => {
    const row = (rest: number, ...last: number[]) => [...new Array(classes - 2).fill(rest), ...last];
    const logits = on([row(-Infinity, 1, 1), row(-Infinity, 0, Math.log(3))]);
    const labels = on([row(0, 1, 0), row(-0, 0.5, 0.5)]);
    const step = valueAndGrad((x) => softmaxCrossEntropy(x, labels));
    for (const { value, grad } of [step(logits), ctx.fn(step)(logits)]) {
      expect(await flat(value)).toEqual(near([Math.LN2, -Math.log(3 / 16) / 2]));
      expect(await flat(grad)).toEqual(near([...row(0, -0.5, 0.5), ...row(0, -0.25, 0.25)]));
    }
  });

  test('labels may be broadcast, and a masked class that is asked for still costs Infinity', async () => {
    const logits = on([
      [-Infinity, 1, 1],
      [1, -Infinity, 1],
    ]);
    expect(await flat(softmaxCrossEntropy(logits, on([[0, 1, 0]])))).toEqual([expect.closeTo(Math.LN2, 4), Infinity]);
  });

  test('a masked teacher, and a second derivative, get what they would without the class', async () => {
    const gradients = (student: Tensor, teacher: Tensor) => {
      const loss = (x: Tensor, y: Tensor) => mul(softmaxCrossEntropy(x, softmax(y)), 2);
      const ofTeacher = grad((y: Tensor) => loss(student, y))(teacher);
      const second = grad((x: Tensor) => sum(square(grad(loss)(x, teacher))))(student);
      return Promise.all([ofTeacher, second].map(flat));
    };
    const without = await gradients(on([[1, 2]]), on([[0.5, -1]]));
    expect(await gradients(on([[-Infinity, 1, 2]]), on([[-Infinity, 0.5, -1]]))).toEqual(
      without.map((values) => near([0, ...values])),
    );
  });
});
