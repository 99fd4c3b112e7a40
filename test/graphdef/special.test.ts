// Functions that are rewritten onto other ops keep a small relative error, also in their tails.
import { createContext, type Context } from 'tensoryard';
import { loadGraph } from 'tensoryard/plugins/graphdef';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { mismatch } from '../oracle/recorded.js';
import { encode, hostTensor, node, placeholder } from './graphs.js';

const SIZES = [0, 1e-30, 1e-8, 0.03, 0.4, 0.75, 0.9999, 1, 1.0001, 1.7, 5, 300, 2e9, 1e30, Infinity, NaN];
const POINTS = [...SIZES, ...SIZES.map((size) => -size)];
const BUILT_IN = { Atan: Math.atan, Asin: Math.asin, Acos: Math.acos, Asinh: Math.asinh, Acosh: Math.acosh };
/** By the C library. */
const ERFC = [
  [-3, 1.9999779095030015],
  [-0.5, 1.5204998778130465],
  [0, 1.0],
  [0.125, 0.8596837951986662],
  [1, 0.15729920705028513],
  [2.5, 0.0004069520174449589],
  [4, 1.541725790028002e-8],
  [6.5, 3.8421483271206475e-20],
  [9, 4.13703174651381e-37],
  [Infinity, 0],
  [-Infinity, 2],
  [NaN, NaN],
];

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

describe.each([
  ['float32', Float32Array, 1e-6],
  ['float64', Float64Array, 4e-15],
] as const)('%s', (dtype, List, rtol) => {
  async function expectValues(op: string, operands: number[][], wanted: number[]): Promise<void> {
    const names = operands.map((_, i) => `x${i}`);
    const bytes = encode([...names.map((name) => placeholder(name, undefined, dtype)), node('y', op, names)]);
    const want = { dtype, shape: [wanted.length], data: List.from(wanted) };
    for (const compile of [true, false]) {
      using graph = await loadGraph(ctx, bytes, { compile });
      using y = graph.run(Object.fromEntries(names.map((name, i) => [name, operands[i]])))[0];
      expect(mismatch(await hostTensor(y), want, { rtol, atol: 0 })).toBeUndefined();
    }
  }
  const points = [...List.from(POINTS)];

  test.each(Object.entries(BUILT_IN))('%s', (op, f) => expectValues(op, [points], points.map(f)));

  test('Atan2', () => {
    const pairs = points.flatMap((y) => points.map((x) => [y, x]));
    return expectValues(
      'Atan2',
      [0, 1].map((i) => pairs.map((pair) => pair[i])),
      pairs.map(([y, x]) => Math.atan2(y, x)),
    );
  });

  test('Erfc', () =>
    expectValues(
      'Erfc',
      [ERFC.map(([x]) => x)],
      ERFC.map(([, y]) => y),
    ));
});

test.each([
  ['Erfc', -2 / Math.sqrt(Math.PI)],
  ['Atan', 1],
  ['Asin', 1],
  ['Acos', -1],
  ['Asinh', 1],
])('%s has its gradient at zero', async (op, slope) => {
  using graph = await loadGraph(ctx, encode([placeholder('x'), node('y', op, ['x'])]));
  using tape = ctx.tape();
  const x = ctx.tensor(0);
  tape.watch(x);
  const [gradient] = tape.gradient([tape.record(() => graph.run({ x })[0])], [x]);
  expect(await gradient!.array()).toBeCloseTo(slope, 4);
});
