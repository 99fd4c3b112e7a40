import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import tseslint from 'typescript-eslint';
import { layering } from './scripts/layering.mjs';

const SOURCE = [
  'index.ts',
  'sdk/**/*.ts',
  'kit/**/*.ts',
  'formats/**/*.ts',
  'devices/**/*.ts',
  'plugins/**/*.ts',
  'testing/**/*.ts',
  'cli/**/*.ts',
];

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
