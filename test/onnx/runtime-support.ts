// What the tests of ONNX export and of the ONNX Runtime device share.
import type { Context, Tensor } from 'tensoryard';
import { expect } from 'vitest';

/** Distinct float32 values between -1 and 1. */
export function wavy(ctx: Context, shape: readonly number[]): Tensor {
  const length = shape.reduce((a, b) => a * b, 1);
  return ctx.tensor(
    Float32Array.from({ length }, (_, i) => Math.sin(1 + i * 12.9898)),
    { shape },
  );
}

/** Only float32 and float64 may differ at all. */
export function expectClose(actual: ArrayLike<unknown>, expected: Tensor, label?: string): void {
  const tolerance = { float32: 1e-4, float64: 1e-13 }[expected.dtype as string];
  const wanted = Array.from(expected.dataSync() as ArrayLike<number>);
  const isClose = (x: number, y: number): boolean =>
    tolerance !== undefined && Number.isFinite(y) && Math.abs(x - y) <= tolerance * Math.max(1, Math.abs(y));
  const snapped = Array.from(actual as ArrayLike<number>, (x, i) => (isClose(x, wanted[i]) ? wanted[i] : x));
  expect(snapped, label).toEqual(wanted);
}
