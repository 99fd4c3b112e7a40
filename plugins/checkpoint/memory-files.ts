// Files under mem://, which live as long as their context.
import { StatusError, type FileSystem, type ReadableFile, type WritableFile } from '../../sdk/index.js';
import { checkBytes, checkRange, isDirectory } from './file-errors.js';

const ROOT = 'mem://';

/** A directory is any prefix, up to a slash, of a file's name. */
export class MemoryFiles implements FileSystem {
  readonly #files = new Map<string, Uint8Array>();

  open(url: string): Promise<ReadableFile> {
    return now(() => {
      const bytes = this.#files.get(this.#nameOf(url));
      if (!bytes) throw new StatusError('NOT_FOUND', `${url} does not exist in this context. Save it first.`);
      const read = (offset: number, length: number): Uint8Array => {
        checkRange(url, bytes.length, offset, length);
        return bytes.slice(offset, offset + length);
      };
      return {
        size: bytes.length,
        read: (offset, length) => now(() => read(offset, length)),
        close: () => Promise.resolve(),
      };
    });
  }

  create(url: string): Promise<WritableFile> {
    return now(() => {
      this.#nameOf(url);
      let chunks: Uint8Array[] | undefined = [];
      const written = (): Uint8Array[] => {
        if (chunks) return chunks;
        throw new StatusError('FAILED_PRECONDITION', `${url} was committed or aborted. Create it again.`);
      };
      const write = (bytes: Uint8Array): void => {
        checkBytes(url, bytes);
        written().push(new Uint8Array(bytes));
      };
      const commit = (): void => {
        const bytes = new Uint8Array(written().reduce((size, { length }) => size + length, 0));
        written().reduce((offset, chunk) => (bytes.set(chunk, offset), offset + chunk.length), 0);
        this.#files.set(this.#nameOf(url), bytes);
        chunks = undefined;
      };
      return {
        write: (bytes) => now(() => write(bytes)),
        commit: () => now(commit),
        abort: () => now(() => (chunks = undefined)),
      };
    });
  }

  #nameOf(url: string): string {
    const name = url.slice(ROOT.length);
    if (name === '' || name.endsWith('/')) throw isDirectory(url);
    for (const other of this.#files.keys()) {
      if (other.startsWith(`${name}/`)) throw isDirectory(url);
      if (name.startsWith(`${other}/`)) {
        throw new StatusError('FAILED_PRECONDITION', `${ROOT}${other} is a file, so it cannot hold ${url}.`);
      }
    }
    return name;
  }
}

/** What `work` throws becomes a rejection. */
function now<T>(work: () => T): Promise<T> {
  return new Promise((resolve) => resolve(work()));
}
