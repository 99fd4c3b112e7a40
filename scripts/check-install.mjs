// Installs the package in an empty folder, with nothing optional, and uses it as a stranger would.
// Usage: node scripts/check-install.mjs <tarball or git URL>
import assert from 'node:assert/strict';
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { node, npm, run } from './programs.mjs';

const TOOLS = fileURLToPath(new URL('../node_modules', import.meta.url));
/** It registers matchers with vitest as it loads, so it is the one subpath that needs its peer to be imported. */
const NEEDS_VITEST = 'tensoryard/testing/vitest';

const [source] = process.argv.slice(2);
if (!source) throw new Error('Give a tarball or a git URL.');
const app = mkdtempSync(join(tmpdir(), 'tensoryard-install-'));
const installed = join(app, 'node_modules/tensoryard');
const write = (name, lines) => (writeFileSync(join(app, name), lines.join('\n')), name);
let manifest, subpaths;

const CHECKS = {
  async 'it installs with no optional dependency'() {
    write('package.json', ['{}']);
    const spec = existsSync(source) ? resolve(source) : source;
    await npm(app, 'install', '--omit=optional', '--prefer-offline', '--no-audit', '--no-fund', spec);
    manifest = JSON.parse(readFileSync(join(installed, 'package.json'), 'utf8'));
    subpaths = Object.keys(manifest.exports)
      .map((subpath) => `tensoryard${subpath.slice(1)}`)
      .filter((name) => !name.endsWith('.json') && name !== NEEDS_VITEST);
    for (const name of Object.keys({ ...manifest.optionalDependencies, ...manifest.peerDependencies }))
      assert.ok(!existsSync(join(app, 'node_modules', name)), `${name} was installed`);
  },

  async 'every subpath loads, by require and by import'() {
    const program = write('load.cjs', [
      `const assert = require('node:assert');`,
      `for (const name of ${JSON.stringify(subpaths)}) {`,
      `  const names = Object.keys(require(name)).filter((key) => key !== '__esModule');`,
      `  assert.ok(names.length > 0, name);`,
      `  import(name).then((module) => assert.deepStrictEqual(Object.keys(module), names));`,
      `}`,
      `import('${NEEDS_VITEST}').then(assert.fail, (error) => assert.match(error.message, /npm install .*vitest/));`,
    ]);
    await node(app, program);
  },

  async 'every subpath has types that stand by themselves'() {
    const lines = subpaths.map((name, i) => `export * as subpath${i} from '${name}';`);
    const flags = ['--noEmit', '--strict', '--module', 'nodenext', '--types', 'node', '--typeRoots', `${TOOLS}/@types`];
    await node(app, `${TOOLS}/typescript/bin/tsc`, ...flags, write('types.mts', lines), write('types.cts', lines));
  },

  async 'the command runs'() {
    const tensoryard = (...args) => npm(app, 'exec', '--no', '--', 'tensoryard', ...args);
    assert.equal((await tensoryard('--version')).trim(), manifest.version);
    assert.match(await tensoryard('devices'), /^CPU:0 /m);
  },

  async "the README's first example prints what it says"() {
    const [, example] = /```js\n([^]*?)```/.exec(readFileSync(join(installed, 'README.md'), 'utf8'));
    const promised = [...example.matchAll(/console\.log\(.*\); \/\/ (.*\n)/g)].map(([, line]) => line);
    assert.equal(await node(app, write('first.mjs', [example])), promised.join(''));
  },

  async "the README's placement test passes"() {
    const [, example] = /```js\n(\/\/ mesh\.test\.mjs\n[^]*?)```/.exec(
      readFileSync(join(installed, 'README.md'), 'utf8'),
    );
    assert.match(await node(app, '--test', write('mesh.test.mjs', [example])), /pass 1\n/);
  },

  async 'the GPT trains on the manual'() {
    const output = await node(app, join(installed, 'examples/gpt'), '--mesh', 'data=2,model=2', '--steps', '2');
    assert.match(output, /step 2\/2 +loss \d/);
  },

  async 'the main job fetches its data and trains'() {
    const args = [join(installed, 'examples/mnist'), '--steps', '60'];
    const output = await run(app, process.execPath, args, { XDG_CACHE_HOME: join(app, 'cache') });
    assert.match(output, /test accuracy: [89]\d\.\d%\n$/);
  },
};

try {
  for (const [claim, check] of Object.entries(CHECKS)) {
    await check();
    console.log(`ok: ${claim}`);
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  rmSync(app, { recursive: true, force: true });
}
