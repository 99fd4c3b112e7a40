// Branches, loops and local functions in ONNX models.
import { expectReject, expectThrow, open } from '../support/core.js';
import { createContext, type Context } from 'tensoryard';
import { log } from 'tensoryard/ops';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { profiler } from 'tensoryard/plugins/profiler';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  attribute,
  float,
  floats,
  graph,
  mapValues,
  model,
  node,
  scalar,
  tensorOf,
  type ModelParts,
  type Values,
} from './models.js';
import { expectAsOrt } from './ort.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

const FLOAT = { dtype: 'float32' };
const COUNTER = { i: { dtype: 'int64', shape: [] }, go: { dtype: 'bool', shape: [] } };
const branch = (text: string) => graph({ nodes: [text], outputs: { [text.split(' ')[0]]: FLOAT } });
const weights = { half: scalar(0.5), one: scalar(1), yes: scalar(1, 'bool'), zero: scalar(0, 'int64') };
const x = floats([2, 3], 1, 9);

/** The nodes of the graph that is traced for a model, or undefined if it cannot be traced. */
async function tracedNodes(parts: ModelParts, feeds: Record<string, Values>): Promise<string[] | undefined> {
  using loaded = await loadOnnx(ctx, model({ inputs: mapValues(feeds, ({ dtype }) => dtype), ...parts }));
  using traced = ctx.fn((tensors: any) => loaded.run(tensors));
  try {
    return ctx.tidy(() => traced.graph(mapValues(feeds, (each) => tensorOf(ctx, each))).nodes.map(({ name }) => name));
  } catch {
    return undefined;
  }
}

const loop = (call: string, nodes: (string | object)[], outputs: string[], more = {}): ModelParts => ({
  weights: { ...weights, ...more },
  outputs: Object.fromEntries(
    call
      .split(' = ')[0]
      .split(', ')
      .map((name) => [name, FLOAT]),
  ),
  nodes: [
    node(call, {
      body: graph({
        inputs: { ...COUNTER, v: FLOAT },
        nodes,
        outputs: { again: COUNTER.go, ...Object.fromEntries(outputs.map((name) => [name, FLOAT])) },
      }),
    }),
  ],
});
const COUNTED = [
  node('f = Cast(i)', { to: 1 }),
  'h = Mul(v, half)',
  'next = Add(h, f)',
  'row = Neg(next)',
  'again = Identity(go)',
];
const HALVING = [
  'next = Mul(v, half)',
  'row = Abs(next)',
  node('most = ReduceMax(row)', { keepdims: 0 }),
  'again = Greater(most, one)',
];

describe.each<[string, ModelParts, Record<string, Values>, 'in line' | 'Cond' | 'While' | 'op by op']>([
  [
    'a short loop with outputs',
    loop('y, rows = Loop(n, yes, x)', COUNTED, ['next', 'row'], { n: scalar(5, 'int64') }),
    { x },
    'in line',
  ],
  [
    'a long loop with outputs',
    loop('y, rows = Loop(n, yes, x)', COUNTED, ['next', 'row'], { n: scalar(1500, 'int64') }),
    { x },
    'While',
  ],
  [
    'a loop whose count is an input',
    loop('y = Loop(n, yes, x)', COUNTED, ['next']),
    { x, n: scalar(4, 'int64') },
    'While',
  ],
  ['a loop that never starts', loop('y = Loop(n, yes, x)', COUNTED, ['next']), { x, n: scalar(0, 'int64') }, 'While'],
  [
    'a counted loop that breaks, with no condition of its own',
    loop('y = Loop(n, , x)', HALVING, ['next'], { n: scalar(9, 'int64') }),
    { x },
    'While',
  ],
  ['a loop that ends by its data', loop('y = Loop(, yes, x)', HALVING, ['next']), { x }, 'While'],
  ['the same with outputs', loop('y, rows = Loop(, yes, x)', HALVING, ['next', 'row']), { x }, 'op by op'],
  [
    'a state that grows',
    loop('y = Loop(n, yes, x)', [node('next = Concat(v, x)', { axis: 0 }), 'again = Identity(go)'], ['next']),
    { x, n: scalar(3, 'int64') },
    'op by op',
  ],
  [
    'a branch inside a loop, on values from two graphs above',
    loop(
      'y = Loop(n, yes, x)',
      [
        node('s = ReduceSum(v)', { keepdims: 0 }),
        'big = Greater(s, one)',
        node('next = If(big)', { then_branch: branch('a = Mul(v, half)'), else_branch: branch('b = Sub(v, x)') }),
        'again = Identity(go)',
      ],
      ['next'],
      { n: scalar(3, 'int64') },
    ),
    { x },
    'Cond',
  ],
  [
    'branches of different shapes',
    {
      weights,
      outputs: { y: FLOAT },
      nodes: [
        node('s = ReduceSum(x)', { keepdims: 0 }),
        'big = Greater(s, one)',
        node('y = If(big)', { then_branch: branch('a = Transpose(x)'), else_branch: branch('b = Neg(x)') }),
      ],
    },
    { x },
    'op by op',
  ],
  ...[4, 900].map((steps): any => [
    `a Scan of ${steps} steps along another axis, backwards`,
    {
      weights,
      outputs: { y: FLOAT, rows: FLOAT },
      nodes: [
        node('y, rows = Scan(first, x)', {
          num_scan_inputs: 1,
          scan_input_axes: [1],
          scan_input_directions: [1],
          scan_output_axes: [-1],
          body: graph({
            inputs: { v: FLOAT, column: FLOAT },
            nodes: ['h = Mul(v, half)', 'next = Add(h, column)', 'row = Neg(next)'],
            outputs: { next: FLOAT, row: FLOAT },
          }),
        }),
      ],
    },
    { first: floats([2]), x: floats([2, steps]) },
    steps < 10 ? 'in line' : 'While',
  ]),
])('%s', (_, parts, feeds, form) => {
  test("gives ONNX Runtime's results", async () => void (await expectAsOrt(ctx, parts, feeds)));

  test(`is ${form}`, async () => {
    const nodes = await tracedNodes(parts, feeds);
    expect(nodes ? (nodes.find((name) => name === 'Cond' || name === 'While') ?? 'in line') : 'op by op').toBe(form);
  });
});

