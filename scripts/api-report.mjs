// Prints the public API: each subpath's exports, and the declaration of everything that they lead to.
import { readFileSync } from 'node:fs';
import { relative, resolve } from 'node:path';
import ts from 'typescript';

const TYPES = resolve('dist/types');
const entries = Object.entries(JSON.parse(readFileSync('package.json', 'utf8')).exports)
  .filter(([, entry]) => entry.types)
  .map(([subpath, { types }]) => ({ name: `tensoryard${subpath.slice(1)}`, file: resolve(types) }));
const program = ts.createProgram(
  entries.map(({ file }) => file),
  { module: ts.ModuleKind.NodeNext, noLib: true, types: [] },
);
const checker = program.getTypeChecker();
const printer = ts.createPrinter({ removeComments: true });

const resolved = (symbol) => (symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol);
const byName = (a, b) => (a.name < b.name ? -1 : a.name > b.name ? 1 : 0);
const exportsOf = (file) => {
  const module = checker.getSymbolAtLocation(program.getSourceFile(file));
  return module ? checker.getExportsOfModule(module).sort(byName) : [];
};

/** The statements of this package that declare `symbol`. */
function statementsOf(symbol) {
  return (symbol.declarations ?? [])
    .map((node) => (ts.isVariableDeclaration(node) ? node.parent.parent : node))
    .filter((node) => node.parent && ts.isSourceFile(node.parent))
    .filter((node) => !relative(TYPES, node.getSourceFile().fileName).startsWith('..'));
}

function print(node) {
  const text = printer.printNode(ts.EmitHint.Unspecified, node, node.getSourceFile());
  return text
    .replace(/^(export )?(declare )?/, '')
    .replace(/import\("[^"]*"\)\./g, '')
    .replace(/^ *#private;\n/gm, '');
}

/** Every symbol met so far. Those that no subpath exports are printed last. */
const met = new Set();
const printed = new Set();

function declare(symbol) {
  printed.add(symbol);
  const visit = (node) => {
    const used = ts.isIdentifier(node) && checker.getSymbolAtLocation(node);
    if (used && statementsOf(resolved(used)).length > 0) met.add(resolved(used));
    ts.forEachChild(node, visit);
  };
  statementsOf(symbol).forEach(visit);
  return statementsOf(symbol).map(print);
}

const block = (lines) => (lines.length > 0 ? ['```ts', ...lines, '```', ''] : []);

function declareExports(file) {
  return exportsOf(file).flatMap((exported) => {
    const symbol = resolved(exported);
    const [module] = symbol.declarations.filter(ts.isSourceFile);
    if (module) return [`namespace ${exported.name} {`, ...declareExports(module.fileName), '}'];
    const alias = exported.name === symbol.name ? exported.name : `${symbol.name} as ${exported.name}`;
    const isNew = !printed.has(symbol);
    return [...(isNew ? declare(symbol) : []), ...(isNew && alias === symbol.name ? [] : [`export { ${alias} };`])];
  });
}

function section({ name, file }) {
  const augmentations = program.getSourceFile(file).statements.filter(ts.isModuleDeclaration).map(print);
  return [`## ${name}`, '', ...block([...declareExports(file), ...augmentations])];
}

const sections = entries.flatMap(section);
const unnamed = [];
for (const symbol of met) if (!printed.has(symbol)) unnamed.push({ name: symbol.name, lines: declare(symbol) });
console.log(
  [
    '# The public API',
    '',
    'Written by `npm run docs:api`. A name is declared under the first subpath that exports it.',
    '',
    ...sections,
    '## Used by the above, but not exported',
    '',
    ...block(unnamed.sort(byName).flatMap(({ lines }) => lines)),
  ]
    .join('\n')
    .trimEnd(),
);
