// The WebGPU device passes the conformance kit, with kernels of its own for the ops that matter.
import { STANDARD_OPS } from 'tensoryard';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { HAS_GPU } from '../support/gpu.js';

test.skipIf(!HAS_GPU)('the WebGPU device conforms', { timeout: 300_000 }, async () => {
  const report = await checkDevice(() => webgpuDevice(), { timeoutMs: 60_000 });
  assertConforms(report);
  expect(report.skips).toEqual([]);
  const { native, decomposed } = report.coverage;
  const whole = STANDARD_OPS.filter(({ name, composite }) => composite && !(name in decomposed)).map(
    ({ name }) => name,
  );
  expect(whole.sort()).toEqual([
    'Bitcast',
    'BitwiseAnd',
    'BitwiseOr',
    'BitwiseXor',
    'DynamicSlice',
    'DynamicUpdateSlice',
    'Gelu',
    'HardSwish',
    'Invert',
    'LeftShift',
    'RightShift',
    'Silu',
    'StatelessRandomSlice',
    'StatelessRandomUniformInt',
  ]);
  expect(whole.filter((name) => !(name in native))).toEqual([]);
  const others = STANDARD_OPS.filter(({ name, role, composite }) => !role && !composite && !(name in native)).map(
    ({ name }) => name,
  );
  expect(others.filter((name) => name in decomposed).sort()).toEqual([
    'FusedBatchNormV3',
    'ResizeBilinear',
    'ResizeBilinearGrad',
    'ResizeNearestNeighbor',
    'ResizeNearestNeighborGrad',
  ]);
  expect(others.filter((name) => !(name in decomposed)).sort()).toEqual(['Assert', 'Where']);
});
