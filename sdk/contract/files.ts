// The interface behind a URL scheme, which plugins implement so that checkpoints can live anywhere.

/** A file that is open for reading. It keeps its contents even if the path is replaced meanwhile. */
export interface ReadableFile {
  readonly size: number;
  /** Exactly `length` bytes from `offset`, as the caller's own. OUT_OF_RANGE past the end. */
  read(offset: number, length: number): Promise<Uint8Array>;
  close(): Promise<void>;
}

/** A file that is being written. Its path keeps what it held until `commit`. */
export interface WritableFile {
  /** Appends `bytes`, which are borrowed until the promise settles. */
  write(bytes: Uint8Array): Promise<void>;
  /**
   * Puts the whole file in place, in one step, or rejects and leaves the path as it was. It may reject for `signal` up
   * to that step, and need not heed it at all.
   */
  commit(options?: { readonly signal?: AbortSignal }): Promise<void>;
  /** Drops what was written. */
  abort(): Promise<void>;
}

/** A missing file is NOT_FOUND, and a directory given as a file is FAILED_PRECONDITION. */
export interface FileSystem {
  open(url: string): Promise<ReadableFile>;
  create(url: string): Promise<WritableFile>;
}
