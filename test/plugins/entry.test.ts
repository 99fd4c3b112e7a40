// tensoryard/plugin stays small and documented, and is all that a newcomer's device imports.
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import * as plugin from 'tensoryard/plugin';
import * as sdk from 'tensoryard/sdk';
import { expect, test } from 'vitest';
import { blocksOf, read } from '../docs/pages.js';
import { ROOT } from '../support/processes.js';

test('it has at most 25 values, and the manual explains exactly those', () => {
  const [, table] = /^## Values\n([^]*?)^## /m.exec(read('docs/plugin-api.md'))!;
  const explained = [...table.matchAll(/^\| (`.*?) \| \w.*\|$/gm)].flatMap(([, cell]) => cell.match(/(?<=`)\w+/g)!);
  expect(explained.sort()).toEqual(Object.keys(plugin).sort());
  expect(explained.length).toBeLessThanOrEqual(25);
});

test('the manual names each of its types', () => {
  const manual = read('docs/plugin-api.md');
  const lists = [...read('sdk/plugin.ts').matchAll(/^export (?:type )?{([^}]*)}/gm)].flatMap(([, list]) =>
    list.split(','),
  );
  const names = lists.flatMap((item) => /(\w+)\s*$/.exec(item)?.[1] ?? []).filter((name) => !(name in plugin));
  expect(names).toContain('PluginHost');
  expect(names.filter((name) => !manual.includes(`\`${name}\``))).toEqual([]);
});

test('what it shares with tensoryard/sdk is the same at run time', () => {
  for (const [name, value] of Object.entries(plugin))
    if (name in sdk) expect(value, name).toBe(sdk[name as keyof typeof sdk]);
});

test("the template's sources and the tutorial's devices import nothing else", () => {
  const template = readdirSync(join(ROOT, 'cli/template'), { recursive: true, encoding: 'utf8' })
    .filter((path) => /src.*\.ts$/.test(path) && !path.endsWith('driver.ts'))
    .map((path) => read(`cli/template/${path}`));
  const tutorial = blocksOf('docs/writing-a-device.md').map(({ code }) => code);
  const [programs, devices] = [true, false].map((wanted) =>
    tutorial.filter((code) => code.includes('createContext') === wanted),
  );
  const imported = [...template, ...devices].flatMap((code) => code.match(/(?<=from ')[^.][^']*/g) ?? []);
  expect(new Set(imported)).toEqual(new Set(['tensoryard/plugin']));
  // The programs that try those devices out take only their context from the larger entries.
  const names = programs.flatMap((code) => code.match(/(?<=import { ).*(?= } from 'tensoryard(\/sdk|\/kit)?')/g) ?? []);
  expect(new Set(names)).toEqual(new Set(['createContext']));
});

test('isOp tells an op by its name', () => {
  const op = { name: 'MatMul', attrs: {} };
  expect([plugin.isOp(op, 'MatMul'), plugin.isOp(op, 'BatchMatMulV2')]).toEqual([true, false]);
});
