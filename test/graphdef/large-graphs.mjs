// Loads and runs graphs that are large in one way each, and prints what came of them. Run it with a small heap.
import { createContext } from 'tensoryard';
import { loadGraph } from 'tensoryard/plugins/graphdef';

const SIZE = Number(process.argv[2]);

function varint(value) {
  return value < 128
    ? Buffer.of(value)
    : Buffer.concat([Buffer.of((value % 128) | 128), varint(Math.floor(value / 128))]);
}
const number = (field, value) => Buffer.concat([varint(field * 8), varint(value)]);
function nested(field, ...parts) {
  const body = Buffer.concat(parts.map((part) => (typeof part === 'string' ? Buffer.from(part) : part)));
  return Buffer.concat([varint(field * 8 + 2), varint(body.length), body]);
}
const times = (count, bytes) => Buffer.alloc(count * bytes.length, bytes);
/** Copies of `bytes` in which each run of `#` is the copy's number, plus one for each run before it. */
function numbered(count, bytes) {
  const all = times(count, bytes);
  [...bytes.toString('latin1').matchAll(/#{8}/g)].forEach(({ index }, k) => {
    for (let i = 0; i < count; i++) all.write(String(i + k).padStart(8, '0'), i * bytes.length + index);
  });
  return all;
}

const [FLOAT, INT32, STRING, INT64, BOOL] = [1, 3, 7, 9, 10];
const attr = (name, ...value) => nested(5, nested(1, name), nested(2, ...value));
const nodeIn = (field, name, op, ...rest) => nested(field, nested(1, name), nested(2, op), ...rest);
const node = (...parts) => nodeIn(1, ...parts);
const inputs = (...names) => Buffer.concat(names.map((name) => nested(3, name)));
const tensor = (dtype, shape, ...values) =>
  nested(8, number(1, dtype), nested(2, ...shape.map((size) => nested(2, number(1, size)))), ...values);
const constant = (name, ...parts) => node(name, 'Const', attr('value', tensor(...parts)));
const one = (name) => constant(name, INT32, [], number(7, 1));
const library = (...parts) => nested(2, nested(1, nested(1, nested(1, 'f')), ...parts));
const chain = (length) => [
  one('y'),
  node(String(length).padStart(8, '0'), 'Neg', inputs('y'), attr('T', number(6, INT32))),
  numbered(length, node('########', 'Neg', inputs('########'), attr('T', number(6, INT32)))),
  node('z', 'Identity', inputs('00000000')),
];

const GRAPHS = {
  bool_val: () => [constant('z', BOOL, [SIZE], nested(11, Buffer.alloc(SIZE, 1)))],
  'unpacked bool_val': () => [constant('z', BOOL, [SIZE], times(SIZE, number(11, 1)))],
  'bool content': () => [constant('z', BOOL, [SIZE], nested(4, Buffer.alloc(SIZE, 2)))],
  int_val: () => [constant('z', INT32, [SIZE], nested(7, Buffer.alloc(SIZE, 1)))],
  int64_val: () => [constant('z', INT64, [SIZE / 4], nested(10, Buffer.alloc(SIZE / 4, 1)))],
  float_val: () => [constant('z', FLOAT, [SIZE], nested(5, times(SIZE, Buffer.from(Float32Array.of(1).buffer))))],
  'uncalled function': () => [one('z'), library(times(SIZE / 2, nested(3)))],
  'unused strings': () => [one('z'), constant('y', STRING, [SIZE], times(SIZE / 4, nested(8, 'ab')))],

  strings: () => [constant('z', STRING, [SIZE / 4], times(SIZE / 4, nested(8, 'ab')))],
  'one string for all': () => [constant('z', STRING, [2 ** 24], nested(8, 'ab'))],
  'called function': () => [node('z', 'f'), library(times(SIZE / 8, nested(3)))],
  functions: () => [one('z'), nested(2, times(SIZE / 8, nested(1)))],
  nodes: () => chain(Math.min(SIZE / 40, 999_000)),
  inputs: () => [one('y'), node('z', 'AddN', times(SIZE / 4, inputs('y')))],
  attributes: () => [node('z', 'NoOp', numbered(SIZE / 16, attr('########')))],
  'list of ints': () => [node('z', 'NoOp', attr('a', nested(1, nested(3, Buffer.alloc(SIZE, 1)))))],
  'list of strings': () => [node('z', 'NoOp', attr('a', nested(1, times(SIZE / 4, nested(2)))))],
  axes: () => [node('z', 'Const', attr('value', nested(8, number(1, FLOAT), nested(2, times(SIZE / 4, nested(2))))))],
  'values that a rewrite reads': () => [constant('y', INT32, [SIZE]), node('z', 'ListDiff', inputs('y', 'y'))],
  'positions that a rewrite lists': () => [
    constant('x', BOOL, [SIZE]),
    constant('y', INT32, []),
    node('z', 'Roll', inputs('x', 'y', 'y')),
  ],
};

const ctx = await createContext({ threads: 1 });
const outcomes = {};
for (const name of process.argv.length > 3 ? process.argv.slice(3) : Object.keys(GRAPHS)) {
  try {
    const graph = await loadGraph(ctx, Buffer.concat(GRAPHS[name]()));
    const [z] = graph.run({}, ['z']);
    outcomes[name] = String((await z.data()).at(-1));
    z.dispose();
    graph.dispose();
  } catch (error) {
    outcomes[name] = error.code ?? String(error);
  }
}
await ctx.close();
console.log(JSON.stringify(outcomes));
