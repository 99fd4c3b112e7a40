// Zip archives for tests, written without a library so that any field can be set.
import { crc32, deflateRawSync } from 'node:zlib';
import { npyBytes } from './support.js';

export function floatsNpy(values: ArrayLike<number>): Buffer {
  const dict = `{'descr': '<f4', 'fortran_order': False, 'shape': (${values.length},), }`;
  return npyBytes(dict, Buffer.from(Float32Array.from(values).buffer));
}

/** Little-endian fields, each a width in bytes and a value. */
function fields(...pairs: [number, number][]): Buffer {
  return Buffer.concat(
    pairs.map(([width, value]) => Buffer.from(BigUint64Array.of(BigInt(value)).buffer).subarray(0, width)),
  );
}

/** Method 0 stores, and 8 deflates. */
export function zipBytes(members: [name: string, bytes: Buffer][], method = 0, flags = 0): Buffer {
  const [files, directory]: Buffer[][] = [[], []];
  let offset = 0;
  for (const [text, bytes] of members) {
    const [name, data] = [Buffer.from(text), method === 0 ? bytes : deflateRawSync(bytes)];
    const shared = Buffer.concat([
      fields([2, 20], [2, flags], [2, method], [4, 0], [4, crc32(bytes)]),
      fields([4, data.length], [4, bytes.length], [2, name.length], [2, 0]),
    ]);
    files.push(Buffer.concat([Buffer.from('PK\x03\x04'), shared, name, data]));
    directory.push(Buffer.from('PK\x01\x02\x14\0'), shared, Buffer.alloc(10), fields([4, offset]), name);
    offset += files.at(-1)!.length;
  }
  const [listing, count] = [Buffer.concat(directory), members.length];
  const end = fields([4, 0], [2, count], [2, count], [4, listing.length], [4, offset], [2, 0]);
  return Buffer.concat([...files, listing, Buffer.from('PK\x05\x06'), end]);
}
