// Builds the stand-in with g++. As a program, it prints the folder to give as TENSORYARD_CUDA_PATH.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const LIBRARIES = ['libcuda.so.1', 'libnvrtc.so.13', 'libcublas.so.13', 'libcudnn.so.9'];
export const CACHE = fileURLToPath(new URL('../../../node_modules/.cache/tensoryard-cuda', import.meta.url));

const SOURCES = fileURLToPath(new URL('.', import.meta.url));
const LIBRARY = 'libstandin.so';
// With nodelete, it outlives the threads that load it, as its state must.
const OPTIONS = `-std=c++17 -O1 -fPIC -shared -fvisibility=hidden -Wl,-z,nodelete,-soname,${LIBRARY}`.split(' ');

/** Returns a folder in which each of LIBRARIES is a link to the one library. */
export function buildStandIn() {
  const files = readdirSync(SOURCES).sort();
  const hash = files.reduce((all, file) => all.update(readFileSync(join(SOURCES, file))), createHash('sha256'));
  const folder = join(CACHE, hash.digest('hex').slice(0, 16));
  if (existsSync(folder)) return folder;

  const draft = `${folder}.${process.pid}`;
  mkdirSync(join(draft, 'kernels'), { recursive: true });
  try {
    // As one unit, the standard headers are read once.
    const input = files.flatMap((file) => (file.endsWith('.cpp') ? `#include "${file}"\n` : [])).join('');
    execFileSync('g++', [...OPTIONS, '-iquote', SOURCES, '-x', 'c++', '-', '-o', LIBRARY], { cwd: draft, input });
    for (const header of ['prelude.h', 'entry.h']) cpSync(join(SOURCES, header), join(draft, header));
    for (const name of LIBRARIES) symlinkSync(LIBRARY, join(draft, name));
    renameSync(draft, folder);
  } catch (error) {
    rmSync(draft, { recursive: true });
    // Another process may have been quicker.
    if (!existsSync(folder)) throw error;
  }
  return folder;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) console.log(buildStandIn());
