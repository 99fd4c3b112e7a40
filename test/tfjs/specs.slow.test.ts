// tfjs-core's own specs pass with a context as the backend.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

/** Every spec that fails, and why. */
const EXCEPTIONS = {
  'maxPool [x=[3,3,1] f=[2,2] s=1 ignores NaNs': 'On a CPU device a window with a NaN gives NaN, where TF.js skips it.',
  'maxPool3d x=[1,3,3,3,1] f=[2,2,2] s=1 p=valid, ignores NaNs': 'The same, since it is two MaxPool ops.',
  'tan numbers exceed float32 precision':
    'sin / cos is one float32 step from 30144.176, and the spec allows half of one.',
};

test("tfjs-core's specs", { timeout: 300_000 }, async () => {
  const script = fileURLToPath(new URL('run-specs.mjs', import.meta.url));
  const { stdout } = await promisify(execFile)(process.execPath, [script], { maxBuffer: 2 ** 26 });
  const { passed, pending, failed, mapped, forwarded, tensorsLeft } = JSON.parse(stdout.trim().split('\n').at(-1)!);

  expect(Object.entries(failed).filter(([spec]) => !Object.hasOwn(EXCEPTIONS, spec))).toEqual([]);
  expect(Object.keys(failed).sort()).toEqual(Object.keys(EXCEPTIONS).sort());
  // TF.js itself switches five off.
  expect({ passed, pending }).toEqual({ passed: 4044, pending: 5 });
  expect(tensorsLeft).toBe(0);
  // Forwarding everything would pass the specs too.
  const calls = (kernels: { calls: number }[]) => kernels.reduce((sum, kernel) => sum + kernel.calls, 0);
  expect(mapped.length).toBeGreaterThanOrEqual(132);
  expect(calls(forwarded)).toBeLessThan(calls(mapped) / 10);
});
