// Records what a release offers and writes, into test/release/<its version>. Do this once, when it is released:
//   node test/release/record/index.mjs <a checkout of the release, installed and built>
import { execFileSync } from 'node:child_process';
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { gzipSync } from 'node:zlib';
import { build } from 'esbuild';

const release = resolve(process.argv[2]);
const { version } = JSON.parse(readFileSync(join(release, 'package.json'), 'utf8'));
const out = join(import.meta.dirname, '..', version);
// This fails if the folder exists: a record is never rewritten.
mkdirSync(out);
mkdirSync(join(out, 'files'));

// In this project, `tensoryard` is the release.
const project = mkdtempSync(join(tmpdir(), 'tensoryard-record-'));
cpSync(import.meta.dirname, project, { recursive: true });
mkdirSync(join(project, 'node_modules'));
symlinkSync(release, join(project, 'node_modules/tensoryard'), 'junction');

const node = (...args) => execFileSync(process.execPath, args, { cwd: project, encoding: 'utf8' });
const writeJson = (name, value) => writeFileSync(join(out, name), JSON.stringify(value));

function textsIn(folder) {
  const paths = readdirSync(folder, { recursive: true }).filter((path) => statSync(join(folder, path)).isFile());
  return Object.fromEntries(paths.sort().map((path) => [path, readFileSync(join(folder, path), 'utf8')]));
}

try {
  writeFileSync(join(out, 'api-report.md'), readFileSync(join(release, 'api-report.md')));
  writeJson('surface.json', JSON.parse(node('surface.mjs')));
  cpSync(join(release, 'examples'), join(out, 'examples'), { recursive: true });

  // As one file, so that this repository's tools do not take the project's tests and settings for their own.
  node(join(release, 'dist/cli.js'), 'new', 'acme', '--sdk', `^${version}`);
  writeJson('new-project.json', textsIn(join(project, 'acme')));

  const { outputFiles } = await build({
    entryPoints: [join(project, 'plugin.mjs')],
    bundle: true,
    minify: true,
    format: 'esm',
    platform: 'node',
    write: false,
  });
  writeFileSync(join(out, 'bundled-plugin.mjs.gz'), gzipSync(outputFiles[0].contents, { level: 9 }));

  node('files.mjs', join(out, 'files'));
  const mnist = [join(release, 'examples/mnist/index.js'), '--model', 'cnn', '--checkpoint'];
  const accuracyAfter = (steps, path) => Number(/accuracy: (.*)%/.exec(node(...mnist, path, '--steps', steps))[1]);
  const [checkpoint, resumed] = [join(out, 'files/mnist.safetensors'), join(project, 'resumed.safetensors')];
  accuracyAfter('60', checkpoint);
  cpSync(checkpoint, resumed);
  writeJson('mnist.json', { savedSteps: 60, steps: 63, accuracy: accuracyAfter('63', resumed) });
} finally {
  rmSync(project, { recursive: true });
}
execFileSync('npx', ['prettier', '--write', join(out, '*.json')]);
