import { execFile } from 'node:child_process';
import { readFileSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, resolve } from 'node:path';
import { transform } from 'esbuild';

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

const tsconfigRaw = JSON.parse(readFileSync('tsconfig.json', 'utf8'));

/** Takes the types out of each source, and leaves `using` for `finish`, so that a chunk has its helpers only once. */
const sources = {
  name: 'sources',
  resolveId: (id, importer) => (id.startsWith('.') ? resolve(dirname(importer), id.replace(/\.js$/, '.ts')) : null),
  async transform(source, id) {
    if (!id.endsWith('.ts')) return null;
    return (await transform(source, { loader: 'ts', sourcefile: id, tsconfigRaw })).code;
  },
};

/**
 * Rewrites what Node 20 lacks, and makes the core chunks compact: every start of every thread parses them, in a time
 * that grows with their text. Transformed as a script, their functions and classes keep the names that stack traces show.
 */
const finish = {
  name: 'finish',
  async renderChunk(code, { name }) {
    const target = 'node20.20';
    if (!Object.hasOwn(CORE_CHUNKS, name)) return (await transform(code, { target })).code;
    const links = /^(import|export) .*;$/gm;
    const { code: body } = await transform(code.replace(links, ''), {
      target,
      minifyWhitespace: true,
      minifyIdentifiers: true,
      lineLimit: 120,
    });
    return `${code.match(links).join('\n')}\n${body}`;
  },
};

/** TypeScript writes dist/types while Rollup bundles. It checks nothing, which is left to `npm run typecheck`. */
function declarations() {
  const tsc = createRequire(import.meta.url).resolve('typescript/bin/tsc');
  const args = [tsc, '--noCheck', '--declaration', '--emitDeclarationOnly', '--outDir', 'dist/types'];
  let failure;
  return {
    name: 'declarations',
    buildStart() {
      rmSync('dist', { recursive: true, force: true });
      failure = new Promise((done) => {
        execFile(process.execPath, args, (error, stdout) => done(error && `${error.message}${stdout}`));
      });
    },
    // Before any file is written, since dist/index.js stands for a whole build.
    async generateBundle() {
      if (await failure) this.error(await failure);
    },
  };
}

export default {
  input,
  external: (id) => !/^(\.|\0?node:)/.test(id) && !id.endsWith('.ts'),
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
    declarations(),
    builtins,
    sources,
    finish,
    {
      name: 'boot',
      generateBundle() {
        this.emitFile({ type: 'asset', fileName: 'threads/boot.cjs', source: readFileSync('devices/worker/boot.cjs') });
      },
    },
  ],
};
