// Packs the project, its tests and Node for a Linux x64 machine that has no network and no Node.
import { createHash } from 'node:crypto';
import { copyFileSync, existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync } from 'node:fs';
import { renameSync, rmSync, statSync, symlinkSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { run } from '../programs.mjs';
import { NOT_NEEDED, OPTIONAL, project, ROOT, runtime } from './parts.mjs';

const USAGE = `Usage: npm run pack:gpu -- [--out <folder>] [${Object.keys(OPTIONAL).join('] [')}]`;
const CACHE = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'tensoryard', 'pack');

/** The archive appears whole or not at all. `level` is xz's. */
async function writeArchive(archive, files, level) {
  const stage = mkdtempSync(join(CACHE, 'stage-'));
  try {
    for (const [path, source] of Object.entries(files)) {
      const staged = join(stage, 'files', path);
      mkdirSync(dirname(staged), { recursive: true });
      if (source === process.execPath) await run(stage, 'strip', ['-o', staged, source]);
      else symlinkSync(source, staged);
    }
    const compress = `--use-compress-program=xz --threads=0 --x86 --lzma2=preset=${level}`;
    const excluded = NOT_NEEDED.map((pattern) => `--exclude=${pattern}`);
    const options = ['--dereference', '--hard-dereference', compress, ...excluded];
    await run(stage, 'tar', ['--create', '--file=part', '--directory=files', ...options, '.']);
    renameSync(join(stage, 'part'), archive);
  } finally {
    rmSync(stage, { recursive: true, force: true });
  }
}

/** A large part is compressed once for each set of packages and libraries. */
async function cachedArchive(name, files) {
  const hash = createHash('sha256').update(JSON.stringify(NOT_NEEDED));
  for (const [path, source] of Object.entries(files).sort())
    hash.update(path).update(readFileSync(statSync(source).isDirectory() ? join(source, 'package.json') : source));
  const archive = join(CACHE, `${name}-${hash.digest('hex').slice(0, 16)}.tar.xz`);
  if (!existsSync(archive)) {
    console.error(`Compressing ${name}, which later packs will reuse...`);
    await writeArchive(archive, files, 6);
  }
  return archive;
}

async function pack(out, chosen) {
  const large = { runtime: runtime() };
  for (const name of chosen) large[name] = await OPTIONAL[name]();
  const sources = Object.entries(await project()).filter(([, source]) => !source.startsWith(`${out}/`));
  for (const folder of [CACHE, out]) mkdirSync(folder, { recursive: true });

  // Only what an earlier pack left is removed.
  const archives = ['project', 'runtime', ...Object.keys(OPTIONAL)].map((name) => `${name}.tar.xz`);
  for (const name of readdirSync(out))
    if (archives.includes(name) || /^unpacked-\d+$/.test(name)) rmSync(join(out, name), { recursive: true });

  for (const [name, files] of Object.entries(large))
    copyFileSync(await cachedArchive(name, files), join(out, `${name}.tar.xz`));
  const fresh = join(CACHE, `project-${process.pid}.tar.xz`);
  await writeArchive(fresh, Object.fromEntries(sources), 1);
  copyFileSync(fresh, join(out, 'project.tar.xz'));
  rmSync(fresh);
  copyFileSync(new URL('run.sh', import.meta.url), join(out, 'run.sh'));

  const sizes = ['project', ...Object.keys(large)].map((name) => [name, statSync(join(out, `${name}.tar.xz`)).size]);
  for (const [name, bytes] of [...sizes, ['in all', sizes.reduce((sum, [, bytes]) => sum + bytes, 0)]])
    console.log(`${name.padEnd(8)}${(bytes / 1e6).toFixed(1).padStart(6)} MB`);
  console.log(`Copy ${out} to the other machine. There, sh run.sh lists what it can run.`);
}

try {
  const { values, positionals } = parseArgs({ options: { out: { type: 'string' } }, allowPositionals: true });
  const unknown = positionals.find((name) => !Object.hasOwn(OPTIONAL, name));
  if (unknown !== undefined) throw new Error(`There is no part '${unknown}'.`);
  if (process.platform !== 'linux' || process.arch !== 'x64')
    throw new Error("A pack holds this machine's Node and libraries, so it must be made on Linux x64.");
  await pack(resolve(values.out ?? join(ROOT, 'release/gpu')), positionals);
} catch (error) {
  console.error(`${error.message}\n${USAGE}`);
  process.exitCode = 2;
}
