// Files that are fine, files that are not, and mistakes in calls.
import { mkdirSync, readFileSync, symlinkSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { attr, defineOp, definePlugin, type StatusCode } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { describe, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow, open } from '../support/core.js';
import { project, ROOT } from '../support/processes.js';
import { float, floats, ints, model, node, tensorProto, values, type ModelParts } from './models.js';

const ADD: ModelParts = {
  inputs: { x: { dtype: 'float32', shape: [-1] } },
  outputs: { y: 'float32' },
  weights: { w: values('float32', [2], [10, 20]) },
  nodes: ['y = Add(x, w)'],
};

test('a model tells its inputs, outputs, weights and metadata, and any value can be fed or fetched', async () => {
  const ctx = await open();
  const loaded = await loadOnnx(
    ctx,
    model({
      ...ADD,
      inputs: { ...ADD.inputs, w: 'float32' },
      nodes: ['y = Neg(t)', 't = Add(x, w)'],
      metadata: { names: 'cat, dog' },
    }),
  );
  expect(loaded).toMatchObject({
    inputs: [{ name: 'x', dtype: 'float32', shape: [-1] }],
    outputs: ['y'],
    weights: [{ name: 'w', shape: [2] }],
    metadata: { names: 'cat, dog' },
  });
  const run = (feeds: any, fetches?: string[]) =>
    ctx.tidy(() => Promise.all(Object.values(loaded.run(feeds, fetches)).map((result) => result.array())));
  expect(await run({ x: [1, 2] })).toEqual([[-11, -22]]);
  expect(await run({ x: [1, 2], w: [1, 1] }, ['t', 'x', 't'])).toEqual([
    [2, 3],
    [1, 2],
  ]);
  expect(await run({ t: [5] })).toEqual([[-5]]);
  expect(await run({}, ['w'])).toEqual([[10, 20]]);
  expect(await run({ x: [0, 0] })).toEqual([[-10, -20]]);

  expectThrow(() => loaded.run({}), 'INVALID_ARGUMENT', "needs [ 'x' ]");
  expectThrow(() => loaded.run({ X: [1] }), 'NOT_FOUND', "no 'X' to feed", "inputs are [ 'x' ]");
  expectThrow(() => loaded.run({ x: [[1]] }), 'INVALID_ARGUMENT', "feed 'x' is float32[1,1]", 'float32[-1]');
  expectThrow(() => loaded.run({ x: [1, 2, 3] }), 'INVALID_ARGUMENT', "node 't'", '[3]');
  expectThrow(() => loaded.run([1] as any), 'INVALID_ARGUMENT', 'feeds');
  loaded.dispose();
  expectThrow(() => loaded.run({ x: [1, 2] }), 'FAILED_PRECONDITION', 'disposed');
  await expectNoLeaks(ctx);
});

test('tensors may be listed or sparse, and names are any text', async () => {
  const ctx = await open();
  const weights = {
    ['__proto__']: { dims: [2], data_type: 1, float_data: [1.5, 2] },
    half: { dims: [1], data_type: 10, int32_data: [0x3e00] },
    long: { dims: [2], data_type: 7, int64_data: [-1, 2 ** 40] },
  };
  const sparse = [
    {
      values: tensorProto(values('float32', [2], [7, 8]), 'thin'),
      indices: tensorProto(values('int64', [2, 2], [0, 1, 1, 0])),
      dims: [2, 2],
    },
  ];
  using loaded = await loadOnnx(
    ctx,
    model({ outputs: ['__proto__', 'half', 'long', 'thin'], weights, sparse, nodes: [] }),
  );
  expect(await Promise.all(Object.values(loaded.run()).map((result) => result.array()))).toEqual([
    [1.5, 2],
    [1.5],
    [-1n, 2n ** 40n],
    [
      [0, 7],
      [8, 0],
    ],
  ]);
});

test.each([[3], [-4], [2 ** 32], [1 - 2 ** 32]])('index %d is out of range', async (index) => {
  const ctx = await open();
  for (const op of [
    'Gather(x, i)',
    'GatherElements(x, i)',
    'GatherND(x, i)',
    'ScatterElements(x, i, u)',
    'ScatterND(x, j, u)',
  ]) {
    const weights = { u: floats([1]), x: floats([3]), first: ints(0) };
    using loaded = await loadOnnx(
      ctx,
      model({ inputs: { i: 'int64' }, outputs: ['y'], weights, nodes: ['j = Unsqueeze(i, first)', `y = ${op}`] }),
    );
    await expectReject(loaded.run({ i: [index] }).y.data(), 'INVALID_ARGUMENT');
  }
});

test('random ops draw anew on each run', async () => {
  const ctx = await open();
  const nodes = [
    node('a = RandomUniform()', { shape: [500], low: float(2), high: float(4) }),
    node('b = RandomNormalLike(a)', { mean: float(9) }),
  ];
  using loaded = await loadOnnx(ctx, model({ outputs: ['a', 'b'], nodes }));
  const [a, b, again] = (await Promise.all(
    [...Object.values(loaded.run()), loaded.run().a].map((each) => each.array()),
  )) as number[][];
  expect(a.every((value) => value >= 2 && value < 4)).toBe(true);
  expect(b.reduce((sum, value) => sum + value) / 500).toBeCloseTo(9, 0);
  expect(again).not.toEqual(a);
});

test("all that is unsupported is listed at once, and a plugin's op fills a gap", async () => {
  const ctx = await open();
  const scaled = node('y = local.Scale(x)', { by: float(3) });
  const nodes = [scaled, 'a = Det(y)', 'b = Det(a)', node('c = Cast(b)', { to: 17 }), 'unused = TfIdfVectorizer(x)'];
  const error = await expectReject(
    loadOnnx(ctx, model({ inputs: { x: 'float32', n: 'uint16' }, outputs: ['c'], nodes })),
    'UNIMPLEMENTED',
    "local.Scale of opset 1 ('y'), Det of opset 21 ('a' and 1 more)",
    'float8e4m3fn',
    "input ('n'): uint16",
  );
  expect(error.message).not.toContain('TfIdf');
  await expectReject(loadOnnx(ctx, model({ ...ADD, opset: 99 })), 'UNIMPLEMENTED', 'Add of opset 99', 'opset 27');

  const op = defineOp({
    name: 'Scale',
    inputs: [{ name: 'x', type: 'float32' }],
    attrs: { by: attr.float() },
    infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
    reference: ({ inputs: [x], attrs }) => [(x.data as Float32Array).map((value) => value * attrs.by)],
  });
  await ctx.use(definePlugin({ name: 'scale', apiVersion: 1, setup: (host) => host.registerOp(op) }));
  using loaded = await loadOnnx(ctx, model({ inputs: { x: 'float32' }, outputs: ['y'], nodes: [scaled] }));
  expect(await loaded.run({ x: [2] }).y.array()).toEqual([6]);
});

describe('a file is refused', () => {
  const POINTER = 'version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 12345\n';
  const calls = (name: string, callee: string, times: number) => ({
    ...{ name, domain: 'local', input: ['v0'], output: [`v${times}`], opset_import: [{ domain: '', version: 21 }] },
    node: Array.from({ length: times }, (_, i) => node(`v${i + 1} = ${callee}(v${i})`)),
  });
  const field = (tag: number, bytes: Uint8Array) =>
    Buffer.concat([Buffer.of(tag, (bytes.length & 127) | 128, bytes.length >> 7), bytes]);
  /** A graph with a node, whose attribute is such a graph. */
  const nested = (depth: number): Uint8Array =>
    depth === 0 ? Buffer.of() : field(0x0a, field(0x2a, field(0x32, nested(depth - 1))));

  test.each<[string, StatusCode, () => Uint8Array]>([
    ['it is empty', 'DATA_LOSS', () => new Uint8Array()],
    ['a Git LFS pointer', 'INVALID_ARGUMENT', () => Buffer.from(POINTER)],
    ['a web page', 'INVALID_ARGUMENT', () => Buffer.from('<!DOCTYPE html><html>Not found</html>')],
    ['a zip archive', 'INVALID_ARGUMENT', () => Buffer.from('PK\x03\x04 and so on')],
    ['plugins/graphdef', 'INVALID_ARGUMENT', () => readFileSync(join(ROOT, 'test/oracle/graphs/mlp.pb'))],
    ["'t', which nothing in the graph gives", 'DATA_LOSS', () => model({ ...ADD, nodes: ['y = Add(x, t)'] })],
    ["two values are named 'y'", 'DATA_LOSS', () => model({ ...ADD, nodes: ['y = Neg(x)', 'y = Abs(x)'] })],
    ['has a cycle', 'INVALID_ARGUMENT', () => model({ ...ADD, nodes: ['y = Neg(t)', 't = Neg(y)'] })],
    [
      'but has 3 bytes',
      'DATA_LOSS',
      () => model({ ...ADD, weights: { w: { dims: [1 << 20], data_type: 1, raw_data: Buffer.alloc(3) } } }),
    ],
    [
      'but has 1 values',
      'DATA_LOSS',
      () => model({ ...ADD, weights: { w: { dims: [2], data_type: 1, float_data: [1] } } }),
    ],
    [
      'The limit is 2 GiB',
      'RESOURCE_EXHAUSTED',
      () => model({ ...ADD, weights: { w: { dims: [1 << 20, 1 << 20], data_type: 1 } } }),
    ],
    [
      'call themselves',
      'INVALID_ARGUMENT',
      () => model({ ...ADD, nodes: ['y = local.F(x)'], functions: [calls('F', 'local.F', 1)] }),
    ],
    ['nest over 100 deep', 'DATA_LOSS', () => Buffer.concat([Buffer.of(8, 10), field(0x3a, nested(40))])],
  ])('with "%s"', async (fragment, code, bytes) => {
    const ctx = await open();
    await expectReject(loadOnnx(ctx, bytes()), code, 'loadOnnx', fragment);
  });

  test('wherever it is cut', async () => {
    const [ctx, bytes] = [await open(), model({ ...ADD })];
    // What follows ONNX's own operator set names only the domains that this model does not use.
    const needed = Buffer.from(bytes).indexOf('com.microsoft') - 4;
    for (let length = 1; length < needed; length++)
      await expectReject(loadOnnx(ctx, bytes.subarray(0, length)), 'DATA_LOSS');
  });

  test('if it has 2 GiB, before it is read', async () => {
    const path = join(project({ 'big.onnx': '' }), 'big.onnx');
    truncateSync(path, 2 ** 31);
    await expectReject(loadOnnx(await open(), path), 'RESOURCE_EXHAUSTED', 'external data');
  });
});

describe('external data', () => {
  const DATA = Buffer.concat([Buffer.alloc(3), Buffer.from(Float32Array.of(10, 20).buffer)]);
  const external = (entries: Record<string, string>, dims = [2]) => ({
    dims,
    data_type: 1,
    data_location: 1,
    external_data: Object.entries(entries).map(([key, value]) => ({ key, value })),
  });

  /** A folder with model/m.onnx, and the data both in model/sub and outside. */
  function folderFor(entries: Record<string, string>): string {
    const folder = project();
    mkdirSync(join(folder, 'model/sub'), { recursive: true });
    for (const file of ['model/sub/w 1.bin', 'outside.bin']) writeFileSync(join(folder, file), DATA);
    writeFileSync(
      join(folder, 'model/m.onnx'),
      model({ ...ADD, weights: { w: external({ offset: '3', ...entries }) } }),
    );
    return folder;
  }

  async function expectRuns(path: string | URL): Promise<void> {
    using loaded = await loadOnnx(await open(), path);
    expect(await loaded.run({ x: [1, 2] }).y.array()).toEqual([11, 22]);
  }

  test.each(['sub/w 1.bin', './sub\\w 1.bin'])('is read from %s', async (location) => {
    const path = join(folderFor({ location, length: '8' }), 'model/m.onnx');
    for (const each of [path, pathToFileURL(path)]) await expectRuns(each);
    await expectReject(loadOnnx(await open(), readFileSync(path)), 'FAILED_PRECONDITION', "Give the model's path");
  });

  test("is found through a download cache's links", async () => {
    const folder = folderFor({ location: 'w.bin' });
    mkdirSync(join(folder, 'snapshot'));
    symlinkSync('../model/m.onnx', join(folder, 'snapshot/model.onnx'));
    symlinkSync('../model/sub/w 1.bin', join(folder, 'snapshot/w.bin'));
    await expectRuns(join(folder, 'snapshot/model.onnx'));
  });

  test.each([
    '../outside.bin',
    'sub/../../outside.bin',
    '..\\outside.bin',
    '/outside.bin',
    'mem://w.bin',
    '',
    'link.bin',
    'up/outside.bin',
  ])("at '%s' is outside", async (location) => {
    const folder = folderFor({ location });
    symlinkSync('../outside.bin', join(folder, 'model/link.bin'));
    symlinkSync('..', join(folder, 'model/up'));
    await expectReject(
      loadOnnx(await open(), join(folder, 'model/m.onnx')),
      'INVALID_ARGUMENT',
      "outside the model's folder",
    );
  });

  test.each<[Record<string, string>, StatusCode, string]>([
    [{ location: 'gone.bin' }, 'NOT_FOUND', 'gone.bin'],
    [{ location: 'pointer.bin' }, 'INVALID_ARGUMENT', 'a Git LFS pointer'],
    [{ offset: '4' }, 'DATA_LOSS', 'it has 11 bytes'],
    [{ offset: '-1' }, 'DATA_LOSS', "offset '-1'"],
    [{ length: '4' }, 'DATA_LOSS', "length '4'"],
  ])('with %o is %s', async (entries, code, fragment) => {
    const folder = folderFor({ location: 'sub/w 1.bin', ...entries });
    writeFileSync(join(folder, 'model/pointer.bin'), 'version https://git-lfs.github.com/spec/v1\nsize 11\n');
    await expectReject(loadOnnx(await open(), join(folder, 'model/m.onnx')), code, fragment);
  });

  test('past the limit is refused before any is read', async () => {
    const weights = Object.fromEntries(
      Array.from({ length: 33 }, (_, i) => [i === 0 ? 'w' : `w${i}`, external({ location: `${i}.bin` }, [2 ** 28])]),
    );
    await expectReject(loadOnnx(await open(), model({ ...ADD, weights })), 'RESOURCE_EXHAUSTED', '32 GiB');
  });
});
