// The one bounded cache.
//
// Every program loads it, so it is not a library. On Node 20, importing lru-cache 11.6 and making one cache adds 4 ms
// to each start of each thread, or 2 ms if it is bundled. quick-lru 7.3 adds 2 ms or 0.35 ms, but holds up to twice its
// limit, which would break the promise of `maxGraphs`.
import { checkValue, option } from './options.js';

/** Entries form a ring in order of use. The cache's `#ends` lies between the newest and the oldest. */
class Entry<Key, Value> {
  older: Entry<Key, Value> = this;
  newer: Entry<Key, Value> = this;

  constructor(
    readonly key: Key,
    readonly value: Value,
  ) {}

  unlink(): void {
    this.older.newer = this.newer;
    this.newer.older = this.older;
  }
}

/** A map of at most `capacity` entries, which drops the least recently used. A hit costs one look-up. */
export class LruCache<Key, Value> {
  readonly #entries = new Map<Key, Entry<Key, Value>>();
  readonly #ends = new Entry(undefined as Key, undefined as Value);
  readonly #onEvict: ((value: Value, key: Key) => void) | undefined;

  /** @param onEvict Frees a value that has been dropped for room, replaced by another, or cleared. */
  constructor(
    readonly capacity: number,
    onEvict?: (value: Value, key: Key) => void,
  ) {
    checkValue('LruCache', 'the capacity', capacity, option.integer(1, 2 ** 23));
    if (onEvict !== undefined) checkValue('LruCache', 'onEvict', onEvict, option.function);
    this.#onEvict = onEvict;
  }

  get size(): number {
    return this.#entries.size;
  }

  /** It does not count as a use. */
  has(key: Key): boolean {
    return this.#entries.has(key);
  }

  get(key: Key): Value | undefined {
    const entry = this.#entries.get(key);
    return entry && this.#use(entry);
  }

  /** `get`, for a small cache whose keys are slow to build: tries each value, from the most recently used on. */
  find(matches: (value: Value) => boolean): Value | undefined {
    for (let entry = this.#ends.older; entry !== this.#ends; entry = entry.older)
      if (matches(entry.value)) return this.#use(entry);
    return undefined;
  }

  /** Returns `value`. */
  set(key: Key, value: Value): Value {
    const dropped = this.#entries.get(key) ?? (this.size === this.capacity ? this.#ends.newer : undefined);
    if (dropped) this.delete(dropped.key);
    const entry = new Entry(key, value);
    this.#entries.set(key, entry);
    this.#use(entry);
    if (dropped && !(dropped.key === key && dropped.value === value)) this.#onEvict?.(dropped.value, dropped.key);
    return value;
  }

  /** Takes an entry out without calling `onEvict`: its value is then the caller's to free. */
  delete(key: Key): boolean {
    this.#entries.get(key)?.unlink();
    return this.#entries.delete(key);
  }

  values(): Value[] {
    return Array.from(this.#entries.values(), ({ value }) => value);
  }

  clear(): void {
    for (const { key, value } of this.#entries.values()) {
      this.delete(key);
      this.#onEvict?.(value, key);
    }
  }

  #use(entry: Entry<Key, Value>): Value {
    const ends = this.#ends;
    if (ends.older !== entry) {
      entry.unlink();
      entry.older = ends.older;
      entry.newer = ends;
      ends.older.newer = entry;
      ends.older = entry;
    }
    return entry.value;
  }
}
