// The pages of the manual, and the code in them.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from '../support/processes.js';

export const PAGES = [
  'README.md',
  'CONTRIBUTING.md',
  ...readdirSync(join(ROOT, 'docs')).flatMap((name) => (name.endsWith('.md') ? `docs/${name}` : [])),
];
export const FILE_NAME = /^\/\/ (\S+\.m[jt]s)\n/;

export const read = (page: string): string => readFileSync(join(ROOT, page), 'utf8');

export function blocksOf(page: string): { language: string; code: string }[] {
  return [...read(page).matchAll(/^ *```(.*)\n([^]*?)```/gm)].map(([, language, code]) => ({ language, code }));
}

/** The `js` blocks that are not named files, each joined to those that continue it. */
export function programsOf(page: string): string[] {
  const programs: string[] = [];
  for (const { language, code } of blocksOf(page)) {
    if (language !== 'js' || FILE_NAME.test(code)) continue;
    programs.push(/^import .*\bcreateContext\b/m.test(code) ? code : programs.pop() + code);
  }
  return programs;
}
