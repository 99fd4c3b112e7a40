// Commands and attributes as bytes.
import { createRequire } from 'node:module';
import { types } from 'node:util';
import { deserialize, serialize } from 'node:v8';
import type { Packr } from 'msgpackr';
import type { Attrs } from '../../sdk/index.js';
import { uninterrupted } from './exit-gate.js';

let packr: Packr | undefined;

// Loaded on first use: most programs that only run small ops never start a thread.
function codec(): Packr {
  if (packr) return packr;
  // msgpackr loads a native addon, during which the thread must not be stopped.
  const { Packr } = uninterrupted(() => createRequire(import.meta.url)('msgpackr') as typeof import('msgpackr'));
  // `moreTypes` keeps the class of typed arrays, and `copyBuffers` stops them pointing into the ring.
  return (packr = new Packr({ moreTypes: true, copyBuffers: true, useRecords: false }));
}

/** By prototype, whether msgpackr recognises such a view as a typed array. */
const knownViews = new WeakMap<object, boolean>();

/** msgpackr uses `instanceof`, so it packs a typed array of another realm, as under Jest, as a map of its elements. */
function isKnownView(view: ArrayBufferView): boolean {
  const prototype = Object.getPrototypeOf(view) as object;
  let isKnown = knownViews.get(prototype);
  if (isKnown === undefined) {
    const empty: unknown = types.isTypedArray(view) ? view.subarray(0, 0) : undefined;
    // msgpackr also uses the constructor's name, which differs in a subclass.
    const isPlain = view.constructor.name === (view as Uint8Array)[Symbol.toStringTag];
    knownViews.set(prototype, (isKnown = isPlain && ArrayBuffer.isView(codec().unpack(codec().pack(empty)))));
  }
  return isKnown;
}

function isPackable(value: unknown): boolean {
  if (typeof value !== 'object' || value === null) return true;
  if (Array.isArray(value)) {
    for (let i = 0; i < value.length; i++) if (typeof value[i] === 'object' && !isPackable(value[i])) return false;
    return true;
  }
  if (ArrayBuffer.isView(value)) return isKnownView(value);
  for (const key in value) if (!isPackable((value as Record<string, unknown>)[key])) return false;
  return true;
}

/** How V8's format starts. In MessagePack it is a whole message, the number -1. */
const V8_MARK = 0xff;

/** The bytes are valid until the next call. What msgpackr would get wrong goes in V8's slower format. */
export function encode(value: unknown): Uint8Array {
  return isPackable(value) ? codec().pack(value) : serialize(value);
}

export function decode(bytes: Uint8Array): unknown {
  // Typed arrays would point into `bytes`, so V8 gets a copy.
  return bytes[0] === V8_MARK && bytes.length > 1 ? deserialize(new Uint8Array(bytes)) : codec().unpack(bytes);
}

/** `attrs` itself if nothing changes. */
function mapEntries(attrs: Attrs, mapName: (name: string) => string, mapValue: (value: unknown) => unknown): Attrs {
  for (const name in attrs) {
    if (mapName(name) === name && Object.is(mapValue(attrs[name]), attrs[name])) continue;
    return Object.fromEntries(Object.entries(attrs).map(([key, value]) => [mapName(key), mapValue(value)])) as Attrs;
  }
  return attrs;
}

// msgpackr renames `__proto__`, and misreads an object with its own `constructor` or the like. So such names are escaped.
const ESCAPE = '\\';
const packName = (name: string): string => (name in Object.prototype || name[0] === ESCAPE ? ESCAPE + name : name);
const unpackName = (name: string): string => (name[0] === ESCAPE ? name.slice(1) : name);

/** msgpackr turns a plain -0 into 0 and may replace half a surrogate pair, but keeps what is inside a typed array. */
function packValue(value: unknown): unknown {
  if (typeof value === 'string' && /[\ud800-\udfff]/.test(value)) return new Uint8Array(Buffer.from(value, 'utf16le'));
  return Object.is(value, -0) ? Float64Array.of(-0) : value;
}

function unpackValue(value: unknown): unknown {
  if (types.isUint8Array(value)) return Buffer.from(value).toString('utf16le');
  return types.isFloat64Array(value) ? value[0] : value;
}

export function packAttrs(attrs: Attrs): Attrs {
  return mapEntries(attrs, packName, packValue);
}

export function unpackAttrs(attrs: Attrs): Attrs {
  return Object.freeze(mapEntries(attrs, unpackName, unpackValue));
}
