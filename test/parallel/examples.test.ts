// The examples that use the parallel device, run as a user would run them.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

async function run(example: string, ...args: string[]): Promise<string> {
  const script = fileURLToPath(new URL(`../../examples/${example}`, import.meta.url));
  return (await promisify(execFile)(process.execPath, [script, ...args], { timeout: 55_000 })).stdout;
}

test('the tensor-parallel example splits its weights and learns as one device does', async () => {
  const output = await run('tensor-parallel.js');
  expect(output).toMatch(/\[64,84\] on CPU:0.*\[64,83\] on CPU:1.*\[64,83\] on CPU:2/);
  const losses = [...output.matchAll(/loss (\S+) split, (\S+) on/g)].map(([, split, whole]) => [+split, +whole]);
  expect(losses).toHaveLength(4);
  for (const [split, whole] of losses) expect(split).toBeCloseTo(whole, 4);
  expect(losses[3][0]).toBeLessThan(losses[0][0] / 10);
});
