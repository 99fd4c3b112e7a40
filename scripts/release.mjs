// `npm run release`: makes and checks the tarball of a release. It publishes nothing, and leaves the checkout as it is.
import { copyFileSync, cpSync, existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { node, npm, run } from './programs.mjs';

const USAGE = `Usage: npm run release -- [<version> | --nightly] [--out <folder (default: release)>]
With neither, the version is that of package.json.`;
const VERSION = /^(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(-[\dA-Za-z-]+(\.[\dA-Za-z-]+)*)?$/;

/** It sorts after the current version and before the next. */
function nightlyAfter(version) {
  const [, major, minor, patch, prerelease] = VERSION.exec(version);
  const date = new Date().toISOString().slice(0, 10).replaceAll('-', '');
  return `${major}.${minor}.${Number(patch) + (prerelease ? 0 : 1)}-nightly.${date}`;
}

function readOptions() {
  try {
    const options = { nightly: { type: 'boolean' }, out: { type: 'string', default: 'release' } };
    const { values, positionals } = parseArgs({ options, allowPositionals: true });
    if (positionals.length + Number(values.nightly ?? false) > 1) throw new Error('Give one version, or --nightly.');
    const current = JSON.parse(readFileSync('package.json', 'utf8')).version;
    const version = values.nightly ? nightlyAfter(current) : (positionals[0] ?? current);
    if (!VERSION.test(version)) throw new Error(`'${version}' is no version. Give one such as 1.2.3.`);
    return { version, out: resolve(values.out) };
  } catch (error) {
    console.error(`${error.message}\n${USAGE}`);
    process.exit(2);
  }
}

/** Builds and packs a copy of the files that git tracks, so that nothing stray or stale is shipped. */
async function pack(version, staging) {
  const paths = (await run('.', 'git', ['ls-files', '-z'])).split('\0');
  for (const path of paths.filter((each) => each && existsSync(each))) cpSync(path, join(staging, path));
  symlinkSync(resolve('node_modules'), join(staging, 'node_modules'), 'junction');
  await npm(staging, 'pkg', 'set', `version=${version}`);
  await npm(staging, 'pack');
  return `tensoryard-${version}.tgz`;
}

const { version, out } = readOptions();
const staging = mkdtempSync(join(tmpdir(), 'tensoryard-release-'));
try {
  if ((await run('.', 'git', ['status', '--porcelain'])) !== '') console.log('Note: there are uncommitted changes.');
  const name = await pack(version, staging);
  const tarball = join(staging, name);
  await npm('.', 'exec', '--no', '--', 'publint', '--strict', tarball);
  console.log('ok: publint');
  // Its profile is ES modules only. The next check shows that `require` takes them, as every supported Node does.
  await npm('.', 'exec', '--no', '--', 'attw', tarball);
  console.log('ok: are-the-types-wrong');
  process.stdout.write(await node('.', 'scripts/check-install.mjs', tarball));
  mkdirSync(out, { recursive: true });
  copyFileSync(tarball, join(out, name));
  const tag = version.includes('-nightly.') ? ' --tag nightly' : version.includes('-') ? ' --tag next' : '';
  console.log(`Staged. To publish it: npm publish ${join(out, name)}${tag}`);
} catch (error) {
  console.error(`${error.message}\nNothing was staged.`);
  process.exitCode = 1;
} finally {
  rmSync(staging, { recursive: true, force: true });
}
