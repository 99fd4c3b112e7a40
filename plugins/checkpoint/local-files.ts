// Local files. A new file is written beside its path, flushed, and renamed into place.
import { randomBytes } from 'node:crypto';
import { constants, type Stats } from 'node:fs';
import { open, readlink, realpath, rename, rm, stat, type FileHandle } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError, statusOf, type FileSystem, type StatusCode } from '../../sdk/index.js';
import { checkBytes, checkRange, isDirectory } from './file-errors.js';
import { checkNotAborted, unlessAborted } from './signals.js';

/** Node refuses a single read or write of 2 GiB. */
const MAX_TRANSFER = 2 ** 30;

/** The error codes of a mount that has no fsync. */
const NO_SYNC = ['EINVAL', 'ENOSYS', 'ENOTSUP'];
/** How Windows, and its shares on any system, refuse a rename while a scanner or a reader has either file open. */
const IN_USE = ['EPERM', 'EACCES', 'EBUSY'];
const RENAME_PAUSES_MS = [10, 20, 40, 80, 150, 300, 400, 500, 500, 500, 500];

const CODES: Readonly<Record<string, StatusCode | undefined>> = {
  ENOENT: 'NOT_FOUND',
  EISDIR: 'FAILED_PRECONDITION',
  ENOTDIR: 'FAILED_PRECONDITION',
  ELOOP: 'FAILED_PRECONDITION',
  EBADF: 'FAILED_PRECONDITION',
  EBUSY: 'UNAVAILABLE',
  EACCES: 'PERMISSION_DENIED',
  EPERM: 'PERMISSION_DENIED',
  EROFS: 'PERMISSION_DENIED',
  ENOSPC: 'RESOURCE_EXHAUSTED',
  EDQUOT: 'RESOURCE_EXHAUSTED',
  EFBIG: 'RESOURCE_EXHAUSTED',
  EMFILE: 'RESOURCE_EXHAUSTED',
  ENAMETOOLONG: 'INVALID_ARGUMENT',
  ERR_INVALID_ARG_VALUE: 'INVALID_ARGUMENT',
};

/** The file system behind local paths. It takes paths, not URLs, and needs no context. */
export const LOCAL_FILES: FileSystem = {
  open: (path) =>
    attempt(`${path} cannot be read`, async () => {
      // Opening a pipe would otherwise wait for a writer.
      const file = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
      try {
        const { size } = checkRegular(path, await file.stat());
        const read = (offset: number, length: number): Promise<Uint8Array> =>
          attempt(`${path} cannot be read`, () => readRange(file, path, size, offset, length));
        return { size, read, close: () => file.close() };
      } catch (error) {
        await file.close();
        throw error;
      }
    }),

  create(path) {
    const writing = <T>(work: () => Promise<T>): Promise<T> => attempt(`${path} cannot be written`, work);
    return writing(async () => {
      if (/[/\\]$/.test(path)) throw isDirectory(path);
      const old = await stat(path).catch((error: NodeJS.ErrnoException) => {
        if (error.code !== 'ENOENT') throw error;
      });
      // A link stays a link, and a private file stays private.
      const target = old ? await realpath(path) : await endOfLinks(path);
      const mode = old ? checkRegular(path, old).mode & 0o777 : undefined;
      const temporary = join(dirname(target), `.tensoryard-${randomBytes(8).toString('hex')}.tmp`);
      const file = await open(temporary, 'wx', mode);
      // Writes that overlap could land in any order, and a file with a failed one must not be committed.
      let written = Promise.resolve();
      const write = (bytes: Uint8Array): Promise<void> => {
        checkBytes(path, bytes);
        return (written = written.then(() => append(file, bytes)));
      };
      const flush = async (): Promise<void> => {
        await written;
        // This only gives back what the umask took, so the file is private enough where a mount refuses it.
        if (mode !== undefined) await file.chmod(mode).catch(() => undefined);
        await file.sync().catch((error: NodeJS.ErrnoException) => {
          if (!NO_SYNC.includes(error.code!)) throw error;
        });
        await file.close();
      };
      const commit = async (signal: AbortSignal | undefined): Promise<void> => {
        await unlessAborted(flush(), signal);
        await renamePatiently(temporary, target, signal);
        // The file has landed, so nothing may fail from here on.
        await unlessAborted(flushDirectory(dirname(target)), signal).catch(() => undefined);
      };
      return {
        write: (bytes) => writing(() => write(bytes)),
        commit: (options) => writing(() => commit(options?.signal)),
        abort: () => writing(() => file.close().finally(() => rm(temporary, { force: true }))),
      };
    });
  },
};

async function attempt<T>(what: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    if (cause instanceof StatusError) throw cause;
    const { code, message } = statusOf(cause);
    const status = CODES[(cause as NodeJS.ErrnoException).code ?? ''] ?? code;
    const text =
      status === 'NOT_FOUND' ? 'no such file or directory. Check the path, and that its directory exists.' : message;
    throw new StatusError(status, `${what}: ${text}`, { cause });
  }
}

/** Where a file that does not exist yet belongs: `path`, unless that is a link to it. */
async function endOfLinks(path: string): Promise<string> {
  const link = await readlink(path).catch(() => undefined);
  return link === undefined ? path : endOfLinks(resolve(await realpath(dirname(path)), link));
}

function checkRegular(path: string, stats: Stats): Stats {
  if (stats.isFile()) return stats;
  if (stats.isDirectory()) throw isDirectory(path);
  throw new StatusError('FAILED_PRECONDITION', `${path} is a device, pipe or socket. Give the path of a regular file.`);
}

async function readRange(
  file: FileHandle,
  path: string,
  size: number,
  offset: number,
  length: number,
): Promise<Uint8Array> {
  checkRange(path, size, offset, length);
  const bytes = new Uint8Array(length);
  for (let done = 0; done < length;) {
    const { bytesRead } = await file.read(bytes.subarray(done, done + MAX_TRANSFER), { position: offset + done });
    if (bytesRead === 0) throw new StatusError('DATA_LOSS', `${path} was truncated while it was being read.`);
    done += bytesRead;
  }
  return bytes;
}

async function append(file: FileHandle, bytes: Uint8Array): Promise<void> {
  for (let done = 0; done < bytes.length;) {
    done += (await file.write(bytes.subarray(done, done + MAX_TRANSFER))).bytesWritten;
  }
}

async function renamePatiently(from: string, to: string, signal: AbortSignal | undefined): Promise<void> {
  for (let tries = 0; ; tries++) {
    checkNotAborted(signal);
    try {
      return await rename(from, to);
    } catch (error) {
      if (tries === RENAME_PAUSES_MS.length || !IN_USE.includes((error as NodeJS.ErrnoException).code!)) throw error;
    }
    await unlessAborted(sleep(RENAME_PAUSES_MS[tries]), signal);
  }
}

/** Makes a rename survive a power cut, where the system can. The file is whole either way. */
async function flushDirectory(path: string): Promise<void> {
  const directory = await open(path, 'r');
  await directory.sync().finally(() => directory.close());
}
