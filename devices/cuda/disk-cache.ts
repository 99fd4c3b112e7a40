// Keeps compiled programs between processes. Whatever goes wrong here only costs a compilation.
import { createHash, randomUUID } from 'node:crypto';
import { mkdirSync, readdirSync, readFileSync, renameSync, rmSync, statSync, utimesSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';

const MAX_BYTES = 256 << 20;
const DIGEST_BYTES = 32;
/** Measuring the folder takes longer than a small compilation, so it is done only once in this many writes. */
const WRITES_PER_PRUNE = 64;

let writes = 0;

function folder(): string {
  const { TENSORYARD_CACHE, XDG_CACHE_HOME } = process.env;
  return join(TENSORYARD_CACHE || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'tensoryard'), 'cuda');
}

const digestOf = (name: string, bytes: Uint8Array): Buffer => createHash('sha256').update(name).update(bytes).digest();

function attempt<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

/** What `make` gives for `key`, now or in an earlier process. */
export function cached(key: string, make: () => Uint8Array): Uint8Array {
  const name = createHash('sha256').update(key).digest('hex');
  const known = attempt(() => read(name));
  if (known) return known;
  const bytes = make();
  attempt(() => write(name, bytes));
  if (writes++ % WRITES_PER_PRUNE === 0) attempt(prune);
  return bytes;
}

/** A file starts with a digest of its name and contents, since the driver may crash on a damaged program. */
function read(name: string): Uint8Array | undefined {
  const path = join(folder(), name);
  const file = readFileSync(path);
  const bytes = new Uint8Array(file.subarray(DIGEST_BYTES));
  if (!digestOf(name, bytes).equals(file.subarray(0, DIGEST_BYTES))) return undefined;
  attempt(() => utimesSync(path, new Date(), new Date()));
  return bytes;
}

/** By renaming, so that a reader in another process sees all of it or none. */
function write(name: string, bytes: Uint8Array): void {
  mkdirSync(folder(), { recursive: true, mode: 0o700 });
  const draft = join(folder(), `${name}.${randomUUID()}`);
  try {
    writeFileSync(draft, Buffer.concat([digestOf(name, bytes), bytes]));
    renameSync(draft, join(folder(), name));
  } finally {
    rmSync(draft, { force: true });
  }
}

/** Removes the files that have gone unused longest. */
function prune(): void {
  const paths = readdirSync(folder()).flatMap((name) => (/^[0-9a-f]{64}/.test(name) ? join(folder(), name) : []));
  const files = paths.map((path) => ({ path, stats: statSync(path) }));
  let total = 0;
  for (const { path, stats } of files.sort((a, b) => b.stats.mtimeMs - a.stats.mtimeMs))
    if ((total += stats.size) > MAX_BYTES) rmSync(path, { force: true });
}
