import { workerDevice } from 'tensoryard/devices/worker';
import { assertConforms, checkDevice } from 'tensoryard/testing';
const report = await checkDevice(() => workerDevice({ module: 'tensoryard/testing', export: 'fakeDevice' }), {
  context: { cpus: 2 },
  timeoutMs: 60_000,
});
try {
  assertConforms(report);
} catch (e) {
  console.log(e.message.slice(0, 2500));
}
console.log(report.skips, Object.keys(report), process.cpuUsage());
