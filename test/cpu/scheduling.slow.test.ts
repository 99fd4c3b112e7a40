// Large programs give the same bits on any number of threads.
import fc from 'fast-check';
import { type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { runs } from '../support/soak.js';
import { difference } from './kernels/reference.js';
import { single, threaded, noise } from './contexts.js';

/** Several queued runs of the function on five threads each give the very bits of a run on one. */
async function expectSameBits(body: (...inputs: Tensor[]) => Tensor[], shapes: number[][]): Promise<void> {
  const results = async (ctx: Context, runs: number) => {
    using compiled = ctx.fn(body);
    return await ctx.tidy(() => {
      const inputs = [0, 1].map((set) => shapes.map((shape, i) => noise(ctx, 10 * set + i + 1, shape)));
      const outputs = Array.from({ length: runs }, (_, run) => compiled(...inputs[run % 2]));
      return Promise.all(outputs.map((tensors) => Promise.all(tensors.map((tensor) => tensor.data()))));
    });
  };
  const [wanted, found] = await Promise.all([results(single, 2), results(threaded, 6)]);
  found.forEach((outputs, run) =>
    outputs.forEach((data, i) => {
      const want = { dtype: 'float32', shape: [data.length], data: wanted[run % 2][i] } as const;
      expect(difference(data, want, true), `output ${i} of run ${run}`).toBeUndefined();
    }),
  );
}

test('random graphs, whose values share memory, give the same bits on any number of threads', () => {
  const SIDE = 192;
  const moves: ((a: Tensor, b: Tensor) => Tensor)[] = [
    (a, b) => ops.tanh(ops.matMul(a, b)),
    (a, b) => ops.add(a, ops.transpose(b)),
    (a, b) => ops.sub(a, ops.mean(b, 0)),
    (a, b) => ops.mul(ops.softmax(a), ops.max(b)),
    (a, b) => ops.concat([ops.split(a, 3, 1)[2], ...ops.split(b, 3, 1).slice(0, 2)], 1),
    (a, b) => ops.gather(a, ops.argMax(b, 1)),
    (a, b) => ops.add(b, ops.slice(ops.tile(a, [2, 3]), [5, 7], [SIDE, SIDE])),
  ];
  const node = fc.tuple(fc.constantFrom(...moves), fc.nat(), fc.nat());
  const property = fc.asyncProperty(fc.noBias(fc.array(node, { minLength: 30, maxLength: 40 })), (nodes) => {
    const body = (...inputs: Tensor[]) => {
      const values = [...inputs];
      const unused = new Set<Tensor>();
      for (const [move, ...choices] of nodes) {
        const [a, b] = choices.map((choice) => values[choice % values.length]);
        [a, b].forEach((used) => unused.delete(used));
        values.push(move(a, b));
        unused.add(values.at(-1)!);
      }
      return [...unused].map((value) => ops.sum(value, 1));
    };
    return expectSameBits(body, Array(3).fill([SIDE, SIDE]));
  });
  return fc.assert(property, { ...runs(6), endOnFailure: true });
});

test('so does a program of thousands of nodes, large and tiny', () =>
  expectSameBits(
    (large, tiny) => {
      const first = large;
      for (let i = 0; i < 1100; i++) {
        tiny = ops.add(ops.transpose(tiny), 0.25);
        if (i % 50 === 0) large = ops.softmax(ops.mul(ops.transpose(large), ops.mean(tiny)));
      }
      return [ops.add(large, first), tiny];
    },
    [
      [200, 200],
      [3, 3],
    ],
  ));
