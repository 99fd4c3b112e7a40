// Each reduction as an op, and inputs on which it is exact.
import { type Context, type Tensor } from 'tensoryard';
import * as parallel from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { seeded } from './support.js';

export const REDUCE = { sum: ops.sum, mean: ops.mean, product: ops.prod, min: ops.min, max: ops.max };
export const REDUCTIONS = Object.keys(REDUCE) as parallel.Reduction[];

/** Small whole numbers, on which every reduction is exact in any order. */
export function wholeTensor(ctx: Context, shape: number[], dtype: any = 'float32'): Tensor {
  const next = seeded(shape.length);
  const values = Array.from(
    { length: shape.reduce((a, b) => a * b, 1) },
    () => Math.floor(next() * 7) - (dtype === 'uint8' ? 0 : 3),
  );
  return ctx.tensor(values, { shape, dtype, device: 'CPU:0' });
}
