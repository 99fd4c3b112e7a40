// Compares a release's API report with the built package's types, by asking the compiler.
//
// Each declaration of the report is compared alone: the names that it mentions mean what they mean today, as they do in
// a program that has upgraded. So a new method of Tensor does not count against each function that takes one.
import { join } from 'node:path';
import ts from 'typescript';
import { ROOT } from '../support/processes.js';

/** Interfaces that programs write, so all that fitted must still fit. They read the others, which must give no less. */
const WRITTEN =
  /(Options|Device|Masks)$|^(CpuKernel|CustomGradient|FakeBehaviour|FileSystem|HostTensor|InputDef|Kernel|KernelCode|KernelStep|KernelTarget|ModuleRef|Notices|OpRecord|OpSample|Plugin|Program|ReadableFile|Step|TensorSpec|Tfjs|TfjsTensor|UpdateRule|Wrapper|WritableFile)$/;

/** The compiler cannot relate these for all type arguments, so they are compared at some. */
const INSTANCES: Readonly<Record<string, string>> = {
  DataParallelOptions: '<{ layers: Variable[] }, [Tensor, Tensor]>',
  Mirror: '<{ layers: Variable[]; pair: readonly [Tensor, Variable]; rest: Tree<Variable> }, Tensor | null>',
  TensorData: '<DType>',
  Tensors: '<{ layers: Variable[]; pair: readonly [Tensor, number] }, Tensor | null>',
};

/** Unexported tables that are indexed by a union which has grown. The release had nothing for the new keys. */
const NEW_KEYS: Readonly<Record<string, string>> = { DataTypes: " & Record<'float16' | 'bfloat16' | 'int8', never>" };

/** What the report mentions and does not declare. */
const PLATFORM = [
  "import type { inspect } from 'node:util';",
  "import type { MessagePort, Transferable } from 'node:worker_threads';",
  'declare global { namespace WebAssembly { interface Memory {} interface Module {} } }',
];

/** The compiler's complaint about a parameter such as `{ a: b }` in a type. It is harmless. */
const UNUSED_RENAMING = 2842;

interface Scope {
  /** How today's names are reached: a subpath, then a namespace in it. Neither, for what is not exported. */
  readonly subpath?: string;
  readonly namespace?: string;
  readonly statements: readonly ts.Statement[];
}

type TypeDeclaration = ts.InterfaceDeclaration | ts.TypeAliasDeclaration | ts.ClassDeclaration;

const isType = (node: ts.Node): node is TypeDeclaration =>
  ts.isInterfaceDeclaration(node) || ts.isTypeAliasDeclaration(node) || ts.isClassDeclaration(node);
const has = (node: ts.Node, flag: ts.ModifierFlags) => (ts.getCombinedModifierFlags(node as ts.Declaration) & flag) > 0;
const listOf = (nodes: readonly ts.Node[] = []) => nodes.map((node) => node.getText()).join(', ');
const angled = (list: string) => (list ? `<${list}>` : '');
const argumentsOf = (node: TypeDeclaration) => angled(listOf(node.typeParameters?.map(({ name }) => name)));

const signatureOf = (node: ts.SignatureDeclaration) =>
  `${angled(listOf(node.typeParameters))}(${listOf(node.parameters)}): ${node.type!.getText().replace(/^this$/, 'object')};`;

function scopesOf(report: string): Scope[] {
  return [...report.matchAll(/^## (.*)\n\n```ts\n([^]*?)```/gm)].flatMap(([, title, code]) => {
    const { statements } = ts.createSourceFile('report.d.ts', code, ts.ScriptTarget.Latest, true);
    const subpath = title.startsWith('tensoryard') ? title : undefined;
    const namespaces = statements.filter(ts.isModuleDeclaration).filter(({ name }) => ts.isIdentifier(name));
    const inner = namespaces.map(({ name, body }) => ({ ...(body as ts.ModuleBlock), subpath, namespace: name.text }));
    return [{ subpath, statements }, ...inner];
  });
}

