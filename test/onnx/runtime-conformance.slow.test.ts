// The ONNX Runtime device passes the conformance kit, and runs most ops itself.
import { onnxruntimeDevice } from 'tensoryard/plugins/onnx';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { sized } from '../support/soak.js';

/** Each case is a session of its own. Other dtypes share float32's geometry, so only `npm run soak` gives them every shape. */
const USUAL = [
  /^(behaviour|storage)\//,
  /^op\/\w+\/float32\/(?!sample-\d+-length-\d+-as-(1|67)$)/,
  /^op\/\w+\/\w+\/(sample-0$|special|bad|many)/,
  /^gradient\/\w+\/float32\/sample-0$/,
  /^graph\/(\w+\/float32|fusion|other-shapes|leaks)/,
];

test('the ONNX Runtime device conforms', { timeout: sized(300_000, 900_000) }, async () => {
  const only = sized(0, 1) ? undefined : USUAL;
  const report = await checkDevice(() => onnxruntimeDevice({ threads: 1 }), { only, timeoutMs: 60_000 });
  assertConforms(report);
  expect(report.skips).toEqual([]);
  const { native, fallback } = report.coverage;
  const inFloat32 = (ops: typeof native) => Object.keys(ops).filter((op) => ops[op].includes('float32'));
  expect(Object.keys(native).length).toBeGreaterThan(110);
  expect(inFloat32(native)).toEqual(
    expect.arrayContaining(
      'MatMul BatchMatMulV2 Conv2D GroupedConv2D Conv2DBackpropInput MaxPool AvgPool ResizeBilinear Softmax Gelu LayerNorm RmsNorm'.split(
        ' ',
      ),
    ),
  );
  expect(inFloat32(fallback).filter((op) => !/Random|Dropout|Categorical|Bitcast|Assert|^Cast$/.test(op))).toEqual([]);
});
