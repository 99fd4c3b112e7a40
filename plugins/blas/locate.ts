// Where the system keeps a CBLAS. Only file names are checked, so that a program with no large product loads nothing.
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';

const ACCELERATE = '/System/Library/Frameworks/Accelerate.framework';
const DEBIAN_ARCHITECTURES: Readonly<Record<string, string>> = {
  x64: 'x86_64',
  arm64: 'aarch64',
  ppc64: 'powerpc64le',
};

/** Each OpenBLAS on the loader's usual path, in order, or Accelerate. A plain `libblas` may be slower than WebAssembly. */
export function findLibraries(): string[] {
  const { platform, arch, env } = process;
  // The framework's binary is in the loader's shared cache, and not on the disk.
  if (platform === 'darwin') return existsSync(ACCELERATE) ? [`${ACCELERATE}/Accelerate`] : [];
  const listed = (variable = '') => variable.split(delimiter).filter((folder) => folder !== '');
  if (platform === 'win32') return allIn(listed(env.PATH), ['libopenblas.dll', 'openblas.dll']);
  const debian = `/usr/lib/${DEBIAN_ARCHITECTURES[arch] ?? arch}-linux-gnu`;
  const folders = [...listed(env.LD_LIBRARY_PATH), debian, '/usr/lib64', '/usr/lib', '/usr/local/lib'];
  return allIn(folders, ['libopenblas.so.0', 'libopenblas.so.3', 'libopenblasp.so.0', 'libopenblaso.so.0']);
}

function allIn(folders: readonly string[], names: readonly string[]): string[] {
  return folders.flatMap((folder) => names.map((name) => join(folder, name))).filter((path) => existsSync(path));
}
