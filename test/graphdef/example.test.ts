// The example runs, and prints what it promises.
import { expect, test } from 'vitest';
import { node, outputOf, ROOT } from '../support/processes.js';
import { recordedGraph } from './graphs.js';

test.each([
  [[], 'x:0 -> scores:0\non CPU:1: float32[6,4], as the model gives\nsharded: float32[6,4], as the model gives\n'],
  [[recordedGraph('session').path], 'scores:0 float32[1,5]\n'],
])('examples/graphdef.mjs, case %#', async (args, printed) => {
  expect(await outputOf(node(ROOT, 'examples/graphdef.mjs', ...args))).toBe(printed);
});
