// The CUDA device passes the conformance kit, with kernels of its own for the ops that matter.
import { STANDARD_OPS } from 'tensoryard';
import { cudaDevice } from 'tensoryard/devices/cuda';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { HAS_CUDA, testWithNvrtc } from './support.js';

test.runIf(HAS_CUDA)('the CUDA device conforms', { timeout: 900_000 }, async () => {
  const report = await checkDevice(() => cudaDevice(), { timeoutMs: 60_000 });
  assertConforms(report);
  expect(report.skips).toEqual([]);
  const { native, decomposed } = report.coverage;
  const left = STANDARD_OPS.filter(({ name, role }) => !role && !(name in native) && !(name in decomposed));
  expect(left.map(({ name }) => name).sort()).toEqual(['Assert', 'Where']);
  expect(Object.keys(native)).toEqual(expect.arrayContaining(['MatMul', 'Conv2D', 'Softmax', 'Sum', 'GatherV2']));
});

testWithNvrtc();
