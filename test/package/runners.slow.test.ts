// The package under test runners that load it into a `vm` realm, where built-in classes are not Node's own.
import { cpSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { makeTempFolder, node, outputOf, ROOT, run, trustExtraCertificates, writeFiles } from '../support/processes.js';

vi.setConfig({ testTimeout: 300_000, hookTimeout: 300_000 });
trustExtraCertificates();

const app = makeTempFolder();

beforeAll(async () => {
  cpSync(join(ROOT, 'test/package/runners'), app, { recursive: true });
  writeFiles(app, { 'package.json': '{}' });
  const flags = ['--prefer-offline', '--ignore-scripts', '--no-audit', '--no-fund'];
  await outputOf(run(app, 'npm', 'install', ...flags, 'jest@30', 'vitest@3'));
  // A copy, since runners treat a linked package as the project's own source.
  const installed = join(app, 'node_modules/tensoryard');
  for (const path of ['package.json', 'dist']) cpSync(join(ROOT, path), join(installed, path), { recursive: true });
  const { dependencies, optionalDependencies } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
  writeFiles(installed, { 'node_modules/.keep': '' });
  for (const name of Object.keys({ ...dependencies, ...optionalDependencies }))
    symlinkSync(join(ROOT, 'node_modules', name), join(installed, 'node_modules', name), 'junction');
});
afterAll(() => rmSync(app, { recursive: true, force: true }));

test('under Jest', async () => {
  const config = JSON.stringify({ testMatch: ['**/jest.test.mjs'], transform: {}, testTimeout: 60_000 });
  const jest = ['--experimental-vm-modules', 'node_modules/jest/bin/jest.js', '--config', config, '--json'];
  expect(JSON.parse(await outputOf(node(app, ...jest)))).toMatchObject({ numPassedTests: 7, numTotalTests: 7 });
});

test.each(['vmThreads', 'vmForks'])("in vitest 3's %s pool", async (pool) => {
  const flags = ['--globals', '--pool', pool, '--testTimeout', '60000'];
  const output = await outputOf(node(app, 'node_modules/vitest/vitest.mjs', 'run', 'vitest.test', ...flags));
  expect(output).toMatch(/Tests +8 passed \(8\)/);
});
