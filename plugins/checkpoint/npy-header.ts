// The .npy header: a magic string, a version, a length, then a Python dict with the dtype, order and shape.
import { LIMITS, show, sizeOf, StatusError, type Shape } from '../../sdk/index.js';
import { ELEMENTS, NPY_BFLOAT16, type ByteOrder, type Element } from './elements.js';
import { damaged, isCount } from './file-errors.js';
import type { OpenFile } from './files.js';
import { CHECKPOINT_LIMITS } from './limits.js';

export const NPY_MAGIC = '\x93NUMPY';
const STRUCTURED = 'structured';
const ALIGNMENT = 64;
const MAX_HEADER_BYTES = CHECKPOINT_LIMITS.npyHeaderBytes;

export interface NpyHeader {
  readonly element: Element;
  readonly byteOrder: ByteOrder;
  readonly fortranOrder: boolean;
  readonly shape: Shape;
}

/** The bytes before the dict. Version 1 has a 2-byte length, and the others a 4-byte one. */
function prefixBytes(version: number): number {
  return version === 1 ? 10 : 12;
}

export function encodeNpyHeader({ element, byteOrder, fortranOrder, shape }: NpyHeader, version: number): Uint8Array {
  const order = element.width === 1 ? '|' : byteOrder === 'big' ? '>' : '<';
  const descr = element.npy === NPY_BFLOAT16 ? element.npy : order + element.npy;
  const tuple = shape.length === 1 ? `${shape[0]},` : shape.join(', ');
  const dict = `{'descr': '${descr}', 'fortran_order': ${fortranOrder ? 'True' : 'False'}, 'shape': (${tuple}), }`;
  const start = prefixBytes(version);
  const header = Buffer.alloc(Math.ceil((start + dict.length + 1) / ALIGNMENT) * ALIGNMENT, ' ');
  header.write(NPY_MAGIC + String.fromCharCode(version, 0), 'latin1');
  header.writeUIntLE(header.length - start, 8, start - 8);
  header.write(dict, start);
  header.write('\n', header.length - 1);
  return header;
}

/** A header as it was read. */
export interface NpyArray extends Omit<NpyHeader, 'element'> {
  /** As the file spells the dtype. */
  readonly descr: string;
  /** Undefined if it cannot be loaded. Where its data ends is then unknown, and `end` is the file's. */
  readonly element: Element | undefined;
  /** The range of its data in the file. */
  readonly offset: number;
  readonly end: number;
}

type Dict = Omit<NpyArray, 'offset' | 'end'>;

/** The header, checked against the file's size. Only more arrays may follow its data, as repeated `np.save` leaves them. */
export async function readNpyHeader(file: OpenFile): Promise<NpyArray> {
  const prefix = Buffer.from(await file.read(0, Math.min(file.size, prefixBytes(2))));
  if (!startsArray(prefix)) throw damaged('it is not a .npy file');
  if (file.size < prefixBytes(2)) throw damaged(`it is truncated: ${file.size} bytes cannot hold a .npy header`);
  const [major, minor] = prefix.subarray(NPY_MAGIC.length);
  if (major < 1 || major > 3 || minor !== 0) {
    throw new StatusError('UNIMPLEMENTED', `it has format version ${major}.${minor}. Save it as 1.0, 2.0 or 3.0.`);
  }
  const start = prefixBytes(major);
  const length = prefix.readUIntLE(8, start - 8);
  const offset = start + length;
  if (offset > file.size)
    throw damaged(`it is truncated: its header ends at byte ${offset}, but the file has ${file.size}`);
  if (length > MAX_HEADER_BYTES) throw damaged(`its header has ${length} bytes, over the limit of ${MAX_HEADER_BYTES}`);
  const header = parseDict(Buffer.from(await file.read(start, length)).toString(major === 3 ? 'utf8' : 'latin1'));
  if (!header.element) return { ...header, offset, end: file.size };
  const [needed, found] = [sizeOf(header.shape) * header.element.width, file.size - offset];
  const end = offset + needed;
  const hasNext = needed < found && startsArray(await file.read(end, Math.min(found - needed, NPY_MAGIC.length)));
  if (needed === found || hasNext) return { ...header, offset, end };
  const verdict = needed > found ? 'truncated' : 'too long';
  throw damaged(`it is ${verdict}: shape ${show(header.shape)} needs ${needed} bytes of data, but it has ${found}`);
}

