// Kernels are typed by their op: strictly in tensoryard/plugin, and without breaking released programs elsewhere.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import ts from 'typescript';
import { STANDARD_OPS } from 'tensoryard';
import { expect, test } from 'vitest';
import { project } from '../support/processes.js';

const fixture = (name: string) => readFileSync(new URL(`fixtures/${name}.ts.txt`, import.meta.url), 'utf8');

/** What the compiler says of a program that has the built package installed. */
function complaintsAbout(code: string): string[] {
  const folder = project({ 'main.mts': code }, ['@types']);
  const path = join(folder, 'main.mts');
  const program = ts.createProgram([path], {
    strict: true,
    module: ts.ModuleKind.NodeNext,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
    typeRoots: [join(folder, 'node_modules/@types')],
  });
  const file = program.getSourceFile(path)!;
  return ts.getPreEmitDiagnostics(program, file).map(({ start, messageText }) => {
    const { line } = file.getLineAndCharacterOfPosition(start ?? 0);
    return `line ${line + 1}: ${ts.flattenDiagnosticMessageText(messageText, '\n')}`;
  });
}

test.each(['strict-kernels', 'released-kernels'])('%s compiles, but for the errors that it expects', (name) => {
  expect(complaintsAbout(fixture(name))).toEqual([]);
});

test('every standard op has the attributes of its record, and a misspelt one is explained', () => {
  const fieldsOf = (attrs: object) => Object.keys(attrs).map((name) => `${name}: 0`);
  const complaints = complaintsAbout(`import { defineDevice, type OpAttrs } from 'tensoryard/plugin';
    defineDevice({ name: 'A:0', copyIn: ({ data }) => data, copyOut: (data) => data, kernels: { Matmul: { run: () => [] } } });
    type Names = { [Op in keyof OpAttrs]: string extends keyof OpAttrs[Op] ? never : Record<keyof OpAttrs[Op], 0> };
    const names: Names = { ${STANDARD_OPS.map(({ name, attrs }) => `${name}: { ${fieldsOf(attrs)} }`).join(',\n')} };`);
  expect(complaints).toEqual([expect.stringMatching(/^line 2: [^]*is not an op\. Check its spelling/)]);
});
