// Installs and builds whatever is missing or stale, so that `npm start` and `npm test` need no step before them.
// It is npm's `prepare` too, with --no-install. To install from git, npm runs that twice, and the second finds no work.
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const SOURCES = [
  'index.ts',
  'sdk',
  'kit',
  'formats',
  'devices',
  'plugins',
  'testing',
  'cli',
  'package.json',
  'rollup.config.mjs',
  'tsconfig.json',
];

/** When anything under `path` last changed; 0 if there is nothing. */
function changedAt(path) {
  if (!existsSync(path)) return 0;
  const stats = statSync(path);
  const inside = stats.isDirectory() ? readdirSync(path).map((name) => changedAt(join(path, name))) : [];
  return Math.max(stats.mtimeMs, ...inside);
}

function run(message, command) {
  console.error(message);
  // Standard output belongs to the job that follows.
  const { status } = spawnSync(command, { shell: true, stdio: ['ignore', 2, 2] });
  if (status !== 0) process.exit(status ?? 1);
}

process.chdir(fileURLToPath(new URL('..', import.meta.url)));
// An installed package has no sources and is ready as it is.
if (existsSync('rollup.config.mjs')) {
  const isInstalled =
    changedAt('node_modules/.package-lock.json') >= changedAt('package-lock.json') && existsSync('node_modules/rollup');
  if (!isInstalled && !process.argv.includes('--no-install')) {
    run('Installing dependencies...', 'npm ci --include=dev --ignore-scripts --no-audit --no-fund');
  }
  if (process.argv.includes('--force') || changedAt('dist/index.js') < Math.max(...SOURCES.map(changedAt))) {
    run('Building...', 'npm exec --no -- rollup -c --silent');
  }
}
