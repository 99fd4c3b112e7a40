// The manual's page and the example run, and print what they promise.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { node, outputOf, ROOT } from '../support/processes.js';
import { recordedGraph } from './graphs.js';

test('docs/graphdef.md', async () => {
  const [, code] = /```js\n(.*?)```/s.exec(readFileSync(join(ROOT, 'docs/graphdef.md'), 'utf8'))!;
  const printed = await outputOf(node(ROOT, '--input-type=module', '--eval', code));
  expect(printed.trim().split('\n')).toEqual(code.match(/(?<=; \/\/ ).*/g));
});

test.each([
  [[], 'x:0 -> scores:0\non CPU:1: float32[6,4], as the model gives\nsharded: float32[6,4], as the model gives\n'],
  [[recordedGraph('session').path], 'scores:0 float32[1,5]\n'],
])('examples/graphdef.mjs, case %#', async (args, printed) => {
  expect(await outputOf(node(ROOT, 'examples/graphdef.mjs', ...args))).toBe(printed);
});