/** An object type. Methods become properties, since the compiler lets a method's parameters narrow. */
function objectOf(members: readonly (ts.TypeElement | ts.ClassElement)[]): string {
  const methods = members.filter((member) => ts.isMethodSignature(member) || ts.isMethodDeclaration(member));
  const keyOf = (method: (typeof methods)[number]) => method.name.getText() + (method.questionToken ? '?' : '');
  const overloadsOf = (key: string) => methods.filter((each) => keyOf(each) === key).map((each) => signatureOf(each));
  return `{ ${[
    ...members.filter((member) => !methods.includes(member as never)).map((m) => m.getText().replace(/^static /, '')),
    ...[...new Set(methods.map(keyOf))].map((key) => `${key}: { ${overloadsOf(key).join(' ')} };`),
  ].join(' ')} }`;
}

function definitionOf(node: TypeDeclaration): string {
  if (ts.isTypeAliasDeclaration(node)) return node.type.getText();
  const bases = node.heritageClauses?.flatMap(({ types }) => types.map((type) => type.getText())) ?? [];
  const members = [...node.members].filter((m) => !ts.isConstructorDeclaration(m) && !has(m, ts.ModifierFlags.Static));
  return [...bases, objectOf(members)].join(' & ');
}

/** The types of the values that a scope declares. A class is its constructor and its static members. */
function valuesOf({ statements }: Scope): Map<string, string> {
  const values = new Map<string, string>();
  const functions = statements.filter(ts.isFunctionDeclaration);
  for (const { name } of functions) {
    const overloads = functions.filter((each) => each.name!.text === name!.text);
    values.set(name!.text, `{ ${overloads.map((each) => signatureOf(each)).join(' ')} }`);
  }
  for (const { declarationList } of statements.filter(ts.isVariableStatement)) {
    for (const { name, type, initializer } of declarationList.declarations)
      values.set(name.getText(), type?.getText() ?? typeof JSON.parse(initializer!.getText()));
  }
  for (const { name, members, typeParameters } of statements.filter(ts.isClassDeclaration)) {
    const constructors = members.filter(ts.isConstructorDeclaration).filter((m) => !has(m, ts.ModifierFlags.Private));
    const made = constructors.map(
      ({ parameters }) => `{ new ${angled(listOf(typeParameters))}(${listOf(parameters)}): unknown }`,
    );
    values.set(name!.text, [objectOf(members.filter((m) => has(m, ts.ModifierFlags.Static))), ...made].join(' & '));
  }
  return values;
}

/** The `export { a as b }` lines of a scope, as [a, b]. */
const aliasesOf = ({ statements }: Scope) =>
  statements
    .filter(ts.isExportDeclaration)
    .flatMap(({ exportClause }) => [...(exportClause as ts.NamedExports).elements])
    .map(({ name, propertyName = name }) => [propertyName.text, name.text]);

const isRenamed = (scope: Scope, name: string) => aliasesOf(scope).some(([local, as]) => local === name && as !== name);

const today = ({ subpath, namespace }: Scope, name: string) =>
  `import('${subpath}').${namespace ? `${namespace}.` : ''}${name}`;

/** Gives a meaning to each name that the scope's declarations can mention. */
function preludeOf(scope: Scope, scopes: readonly Scope[]): string[] {
  const lines = new Map<string, string>();
  // The report does not say which of two equal names is meant, so the nearer one is taken.
  const outer = scopes.filter(({ namespace }) => !namespace);
  for (const from of [scope, outer[0], ...outer.filter(({ subpath }) => !subpath), ...outer]) {
    const declare = (name: string, unexported: string, inNamespace: string) => {
      if (lines.has(name)) return;
      if (!from.subpath || isRenamed(from, name)) lines.set(name, unexported);
      else if (from.namespace) lines.set(name, inNamespace);
      else lines.set(name, `import { ${name} } from '${from.subpath}';`);
    };
    for (const node of from.statements.filter(isType)) {
      // A program can neither name nor make an instance of a class that is not exported.
      const meaning = ts.isClassDeclaration(node) ? 'any' : definitionOf(node) + (NEW_KEYS[node.name!.text] ?? '');
      const name = node.name!.text;
      const head = `type ${name}${angled(listOf(node.typeParameters))}`;
      declare(name, `${head} = ${meaning};`, `${head} = ${today(from, name)}${argumentsOf(node)};`);
    }
    for (const [name, type] of valuesOf(from))
      declare(name, `declare const ${name}: ${type};`, `declare const ${name}: typeof ${today(from, name)};`);
  }
  return [...PLATFORM, ...lines.values()];
}