/** The bytes of one element, even of a dtype that cannot be loaded. Objects and structures do not say. */
export function widthOf(descr: string): number | undefined {
  if (descr === NPY_BFLOAT16) return 2;
  const [, kind, count] = /^[<>|=]?([biufcmMSUV])(\d+)/.exec(descr) ?? [];
  return kind === undefined ? undefined : Number(count) * (kind === 'U' ? 4 : 1);
}

function startsArray(bytes: Uint8Array): boolean {
  return NPY_MAGIC.startsWith(Buffer.from(bytes).toString('latin1', 0, NPY_MAGIC.length));
}

/** Nothing is evaluated: each value must be a plain string, a boolean or a tuple. */
function parseDict(given: string): Dict {
  // A structured dtype cannot be loaded, so its list of fields is replaced by a placeholder.
  const list = /['"]descr['"]\s*:\s*\[/.exec(given);
  const text = list
    ? `${given.slice(0, list.index)}'descr': '${STRUCTURED}'${given.slice(given.lastIndexOf(']') + 1)}`
    : given;
  const body = /^\{(.*)\}$/s.exec(text.trim())?.[1].trim() ?? '';
  const member = /(['"])(\w+)\1\s*:\s*('[^']*'|"[^"]*"|\w+|\([^()]*\))\s*(?:,\s*|$)/gy;
  const matches = [...body.matchAll(member)];
  const fields = Object.fromEntries(matches.map(([, , key, value]) => [key, value]));
  const { descr, fortran_order: order, shape } = fields;
  if (matches.map(([whole]) => whole).join('') !== body || matches.length !== 3 || !descr || !order || !shape) {
    throw damaged(`its header is ${show(given.trim())}, not a dict of descr, fortran_order and shape`);
  }
  if (order !== 'True' && order !== 'False') throw damaged(`its fortran_order is ${show(order)}, not True or False`);
  return { ...parseDescr(descr), fortranOrder: order === 'True', shape: parseShape(shape) };
}

function parseDescr(quoted: string): Pick<Dict, 'descr' | 'element' | 'byteOrder'> {
  const descr = quoted.slice(1, -1);
  const [, order, code] = /^['"]([<>|=]?)([a-zA-Z]\d*(?:\[\w+\])?)['"]$/.exec(quoted) ?? [];
  // `np.save` writes the bfloat16 of ml_dtypes as `<V2`. Plain pairs of bytes have no order, and are `|V2`.
  const name = descr === NPY_BFLOAT16 || descr === '<V2' ? NPY_BFLOAT16 : code;
  if (name === undefined && descr !== STRUCTURED) throw damaged(`its descr is ${show(quoted)}, not a dtype`);
  const element = ELEMENTS.find(({ npy }) => npy === name);
  return { descr, element, byteOrder: order === '>' ? 'big' : 'little' };
}

function parseShape(tuple: string): Shape {
  const items = tuple
    .slice(1, -1)
    .split(',')
    .map((item) => item.trim());
  // Python 2 wrote lengths as `3L`. `(3)` is a number, not a tuple.
  const isTuple = tuple.startsWith('(') && (items.at(-1) === '' ? items.pop() === '' : items.length > 1);
  const shape = items.map((item) => (/^\d+L?$/.test(item) ? parseInt(item, 10) : NaN));
  if (isTuple && shape.every(isCount) && shape.length <= LIMITS.rank) return shape;
  throw damaged(`its shape is ${show(tuple)}, not a tuple of at most ${LIMITS.rank} lengths`);
}
