// The devices that come with the package pass the conformance kit.
import { STANDARD_OPS } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { assertConforms, checkDevice } from 'tensoryard/testing';
import { expect, test } from 'vitest';

const NEED_KERNELS = STANDARD_OPS.filter(({ role }) => role === undefined);

test.each(
  Object.entries({
    cpu: () => cpuDevice({ name: 'CPU:2', threads: 2 }),
    logging: () => loggingDevice({ sink: () => undefined }),
    parallel: () => parallelDevice({ components: ['CPU:0', 'CPU:1'] }),
    'worker-hosted fake': () => workerDevice({ module: 'tensoryard/testing', export: 'fakeDevice' }),
  }),
)('the %s device conforms', { timeout: 300_000 }, async (kind, factory) => {
  const report = await checkDevice(factory, { context: { cpus: 2 }, timeoutMs: 60_000 });
  assertConforms(report);
  expect(report.skips).toEqual([]);
  const { native, decomposed } = report.coverage;
  const missing = NEED_KERNELS.filter(({ name, composite }) => !(name in native) && !(composite && name in decomposed));
  // The fake device asks for no composite op, and these have long decompositions, so they fall back.
  const fallbacks = kind.endsWith('fake') ? ['StatelessRandomSlice', 'StatelessRandomUniformInt', 'Bitcast'] : [];
  expect(missing.map(({ name }) => name)).toEqual(fallbacks);
});
