// Files that are no frozen graph, and graphs at the limits.
import { readFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { gzipSync } from 'node:zlib';
import { createContext, type Context } from 'tensoryard';
import { loadGraph, wire } from 'tensoryard/plugins/graphdef';
import { afterAll, afterEach, beforeAll, expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow } from '../support/core.js';
import { constant, encode, floats, graphDef, node, placeholder, recordedGraph } from './graphs.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

const mlp = readFileSync(recordedGraph('mlp').path);
const latin1 = (text: string) => Buffer.from(text, 'latin1');
const wrappers = wire.loadSchema(
  'test',
  `message OpList { repeated OpDef op = 1; }
   message MetaInfoDef { OpList stripped_op_list = 2; }
   message MetaGraphDef { MetaInfoDef meta_info_def = 1; GraphDef graph_def = 2; }
   message SavedModel { int64 version = 1; repeated MetaGraphDef meta_graphs = 2; }`,
);
const metaGraph = { meta_info_def: { stripped_op_list: { op: [{ name: 'Relu' }] } }, graph_def: graphDef.decode(mlp) };

test.each([
  ['empty', Buffer.alloc(0)],
  ['text format', latin1('# A comment\r\nnode {\r\n  name: "x"\r\n  op: "Placeholder"\r\n}\r\n')],
  ['a SavedModel', wrappers('SavedModel').encode({ version: 1, meta_graphs: [metaGraph] })],
  ['a MetaGraphDef', wrappers('MetaGraphDef').encode(metaGraph)],
  ['JSON', latin1('{"format":"graph-model"}')],
  ['Git LFS', latin1('version https://git-lfs.github.com/spec/v1\n')],
  ['HDF5', latin1('\x89HDF\r\n\x1a\n')],
  ['TensorFlow Lite', latin1('\x1c\0\0\0TFL3')],
  ['ONNX', latin1('\x08\x07\x12\x07pytorch')],
  ['gzip', gzipSync(mlp)],
  ['text, not a GraphDef', latin1('\nDear reader, this is a letter.')],
  ['not a GraphDef', Buffer.alloc(100)],
  ['no nodes', encode([])],
  ["cycle: 'a' needs 'b' needs 'a'", encode([node('a', 'Neg', ['b']), node('b', 'NoOp', ['^a'])])],
  ["two nodes are named 'x'", encode([placeholder('x'), placeholder('x')])],
  ["'y' takes 'x', which is not in the graph", encode([node('y', 'Neg', ['x'])])],
  ['has 3 bytes of values', encode([constant('c', { ...floats(1), tensor_content: Buffer.alloc(3) })])],
  ['lists 2 values', encode([constant('c', { dtype: 1, float_val: [1, 2] })])],
])('the error says: %s', (cause, bytes) =>
  expectReject(loadGraph(ctx, bytes), 'INVALID_ARGUMENT', cause).then(() => {}),
);

test('a truncated file says so, wherever it was cut', async () => {
  for (let length = 1; length < mlp.length - 8; length += length < 200 ? 1 : 97) {
    const run = async () => (await loadGraph(ctx, mlp.subarray(0, length))).run({}, ['Identity:0']);
    await expect(run(), `${length} bytes`).rejects.toThrow(/truncated/);
  }
});

test('bad paths, arguments and options are named', async () => {
  await expectReject(loadGraph(ctx, 'no/such.pb'), 'NOT_FOUND', 'such.pb');
  await expectReject(loadGraph(ctx, tmpdir()), 'FAILED_PRECONDITION', 'is a directory', 'SavedModel');
  await expectReject(loadGraph(ctx, 3 as never), 'INVALID_ARGUMENT', 'Give a path');
  await expectReject(loadGraph(mlp as never, mlp), 'INVALID_ARGUMENT', 'the context first');
  await expectReject(loadGraph(ctx, mlp, { device: 'CPU:0' } as never), 'INVALID_ARGUMENT', "unknown option 'device'");
  await expectReject(loadGraph(ctx, recordedGraph('mlp').path, { signal: AbortSignal.abort() }), 'CANCELLED');
  const future = graphDef.encode({ node: [placeholder('x')], versions: { min_consumer: 9999 } });
  await expectReject(loadGraph(ctx, future), 'UNIMPLEMENTED', 'version 9999');
});

test('claims of huge constants and of too many nodes are refused', async () => {
  const splat = (name: string, ...shape: number[]) =>
    constant(name, { ...floats(1), tensor_shape: wire.encodeShape(shape) });
  await expectReject(loadGraph(ctx, encode([splat('c', 1e6, 1e6)])), 'RESOURCE_EXHAUSTED', "node 'c'", '2 GiB');
  await expectReject(loadGraph(ctx, encode([...'abc'].map((name) => splat(name, 5e8)))), 'RESOURCE_EXHAUSTED', '4 GiB');
  await expectReject(loadGraph(ctx, Buffer.alloc(2_000_002, '\n\0')), 'RESOURCE_EXHAUSTED', '1000000 nodes');
});

test('functions that call themselves, or double at each level, are refused', async () => {
  const args = [{ name: 'x', type: 1 }];
  const twice = (name: string, callee: string) => ({
    signature: { name, input_arg: args, output_arg: args },
    node_def: [node('a', callee, ['x']), node('b', callee, ['a:x:0'])],
    ret: { x: 'b:x:0' },
  });
  const top = [placeholder('x'), node('y', 'f0', ['x'])];
  using recursive = await loadGraph(ctx, encode(top, twice('f0', 'f0')));
  expectThrow(() => recursive.run({ x: 1 }), 'INVALID_ARGUMENT', "calls of 'f0' form a cycle");
  const levels = Array.from({ length: 40 }, (_, i) => twice(`f${i}`, i < 39 ? `f${i + 1}` : 'Neg'));
  using doubling = await loadGraph(ctx, encode(top, ...levels));
  expectThrow(() => doubling.run({ x: 1 }), 'RESOURCE_EXHAUSTED', '1000000 nodes');
});
