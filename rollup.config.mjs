import { readFileSync, rmSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import typescript from '@rollup/plugin-typescript';
import { transformSync } from 'esbuild';

// package.json is the one list of entries: each `types` path names the source of its `default` file.
const manifest = JSON.parse(readFileSync('package.json', 'utf8'));
const input = Object.fromEntries(
  [...Object.values(manifest.exports), ...Object.values(manifest.imports ?? {})]
    .filter((entry) => entry.types)
    .map((entry) => [
      entry.default.replace(/^\.\/dist\/|\.js$/g, ''),
      entry.types.replace('./dist/types/', '').replace(/\.d\.ts$/, '.ts'),
    ]),
);

/** What every program loads, in two files: these modules and all that they import. */
const CORE_CHUNKS = {
  sdk: ['sdk/index.ts', 'sdk/ops/index.ts'],
  cpu: ['devices/cpu/index.ts', 'plugins/blas/index.ts'],
};

/** Entries that only pass names on. Importing a name loads its own module, and not the entry's others. */
const BARRELS = ['kit/index.ts', 'devices/worker/index.ts'].map((path) => resolve(path));

function importsOf({ ast, importedIds }, getModuleInfo) {
  const names = ast.body.flatMap((node) => node.specifiers ?? []).map(({ imported }) => imported?.name);
  return importedIds.flatMap((id) => {
    if (!BARRELS.includes(id)) return id;
    return Object.entries(getModuleInfo(id).exportedBindings)
      .filter(([, exported]) => exported.some((name) => names.includes(name)))
      .map(([path]) => resolve(dirname(id), path.replace(/\.js$/, '.ts')));
  });
}

const chunks = new Map();
function coreChunkOf(id, { getModuleInfo }) {
  const add = (module, chunk) => {
    const info = getModuleInfo(module);
    if (chunks.has(module) || info.isExternal) return;
    chunks.set(module, chunk);
    for (const imported of importsOf(info, getModuleInfo)) add(imported, chunk);
  };
  for (const [chunk, roots] of Object.entries(CORE_CHUNKS)) for (const root of roots) add(resolve(root), chunk);
  return chunks.get(id);
}

/** A program that starts no thread may never need these, so each waits until something in it is used. */
const LAZY_BUILTINS = ['node:crypto', 'node:timers/promises', 'node:v8', 'node:worker_threads'];

/**
 * Importing one of Node's modules reads all its exports, and so loads everything that it would have loaded lazily.
 * Asking for it as `require` does saves about a tenth of the time that a short program takes.
 */
const builtins = {
  name: 'builtins',
  resolveId: (id) => (id.startsWith('node:') ? { id: `\0${id}`, syntheticNamedExports: true } : null),
  load(id) {
    if (!id.startsWith('\0node:')) return null;
    const module = `process.getBuiltinModule('${id.slice(1)}')`;
    const isLazy = LAZY_BUILTINS.includes(id.slice(1));
    return `export default ${isLazy ? `new Proxy({}, { get: (_, name) => ${module}[name] })` : module};`;
  },
};

/**
 * Every start of every thread parses these chunks, in a time that grows with their text. Transformed as a
 * script, their functions and classes keep the names that stack traces show.
 */
const compact = {
  name: 'compact',
  renderChunk(code, { name }) {
    if (!Object.hasOwn(CORE_CHUNKS, name)) return null;
    const links = /^(import|export) .*;$/gm;
    const { code: body } = transformSync(code.replace(links, ''), {
      minifyWhitespace: true,
      minifyIdentifiers: true,
      lineLimit: 120,
    });
    return `${code.match(links).join('\n')}\n${body}`;
  },
};

export default {
  input,
  // tslib's two helpers for `using` go into the bundle, so that it is no dependency.
  external: (id) => !/^(\.|\0?node:)/.test(id) && !id.endsWith('.ts') && !/(^|[\\/])tslib([\\/]|$)/.test(id),
  // ESLint allows no circle of imports between folders, and this none between the files of one.
  onLog: (level, log, handle) => handle(log.code === 'CIRCULAR_DEPENDENCY' ? 'error' : level, log),
  treeshake: { moduleSideEffects: (id) => !BARRELS.includes(id) },
  output: {
    dir: 'dist',
    format: 'es',
    chunkFileNames: 'chunks/[name].js',
    minifyInternalExports: false,
    // Node takes about 1 ms to find and read each file and 0.1 ms for each import, at every start of every thread.
    hoistTransitiveImports: false,
    manualChunks: coreChunkOf,
    onlyExplicitManualChunks: true,
  },
  plugins: [
    { name: 'clean', buildStart: () => rmSync('dist', { recursive: true, force: true }) },
    builtins,
    compact,
    {
      name: 'boot',
      generateBundle() {
        this.emitFile({ type: 'asset', fileName: 'threads/boot.cjs', source: readFileSync('devices/worker/boot.cjs') });
      },
    },
    // `npm run typecheck` checks types; leaving that out halves the build.
    typescript({ noCheck: true, declaration: true, declarationDir: 'dist/types', outDir: 'dist' }),
  ],
};
