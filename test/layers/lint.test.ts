import { Linter } from 'eslint';
import { resolve } from 'node:path';
import tseslint from 'typescript-eslint';
import { expect, test } from 'vitest';
import { layering } from '../../scripts/layering.mjs';

const CONFIG = {
  files: ['**/*.ts'],
  languageOptions: { parser: tseslint.parser },
  plugins: { tensoryard: { rules: { layering } } },
  rules: { 'tensoryard/layering': 'error' },
};

const faults = (file, code) => new Linter().verify(code, [CONFIG], resolve(file)).map(({ message }) => message);

test.each([
  "import { x } from '../dispatch/check.js';",
  "import type { X } from '../dispatch/check.js';",
  "export { x } from '../dispatch/check.js';",
  "export * from '../dispatch/check.js';",
  "await import('../dispatch/check.js');",
  "type X = import('../dispatch/check.js').X;",
])('an upward import is refused, however it is written: %s', (code) => {
  expect(faults('sdk/core/a.ts', code)).toEqual([expect.stringContaining('sdk/core may not import sdk/dispatch')]);
  expect(faults('sdk/tape/a.ts', code)).toEqual([]);
});

test.each([
  ['sdk/base/async/a.ts', '../../contract/op.js', 'may not import sdk/contract'],
  ['sdk/graph/a.ts', '../index.js', 'may not import an entry'],
  ['sdk/other/a.ts', '../base/status.js', 'sdk/other is not a layer'],
  ['sdk/index.ts', '../kit/index.js', 'sdk may not import kit'],
  ['kit/a.ts', '../devices/cpu/index.js', 'kit may not import devices/cpu'],
  ['devices/remote/a.ts', '../../plugins/graphdef/index.js', 'may not import plugins/graphdef'],
  ['devices/cpu/a.ts', '../../index.js', 'may not import index'],
  ['devices/cpu/a.ts', '../../sdk/core/driver.js', 'by its public entry'],
  ['devices/cpu/a.ts', '../worker/channel.js', 'by its public entry'],
  ['devices/cpu/a.ts', 'tensoryard/sdk', 'by relative path'],
  ['test/core/a.ts', '../../sdk/index.js', 'by name'],
])('%s may not import %s', (file, target, why) => {
  expect(faults(file, `import { x } from '${target}';`)).toEqual([expect.stringContaining(why)]);
});
