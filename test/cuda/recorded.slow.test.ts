// Every recorded case on the CUDA device: values, gradients and refusals, with no tensor left behind.
import { describe, expect, test } from 'vitest';
import { faultsOfOp, plain, RECORDED_OPS } from '../oracle/faults.js';
import { sharedGpu } from './devices.js';
import { HAS_CUDA, testWithNvrtc } from './support.js';

/** Only strings may stay on the host. */
const DTYPES = ['float32', 'float64', 'int32', 'int64', 'uint8', 'bool'];

describe.runIf(HAS_CUDA)('on a CUDA device', () => {
  const fixture = sharedGpu();

  test.each(RECORDED_OPS)('%s', async (op) => {
    const target = { ...plain(fixture.ctx, fixture.gpu), dtypes: DTYPES };
    expect(await faultsOfOp(fixture.ctx, target, op)).toEqual([]);
  });
});

testWithNvrtc();
