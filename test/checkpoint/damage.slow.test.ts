// Truncated, inconsistent and random files.
import { truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { LIMITS, printable, StatusError } from 'tensoryard';
import {
  CHECKPOINT_LIMITS,
  describeCheckpoint,
  loadNpy,
  loadTensors,
  saveNpy,
  saveTensors,
} from 'tensoryard/plugins/checkpoint';
import { expect, test } from 'vitest';
import { scaled, SEED, SOAK } from '../support/soak.js';
import {
  expectFailure,
  npyBytes,
  openContext,
  openMesh,
  readBytes,
  safetensorsBytes,
  sampleTensors,
  seeded,
  temporaryFolder,
  writeBytes,
} from './support.js';

const FILE = 'mem://file';
const entry = (start = 0, end = 4, more = {}) => ({
  dtype: 'F32',
  shape: [(end - start) / 4],
  data_offsets: [start, end],
  ...more,
});
const parts = (json: string) => ({ __metadata__: { 'tensoryard.parts': json } });
const dict = (descr = "'<f4'", order = 'False', shape = '(1,)') =>
  `{'descr': ${descr}, 'fortran_order': ${order}, 'shape': ${shape}, }`;

test.each<[string, Buffer]>([
  ['header claims', Buffer.alloc(16, 255)],
  ['not JSON', safetensorsBytes('{"a":')],
  ['not JSON', safetensorsBytes('{"?":1}').fill(255, 10, 11)],
  ['not an object', safetensorsBytes('[]')],
  ["'a' twice", safetensorsBytes(`{"a":${JSON.stringify(entry())},"\\u0061":${JSON.stringify(entry())}}`, 4)],
  ['object of strings', safetensorsBytes({ __metadata__: { step: 1 } })],
  ['description null', safetensorsBytes({ a: null })],
  ['unknown dtype', safetensorsBytes({ a: entry(0, 4, { dtype: 'constructor' }) }, 4)],
  ['the shape', safetensorsBytes({ a: entry(0, 4, { shape: [-1, -1] }) }, 4)],
  ['the shape', safetensorsBytes({ a: entry(0, 4, { shape: [0.5, 2] }) }, 4)],
  ['4 bytes for F32', safetensorsBytes({ a: entry(0, 4, { shape: [2 ** 32, 2 ** 32, 1] }) }, 4)],
  ['data_offsets', safetensorsBytes({ a: entry(0, 4, { data_offsets: [4, 0] }) }, 4)],
  ["truncated: tensor 'a'", safetensorsBytes({ a: entry(0, 2 ** 50) }, 4)],
  ["'b' overlaps", safetensorsBytes({ a: entry(0, 8), b: entry(4, 8) }, 8)],
  ['gap of 4 bytes', safetensorsBytes({ a: entry(4, 8) }, 8)],
  ['belong to no tensor', safetensorsBytes({ a: entry() }, 5)],
  ['part 1 is missing', safetensorsBytes({ ...parts('{"a":1e15}'), a: entry() }, 4)],
  ['differ in dtype', safetensorsBytes({ ...parts('{"a":2}'), a: entry(), 'a@1': entry(4, 8, { dtype: 'I32' }) }, 8)],
  ['number of parts', safetensorsBytes({ ...parts('{"a":0}'), a: entry() }, 4)],
  ['number of parts', safetensorsBytes(parts('{'))],
])('safetensors: DATA_LOSS says "%s" (case %#)', async (cause, bytes) => {
  const ctx = await openContext();
  await writeBytes(ctx, FILE, bytes);
  await expectFailure(() => loadTensors(ctx, FILE), 'DATA_LOSS', new RegExp(`${FILE}.*${cause}`));
  expect(ctx.memory().tensors).toBe(0);
});

test.each<[string, string, Buffer]>([
  ['DATA_LOSS', 'not a .npy file', Buffer.from('1,2,3\n4,5,6\n')],
  ['DATA_LOSS', '.npz', Buffer.from('PK\x03\x04 and so on')],
  ['DATA_LOSS', 'not a dict', npyBytes("{'descr': '<f4', 'shape': (1,)}", 4)],
  ['DATA_LOSS', 'not a dict', npyBytes(dict("__import__('os')"), 4)],
  ['DATA_LOSS', 'not a dict', npyBytes(dict().replace('}', "'shape': (1,)}"), 4)],
  ['DATA_LOSS', 'not a dtype', npyBytes(dict('4'), 4)],
  ['DATA_LOSS', 'not True or False', npyBytes(dict(undefined, '0'), 4)],
  ...['(1)', '(-1,)', '(,)', '(1,,)', '(1e0,)', '1'].map((shape): [string, string, Buffer] => [
    'DATA_LOSS',
    'not a tuple',
    npyBytes(dict(undefined, undefined, shape), 4),
  ]),
  ['DATA_LOSS', 'truncated', npyBytes(dict(undefined, undefined, '(1000000, 1000000)'), 4)],
  ['DATA_LOSS', 'too long', npyBytes(dict(), 5)],
  ['UNIMPLEMENTED', 'version 4.0', npyBytes(dict(), 4).fill(4, 6, 7)],
  ['UNIMPLEMENTED', "'|O'", npyBytes(dict("'|O'"), 4)],
  ['UNIMPLEMENTED', "'<c8'", npyBytes(dict("'<c8'"), 8)],
  ['UNIMPLEMENTED', 'structured', npyBytes(dict("[('a', '<f4')]"), 4)],
  ['OUT_OF_RANGE', '18446744073709551615', npyBytes(dict("'<u8'"), Buffer.alloc(8, 255))],
])('.npy: %s says "%s" (case %#)', async (code, cause, bytes) => {
  const ctx = await openContext();
  await writeBytes(ctx, FILE, bytes);
  await expectFailure(() => loadNpy(ctx, FILE), code, cause);
});

test('headers that other writers may produce are read', async () => {
  const ctx = await openContext();
  const data = Buffer.from(Float32Array.of(1, 2).buffer);
  await writeBytes(ctx, FILE, npyBytes('{ "shape":(2L,1L),\n"fortran_order" : False,"descr":"<f4"}', data));
  expect(await (await loadNpy(ctx, FILE)).array()).toEqual([[1], [2]]);
  await expectFailure(() => loadTensors(ctx, FILE), 'INVALID_ARGUMENT', 'loadNpy');

  const header = {
    __metadata__: null,
    b: entry(1, 9),
    none: entry(1, 1),
    a: entry(0, 1, { dtype: 'F8_E4M3', shape: [1] }),
  };
  await writeBytes(ctx, FILE, safetensorsBytes(header, Buffer.concat([Buffer.alloc(1), data])));
  expect(await (await loadTensors(ctx, FILE, { names: ['b'] })).b.array()).toEqual([1, 2]);
  await expectFailure(() => loadTensors(ctx, FILE), 'UNIMPLEMENTED', "'a' is F8_E4M3");
});

test('a huge header in a huge file is refused without being read', async () => {
  const ctx = await openContext();
  const path = join(temporaryFolder(), 'sparse');
  const starts = [
    [loadTensors, Buffer.from(BigUint64Array.of(2n ** 30n).buffer)],
    [loadNpy, Buffer.from('\x93NUMPY\x02\x00\x00\x00\x00\x40', 'latin1')],
  ] as const;
  for (const [load, start] of starts) {
    writeFileSync(path, start);
    truncateSync(path, 2 ** 30 + 100);
    await expectFailure(() => load(ctx, path), 'DATA_LOSS', 'over the limit');
  }
});

test('headers and names at their limits are read, and are refused past them', async () => {
  const ctx = await openContext();
  const { npyHeaderBytes, safetensorsHeaderBytes, safetensorsHeaderValues } = CHECKPOINT_LIMITS;
  const load = async (header: string) => loadTensors(ctx, await writeBytes(ctx, FILE, safetensorsBytes(header, 4)));
  const withExtra = (extra: string) => `{"a":${JSON.stringify(entry()).slice(0, -1)},"extra":${extra}}}`;
  const withValues = (count: number) => withExtra(`[${'0,'.repeat(count - 9)}0]`);
  expect(await load(withValues(safetensorsHeaderValues))).toHaveProperty('a');
  expect(await load(withExtra('0').padEnd(scaled(safetensorsHeaderBytes, 100)))).toHaveProperty('a');
  for (const header of [withValues(safetensorsHeaderValues + 1), '['.repeat(safetensorsHeaderValues + 1)])
    await expectFailure(() => load(header), 'DATA_LOSS', 'more values than the limit');

  const prefix = Buffer.from('\x93NUMPY\x02\x00....', 'latin1');
  prefix.writeUInt32LE(npyHeaderBytes, 8);
  await writeBytes(ctx, FILE, Buffer.concat([prefix, Buffer.from(dict().padEnd(npyHeaderBytes)), Buffer.alloc(4)]));
  expect(await (await loadNpy(ctx, FILE)).array()).toEqual([0]);

  const [x, longest] = [ctx.tensor(1), 'n'.repeat(LIMITS.nameLength)];
  const [longer, why] = [`${longest}n`, `longer than ${LIMITS.nameLength}`];
  await saveTensors(ctx, FILE, { [longest]: x }, { metadata: { [longest]: longer } });
  expect((await describeCheckpoint(ctx, FILE)).metadata).toEqual({ [longest]: longer });
  await expectFailure(() => saveTensors(ctx, FILE, { [longer]: x }), 'INVALID_ARGUMENT', why);
  await expectFailure(() => saveTensors(ctx, FILE, {}, { metadata: { [longer]: '' } }), 'INVALID_ARGUMENT', why);
  await expectFailure(() => load(JSON.stringify({ [longer]: entry() })), 'DATA_LOSS', why);
});

test('a tensor that is too large is refused without being read', async () => {
  const ctx = await openContext();
  const [path, bytes] = [join(temporaryFolder(), 'sparse'), LIMITS.literalBytes + 4];
  for (const [load, header] of [
    [loadTensors, safetensorsBytes({ a: entry(0, bytes) })],
    [loadNpy, npyBytes(dict(undefined, undefined, `(${bytes / 4},)`))],
  ] as const) {
    writeFileSync(path, header);
    truncateSync(path, header.length + bytes);
    await expectFailure(() => load(ctx, path), 'RESOURCE_EXHAUSTED', 'over the limit');
  }
});

test.each([
  ['safetensors', loadTensors],
  ['.npy', loadNpy],
])('%s: each truncation is DATA_LOSS, and random damage loads or is a clear error', async (format, load) => {
  const { ctx, mesh } = await openMesh();
  const tensors = sampleTensors(ctx);
  if (format === '.npy') await saveNpy(ctx, FILE, tensors.int32, { fortranOrder: true, version: 2 });
  else await saveTensors(ctx, FILE, { ...tensors, parallel: mesh.pack([[1], [2, 3]]) }, { metadata: { a: 'b' } });
  const whole = await readBytes(ctx, FILE);
  const before = ctx.memory();
  for (let length = 0; length < whole.length; length++) {
    await writeBytes(ctx, FILE, whole.subarray(0, length));
    await expectFailure(() => load(ctx, FILE), 'DATA_LOSS', 'truncated');
  }

  const next = seeded(SEED);
  const pick = (count: number) => Math.floor(next() * count);
  const TOKENS = [
    '',
    '0',
    '-1',
    '9999999999999',
    '1e400',
    'null',
    '[]',
    '{}',
    '()',
    '""',
    ',',
    ':',
    '\\',
    '__proto__',
    'True',
    'F16',
    'U64',
    '>f2',
    '0,4294967296',
    '[0,9007199254740991,9007199254740991]',
    '\x1b[2J\n',
    '"constructor":',
    '['.repeat(10_000),
  ];
  const [start, lengthAt] = format === '.npy' ? [12, 8] : [8, 0];
  const end = start + whole.readUInt32LE(lengthAt);
  const outcomes = new Set<string>();
  for (let round = 0; round < 4000 * SOAK; round++) {
    // Changing a token, and mending the length, reaches the checks that changed bytes seldom do.
    const tokens = whole.toString('latin1', start, end).split(/([\w<>|]+|\[[\d,]*\])/);
    if (round % 2) tokens[pick(tokens.length)] = TOKENS[pick(TOKENS.length)];
    const header = Buffer.from(tokens.join(''), 'latin1');
    const bytes = Buffer.concat([whole.subarray(0, start), header, whole.subarray(end)]);
    bytes.writeUInt32LE(header.length, lengthAt);
    for (let flips = round % 2 ? 0 : 1 + pick(3); flips > 0; flips--) bytes[pick(bytes.length)] = pick(256);
    await writeBytes(ctx, FILE, bytes);
    const outcome = await ctx
      .tidy(async () => (await load(ctx, FILE, round % 3 ? {} : { device: mesh }), 'loaded'))
      .catch((error) =>
        error instanceof StatusError && error.message === printable(error.message) ? error.code : String(error),
      );
    outcomes.add(outcome);
  }
  expect([...outcomes]).toEqual(expect.arrayContaining(['loaded', 'DATA_LOSS']));
  const expected = ['loaded', 'DATA_LOSS', 'UNIMPLEMENTED', 'OUT_OF_RANGE', 'RESOURCE_EXHAUSTED'];
  expect([...outcomes].filter((outcome) => !expected.includes(outcome))).toEqual([]);
  expect(ctx.memory()).toEqual(before);
});
