import { readFileSync, rmSync } from 'node:fs';
import { resolve } from 'node:path';
import typescript from '@rollup/plugin-typescript';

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

export default {
  input,
  // tslib's two helpers for `using` go into the bundle, so that it is no dependency.
  external: (id) => !id.startsWith('.') && !id.endsWith('.ts') && !/(^|[\\/])tslib([\\/]|$)/.test(id),
  output: {
    dir: 'dist',
    format: 'es',
    chunkFileNames: 'chunks/[name].js',
    minifyInternalExports: false,
    // Node takes about 1 ms to find and read each file and 0.1 ms for each import, at every start of every thread.
    hoistTransitiveImports: false,
    manualChunks: {
      sdk: [resolve('sdk/index.ts'), resolve('sdk/ops/index.ts')],
      cpu: [resolve('devices/cpu/index.ts')],
    },
  },
  plugins: [
    { name: 'clean', buildStart: () => rmSync('dist', { recursive: true, force: true }) },
    // `npm run typecheck` checks types; leaving that out halves the build.
    typescript({ noCheck: true, declaration: true, declarationDir: 'dist/types', outDir: 'dist' }),
  ],
};
