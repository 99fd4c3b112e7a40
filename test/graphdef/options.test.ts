// The rarer forms of common nodes: bad_indices_policy, and input_sizes of two elements.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadGraph, wire } from 'tensoryard/plugins/graphdef';
import { expect, test } from 'vitest';
import { expectFailure, openContext } from '../parallel/support.js';
import { outputOf, project, ROOT, run } from '../support/processes.js';
import { constant, encode, node } from './graphs.js';

const PYTHON = process.env.TENSORYARD_TF_PYTHON;
const [FLOAT, INT32, STRING, INT64, BOOL] = [1, 3, 7, 9, 10];
const text = (value: string) => ({ s: Buffer.from(value) });

function values(name: string, dtype: number, shape: number[], items: any[]): wire.NodeDef {
  const field = { [FLOAT]: 'float_val', [INT32]: 'int_val', [STRING]: 'string_val', [INT64]: 'int64_val' }[dtype]!;
  return constant(name, { dtype, tensor_shape: wire.encodeShape(shape), [field]: items });
}

/** `op` on the matrix [[1, 2], [3, 4]], with four indices of which the middle two are out of range. */
function indexing(op: string, policy: string, indexType: number, depth: 1 | 2, dtype = FLOAT): Buffer {
  const inputs = { GatherNd: ['x', 'i'], ScatterNd: ['i', 'u', 'shape'] }[op] ?? ['x', 'i', 'u'];
  const attrs = {
    [op === 'GatherNd' ? 'Tparams' : 'T']: { type: dtype },
    Tindices: { type: indexType },
    bad_indices_policy: text(policy),
  };
  return encode([
    values('x', dtype, [2, 2], dtype === STRING ? [...'abcd'].map((x) => Buffer.from(x)) : [1, 2, 3, 4]),
    values('i', indexType, [4, depth], depth === 2 ? [0, 1, 0, 2, -1, 0, 1, 0] : [1, 2, -1, 0]),
    depth === 2 ? values('u', FLOAT, [4], [5, 6, 7, 8]) : values('u', FLOAT, [4, 2], [5, 6, 0, 1, 2, 3, 7, 8]),
    values('shape', indexType, [2], [2, 2]),
    node('z', op, inputs, attrs),
  ]);
}

/** Marks the second place twice, and the third with true and with false. */
const MASK = encode([
  values('i', INT32, [4, 1], [1, 1, 2, 2]),
  constant('u', { dtype: BOOL, tensor_shape: wire.encodeShape([4]), bool_val: [true, true, true, false] }),
  values('shape', INT32, [1], [3]),
  node('z', 'ScatterNd', ['i', 'u', 'shape'], { T: { type: BOOL }, Tindices: { type: INT32 } }),
]);

const TOO_DEEP = encode([
  values('x', FLOAT, [3], [1, 2, 3]),
  values('i', INT32, [1, 2], [1, 1]),
  node('z', 'GatherNd', ['x', 'i'], { Tparams: { type: FLOAT }, Tindices: { type: INT32 } }),
]);

/** Spreads two images of one row and two columns by a filter that makes two channels of one. */
function backprop(sizes: number[], format = 'NHWC'): Buffer {
  const attrs = {
    T: { type: FLOAT },
    strides: { list: { i: [1, 1, 1, 1] } },
    padding: text('VALID'),
    data_format: text(format),
  };
  return encode([
    values('sizes', INT32, [sizes.length], sizes),
    values('filter', FLOAT, [1, 2, 2, 1], [1, 10, 2, 20]),
    values('y', FLOAT, format === 'NHWC' ? [2, 1, 2, 1] : [2, 1, 1, 2], [1, 2, 3, 4]),
    node('z', 'Conv2DBackpropInput', ['sizes', 'filter', 'y'], attrs),
  ]);
}

/** By op: what is left when bad indices of elements, and of rows, are ignored. */
// prettier-ignore
const IGNORED: Record<string, [unknown, unknown]> = {
  GatherNd: [[2, 0, 0, 3], [[3, 4], [0, 0], [0, 0], [1, 2]]],
  ScatterNd: [[[0, 5], [8, 0]], [[7, 8], [5, 6]]],
  TensorScatterAdd: [[[1, 7], [11, 4]], [[8, 10], [8, 10]]],
  TensorScatterSub: [[[1, -3], [-5, 4]], [[-6, -6], [-2, -2]]],
  TensorScatterUpdate: [[[1, 5], [8, 4]], [[7, 8], [5, 6]]],
};
// prettier-ignore
const [SPREAD, SPREAD_NCHW] = [
  [[[[1, 10], [4, 40], [4, 40]]], [[[3, 30], [10, 100], [8, 80]]]],
  [[[[1, 4, 4]], [[10, 40, 40]]], [[[3, 10, 8]], [[30, 100, 80]]]],
];

/** Null stands for INVALID_ARGUMENT. */
const CASES: [string, Buffer, unknown][] = [
  ['ScatterNd makes a mask of bools', MASK, [false, true, true]],
  ['GatherNd refuses more coordinates than axes', TOO_DEEP, null],
  ...Object.entries(IGNORED).flatMap(([op, [elements, rows]]): [string, Buffer, unknown][] => [
    [`${op} ignores bad elements`, indexing(op, 'IGNORE', INT32, 2), elements],
    [`${op} ignores bad rows`, indexing(op, 'IGNORE', INT64, 1), rows],
    ...['', 'DEFAULT', 'ERROR'].map((policy): [string, Buffer, null] => [
      `${op} fails with the policy '${policy}'`,
      indexing(op, policy, INT32, 2),
      null,
    ]),
  ]),
  ['GatherNd ignores bad strings', indexing('GatherNd', 'IGNORE', INT32, 2, STRING), ['b', '', '', 'c']],
  ['input_sizes has four elements', backprop([2, 1, 3, 2]), SPREAD],
  ['input_sizes has two elements', backprop([1, 3]), SPREAD],
];

test.each<[string, Buffer, unknown]>([
  ...CASES,
  ['input_sizes has four elements, channels first', backprop([2, 2, 1, 3], 'NCHW'), SPREAD_NCHW],
  ['input_sizes has two elements, channels first', backprop([1, 3], 'NCHW'), SPREAD_NCHW],
  ['input_sizes has two elements that do not fit', backprop([1, 4]), null],
  ['the policy is unknown', indexing('GatherNd', 'ignore', INT32, 2), null],
])('%s', async (_, bytes, expected) => {
  const ctx = await openContext();
  for (const compile of [true, false]) {
    using graph = await loadGraph(ctx, bytes, { compile });
    const read = () => graph.run({}, ['z'])[0].array();
    if (expected) expect(await read()).toEqual(expected);
    else await expectFailure(read, 'INVALID_ARGUMENT', '');
  }
});

test('TensorFlow gives the same', async ({ skip }) => {
  skip(!PYTHON, 'TENSORYARD_TF_PYTHON names no Python with TensorFlow');
  const folder = project();
  const files = CASES.map(([, bytes], i) => (writeFileSync(join(folder, `${i}.pb`), bytes), `${i}.pb`));
  const printed = await outputOf(run(folder, PYTHON!, '-B', join(ROOT, 'test/graphdef/options.py'), ...files));
  expect(JSON.parse(printed)).toEqual(CASES.map(([, , expected]) => expected));
});
