// Ending the process while threads are loading the native library.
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

test.runIf(HAS_BLAS).each(['', 'process.exit(0)'])('an end by %j is clean at any moment', (ending) => {
  for (let delay = 0; delay <= 60; delay += sized(20, 3)) {
    const args = ['--input-type=module', '--eval', script(`setTimeout(() => { ${ending} }, ${delay});`)];
    const { status, stderr } = spawnSync(process.execPath, args, {
      cwd: new URL('../..', import.meta.url),
      encoding: 'utf8',
    });
    expect(status, stderr).toBe(0);
  }
});
