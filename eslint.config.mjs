import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import { dirname, relative, resolve, sep } from 'node:path';
import tseslint from 'typescript-eslint';

const SOURCE = [
  'index.ts',
  'sdk/**/*.ts',
  'kit/**/*.ts',
  'devices/**/*.ts',
  'plugins/**/*.ts',
  'testing/**/*.ts',
  'cli/**/*.ts',
];

/** The unit that a file belongs to: `sdk`, `devices/cpu`, `examples`, ... */
function unitOf(file) {
  const [top, second] = file.split('/');
  return top === 'devices' || top === 'plugins' ? `${top}/${second}` : top;
}

/** Why `file` may not import `target` (both relative to the root), if it may not. */
function layeringFault(file, target) {
  const [from, to] = [unitOf(file), unitOf(target)];
  if (from === to) return undefined;
  if (from === 'sdk') return 'The SDK imports nothing outside sdk/.';
  if (from === 'kit' && to !== 'sdk') return 'The kit builds on the SDK alone.';
  if (['examples', 'bench', 'test'].includes(from)) {
    return /^(index\.|sdk|kit|devices|plugins|testing|cli|dist)/.test(to) ? 'Import the package by name.' : undefined;
  }
  if (to === 'index.js' && from !== 'cli' && from !== 'testing')
    return 'Devices and plugins build on sdk/index.js, not on the main entry.';
  const entries = ['index.js', `${to}/index.js`, 'sdk/ops/index.js', 'sdk/testing/index.js'];
  return entries.includes(target) ? undefined : `Import ${to} by its public entry, ${to}/index.js.`;
}

const layering = {
  create(context) {
    const fromRoot = (path) => relative(import.meta.dirname, path).replaceAll(sep, '/');
    const check = ({ source }) => {
      if (typeof source?.value !== 'string') return;
      const file = fromRoot(context.filename);
      let message;
      if (source.value.startsWith('.')) {
        message = layeringFault(file, fromRoot(resolve(dirname(context.filename), source.value)));
      } else if (/^tensoryard(\/|$)/.test(source.value) && /^(sdk|kit|devices|plugins|testing|cli)\//.test(file)) {
        message = 'Source imports public entries by relative path, so that the build can follow them.';
      }
      if (message) context.report({ node: source, message });
    };
    return {
      ImportDeclaration: check,
      ImportExpression: check,
      ExportAllDeclaration: check,
      ExportNamedDeclaration: check,
    };
  },
};

export default defineConfig(
  { ignores: ['dist', 'cli/template'] },
  js.configs.recommended,
  tseslint.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    plugins: { tensoryard: { rules: { layering } } },
    rules: { 'tensoryard/layering': 'error', eqeqeq: 'error' },
  },
  {
    files: SOURCE,
    extends: [tseslint.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: { '@typescript-eslint/explicit-module-boundary-types': 'error' },
  },
  { files: ['test/**'], rules: { '@typescript-eslint/no-explicit-any': 'off' } },
);
