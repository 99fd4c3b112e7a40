// Prints the public API: each entry's exports, and the declaration of everything that they lead to.
import { readFileSync } from 'node:fs';
import { relative, resolve } from 'node:path';
import ts from 'typescript';

const TYPES = resolve('dist/types');
/** These share names, and each name is declared under the first that has it. The others follow as in package.json. */
const FIRST = ['./plugin', './kit', './sdk', '.'];
const rankOf = (subpath) => (FIRST.includes(subpath) ? FIRST.indexOf(subpath) : FIRST.length);
const entries = Object.entries(JSON.parse(readFileSync('package.json', 'utf8')).exports)
  .filter(([, entry]) => entry.types)
  .sort(([a], [b]) => rankOf(a) - rankOf(b))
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

/** Every symbol met so far. Those that no entry exports are printed last. */
const met = new Set();
/** The entry under which each symbol has been declared. */
const printed = new Map();

function declare(symbol, entry) {
  printed.set(symbol, entry);
  const visit = (node) => {
    const used = ts.isIdentifier(node) && checker.getSymbolAtLocation(node);
    if (used && statementsOf(resolved(used)).length > 0) met.add(resolved(used));
    ts.forEachChild(node, visit);
  };
  statementsOf(symbol).forEach(visit);
  return statementsOf(symbol).map(print);
}

const block = (lines) => (lines.length > 0 ? ['```ts', ...lines, '```', ''] : []);

const isTypeOnly = (exported) => exported.declarations.some(ts.isTypeOnlyExportDeclaration);
const isValue = (exported) => (resolved(exported).flags & ts.SymbolFlags.Value) > 0 && !isTypeOnly(exported);
const titled = (title, lines) => (lines.length > 0 ? [`// ${title}`, ...lines] : []);

/** A module's values, then its types, then what it shares with each earlier entry. */
function declareExports(file, entry) {
  const [values, types, shared] = [[], [], new Map()];
  for (const exported of exportsOf(file)) {
    const symbol = resolved(exported);
    const [module] = symbol.declarations.filter(ts.isSourceFile);
    const alias = exported.name === symbol.name ? exported.name : `${symbol.name} as ${exported.name}`;
    const [own, home] = [isValue(exported) ? values : types, printed.get(symbol)];
    if (module) own.push(`namespace ${exported.name} {`, ...declareExports(module.fileName, entry), '}');
    else if (home) shared.set(home, [...(shared.get(home) ?? []), `    ${alias},`]);
    else own.push(...declare(symbol, entry), ...(alias === symbol.name ? [] : [`export { ${alias} };`]));
  }
  return [
    ...titled('Values', values),
    ...titled('Types', types),
    ...entries.flatMap(({ name }) =>
      titled(`Declared under ${name}`, shared.has(name) ? ['export {', ...shared.get(name), '};'] : []),
    ),
  ];
}

function section({ name, file }) {
  const augmentations = program.getSourceFile(file).statements.filter(ts.isModuleDeclaration).map(print);
  return [`## ${name}`, '', ...block([...declareExports(file, name), ...augmentations])];
}

function summary({ name, file }) {
  const exports = exportsOf(file);
  const values = exports.filter(isValue).length;
  return `| [${name}](#${name.replaceAll('/', '')}) | ${values} | ${exports.length - values} |`;
}

const sections = entries.flatMap(section);
const unnamed = [];
for (const symbol of met) if (!printed.has(symbol)) unnamed.push({ name: symbol.name, lines: declare(symbol) });
console.log(
  [
    '# The public API',
    '',
    'Written by `npm run docs:api`. A name is declared under the first entry that exports it.',
    '',
    '| Entry | Values | Types |',
    '| --- | --- | --- |',
    ...entries.map(summary),
    '',
    ...sections,
    '## Used by the above, but not exported',
    '',
    ...block(unnamed.sort(byName).flatMap(({ lines }) => lines)),
  ]
    .join('\n')
    .trimEnd(),
);
