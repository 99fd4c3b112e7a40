// NVIDIA's headers and compiler, which need no card. TENSORYARD_CUDA_TOOLKIT names the prefix that holds them.
import { createHash } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, realpathSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { bind, compile, NVRTC } from './library.js';
import { CACHE } from './stand-in/build.mjs';

export const TOOLKIT = process.env.TENSORYARD_CUDA_TOOLKIT;

/** conda-forge keeps cuDNN's headers at the top of the prefix, and the others under a target. */
export function includeFolders(): string[] {
  const targets = readdirSync(join(TOOLKIT!, 'targets')).map((target) => join('targets', target));
  return ['.', ...targets].map((folder) => join(TOOLKIT!, folder, 'include'));
}

/** NVRTC takes several times as long to start on a program as to compile one more small kernel. */
const PROGRAMS_PER_BATCH = 40;

/** The stand-in puts a program's options on its first line. */
const optionsOf = (source: string): string => source.slice('// '.length, source.indexOf('\n'));

/** Several programs as one. Each has a namespace, in which its kernels' names lie too. */
function joined(sources: readonly string[]): string {
  return sources.map((source, i) => `namespace program${i} {\n${source.replaceAll('extern "C" ', '')}\n}`).join('\n');
}

/**
 * Gives the real NVRTC each source that the stand-in has left in a folder, and returns its errors. A source that this
 * compiler has accepted before is not compiled again.
 */
export function errorsOfNvrtc(folder: string): string[] {
  const path = realpathSync(join(TOOLKIT!, 'lib/libnvrtc.so.13'));
  const nvrtc = bind(path, NVRTC);
  const accepted = join(CACHE, 'accepted');
  mkdirSync(accepted, { recursive: true });
  const markerOf = (source: string) => join(accepted, createHash('sha256').update(path).update(source).digest('hex'));

  function errorsOf(batch: readonly string[]): string[] {
    try {
      compile(nvrtc, batch.length > 1 ? joined(batch) : batch[0], optionsOf(batch[0]).split(' '));
    } catch (error) {
      return batch.length > 1 ? batch.flatMap((source) => errorsOf([source])) : [`${error}\n${batch[0]}`];
    }
    for (const source of batch) writeFileSync(markerOf(source), '');
    return [];
  }

  const sources = readdirSync(folder).map((file) => readFileSync(join(folder, file), 'utf8'));
  return [...new Set(sources.map(optionsOf))].flatMap((options) => {
    const left = sources.filter((source) => optionsOf(source) === options && !existsSync(markerOf(source)));
    const errors: string[] = [];
    while (left.length > 0) errors.push(...errorsOf(left.splice(0, PROGRAMS_PER_BATCH)));
    return errors;
  });
}
