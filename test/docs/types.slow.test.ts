// The manual's examples pass strict type checking, but for the annotations and `!` that JavaScript has no place for.
import { readFileSync } from 'node:fs';
import { join, relative } from 'node:path';
import ts from 'typescript';
import { expect, test } from 'vitest';
import { project } from '../support/processes.js';
import { blocksOf, FILE_NAME, PAGES, programsOf } from './pages.js';

const POSSIBLY_ABSENT = [2531, 2532, 18047, 18048];
/** TypeScript numbers its complaints about an implicit `any` from 7000. */
const wantsAnnotation = ({ code }: ts.Diagnostic): boolean =>
  (code >= 7000 && code < 8000) || POSSIBLY_ABSENT.includes(code);

/** `ctx.fn` takes functions of anything, so nothing else says that a parameter is a tensor. */
const annotated = (code: string): string =>
  code.replace(/(?<=ctx\.fn\(\([\w, ]*)\b\w+/g, "/** @type {import('tensoryard').Tensor} */ $&");

/** Of a file that a page shows more than once, each version is checked, and the last is the one that others import. */
function filesOf(page: string): [string, string][] {
  const named = blocksOf(page).flatMap(({ code }, i): [string, string][] => {
    const name = FILE_NAME.exec(code)?.[1];
    return name ? [...new Set([name, name.replace(/mjs$/, `${i}.mjs`)])].map((path) => [path, code]) : [];
  });
  const programs = programsOf(page).map((code, i): [string, string] => [`program-${i}.mjs`, code]);
  return [...named, ...programs].map(([path, code]) => [join(page, path), annotated(code)]);
}

test('the examples, and structures of variables, type-check', { timeout: 180_000 }, () => {
  const structures = readFileSync(new URL('fixtures/structures.ts.txt', import.meta.url), 'utf8');
  const files = Object.fromEntries([...PAGES.flatMap(filesOf), ['structures.mts', structures]]);
  const folder = project(files, ['@tensorflow', '@types', 'onnxruntime-node', 'vitest']);
  const paths = Object.keys(files).map((path) => join(folder, path));
  const program = ts.createProgram(paths, {
    strict: true,
    allowJs: true,
    checkJs: true,
    useUnknownInCatchVariables: false,
    module: ts.ModuleKind.NodeNext,
    target: ts.ScriptTarget.ESNext,
    types: ['node'],
    typeRoots: [join(folder, 'node_modules/@types')],
  });
  const complaints = paths.flatMap((path) => {
    const file = program.getSourceFile(path)!;
    return [...program.getSyntacticDiagnostics(file), ...program.getSemanticDiagnostics(file)]
      .filter((diagnostic) => path.endsWith('.mts') || !wantsAnnotation(diagnostic))
      .map(({ start, code, messageText }) => {
        const line = file.text.split('\n')[file.getLineAndCharacterOfPosition(start!).line].trim();
        return `${relative(folder, path)}: ${line}\nTS${code}: ${ts.flattenDiagnosticMessageText(messageText, ' ')}`;
      });
  });
  expect(paths.length).toBeGreaterThan(PAGES.length);
  expect(complaints.join('\n')).toBe('');
});
