// The page of limits says what the code does.
import { readFileSync } from 'node:fs';
import { LIMITS } from 'tensoryard';
import { CHECKPOINT_LIMITS } from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';

test('docs/limits.md lists every limit with its value', () => {
  const page = readFileSync(new URL('../../docs/limits.md', import.meta.url), 'utf8');
  const rows = page.matchAll(/^\| `(\w+)` +\| (\d+)(?:\^(\d+))?(?: - (\d+))? +\| [A-Z_]+ /gm);
  const listed = [...rows].map(([, name, base, power = 1, less = 0]) => [name, (+base) ** +power - +less]);
  expect(listed).toEqual(Object.entries({ ...LIMITS, ...CHECKPOINT_LIMITS }));
  expect([LIMITS, CHECKPOINT_LIMITS].every(Object.isFrozen)).toBe(true);
});
