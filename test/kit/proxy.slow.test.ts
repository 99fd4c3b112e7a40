import { assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import pipeDevice, { OPS } from './pipe-device.mjs';

test('a driver built on the kit’s proxy, in a child process, passes the conformance kit', async () => {
  const report = await checkDevice(pipeDevice, { only: [...OPS, 'storage', 'behaviour'] });
  assertConforms(report);
  expect(Object.keys(report.coverage.native).sort()).toEqual(OPS);
});
