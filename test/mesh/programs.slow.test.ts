// Seeded random programs with gradients give the one-device result, whatever the layouts.
import { cond, remat, valueAndGrad } from 'tensoryard';
import * as T from 'tensoryard/ops';
import { describe, expect, onTestFinished, test } from 'vitest';
import { seeds } from '../support/soak.js';
import { expectClose, GRIDS, openMesh, randomLayout, seeded } from './support.js';

/** Each takes a tensor of rank 1 or more. `fresh` gives a new input of a shape, and `lay` changes a layout. */
const STEPS = [
  ({ x, fresh }) => T.add(x, fresh(x.shape)),
  ({ x, fresh }) => T.mul(x, fresh(x.shape.slice(-1))),
  ({ x }) => T.mul(T.neg(x), 0.5),
  ({ x }) => T.add(T.gelu(x), x),
  ({ x, fresh, draw }) => T.matMul(x, fresh([x.shape.at(-1), 1 + draw(6)])),
  ({ x }) => (x.shape.length > 1 ? T.tanh(T.matMul(x, x, { transposeB: true })) : x),
  ({ x, axis }) => T.sum(x, axis, { keepDims: true }),
  ({ x, axis }) => T.sub(x, T.mean(x, axis, { keepDims: true })),
  ({ x, axis, fresh }) => T.max(T.add(x, fresh(x.shape)), axis, { keepDims: true }),
  ({ x }) => T.softmax(x),
  ({ x, fresh }) =>
    x.shape.at(-1) > 2 ? T.layerNorm(x, fresh(x.shape.slice(-1)), fresh(x.shape.slice(-1)), { epsilon: 0.1 }) : x,
  ({ x }) => T.transpose(x, [...x.shape.keys()].reverse()),
  ({ x }) => (x.shape.length > 1 ? T.reshape(x, [-1, ...x.shape.slice(2)]) : x),
  ({ x, axis }) => (x.shape[axis] % 2 ? x : T.reshape(x, x.shape.toSpliced(axis, 1, x.shape[axis] / 2, 2))),
  ({ x, axis, draw }) =>
    T.slice(
      x,
      x.shape.map((length, i) => (i === axis ? draw(length) : 0)),
      x.shape.map(() => -1),
    ),
  ({ x, axis, draw }) =>
    T.pad(
      x,
      x.shape.map((_, i) => (i === axis ? [draw(3), draw(3)] : [0, 0])),
    ),
  ({ x, axis, fresh }) => T.concat([x, fresh(x.shape.with(axis, 2))], axis),
  ({ x, axis }) => (x.shape[axis] % 2 ? x : T.mul(...(T.split(x, 2, axis) as [any, any]))),
  ({ x, axis, draw }) =>
    T.gather(
      x,
      [0, 1, 2, 3].map(() => draw(x.shape[axis])),
      axis,
    ),
  ({ x, draw }) => T.dropout(x, 0.25, draw(100)),
  ({ x, axis }) => T.cumsum(x, axis),
  ({ x, lay }) => lay(x),
  ({ x }) => remat((h) => T.mul(T.sin(h), h))(x),
  ({ x, lay }) =>
    cond(
      T.greater(T.sum(x), 0.0123),
      () => lay(T.cos(x)),
      () => T.sum(T.stack([x, x]), 0),
    ),
];

describe.each(Object.entries(GRIDS))('on a %s mesh', (name, axes) => {
  test.each(['eager', 'traced', 'traced under a tape'])('%s', async (mode) => {
    const { ctx, mesh } = await openMesh(axes);
    onTestFinished(() => ctx.close());
    for (const n of seeds(60)) {
      const seed = n + 1e5 * parseInt(name) + 1e4 * mode.length;
      const layouts = seeded(-seed);
      const lay = (x) => mesh.distribute(x, randomLayout(layouts, axes, x.shape.length));
      const program = (fresh, lay) => {
        const draw = seeded(seed);
        let x = fresh(Array.from({ length: 1 + draw(3) }, () => 1 + draw(7)));
        for (let i = 0; i < 7; i++) x = STEPS[draw(STEPS.length)]({ x, axis: draw(x.shape.length), draw, fresh, lay });
        return T.mean(T.mul(x, fresh(x.shape)));
      };
      await ctx.tidy(async () => {
        const inputs: any[] = [];
        program(
          (shape) => inputs[inputs.push(T.randomNormal(ctx, shape, { seed: inputs.length })) - 1],
          (x) => x,
        );
        const lossWith = (lay) => (given) => {
          let next = 0;
          return program(() => given[next++], lay);
        };
        const want = valueAndGrad(lossWith((x) => x))(inputs);
        // Some inputs stay ordinary tensors.
        const spread = inputs.map((x, i) => (i > 0 && layouts(6) === 0 ? x : lay(x)));
        using f = ctx.fn(mode === 'traced' ? valueAndGrad(lossWith(lay)) : lossWith(lay));
        const got: any =
          mode === 'traced' ? f(spread) : valueAndGrad(mode === 'eager' ? lossWith(lay) : (f as any))(spread);
        expectClose(got.value.dataSync(), want.value.dataSync() as any, 1e-4, `loss of program ${n}`);
        got.grad.forEach((gradient, i) => {
          expectClose(gradient.dataSync(), want.grad[i].dataSync(), 2e-4, `gradient ${i} of program ${n}`);
          expect([gradient.device, gradient.layout]).toEqual([spread[i].device, spread[i].layout]);
        });
      });
    }
    await ctx.sync();
    expect(ctx.memory()).toMatchObject({ tensors: 0, bytes: 0 });
  });
});
