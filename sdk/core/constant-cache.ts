// The constants that decompositions have uploaded to one device, so that each goes there once.
import { createHash } from 'node:crypto';
import { LruCache } from '../base/lru-cache.js';
import type { TensorSpec } from '../base/shape.js';
import type { Storage } from './storage.js';

const MAX_CONSTANTS = 512;
/** Up to this size, the bytes themselves are the key. */
const SHORT_BYTES = 64;

type Literal = TensorSpec & { readonly storage: Storage };

export class ConstantCache {
  /** Decompositions that are running on the device. */
  users = 0;
  readonly #uploads = new LruCache<string, Storage>(MAX_CONSTANTS, (storage) => storage.release());

  get isEmpty(): boolean {
    return this.#uploads.size === 0;
  }

  /** Those that only the cache holds, and their mirrors on other devices. */
  get idle(): Storage[] {
    return this.#uploads.values().flatMap(heldOnce);
  }

  /** Whether `tensor` is a constant of a running decomposition. */
  takes({ dtype, storage }: Literal): boolean {
    return this.users > 0 && storage.isVirtual && storage.known !== undefined && dtype !== 'string';
  }

  has(tensor: Literal): boolean {
    return this.#uploads.has(keyOf(tensor));
  }

  /** Retained for the caller. */
  get(tensor: Literal, upload: () => Storage): Storage {
    const key = keyOf(tensor);
    const cached = this.#uploads.get(key);
    return (cached && !cached.error ? cached : this.#uploads.set(key, upload())).retain();
  }

  clear(): void {
    this.#uploads.clear();
  }
}

function heldOnce(storage: Storage): Storage[] {
  if (storage.refs !== 1 || storage.slot < 0) return [];
  return [storage, ...[...(storage.mirrors?.values() ?? [])].flatMap(heldOnce)];
}

function keyOf({ dtype, storage }: Literal): string {
  const { buffer, byteOffset, byteLength } = storage.known as Uint8Array;
  const bytes = Buffer.from(buffer, byteOffset, byteLength);
  return `${dtype} ${byteLength} ${byteLength <= SHORT_BYTES ? bytes.toString('hex') : createHash('sha256').update(bytes).digest('hex')}`;
}
