// Commands and attributes as bytes.
import { createRequire } from 'node:module';
import type { Packr } from 'msgpackr';
import type { Attrs } from '../../sdk/index.js';
import { uninterrupted } from './exit-gate.js';

let packr: Packr | undefined;

// Loaded on first use: most programs that only run small ops never start a thread.
function codec(): Packr {
  if (packr) return packr;
  // It brings a native addon.
  const { Packr } = uninterrupted(() => createRequire(import.meta.url)('msgpackr') as typeof import('msgpackr'));
  // `moreTypes` keeps the class of typed arrays, and `copyBuffers` stops them pointing into the ring.
  return (packr = new Packr({ moreTypes: true, copyBuffers: true, useRecords: false }));
}

/** Valid until the next call. */
export function encode(value: unknown): Uint8Array {
  return codec().pack(value);
}

export function decode(bytes: Uint8Array): unknown {
  return codec().unpack(bytes);
}

/** `attrs` itself if nothing changes. */
function mapEntries(attrs: Attrs, mapName: (name: string) => string, mapValue: (value: unknown) => unknown): Attrs {
  for (const name in attrs) {
    if (mapName(name) === name && Object.is(mapValue(attrs[name]), attrs[name])) continue;
    return Object.fromEntries(Object.entries(attrs).map(([key, value]) => [mapName(key), mapValue(value)])) as Attrs;
  }
  return attrs;
}

// msgpackr renames `__proto__`, and takes members such as `constructor` for what they are on other objects.
const ESCAPE = '\\';
const packName = (name: string): string => (name in Object.prototype || name[0] === ESCAPE ? ESCAPE + name : name);
const unpackName = (name: string): string => (name[0] === ESCAPE ? name.slice(1) : name);

/** msgpackr turns a plain -0 into 0 and may replace half a surrogate pair, but keeps what is inside a typed array. */
function packValue(value: unknown): unknown {
  if (typeof value === 'string' && /[\ud800-\udfff]/.test(value)) return new Uint8Array(Buffer.from(value, 'utf16le'));
  return Object.is(value, -0) ? Float64Array.of(-0) : value;
}

function unpackValue(value: unknown): unknown {
  if (value instanceof Uint8Array) return Buffer.from(value).toString('utf16le');
  return value instanceof Float64Array ? value[0] : value;
}

export function packAttrs(attrs: Attrs): Attrs {
  return mapEntries(attrs, packName, packValue);
}

export function unpackAttrs(attrs: Attrs): Attrs {
  return Object.freeze(mapEntries(attrs, unpackName, unpackValue));
}
