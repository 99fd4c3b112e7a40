// The pages about ops and training are current, and their examples run.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';

const ROOT = new URL('../..', import.meta.url);
const read = (page: string) => readFileSync(new URL(page, ROOT), 'utf8');
const node = (...args: string[]) =>
  execFileSync(process.execPath, args, {
    cwd: ROOT,
    encoding: 'utf8',
    env: { ...process.env, NO_COLOR: '1', FORCE_COLOR: undefined },
  });

test('docs/ops.md is what `npm run docs:ops` writes', () => {
  expect(read('docs/ops.md')).toBe(node('scripts/op-docs.mjs'));
});

const numbersIn = (text: string) => (text.match(/-?\d+(\.\d+)?/g) ?? []).map(Number);

test.each(['docs/ops.md', 'docs/training.md'])('the examples of %s print what their comments say', (page) => {
  const examples = [...read(page).matchAll(/```js\n(.*?)```/gs)].map(([, example]) => example);
  expect(examples.length).toBeGreaterThan(0);
  for (const example of examples) {
    const promised = numbersIn(example.match(/\/\/ .*/g)!.join());
    expect(numbersIn(node('--input-type=module', '--eval', example))).toEqual(
      promised.map((value) => expect.closeTo(value, 2)),
    );
  }
});
