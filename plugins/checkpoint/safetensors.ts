// The safetensors header: an 8-byte length, then JSON that gives each tensor's dtype, shape and range of bytes.
import { invalid, LIMITS, option, show, sizeOf, type Shape } from '../../sdk/index.js';
import type { Contents, Metadata, Stored } from './contents.js';
import { decode, ELEMENTS, type Element } from './elements.js';
import { damaged, isCount } from './file-errors.js';
import type { OpenFile } from './files.js';
import { flawIn, parseJson } from './json.js';
import { isRecord } from './layout.js';
import { CHECKPOINT_LIMITS } from './limits.js';
import { groupParts, PART_COUNTS } from './parts.js';

export const METADATA = '__metadata__';
export const LENGTH_BYTES = 8;
const MAX_HEADER_BYTES = CHECKPOINT_LIMITS.safetensorsHeaderBytes;
/** Valid in a file, but with no dtype here. */
const FOREIGN_DTYPE = /^(F4|F[68]_\w{1,16}|C64)$/;

export const STRINGS = option.rule(
  'an object whose values are strings',
  (value) => isRecord(value) && Object.values(value as object).every((text) => typeof text === 'string'),
);

interface Entry extends Stored {
  /** From the start of the file. */
  readonly offset: number;
  readonly length: number;
}

/** The header for tensors whose data follows in this order. */
export function encodeHeader(
  tensors: readonly { readonly name: string; readonly element: Element; readonly shape: Shape }[],
  metadata: Metadata,
): Uint8Array {
  let end = 0;
  const members: [string, unknown][] = tensors.map(({ name, element, shape }) => [
    name,
    { dtype: element.safetensors, shape, data_offsets: [end, (end += sizeOf(shape) * element.width)] },
  ]);
  if (Object.keys(metadata).length > 0) members.unshift([METADATA, metadata]);
  const text = JSON.stringify(Object.fromEntries(members));
  const flaw = flawIn(text);
  if (flaw !== undefined) throw invalid(`the header would have ${flaw}. Save less in one file.`);
  const json = Buffer.from(text);
  // Spaces align the data for readers that map the file.
  const length = Math.ceil(json.length / 8) * 8;
  if (length > MAX_HEADER_BYTES) {
    throw invalid(`the names and metadata take ${length} bytes. Keep them under ${MAX_HEADER_BYTES}.`);
  }
  const header = Buffer.alloc(LENGTH_BYTES + length, ' ');
  header.writeBigUInt64LE(BigInt(length));
  json.copy(header, LENGTH_BYTES);
  return header;
}

/**
 * Checks the whole header against the file's size, so that no entry can ask for more memory than the file has.
 * @param prefix The file's first `LENGTH_BYTES`, as Latin-1.
 */
export async function readSafetensors(file: OpenFile, prefix: string): Promise<Contents> {
  if (file.size < LENGTH_BYTES) throw damaged(`it is truncated: ${file.size} bytes cannot hold a safetensors header`);
  const length = Buffer.from(prefix, 'latin1').readBigUInt64LE();
  if (length > file.size - LENGTH_BYTES) {
    throw damaged(`it is truncated, or not safetensors: its header claims ${length} bytes of the ${file.size} it has`);
  }
  if (length > MAX_HEADER_BYTES) throw damaged(`its header has ${length} bytes, over the limit of ${MAX_HEADER_BYTES}`);
  const start = LENGTH_BYTES + Number(length);
  const { [METADATA]: given, ...tensors } = parseObject(await file.read(LENGTH_BYTES, Number(length)));
  const metadata = given ?? {};
  if (!STRINGS.accepts(metadata)) throw damaged(`its ${METADATA} is ${show(metadata)}, not an object of strings`);
  const entries = Object.entries(tensors).map(([name, fields]) => parseEntry(file, name, fields, start));
  checkCoverage(entries, start, file.size);
  const { [PART_COUNTS]: counts, ...own } = metadata as Metadata;
  return { metadata: own, tensors: groupParts(entries, counts) };
}

function parseObject(bytes: Uint8Array): Record<string, unknown> {
  const header = parseJson('its header', bytes);
  if (!option.object.accepts(header)) throw damaged(`its header is ${show(header)}, not an object`);
  return header as Record<string, unknown>;
}

function parseEntry(file: OpenFile, name: string, fields: unknown, start: number): Entry {
  const bad = (what: string, value: unknown): Error => damaged(`tensor ${show(name)} has ${what} ${show(value)}`);
  if (!option.object.accepts(fields)) throw bad('the description', fields);
  const { dtype, shape, data_offsets: range } = fields as Record<string, unknown>;
  const element = ELEMENTS.find(({ safetensors }) => safetensors === dtype);
  if (typeof dtype !== 'string' || !(element || FOREIGN_DTYPE.test(dtype))) throw bad('the unknown dtype', dtype);
  if (!areCounts(shape) || shape.length > LIMITS.rank) throw bad('the shape', shape);
  if (!areCounts(range) || range.length !== 2 || range[0] > range[1]) throw bad('the data_offsets', range);
  const length = range[1] - range[0];
  if (element && sizeOf(shape) * element.width !== length)
    throw bad(`${length} bytes for ${dtype} and the shape`, shape);
  const offset = start + range[0];
  const read: Stored['read'] = async () => decode(await file.read(offset, length), element!, 'little');
  const readRange: Stored['readRange'] = async (first, count) =>
    decode(await file.read(offset + first * element!.width, count * element!.width), element!, 'little');
  return { name, dtype, element, shape, offset, length, read, readRange };
}

function areCounts(value: unknown): value is number[] {
  return Array.isArray(value) && value.every(isCount);
}

/** Every byte after the header belongs to exactly one tensor. */
function checkCoverage(entries: readonly Entry[], start: number, size: number): void {
  let end = start;
  for (const { name, offset, length } of entries.toSorted((a, b) => a.offset - b.offset || a.length - b.length)) {
    if (offset + length > size) {
      throw damaged(`it is truncated: tensor ${show(name)} ends at byte ${offset + length}, but the file has ${size}`);
    }
    if (offset < end) throw damaged(`tensor ${show(name)} overlaps another`);
    if (offset > end) throw damaged(`there is a gap of ${offset - end} bytes before tensor ${show(name)}`);
    end += length;
  }
  if (end < size) throw damaged(`${size - end} bytes at its end belong to no tensor`);
}
