// A context with one thread and one with five, for the tests of scheduling.
import { createContext, type Context, type Tensor } from 'tensoryard';
import { afterAll } from 'vitest';
import { streamFrom, tensorOf } from './kernels/draw.js';

export const single = await createContext({ threads: 1, blas: false });
export const threaded = await createContext({ threads: 5, blas: false });
afterAll(() => Promise.all([single.close(), threaded.close()]));

export function noise(ctx: Context, seed: number, shape: number[]): Tensor {
  const next = streamFrom(seed);
  return ctx.tensor(tensorOf('float32', shape, () => next() - 0.5).data, { shape });
}
