// The manual's links work where it is read: in the installed package, which has only some of the repository's files.
import { existsSync } from 'node:fs';
import { join, posix } from 'node:path';
import { expect, test } from 'vitest';
import { ROOT } from '../support/processes.js';
import { PAGES, read } from './pages.js';

/** npm adds the first three to any package. */
const PACKED: string[] = ['README.md', 'LICENSE', 'package.json', ...JSON.parse(read('package.json')).files];

const isInstalled = (path: string): boolean =>
  existsSync(join(ROOT, path)) && PACKED.some((entry) => `${path}/`.startsWith(`${entry}/`));

const proseOf = (page: string): string => read(page).replace(/^ *```[^]*?```/gm, '');

const anchorsOf = (page: string): string[] =>
  [...proseOf(page).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );

const linksOf = (page: string): { target: string; anchor: string }[] =>
  [...proseOf(page).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].map(([, path, anchor]) => ({
    target: path ? posix.join(posix.dirname(page), path) : page,
    anchor,
  }));

test.each(PAGES)('the links of %s lead to installed files, and to their headings', (page) => {
  const broken = linksOf(page).filter(
    ({ target, anchor }) => !isInstalled(target) || (anchor && !anchorsOf(target).includes(anchor)),
  );
  expect(broken).toEqual([]);
});

test('the index links to every page of the manual', () => {
  const linked = ['README.md', 'docs/README.md', ...linksOf('docs/README.md').map(({ target }) => target)];
  expect(PAGES.filter((page) => !linked.includes(page))).toEqual([]);
});
