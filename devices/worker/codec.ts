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

function mapValues(attrs: Attrs, map: (value: unknown) => unknown): Attrs {
  let mapped: Record<string, unknown> | undefined;
  for (const name in attrs) {
    const value = map(attrs[name]);
    if (!Object.is(value, attrs[name])) (mapped ??= { ...attrs })[name] = value;
  }
  return (mapped as Attrs | undefined) ?? attrs;
}

/** msgpackr turns a plain -0 into 0, but keeps it inside a typed array. */
export function packAttrs(attrs: Attrs): Attrs {
  return mapValues(attrs, (value) => (Object.is(value, -0) ? Float64Array.of(-0) : value));
}

export function unpackAttrs(attrs: Attrs): Attrs {
  return Object.freeze(mapValues(attrs, (value) => (value instanceof Float64Array ? value[0] : value)));
}
