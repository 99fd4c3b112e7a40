// Decoding one token: a row times every weight of a model, which takes as long as reading those from memory.
import { createContext } from 'tensoryard';
import { cast, matMul, mul, tanh } from 'tensoryard/ops';
import { assertClose, atMost, eachIn, measure, sampleValues } from '../measure.js';

const SCALE = 2 ** -12;

export async function decode({ small }) {
  const [layers, width] = small ? [2, 64] : [24, 2048];
  const ctx = await createContext();
  const x = ctx.tensor(sampleValues(width, 1), { shape: [1, width] });
  const scale = ctx.tensor(new Float32Array(width).fill(SCALE));
  // Every dtype holds these whole numbers exactly, so all sides must give the same result.
  const values = sampleValues(width * width, 2, 250).map(Math.round);
  const sides = {};
  let expected;
  for (const dtype of ['float32', 'float16', 'bfloat16', 'int8']) {
    const weights = Array.from({ length: layers }, () => ctx.tensor(values, { dtype, shape: [width, width] }));
    // Half of the layers are stored with a row for each output, as PyTorch's are.
    const layer = (h, w, i) => tanh(mul(matMul(h, cast(w, 'float32'), { transposeB: i % 2 === 1 }), scale));
    const step = ctx.fn((token) => weights.reduce(layer, token));
    const result = await ctx.tidy(() => step(x).data());
    expected ??= result;
    assertClose(result, expected, 1e-4 * Math.max(...expected));
    sides[dtype] = eachIn(ctx, () => step(x));
  }
  const figures = await measure(sides);
  return { figures, targets: [atMost(figures, 'bfloat16', 0.6, 'float32'), atMost(figures, 'int8', 0.4, 'float32')] };
}
