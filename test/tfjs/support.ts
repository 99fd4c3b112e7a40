// TF.js, and comparisons with its CPU backend.
import { createRequire } from 'node:module';
import type * as Tf from '@tensorflow/tfjs';
import { expect } from 'vitest';
import { streamFrom } from '../cpu/kernels/draw.js';

export const tf: typeof Tf = createRequire(import.meta.url)('@tensorflow/tfjs');
// Without its greetings and warnings.
tf.enableProdMode();

/** The same values from `low` to `high` on every run. */
export function noise(shape: number[], low = -1, high = 1): any {
  const next = streamFrom(shape.reduce((seed, length) => seed * 31 + length, 7));
  return tf.rand(shape, () => low + next() * (high - low));
}

export const ints = (values: any): any => tf.tensor(values, undefined, 'int32');

export interface Result {
  readonly dtype: string;
  readonly shape: number[];
  readonly data: ArrayLike<number>;
}

/** What `compute` gives with `backend` active. */
export async function resultsOn(backend: string, compute: () => any): Promise<Result[]> {
  await tf.setBackend(backend);
  const tensors: Tf.Tensor[] = tf.tidy(() => [compute()].flat());
  const results = tensors.map(async (t) => ({ dtype: t.dtype, shape: t.shape, data: await t.data() }));
  return Promise.all(results).finally(() => tf.dispose(tensors));
}

export function expectClose(actual: Result[], expected: Result[], absolute: number, relative = 0, label = ''): void {
  const specs = (results: Result[]) => results.map(({ dtype, shape }) => ({ dtype, shape }));
  expect(specs(actual), label).toEqual(specs(expected));
  expected.forEach(({ data: wanted }, k) => {
    const { data } = actual[k];
    const at = Array.from(wanted).findIndex(
      (value, i) => !Object.is(data[i], value) && !(Math.abs(data[i] - value) <= absolute + relative * Math.abs(value)),
    );
    expect(at, `${label} result ${k} has ${data[at]}, not ${wanted[at]}`).toBe(-1);
  });
}
