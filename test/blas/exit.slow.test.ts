// Ending the process while threads are loading the native library, or emitting machine code.
import { spawnSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { sized } from '../support/soak.js';
import { HAS_BLAS } from './support.js';

const script = (ending: string) => `
  import { createContext } from 'tensoryard';
  import { exp, matMul, ones } from 'tensoryard/ops';
  const ctx = await createContext({ threads: 4 });
  const a = ones(ctx, [600, 600]);
  await exp(ones(ctx, [2000, 2000])).ready();
  await new Promise((resolve) => setTimeout(resolve, 100));
  for (let i = 0; i < 30; i++) matMul(a, a);
  ${ending}`;

const CASES = ['', 'process.exit(0)'].flatMap((ending) => ['', 'off'].map((machineCode) => [ending, machineCode]));

test.runIf(HAS_BLAS).each(CASES)('an end by %j is clean at any moment, with machine code %j', (ending, machineCode) => {
  for (let delay = 0; delay <= 60; delay += sized(20, 3)) {
    const args = ['--input-type=module', '--eval', script(`setTimeout(() => { ${ending} }, ${delay});`)];
    const { status, stderr } = spawnSync(process.execPath, args, {
      cwd: new URL('../..', import.meta.url),
      encoding: 'utf8',
      env: { ...process.env, TENSORYARD_MACHINE_CODE: machineCode },
    });
    expect(status, stderr).toBe(0);
  }
});
