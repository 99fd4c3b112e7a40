// Both ways to get the package from its sources: a staged release, and a git URL. Each ends in the install check.
import { cpSync, existsSync, readdirSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { afterAll, beforeAll, expect, test, vi } from 'vitest';
import { makeTempFolder, node, outputOf, ROOT, run, trustExtraCertificates } from '../support/processes.js';

vi.setConfig({ testTimeout: 400_000 });
trustExtraCertificates();

const temp = makeTempFolder();
const repository = join(temp, 'repository');
const UNTRACKED = ['.git', 'node_modules', 'dist', 'release'];
const LAST_CHECK = 'ok: the main job fetches its data and trains';

const git = (...args: string[]) =>
  outputOf(run(repository, 'git', '-c', 'user.name=Test', '-c', 'user.email=test@example.com', ...args));

beforeAll(async () => {
  for (const path of readdirSync(ROOT).filter((name) => !UNTRACKED.includes(name)))
    cpSync(join(ROOT, path), join(repository, path), { recursive: true });
  await git('init');
  await git('add', '--all');
  await git('commit', '--no-gpg-sign', '--no-verify', '--message', 'The working tree');
  symlinkSync(join(ROOT, 'node_modules'), join(repository, 'node_modules'), 'junction');
});
afterAll(() => rmSync(temp, { recursive: true, force: true }));

test('a nightly release is staged, passes publint and are-the-types-wrong, and works once installed', async () => {
  const output = await outputOf(node(repository, 'scripts/release.mjs', '--nightly'));
  for (const line of ['ok: publint', 'ok: are-the-types-wrong', LAST_CHECK]) expect(output).toContain(line);
  const [, tarball] = /npm publish (.*tensoryard-\d+\.\d+\.\d+-nightly\.\d{8}\.tgz) --tag nightly/.exec(output)!;
  expect(existsSync(tarball)).toBe(true);
  expect(await git('status', '--porcelain')).toBe('');
});

test.each([[['1.2']], [['v1.2.3']], [['1.2.3', '--nightly']], [['--publish']]])('release refuses %j', async (args) => {
  const { status, stderr } = await node(repository, 'scripts/release.mjs', ...args);
  expect([status, stderr]).toEqual([2, expect.stringContaining('Usage')]);
});

test('it works once installed from a git URL', async () => {
  const url = `git+${pathToFileURL(repository).href}`;
  expect(await outputOf(node(ROOT, 'scripts/check-install.mjs', url))).toContain(LAST_CHECK);
});
