// The errors that file systems and formats share.
import { isUint8Array } from 'node:util/types';
import { invalid, show, StatusError, statusOf } from '../../sdk/index.js';

export function isDirectory(path: string): StatusError {
  return new StatusError('FAILED_PRECONDITION', `${path} is a directory. Give the path of a file.`);
}

export function checkRange(path: string, size: number, offset: number, length: number): void {
  if (!isCount(offset) || !isCount(length)) {
    throw invalid(`${path}: the range is ${show(offset)}, ${show(length)}. Give an offset and a length in bytes.`);
  }
  if (offset + length <= size) return;
  throw new StatusError('OUT_OF_RANGE', `${path} has ${size} bytes, so ${length} cannot be read from byte ${offset}.`);
}

export function checkBytes(path: string, bytes: unknown): void {
  if (!isUint8Array(bytes)) throw invalid(`${path}: the bytes to write are ${show(bytes)}. Give a Uint8Array.`);
}

export function isCount(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

/** The file is truncated or inconsistent. */
export function damaged(cause: string): StatusError {
  return new StatusError('DATA_LOSS', `${cause}. Use another copy of the file, or save it again.`);
}

/** Says in which shard or member of a checkpoint `work` failed. */
export async function within<T>(what: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    const { code, message } = statusOf(cause);
    throw new StatusError(code, `${what}: ${message}`, { cause });
  }
}
