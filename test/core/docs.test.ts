// The examples in the manual run, and print what their comments say.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';

const ROOT = new URL('../../', import.meta.url);
const PAGES = [
  'README.md',
  ...['tensors', 'placement', 'functions', 'parallel', 'checkpoints', 'limits'].map((page) => `docs/${page}.md`),
];

test.each(PAGES)('%s', (page) => {
  const text = readFileSync(new URL(page, ROOT), 'utf8');
  const code = [...text.matchAll(/```js\n(.*?)```/gs)].map(([, block]) => block).join('\n');
  const promised = [...code.matchAll(/^(?:console\.log|ctx\.device\(log).*; \/\/ (.*)$/gm)].map(([, line]) => line);
  expect(promised.length).toBeGreaterThan(1);
  const printed = execFileSync(process.execPath, ['--input-type=module', '--eval', code], {
    cwd: ROOT,
    encoding: 'utf8',
  });
  expect(printed.trim().split('\n')).toEqual(promised);
});
