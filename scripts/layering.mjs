// The ESLint rule that holds each folder to the imports that docs/architecture.md allows it, type imports included.
import { dirname, relative, resolve, sep } from 'node:path';

/** A folder of sdk/ imports only those before it. The entries at its top import any. */
const SDK_LAYERS = ['base', 'contract', 'ops', 'core', 'dispatch', 'tape', 'graph', 'context', 'training', 'testing'];

/** The same for the package. Two devices, or two plugins, may import each other's entry. */
const LAYERS = ['sdk', 'kit', 'formats', 'devices', 'plugins', 'index', 'testing', 'cli'];

const SDK_ENTRIES = ['sdk/index', 'sdk/plugin', 'sdk/ops/index', 'sdk/testing/index'];

/** `sdk`, `devices/cpu`, `examples`, ... */
function unitOf(path) {
  const [top, second] = path.split('/');
  return ['formats', 'devices', 'plugins'].includes(top) ? `${top}/${second}` : top;
}

function faultInSdk(file, target) {
  const [from, to] = [file, target].map((path) => path.split('/'));
  if (from.length === 2) return undefined;
  if (to.length === 2) return `sdk/${from[1]} may not import an entry. Import the file that declares the name.`;
  const unknown = [from[1], to[1]].find((folder) => !SDK_LAYERS.includes(folder));
  if (unknown) return `sdk/${unknown} is not a layer. Give it a place in scripts/layering.mjs.`;
  if (SDK_LAYERS.indexOf(to[1]) <= SDK_LAYERS.indexOf(from[1])) return undefined;
  return `sdk/${from[1]} may not import sdk/${to[1]}, which builds on it. Declare what both need lower down.`;
}

/** Why `file` may not import `target`, if it may not. Both are relative to the root, and have no extension. */
function faultOf(file, target) {
  const [from, to] = [unitOf(file), unitOf(target)];
  if (from === to) return from === 'sdk' ? faultInSdk(file, target) : undefined;
  const [lower, upper] = [to, from].map((unit) => LAYERS.indexOf(unit.split('/')[0]));
  if (['examples', 'bench', 'test'].includes(from))
    return lower >= 0 || to === 'dist' ? 'Import the package by name.' : undefined;
  if (upper < 0) return undefined;
  if (lower < 0 || lower > upper) return `${from} may not import ${to}, which is not below it.`;
  // The kit is the way out for those of the SDK's own parts that devices need.
  if (from === 'kit' || ['index', `${to}/index`, ...SDK_ENTRIES].includes(target)) return undefined;
  if (from === 'devices/mesh' && target === 'devices/parallel/parts') return undefined;
  return `Import ${to} by its public entry, ${to}/index.js.`;
}

const fromRoot = (path) =>
  relative(resolve(import.meta.dirname, '..'), path)
    .replaceAll(sep, '/')
    .replace(/\.[cm]?[jt]s$/, '');

export const layering = {
  create(context) {
    const file = fromRoot(context.filename);
    const check = ({ source }) => {
      if (typeof source?.value !== 'string') return;
      let message;
      if (source.value.startsWith('.')) {
        message = faultOf(file, fromRoot(resolve(dirname(context.filename), source.value)));
      } else if (/^tensoryard(\/|$)/.test(source.value) && LAYERS.includes(file.split('/')[0])) {
        message = 'Source imports public entries by relative path, so that the build can follow them.';
      }
      if (message) context.report({ node: source, message });
    };
    return {
      ImportDeclaration: check,
      ImportExpression: check,
      ExportAllDeclaration: check,
      ExportNamedDeclaration: check,
      TSImportType: check,
    };
  },
};
