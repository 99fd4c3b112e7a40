// What is written from the code is current, and no example goes untested.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { node, outputOf, ROOT } from '../support/processes.js';

const read = (path: string): string => readFileSync(join(ROOT, path), 'utf8');

test.each([
  ['docs/ops.md', 'docs:ops', 'scripts/op-docs.mjs'],
  ['api-report.md', 'docs:api', 'scripts/api-report.mjs'],
])('%s is what `npm run %s` writes', async (page, _, script) => {
  expect(read(page)).toBe(await outputOf(node(ROOT, script)));
});

test('some test runs each example', () => {
  const files = readdirSync(join(ROOT, 'test'), { recursive: true, encoding: 'utf8' });
  const tests = files.filter((path) => path.endsWith('.test.ts')).map((path) => read(join('test', path)));
  const examples = readdirSync(join(ROOT, 'examples')).filter(
    (name) => name !== 'is-main.mjs' && !name.endsWith('.png'),
  );
  const untested = examples.filter((name) => !tests.some((text) => text.includes(name)));
  expect(untested).toEqual([]);
});
