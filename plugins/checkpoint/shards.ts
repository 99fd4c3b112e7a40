// Sharded safetensors: a JSON index whose `weight_map` gives, for each tensor, the file beside it that holds it.
import { invalid, option, show } from '../../sdk/index.js';
import { select, type Contents, type Metadata, type Stored } from './contents.js';
import { damaged, within } from './file-errors.js';
import { insideFolder, type OpenFile } from './files.js';
import { parseJson } from './json.js';
import { CHECKPOINT_LIMITS } from './limits.js';

interface Index {
  readonly metadata: Metadata;
  /** By a tensor's name, its shard's path from the index's folder, with forward slashes. */
  readonly shards: ReadonlyMap<string, string>;
}

interface Shard extends Contents {
  /** Every array in the file, the later parts of parallel values included. */
  readonly arrays: ReadonlySet<string>;
}

/** Reads the headers of only those shards that hold `names`. */
export async function readSharded(
  file: OpenFile,
  names: readonly string[] | undefined,
  readShard: (path: string) => Promise<Contents>,
): Promise<Contents> {
  const index = await readIndex(file);
  const shards = new Map<string, Shard>();
  const tensors = new Map<string, Stored[]>();
  for (const [name, path] of select(index.shards, names)) {
    const what = `its shard ${show(path)}`;
    if (!shards.has(path)) {
      const contents = await within(what, () => readShard(path));
      const arrays = new Set([...contents.tensors.values()].flat().map(({ name }) => name));
      shards.set(path, { ...contents, arrays });
    }
    const shard = shards.get(path)!;
    if (!shard.arrays.has(name)) throw damaged(`${what} has no tensor ${show(name)}, although the index puts it there`);
    // Asking for `name` also asks for its parts `name@1`, `name@2` and so on.
    const parts = shard.tensors.get(name)?.map((part): Stored => ({
      ...part,
      read: () => within(what, part.read),
      readRange: (first, count) => within(what, () => part.readRange!(first, count)),
    }));
    if (parts) tensors.set(name, parts);
  }
  return { metadata: { ...agreed([...shards.values()]), ...index.metadata }, tensors: select(tensors, names) };
}

/** The shards' metadata, without the keys on which two of them differ. */
function agreed(shards: readonly Contents[]): Metadata {
  const values = new Map<string, string | null>();
  for (const { metadata } of shards)
    for (const [key, value] of Object.entries(metadata))
      values.set(key, !values.has(key) || values.get(key) === value ? value : null);
  return Object.fromEntries([...values].filter((pair): pair is [string, string] => pair[1] !== null));
}

async function readIndex(file: OpenFile): Promise<Index> {
  const most = CHECKPOINT_LIMITS.safetensorsHeaderBytes;
  if (file.size > most) throw damaged(`the index has ${file.size} bytes, over the limit of ${most}`);
  const index = parseJson('the index', await file.read(0, file.size));
  const { weight_map: map, metadata } = (index ?? {}) as Record<string, unknown>;
  if (!option.object.accepts(map)) {
    throw invalid(
      `it is JSON, but its weight_map is ${show(map)}, not an object of tensors' names and their files. ` +
        'Give a safetensors file, or the index of a sharded one, such as model.safetensors.index.json.',
    );
  }
  const notes = option.object.accepts(metadata) ? Object.entries(metadata as object) : [];
  return {
    metadata: Object.fromEntries(
      notes.map(([key, value]) => [key, typeof value === 'string' ? value : JSON.stringify(value)]),
    ),
    shards: new Map(Object.entries(map as object).map(([name, path]) => [name, checkPath(name, path)])),
  };
}

/** An index may be untrusted, so it may not point at other files on this machine. */
function checkPath(name: string, path: unknown): string {
  const inside = typeof path === 'string' ? insideFolder(path) : undefined;
  if (inside !== undefined) return inside;
  throw invalid(
    `its weight_map puts ${show(name)} in ${show(path)}. Give the name of a file in the index's folder, or below it.`,
  );
}
