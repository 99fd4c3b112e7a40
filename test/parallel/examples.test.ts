// The examples and pages that use the parallel device and checkpoints, run as a user would run them.
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

async function node(...args: string[]): Promise<string> {
  const options = {
    cwd: new URL('../..', import.meta.url),
    env: { ...process.env, FORCE_COLOR: '0' },
    timeout: 55_000,
  };
  return (await promisify(execFile)(process.execPath, args, options)).stdout;
}

test('the tensor-parallel example splits its weights and learns as one device does', async () => {
  const output = await node('examples/tensor-parallel.js');
  expect(output).toMatch(/\[64,84\] on CPU:0.*\[64,83\] on CPU:1.*\[64,83\] on CPU:2/);
  const losses = [...output.matchAll(/loss (\S+) split, (\S+) on/g)].map(([, split, whole]) => [+split, +whole]);
  expect(losses).toHaveLength(4);
  for (const [split, whole] of losses) expect(split).toBeCloseTo(whole, 4);
  expect(losses[3][0]).toBeLessThan(losses[0][0] / 10);
});

test.each(['parallel.md', 'checkpoints.md'])('the code in docs/%s prints what its comments say', async (page) => {
  const text = readFileSync(new URL(`../../docs/${page}`, import.meta.url), 'utf8');
  const code = [...text.matchAll(/```js\n(.*?)```/gs)].map(([, block]) => block).join('\n');
  const expected = [...code.matchAll(/^console\.log.*; \/\/ (.*)$/gm)].map(([, line]) => line);
  expect(expected.length).toBeGreaterThan(1);
  expect((await node('--input-type=module', '--eval', code)).trim().split('\n')).toEqual(expected);
});
