// From a path or URL to its file system, and the opening, closing and errors of each read or write of a file.
import { dirname, join, resolve, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import { setDeadline } from '../../kit/index.js';
import {
  checkValue,
  invalid,
  option,
  StatusError,
  statusOf,
  type Context,
  type FileSystem,
  type ReadableFile,
  type WritableFile,
} from '../../sdk/index.js';
import { LOCAL_FILES } from './local-files.js';
import { MemoryFiles } from './memory-files.js';
import { checkNotAborted, unlessAborted } from './signals.js';

/** A local path, or a URL whose scheme is `file`, `mem` or one that a plugin has registered. */
export type Path = string | URL;

/** A file that someone else will close. */
export type OpenFile = Omit<ReadableFile, 'close'>;

interface ContextFiles {
  readonly memory: MemoryFiles;
  /** By path, the end of the last save that is under way. */
  readonly saves: Map<string, Promise<unknown>>;
}

/** Each entry goes with its context, and no other context sees it. */
const FILES = new WeakMap<Context, ContextFiles>();

const SCHEME = /^([a-z][a-z\d+.-]*):\/\//i;
/** How long a commit may take to answer once its signal has been aborted. */
const COMMIT_GRACE_MS = 3000;

const CONTEXT = option.rule(
  'the context first',
  (value) => typeof (value as Partial<Context>)?.fileSystem === 'function',
);
const PATH = option.rule(
  'a path or a URL',
  (value) => value instanceof URL || (typeof value === 'string' && value !== ''),
);

const NAME = option.rule('a string', (value) => typeof value === 'string');

export function checkTarget(where: string, ctx: Context, path: Path): void {
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the path', path, PATH);
}

function filesOf(ctx: Context): ContextFiles {
  if (!FILES.has(ctx)) FILES.set(ctx, { memory: new MemoryFiles(), saves: new Map() });
  return FILES.get(ctx)!;
}

function locate(ctx: Context, path: Path): { system: FileSystem; url: string } {
  const url = String(path);
  const scheme = SCHEME.exec(url)?.[1].toLowerCase();
  if (scheme === undefined) {
    // A last separator says that the path is a directory, and `resolve` drops it.
    const ending = url.endsWith('/') || url.endsWith(sep) ? sep : '';
    return { system: LOCAL_FILES, url: resolve(url) + ending };
  }
  const system = ctx.fileSystem(scheme) ?? (scheme === 'mem' ? filesOf(ctx).memory : undefined);
  if (system) return { system, url };
  if (scheme !== 'file') {
    const remedy = `Use a local path or mem://, or add one with host.registerFileSystem('${scheme}', ...) in a plugin.`;
    throw new StatusError('UNIMPLEMENTED', `there is no file system for ${scheme}://. ${remedy}`);
  }
  try {
    return { system: LOCAL_FILES, url: fileURLToPath(url) };
  } catch (error) {
    throw invalid(`${url} is not a local file: ${statusOf(error).message}. Write it as file:///path.`);
  }
}

/** Opens a file of any scheme for ranged reads. */
export async function openFile(ctx: Context, path: Path): Promise<ReadableFile> {
  checkTarget('openFile', ctx, path);
  const { system, url } = locate(ctx, path);
  return system.open(url);
}

/** Starts a file of any scheme. Its path keeps what it held until `commit`. */
export async function createFile(ctx: Context, path: Path): Promise<WritableFile> {
  checkTarget('createFile', ctx, path);
  const { system, url } = locate(ctx, path);
  return system.create(url);
}

/** Runs `work` on the open file, whose reads `signal` can end. Every failure is a StatusError that names the path. */
export async function reading<T>(
  where: string,
  ctx: Context,
  path: Path,
  signal: AbortSignal | undefined,
  work: (file: OpenFile) => Promise<T>,
): Promise<T> {
  checkFrame(where, ctx, path, signal, work);
  return labelled(where, path, async () => {
    const files = new OpenFiles(ctx, signal);
    try {
      return await work(await files.open(path));
    } finally {
      await files.close();
    }
  });
}

/** Files that close together, and whose reads `signal` can end. */
export class OpenFiles {
  readonly #openings: Promise<ReadableFile>[] = [];

  constructor(
    readonly ctx: Context,
    readonly signal: AbortSignal | undefined,
  ) {}

  async open(path: Path): Promise<OpenFile> {
    const opening = openFile(this.ctx, path);
    this.#openings.push(opening);
    const file = await unlessAborted(opening, this.signal);
    const read = async (offset: number, length: number): Promise<Uint8Array> => {
      const bytes = await unlessAborted(file.read(offset, length), this.signal);
      if (bytes?.length === length) return bytes;
      throw new StatusError('DATA_LOSS', `its file system gave ${bytes?.length} bytes for a read of ${length}.`);
    };
    return { size: file.size, read };
  }

  close(): Promise<void> {
    const closings = this.#openings.map((opening) => opening.then((file) => file.close()));
    return cleanUp(Promise.allSettled(closings), this.signal);
  }
}

/** A relative path with forward slashes, or undefined if it could lead out of its folder. */
export function insideFolder(path: string): string | undefined {
  const segments = /^[/\\]|^[a-z]+:/i.test(path) ? [] : path.split(/[/\\]/);
  const kept = segments.filter((segment) => segment !== '.' && segment !== '');
  return kept.length > 0 && !kept.some((segment) => /^(\.|%2e){2}$/i.test(segment)) ? kept.join('/') : undefined;
}

/** The path of a file that the one at `path` names, or undefined if that name leads out of its folder. */
export function pathBeside(path: Path, name: string): Path | undefined {
  checkValue('pathBeside', 'the path', path, PATH);
  checkValue('pathBeside', 'the name', name, NAME);
  const inside = insideFolder(name);
  return inside === undefined ? undefined : beside(path, inside);
}

/**
 * The file `name` in the folder of `path`. Links are not followed, since a download cache links each file of a model
 * to a store of its own. A URL keeps its query, which may choose the revision.
 */
export function beside(path: Path, name: string): Path {
  const text = String(path);
  if (!SCHEME.test(text)) return join(dirname(text), name);
  const [, base, query = ''] = /^(.*?\.(?:json|onnx))(\?.*)$/is.exec(text) ?? [text, text];
  const isEncoded = path instanceof URL || /^(file|https?):/i.test(text);
  const segments = isEncoded ? name.split('/').map(encodeURIComponent).join('/') : name;
  return base.slice(0, base.lastIndexOf('/') + 1) + segments + query;
}

/**
 * Puts what `work` writes at `path`, whole or not at all. Writes to one path land in the order of the calls. One that
 * is CANCELLED or past its deadline never lands.
 */
export async function writing(
  where: string,
  ctx: Context,
  path: Path,
  signal: AbortSignal | undefined,
  work: (write: WritableFile['write']) => Promise<void>,
): Promise<void> {
  checkFrame(where, ctx, path, signal, work);
  return labelled(where, path, async () => {
    const { system, url } = locate(ctx, path);
    const { saves } = filesOf(ctx);
    const key = url.replace(SCHEME, (scheme) => scheme.toLowerCase());
    const earlier = saves.get(key);
    let isCommitting = false;
    const save = async (): Promise<void> => {
      const creating = Promise.resolve(system.create(url));
      try {
        const file = await unlessAborted(creating, signal);
        await work((bytes) => unlessAborted(file.write(bytes), signal));
        await unlessAborted(earlier, signal);
        checkNotAborted(signal);
        isCommitting = true;
        await file.commit({ signal });
      } catch (error) {
        await cleanUp(
          creating.then((file) => file.abort()),
          signal,
        );
        // A file system may hand back the signal's own reason.
        if (error === signal?.reason) checkNotAborted(signal);
        throw error;
      }
    };
    const saving = save();
    const ended: Promise<unknown> = Promise.allSettled([earlier, saving]).then(
      () => saves.get(key) === ended && saves.delete(key),
    );
    saves.set(key, ended);
    try {
      await unlessAborted(saving, signal);
    } catch (error) {
      if (!isCommitting) throw error;
      await outcomeOfCommit(saving);
    }
  });
}

/** Only the file system knows whether a commit that has begun will land, so its answer counts even after an abort. */
function outcomeOfCommit(saving: Promise<void>): Promise<void> {
  const message =
    `the signal came during the commit, and the file system has not answered for ${COMMIT_GRACE_MS} ms since. ` +
    'The file may yet land, though not after a later save. Read it to find out, or save again.';
  return new Promise((resolve, reject) => {
    const cancel = setDeadline(COMMIT_GRACE_MS, () => reject(new StatusError('UNKNOWN', message)));
    saving.finally(cancel).then(resolve, reject);
  });
}

function checkFrame(where: string, ctx: Context, path: Path, signal: unknown, work: unknown): void {
  checkValue('A file', 'the label for its errors', where, option.string);
  checkTarget(where, ctx, path);
  if (signal !== undefined) checkValue(where, 'the signal', signal, option.signal);
  checkValue(where, 'the work', work, option.function);
}

/** A failure to clean up must not hide the outcome. */
async function cleanUp(work: Promise<unknown>, signal: AbortSignal | undefined): Promise<void> {
  await unlessAborted(work, signal).catch(() => undefined);
}

async function labelled<T>(where: string, path: Path, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    const { code, message } = statusOf(cause);
    const { op, device } = cause instanceof StatusError ? cause : { op: undefined, device: undefined };
    const text = message.includes(String(path)) ? message : `${String(path)}: ${message}`;
    throw new StatusError(code, `${where}: ${text}`, { op, device, cause });
  }
}