test('a small integer input that picks a shape or a branch gets a trace for each value', async () => {
  const nodes = [
    'first = Equal(mode, zero)',
    node('z = If(first)', { then_branch: branch('a = Transpose(x)'), else_branch: branch('b = Neg(x)') }),
    'w = Exp(z)',
    'y = Reshape(w, shape)',
  ];
  using loaded = await loadOnnx(
    ctx,
    model({ inputs: { x: FLOAT, mode: 'int64', shape: 'int64' }, outputs: ['y'], weights, nodes }),
  );
  const profile = profiler();
  await ctx.use(profile);
  const run = (mode: number, shape: number[]) =>
    ctx.tidy(() =>
      log(
        loaded.run({
          x: [
            [0, 1],
            [2, 3],
          ],
          mode,
          shape,
        }).y,
      ).array(),
    );
  const near = (rows: number[][]) => rows.map((row) => row.map((value) => expect.closeTo(value, 5)));
  expect(await run(0, [1, 4])).toEqual(near([[0, 2, 1, 3]]));
  expect(await run(1, [1, 4])).toEqual(near([[0, -1, -2, -3]]));
  expect(await run(1, [2, 2])).toEqual(
    near([
      [0, -1],
      [-2, -3],
    ]),
  );
  expect(await run(0, [1, 4])).toEqual(near([[0, 2, 1, 3]]));
  expect(profile.rows().map(({ op }) => op)).toContain('Neg+Exp');
});

test('an unsupported op stops only the runs that take its branch', async () => {
  const nodes = [
    node('s = ReduceSum(x)', { keepdims: 0 }),
    'big = Greater(s, one)',
    node('y = If(big)', { then_branch: branch('a = Det(x)'), else_branch: branch('b = Neg(s)') }),
  ];
  using loaded = await loadOnnx(ctx, model({ inputs: { x: FLOAT }, outputs: ['y'], weights, nodes }));
  expect(await ctx.tidy(() => loaded.run({ x: [[-2]] }).y.array())).toBe(2);
  expectThrow(() => loaded.run({ x: [[2]] }), 'UNIMPLEMENTED', 'Det of opset 21');
});

test.each([true, false])(
  'a loop that never ends stops at the deadline, and holds no more as it goes; compiled: %s',
  async (compile) => {
    const hasty = await open({ threads: 1, timeoutMs: 300, memoryLimit: 200_000 });
    const parts = loop('y = Loop(, yes, x)', ['next = Neg(v)', 'again = Identity(go)'], ['next']);
    using loaded = await loadOnnx(hasty, model({ inputs: { x: FLOAT }, ...parts }), { compile });
    const run = async () => loaded.run({ x: tensorOf(hasty, floats([5000])) }).y.data();
    await expectReject(run(), 'DEADLINE_EXCEEDED');
  },
);

test('local functions take attributes, defaults and omitted inputs, and call each other', async () => {
  const opset_import = [
    { domain: '', version: 21 },
    { domain: 'local', version: 1 },
  ];
  const passed = (name: string) => ({ type: 1, ref_attr_name: name });
  const functions = [
    {
      name: 'Inner',
      domain: 'local',
      opset_import,
      input: ['a', 'low', 'high'],
      output: ['b'],
      attribute_proto: [attribute('slope', float(0.25))],
      node: [node('t = LeakyRelu(a)', { alpha: passed('slope') }), node('b = Clip(t, low, high)')],
    },
    {
      name: 'Outer',
      domain: 'local',
      opset_import,
      input: ['a'],
      output: ['b', 'c'],
      attribute: ['k'],
      node: [
        node('limit = Constant()', { value_float: passed('k') }),
        node('t = local.Inner(a, , limit)', { slope: passed('k') }),
        node('b = Neg(t)'),
        node('c = local.Inner(a)'),
      ],
    },
  ];
  const nodes = [node('t, c = local.Outer(x)', { k: float(2) }), node('y, z = local.Outer(t)', { k: float(0.5) })];
  await expectAsOrt(ctx, { functions, nodes, outputs: { c: FLOAT, y: FLOAT, z: FLOAT } }, { x });
});