/** For each name that the scope exports, code that compiles only if today's is a fit replacement. */
function checksOf(scope: Scope, scopes: readonly Scope[], typeOnly: readonly string[]): [name: string, code: string][] {
  const aliases = aliasesOf(scope);
  const fits = (from: string, to: string, parameters = '') => `${parameters}(value: ${from}): ${to} => value;`;
  const checks: [string, string][] = [];

  function check(from: Scope, local: string, name: string): boolean {
    const value = valuesOf(from).get(local);
    if (value && !typeOnly.includes(name)) checks.push([name, fits(`typeof ${today(scope, name)}`, value)]);
    const node = from.statements.filter(isType).find((each) => each.name!.text === local);
    if (!node) return value !== undefined;
    const parameters = angled(listOf(node.typeParameters));
    const instance = INSTANCES[local];
    const [now, then] = [today(scope, name), 'Then'].map((type) => type + (instance ?? argumentsOf(node)));
    const add = (from: string, to: string) =>
      checks.push([
        name,
        `{ type Then${parameters} = ${definitionOf(node)}; ${fits(from, to, instance ? '' : parameters)} }`,
      ]);
    const isAlias = ts.isTypeAliasDeclaration(node);
    if (isAlias || (ts.isInterfaceDeclaration(node) && WRITTEN.test(local))) add(then, now);
    else add(now, then);
    // Assignment alone would overlook an optional member that has gone, and a type parameter's default.
    if (!isAlias) add(`keyof ${then}`, `keyof ${now}`);
    if (node.typeParameters?.every((each) => each.default)) checks.push([name, `(_: ${today(scope, name)}) => 0;`]);
    return true;
  }

  const declared = [...valuesOf(scope).keys(), ...scope.statements.filter(isType).map(({ name }) => name!.text)];
  for (const name of new Set(declared)) if (!isRenamed(scope, name)) check(scope, name, name);
  for (const [local, name] of aliases) {
    if (![scope, ...scopes].some((from) => check(from, local, name))) throw new Error(`${local} is not declared.`);
  }
  return checks;
}

export interface Comparison {
  /** Each name that was compared, as `subpath name`. */
  readonly compared: readonly string[];
  /** The compiler's complaint about each that has gone or narrowed. */
  readonly broken: Readonly<Record<string, string>>;
}

/** @param typeOnly Classes that the release exported only as types, so that no program could reach their constructors. */
export function compareTypes(report: string, typeOnly: readonly string[] = []): Comparison {
  const scopes = scopesOf(report);
  const exported = scopes.filter(({ subpath }) => subpath);
  const files = new Map(
    exported.map((scope, i) => {
      const prelude = preludeOf(scope, scopes).map((code) => ['', code]);
      const parts = [...prelude, ...checksOf(scope, scopes, typeOnly)];
      // One line for each part, so that a complaint's line tells whose it is.
      const text = parts.map(([, code]) => code.replaceAll('\n', ' ')).join('\n');
      const names = parts.map(([name]) => name && [scope.subpath, scope.namespace, name].filter(Boolean).join(' '));
      return [join(ROOT, `test/release/scope-${i}.ts`).replaceAll('\\', '/'), { text, names }];
    }),
  );
  const options: ts.CompilerOptions = {
    module: ts.ModuleKind.NodeNext,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
    strict: true,
    skipLibCheck: true,
  };
  const host = ts.createCompilerHost(options);
  host.getCurrentDirectory = () => ROOT;
  host.readFile = (path) => files.get(path)?.text ?? ts.sys.readFile(path);
  const program = ts.createProgram([...files.keys()], options, host);

  const broken: Record<string, string> = {};
  for (const [path, { names }] of files) {
    const file = program.getSourceFile(path)!;
    for (const { start, code, messageText } of ts.getPreEmitDiagnostics(program, file)) {
      if (code === UNUSED_RENAMING) continue;
      const name = names[file.getLineAndCharacterOfPosition(start ?? 0).line];
      const message = ts.flattenDiagnosticMessageText(messageText, '\n');
      // A fault in the prelude counts too, as it would make some name `any`, and every comparison with it pass.
      broken[name || message] ??= message;
    }
  }
  return { compared: [...new Set([...files.values()].flatMap(({ names }) => names).filter(Boolean))], broken };
}
