// Why an optional peer did not load.
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { loadPeer } from 'tensoryard/sdk';
import { expect, test } from 'vitest';
import { failure } from '../parallel/support.js';
import { project } from '../support/processes.js';

/** The error for a package `@acme/peer` that has these files. */
async function refusalOf(files: Record<string, string>): Promise<string> {
  const folder = project(
    Object.fromEntries(Object.entries(files).map(([name, text]) => [`node_modules/@acme/peer/${name}`, text])),
  );
  const load = () => createRequire(join(folder, 'main.js'))('@acme/peer');
  const now = await failure(() => loadPeer('acme', '@acme/peer@2', load, 'It needs glibc 9.'));
  const later = await failure(() => loadPeer('acme', '@acme/peer@2', async () => load(), 'It needs glibc 9.'));
  expect([now.code, later.message]).toEqual(['FAILED_PRECONDITION', now.message]);
  return now.message;
}

test('a package that is missing gets the command that installs it', async () => {
  expect(await refusalOf({})).toMatch(/not installed. Run: npm install @acme\/peer@2/);
});

const throwing = (message: string) => ({ 'index.js': `throw new Error(${JSON.stringify(message)});` });

test.each<[string, Record<string, string>, RegExp]>([
  ['a binary for another system', { 'index.js': "require('./a.node')", 'a.node': '-'.repeat(99) }, /a\.node.*glibc 9/],
  ['no binary for this system', { 'index.js': "require('./a.node')" }, /no native code for.*glibc 9/],
  ['a need for a later glibc', throwing("libc.so.6: version `GLIBC_2.34' not found"), /GLIBC_2\.34.*glibc 9/],
  ['a need for glibc on musl', throwing('Error loading shared library ld-linux-x86-64.so.2'), /ld-linux.*glibc 9/],
  ['a dependency missing', { 'index.js': "require('@acme/other')" }, /'@acme\/other'.*reinstall/],
  ['a fault of its own', throwing('it is Tuesday'), /it is Tuesday\. Check that it supports Node/],
])('a package with %s gets that cause, and no advice to install it', async (_, files, cause) => {
  const message = await refusalOf(files);
  expect(message).toMatch(/^acme needs @acme\/peer, which is installed but cannot be loaded/);
  expect(message).toMatch(cause);
  expect(message).not.toContain('npm install');
});
