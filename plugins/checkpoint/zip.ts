// The members of a zip archive as files, read by yauzl through any file system.
import type * as Yauzl from 'yauzl';
import { LIMITS, printable, show, StatusError, statusOf } from '../../sdk/index.js';
import { damaged } from './file-errors.js';
import type { OpenFile } from './files.js';
import { CHECKPOINT_LIMITS } from './limits.js';

/** A read that reaches a member's end has checked all of it against its checksum. */
export interface Member extends OpenFile {
  readonly name: string;
  /** No checksum covers a name, but an archive has two copies of each. */
  readonly checkName: () => Promise<void>;
}

/** The directory is read in blocks, since yauzl asks for a few bytes at a time and a file system may be far away. */
const BLOCK_BYTES = 2 ** 14;
/** A member's start is kept, since reading a header takes several reads, and each would inflate it anew. */
const HEAD_BYTES = 512;
/** The reads of a stream grow from the first size to the second, so that a header costs little and data few calls. */
const [FIRST_CHUNK_BYTES, MAX_CHUNK_BYTES] = [2 ** 12, 2 ** 22];
/** Deflate's highest possible compression ratio. */
const MAX_RATIO = 1032;
const DIRECTORY_ENTRY = 'PK\x01\x02';

export async function readZip(file: OpenFile): Promise<Member[]> {
  // Most programs never open an archive, and should not pay for loading these.
  const [{ default: yauzl }, { Readable }, { crc32 }] = [
    await import('yauzl'),
    process.getBuiltinModule('node:stream'),
    process.getBuiltinModule('node:zlib'),
  ];
  const source = new Source(file);
  const reader = Object.assign(new (yauzl.RandomAccessReader as unknown as new () => Yauzl.RandomAccessReader)(), {
    read(buffer: Buffer, offset: number, length: number, at: number, done: (error: Error | null) => void): void {
      source.fill(buffer.subarray(offset, offset + length), at).then(() => done(null), done);
    },
    createReadStream: ({ start, end }: { start: number; end: number }) =>
      Readable.from(source.chunks(start, end), { objectMode: false, highWaterMark: 0 }),
  });

  // Names are keys here and not paths, so yauzl must not decode them: it would refuse `x:0` and `/w`.
  const zip = await source.guard(() =>
    yauzl.fromRandomAccessReaderPromise(reader, file.size, { autoClose: false, decodeStrings: false }),
  );
  const most = CHECKPOINT_LIMITS.npzMembers;
  if (zip.entryCount > most) throw damaged(`it has ${zip.entryCount} members, over the limit of ${most}`);

  const extract = async (entry: Yauzl.Entry, offset: number, length: number): Promise<Uint8Array> => {
    checkDecodable(entry);
    const [bytes, end] = [new Uint8Array(length), offset + length];
    let [at, checksum] = [0, 0];
    for await (const chunk of (await zip.openReadStreamPromise(entry)) as AsyncIterable<Buffer>) {
      bytes.set(chunk.subarray(Math.max(offset - at, 0), end - at), Math.max(at - offset, 0));
      checksum = crc32(chunk, checksum);
      at += chunk.length;
      if (at >= end && end < entry.uncompressedSize) return bytes;
    }
    if (checksum === entry.crc32) return bytes;
    throw damaged('its bytes do not match its checksum');
  };

  const checkName = async (entry: Yauzl.Entry): Promise<void> => {
    const { fileName } = await zip.readLocalFileHeaderPromise(entry);
    if (!fileName.equals(entry.fileNameRaw)) throw new Error("the two copies of a member's name differ");
  };

  const members: Member[] = [];
  await source.guard(async () => {
    for await (const entry of zip.eachEntry()) {
      const name = yauzl.getFileNameLowLevel(entry.generalPurposeBitFlag, entry.fileNameRaw, entry.extraFields, true);
      if (name.length > LIMITS.nameLength + '.npy'.length)
        throw damaged(`it has the name ${show(name)}, longer than ${LIMITS.nameLength} characters`);
      const size = entry.uncompressedSize;
      const read = keepingHead(size, (offset, length) => source.guard(() => extract(entry, offset, length)));
      members.push({ name, size, read, checkName: () => source.guard(() => checkName(entry)) });
    }
    const next = Buffer.alloc(DIRECTORY_ENTRY.length);
    await source.fill(next, Number(zip.readEntryCursor));
    if (next.toString('latin1') === DIRECTORY_ENTRY) throw new Error('it has more members than it counts');
  });
  return members;
}

function keepingHead(size: number, extract: OpenFile['read']): OpenFile['read'] {
  let head: Uint8Array | undefined;
  return async (offset, length) => {
    if (offset + length > HEAD_BYTES) return extract(offset, length);
    head ??= await extract(0, Math.min(size, HEAD_BYTES));
    return head.slice(offset, offset + length);
  };
}

function checkDecodable(entry: Yauzl.Entry): void {
  if (!entry.canDecodeFileData()) {
    const how = entry.isEncrypted() ? 'encrypted' : `compressed by method ${entry.compressionMethod}, not by deflate`;
    throw new StatusError('UNIMPLEMENTED', `it is ${how}. Save it with np.savez or np.savez_compressed.`);
  }
  if (entry.uncompressedSize > entry.compressedSize * MAX_RATIO)
    throw damaged(`it claims ${entry.uncompressedSize} bytes, more than its ${entry.compressedSize} can hold`);
}

/** The archive's bytes. It keeps the file system's failures apart from the archive's faults. */
class Source {
  #block: { readonly start: number; readonly bytes: Uint8Array } = { start: 0, bytes: new Uint8Array() };
  readonly #failures = new Set<unknown>();
  readonly #reads = new Set<Promise<unknown>>();

  constructor(readonly file: OpenFile) {}

  async fill(target: Uint8Array, position: number): Promise<void> {
    const { size } = this.file;
    if (position + target.length > size) throw new Error(`it refers to byte ${position + target.length} of ${size}`);
    let { start, bytes } = this.#block;
    if (position < start || position + target.length > start + bytes.length) {
      bytes = await this.#read((start = position), Math.min(Math.max(target.length, BLOCK_BYTES), size - position));
      this.#block = { start, bytes };
    }
    target.set(bytes.subarray(position - start, position - start + target.length));
  }

  async *chunks(start: number, end: number): AsyncGenerator<Uint8Array> {
    for (let length = FIRST_CHUNK_BYTES; start < end; length = Math.min(length * 2, MAX_CHUNK_BYTES)) {
      const bytes = await this.#read(start, Math.min(length, end - start));
      start += bytes.length;
      yield bytes;
    }
  }

  /** Runs a call of yauzl's, whose own errors mean damage. No read is under way once it ends, so the file can close. */
  async guard<T>(work: () => Promise<T>): Promise<T> {
    try {
      return await work();
    } catch (error) {
      const { code, message } = statusOf(error);
      if (error instanceof StatusError || code !== 'UNKNOWN' || this.#failures.has(error)) throw error;
      throw damaged(`it is a truncated or damaged .npz archive (${printable(message.replace(/\.$/, ''))})`);
    } finally {
      await Promise.allSettled(this.#reads);
    }
  }

  async #read(offset: number, length: number): Promise<Uint8Array> {
    const reading = this.file.read(offset, length);
    this.#reads.add(reading);
    try {
      return await reading;
    } catch (error) {
      this.#failures.add(error);
      throw error;
    } finally {
      this.#reads.delete(reading);
    }
  }
}
