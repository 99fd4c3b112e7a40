// Tells a checkpoint's format from its first bytes, and reads it.
import { invalid, type Context } from '../../sdk/index.js';
import { select, type Contents } from './contents.js';
import { beside, OpenFiles, reading, type OpenFile, type Path } from './files.js';
import { NPY_MAGIC } from './npy-header.js';
import { isZip, readNpz } from './npz.js';
import { LENGTH_BYTES, readSafetensors } from './safetensors.js';
import { readSharded } from './shards.js';

/**
 * Runs `work` on the checkpoint at `path`, whose files stay open until it ends.
 * @param names The values that it needs. Default: all.
 */
export function readingCheckpoint<T>(
  where: string,
  ctx: Context,
  path: Path,
  { names, signal }: { readonly names?: readonly string[]; readonly signal?: AbortSignal },
  work: (contents: Contents) => Promise<T> | T,
): Promise<T> {
  return reading(where, ctx, path, signal, async (file) => {
    const prefix = await readPrefix(file);
    if (isZip(prefix)) return work(await readNpz(file, names));
    if (prefix.startsWith(NPY_MAGIC)) throw invalid('it is a .npy file. Read it with loadNpy.');
    if (!isIndex(path, prefix)) {
      const { metadata, tensors } = await readSafetensors(file, prefix);
      return work({ metadata, tensors: select(tensors, names) });
    }
    const shards = new OpenFiles(ctx, signal);
    try {
      return await work(
        await readSharded(file, names, async (name) => readShard(await shards.open(beside(path, name)))),
      );
    } finally {
      await shards.close();
    }
  });
}

/** The first bytes, as Latin-1. Git LFS leaves a pointer in place of any file that it has not fetched. */
async function readPrefix(file: OpenFile): Promise<string> {
  const prefix = Buffer.from(await file.read(0, Math.min(file.size, LENGTH_BYTES))).toString('latin1');
  if (prefix === 'version ') throw invalid('it is a Git LFS pointer. Fetch the file itself with git lfs pull.');
  return prefix;
}

/** The length that opens a safetensors file ends in four zero bytes, which no text has. */
function isIndex(path: Path, prefix: string): boolean {
  return !prefix.endsWith('\0\0\0\0') && (/\.json$/i.test(String(path)) || /^[^\0]*\{[^\0]{2,}$/.test(prefix));
}

async function readShard(file: OpenFile): Promise<Contents> {
  const prefix = await readPrefix(file);
  if (isZip(prefix)) throw invalid("it is a zip archive, such as PyTorch's .bin. Convert the model to safetensors.");
  return readSafetensors(file, prefix);
}
