// Loops and branches written by hand: what stops them, what they refuse, and what they hold on to.
import { createContext, type Context, type Tensor } from 'tensoryard';
import { loadGraph, wire } from 'tensoryard/plugins/graphdef';
import { describe, expect, onTestFinished, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow, full, open } from '../support/core.js';
import { constant, encode, floats, node, placeholder } from './graphs.js';

const FLOAT = { type: 1 };
const INT = { T: { type: 3 } };
const arrays = async (run: () => Tensor[]) => Promise.all(run().map((tensor) => tensor.array()));
const int = (name: string, ...int_val: number[]) => constant(name, { dtype: 3, int_val });
const ints = (name: string, ...int_val: number[]) =>
  constant(name, { dtype: 3, int_val, tensor_shape: wire.encodeShape([int_val.length]) });
const float = (name: string, value: number) => constant(name, { dtype: 1, float_val: [value] });

/** Nodes that use each other in a function need no output's name, since each has one output. */
function func(name: string, args: string[], nodes: wire.NodeDef[], results: string[]): wire.FunctionDef {
  const output_arg = results.map((_, i) => ({ name: `out${i}` }));
  const ret = Object.fromEntries(results.map((result, i) => [`out${i}`, result]));
  return { signature: { name, input_arg: args.map((name) => ({ name })), output_arg }, node_def: nodes, ret };
}

const loop = (name: string, inputs: string[], cond: string, body: string) =>
  node(name, 'While', inputs, { cond: { func: { name: cond } }, body: { func: { name: body } } });

const COUNT = [int('one', 1), node('next', 'AddV2', ['i', 'one'], INT)];

/** Counts `i` up from 0 while it is not `n`, and `step` makes a new `y` from `x`. The result is `loop:2`. */
function counting(step: wire.NodeDef[], before: wire.NodeDef[] = [placeholder('x')], ...after: wire.NodeDef[]): Buffer {
  const limit = before.some(({ name }) => name === 'n') ? [] : [placeholder('n', [], 'int32')];
  return encode(
    [...before, ...limit, int('zero', 0), loop('loop', ['zero', 'n', 'x'], 'test', 'step'), ...after],
    func('test', ['i', 'n', 'x'], [node('more', 'NotEqual', ['i', 'n'], INT)], ['more']),
    func('step', ['i', 'n', 'x'], [...COUNT, ...step], ['next', 'n', 'y']),
  );
}

/** Negates `x` for as long as `forever` holds, which is inside frames. */
const FRAMES = [
  placeholder('x'),
  constant('forever', { dtype: 10, bool_val: [true] }),
  node('enter', 'RefEnter', ['x'], { frame_name: { s: Buffer.from('loop') } }),
  node('go', 'Enter', ['forever'], { frame_name: { s: Buffer.from('loop') }, is_constant: { b: true } }),
  node('merge', 'RefMerge', ['enter', 'next']),
  node('test', 'LoopCond', ['go']),
  node('switch', 'RefSwitch', ['merge', 'test']),
  node('negated', 'Neg', ['switch:1']),
  node('next', 'RefNextIteration', ['negated']),
  node('y', 'RefExit', ['switch']),
];

async function impatient(): Promise<Context> {
  const ctx = await createContext({ threads: 1, timeoutMs: 120 });
  onTestFinished(() => ctx.close());
  return ctx;
}

describe.each([true, false])('compiled: %s', (compile) => {
  test('a loop that never ends stops at the deadline, and leaves nothing behind', async () => {
    const ctx = await impatient();
    const graph = await loadGraph(ctx, encode(FRAMES), { compile });
    await ctx.tidy(async () => {
      await expectReject(
        arrays(() => graph.run({ x: 2 })),
        'DEADLINE_EXCEEDED',
        '120 ms',
      );
      expect(await arrays(() => graph.run({ x: 2, forever: false }))).toEqual([2]);
    });
    graph.dispose();
    await expectNoLeaks(ctx);
  });

  test('memory does not grow with the iterations, whatever they check and overwrite', async () => {
    const ctx = await open();
    const list = { element_dtype: FLOAT };
    const before = [placeholder('rows'), int('any', -1), node('x', 'TensorListFromTensor', ['rows', 'any'], list)];
    const step = [
      ...[int('any', -1), int('two', 2), float('unit', 1), node('place', 'FloorMod', ['i', 'two'], INT)],
      node('row', 'TensorListGetItem', ['x', 'place', 'any'], list),
      node('finite', 'CheckNumerics', ['row'], { message: { s: Buffer.from('a row is wild') } }),
      node('more', 'AddV2', ['finite', 'unit']),
      node('y', 'TensorListSetItem', ['x', 'place', 'more'], list),
    ];
    const graph = await loadGraph(ctx, counting(step, before, node('y', 'TensorListStack', ['loop:2', 'any'], list)), {
      compile,
    });
    const rows = ctx.tensor(new Float32Array(512), { shape: [2, 256] });
    const peakAfter = (n: number) =>
      ctx.tidy(async () => {
        expect((await graph.run({ rows, n }, ['y'])[0].data())[511]).toBe(n / 2);
        return ctx.memory({ detail: true }).devices[full('CPU:0')].peakBytes;
      });
    const peak = await peakAfter(10);
    expect(await peakAfter(400)).toBeLessThan(peak + 200);
    // This loop would not end, but for its check.
    await expectReject(
      arrays(() => graph.run({ rows: [1, NaN], n: -1 }, ['y'])),
      'INVALID_ARGUMENT',
      'a row is wild',
    );
  });

  test('an index that is out of range fails, for a write too', async () => {
    const list = { element_dtype: FLOAT };
    const before = [int('any', -1), int('size', 3), node('x', 'TensorListReserve', ['any', 'size'], list)];
    const step = [
      node('item', 'Cast', ['next'], { DstT: FLOAT }),
      node('y', 'TensorListSetItem', ['x', 'i', 'item'], list),
    ];
    const bytes = counting(step, before, node('y', 'TensorListStack', ['loop:2', 'any'], list));
    const graph = await loadGraph(await open(), bytes, { compile });
    expect(await arrays(() => graph.run({ n: 2 }, ['y']))).toEqual([[1, 2, 0]]);
    await expectReject(
      arrays(() => graph.run({ n: 4 }, ['y'])),
      'INVALID_ARGUMENT',
      '3',
    );
    expectThrow(() => graph.run({ n: 1 }, ['loop:2']), 'INVALID_ARGUMENT', "'loop:2' is a list of tensors");
    expectThrow(() => graph.run({ n: 1, x: [1] }, ['y']), 'INVALID_ARGUMENT', 'it takes a list of tensors');
  });

  test('each iteration of nested loops draws other numbers', async () => {
    const list = { element_dtype: FLOAT };
    const args = ['i', 'n', 'x', 'row'];
    const draw = [
      ...[ints('scalar'), node('drawn', 'RandomUniform', ['scalar'], { dtype: FLOAT })],
      ...[node('place', 'AddV2', ['row', 'i'], INT), node('y', 'TensorListSetItem', ['x', 'place', 'drawn'], list)],
    ];
    const rows = [
      int('zero', 0),
      node('start', 'Mul', ['i', 'n'], INT),
      loop('inner', ['zero', 'n', 'x', 'start'], 'test', 'draw'),
    ];
    const bytes = encode(
      [
        ...[placeholder('n', [], 'int32'), int('zero', 0), int('any', -1), int('size', 9)],
        node('x', 'TensorListReserve', ['any', 'size'], list),
        loop('outer', ['zero', 'n', 'x', 'zero'], 'test', 'rows'),
        node('y', 'TensorListStack', ['outer:2', 'any'], list),
      ],
      func('test', args, [node('more', 'Less', ['i', 'n'], INT)], ['more']),
      func('draw', args, [...COUNT, ...draw], ['next', 'n', 'y', 'row']),
      func('rows', args, [...COUNT, ...rows], ['next', 'n', 'inner:output:2', 'row']),
    );
    const ctx = await open();
    const graph = await loadGraph(ctx, bytes, { compile });
    const run = (n: Tensor) => graph.run({ n });
    const [drawn] = (compile ? ctx.fn(run) : run)(ctx.tensor(3, { dtype: 'int32' }));
    expect(new Set(await drawn.data()).size).toBe(9);
  });

  const BRANCHES = [
    func('good', ['x'], [node('y', 'Neg', ['x'])], ['y']),
    func('bad', ['x'], [node('fft', 'FFT', ['x']), node('y', 'Cholesky', ['fft'])], ['y']),
  ];
  const [good, bad] = [{ name: 'good' }, { name: 'bad' }];
  const SPELLED = [
    node('neg', 'Neg', ['switch']),
    node('fft', 'FFT', ['switch:1']),
    node('y', 'Merge', ['neg', 'fft']),
  ];

  test.each([
    ['If', [node('y', 'If', ['k', 'x'], { then_branch: { func: bad }, else_branch: { func: good } })], 'y'],
    ['Case', [node('y', 'Case', ['k', 'x'], { branches: { list: { func: [good, bad] } } })], 'y'],
    ['Switch', [node('switch', 'Switch', ['x', 'k']), ...SPELLED], 'y'],
    ['Switch, with a node of a branch fetched', [node('switch', 'Switch', ['x', 'k']), ...SPELLED], 'neg'],
    ['_SwitchN', [node('switch', '_SwitchN', ['x', 'k'], { num_outs: { i: 2 } }), ...SPELLED], 'y'],
  ])('an unsupported op in a branch of %s is refused only when that is taken', async (_, nodes, fetch) => {
    const ctx = await open();
    const given = [placeholder('x'), placeholder('k', [], 'int32'), node('both', 'Qr', ['y'])];
    const graph = await loadGraph(ctx, encode([...given, ...nodes], ...BRANCHES), { compile });
    await ctx.tidy(async () => expect(await arrays(() => graph.run({ x: 2, k: 0 }, ['y', fetch]))).toEqual([-2, -2]));
    expectThrow(() => graph.run({ x: 2, k: 5 }, ['y', fetch]), 'UNIMPLEMENTED', "FFT ('fft')");
    expectThrow(() => graph.run({ x: 2, k: 0 }, ['both']), 'UNIMPLEMENTED', "need unsupported ops.\n- Qr ('both'):");
    graph.dispose();
    await expectNoLeaks(ctx);
  });

  test("a body's unsupported ops are listed with the others, and stop no run that skips it", async () => {
    const step = [node('fft', 'FFT', ['x']), node('y', 'Cholesky', ['fft'])];
    const graph = await loadGraph(await open(), counting(step, undefined, node('qr', 'Qr', ['loop:2'])), { compile });
    expect(await arrays(() => graph.run({ x: 2, n: 0 }, ['loop:2']))).toEqual([2]);
    expect(await arrays(() => graph.run({ x: 2, n: 3 }, ['loop:0']))).toEqual([3]);
    expectThrow(() => graph.run({ x: 2, n: 1 }, ['loop:2']), 'UNIMPLEMENTED', "FFT ('fft'), Cholesky ('y')");
    expectThrow(() => graph.run({ x: 2, n: 0 }, ['qr']), 'UNIMPLEMENTED', "Qr ('qr'), FFT ('fft'), Cholesky ('y')");
  });

  test.each([ints('table', 4, 5), constant('table', floats(4, 5))])(
    'what would fail in a branch that is not taken fails nothing',
    async (table) => {
      const ctx = await open();
      const nodes = [
        ...[placeholder('x', [], 'int32'), placeholder('k', [], 'bool'), int('zero', 0), table, int('far', 2)],
        node('switch', 'Switch', ['far', 'k']),
        node('picked', 'GatherV2', ['table', 'switch:1', 'zero']),
        node('whole', 'Cast', ['picked'], { DstT: INT.T }),
        node('merged', 'Merge', ['switch', 'whole']),
        node('y', 'AddV2', ['merged', 'x']),
      ];
      const graph = await loadGraph(ctx, encode(nodes), { compile });
      expect(await arrays(() => graph.run({ x: 1, k: false }))).toEqual([3]);
      await ctx.sync();
      await expectReject(
        arrays(() => graph.run({ x: 1, k: true })),
        'INVALID_ARGUMENT',
        'GatherV2',
      );
    },
  );
});

test('a short loop is unrolled, and the rest of a long one is a loop of the trace', async () => {
  const ctx = await open();
  for (const n of [5, 1000]) {
    const graph = await loadGraph(
      ctx,
      counting([float('unit', 1), node('y', 'AddV2', ['x', 'unit'])], [placeholder('x'), int('n', n)]),
    );
    const run = ctx.fn((x: Tensor) => graph.run({ x }, ['loop:2']));
    expect(await arrays(() => run(ctx.tensor(1)))).toEqual([n + 1]);
    expect(run.graph(ctx.tensor(1)).nodes.some(({ name }) => name === 'While')).toBe(n === 1000);
  }
});

test('two conds that share a node run although one needs the other', async () => {
  const nodes = [
    ...[placeholder('x'), placeholder('k', [], 'bool'), node('first', 'Switch', ['x', 'k'])],
    ...[node('negated', 'Neg', ['first:1']), node('middle', 'Merge', ['first', 'negated'])],
    ...[node('second', 'Switch', ['middle', 'k']), node('product', 'Mul', ['second:1', 'negated'])],
    node('y', 'Merge', ['second', 'product']),
  ];
  const graph = await loadGraph(await open(), encode(nodes));
  for (const k of [true, false]) expect(await arrays(() => graph.run({ x: 3, k }))).toEqual([k ? 9 : 3]);
});

test('the older TensorArrayV2 runs', async () => {
  const nodes = [
    ...[placeholder('x'), int('size', 2), int('last', 1), float('flow', 0), ints('all', 0, 1)],
    node('array', 'TensorArrayV2', ['size'], { dtype: FLOAT }),
    node('handle', 'Identity', ['array'], { T: { type: 7 } }),
    node('written', 'TensorArrayWriteV2', ['handle', 'last', 'x', 'flow']),
    node('y', 'TensorArrayGatherV2', ['array', 'all', 'written']),
  ];
  const graph = await loadGraph(await open(), encode(nodes));
  expect(await arrays(() => graph.run({ x: 3 }))).toEqual([[0, 3]]);
});

test('what is inside frames is neither fed nor fetched, and a broken loop is refused', async () => {
  const ctx = await open();
  const graph = await loadGraph(ctx, encode(FRAMES));
  expectThrow(() => graph.run({ x: 1 }, ['negated']), 'INVALID_ARGUMENT', "'negated' is inside a loop");
  expectThrow(() => graph.run({ x: 1, merge: 1 }), 'INVALID_ARGUMENT', "'merge' is inside a loop");
  for (const broken of [
    node('test', 'Identity', ['go']),
    node('negated', 'Mul', ['switch:1', 'x']),
    node('y', 'Exit', ['merge']),
  ]) {
    const other = await loadGraph(ctx, encode(FRAMES.map((each) => (each.name === broken.name ? broken : each))));
    expectThrow(() => other.run({ x: 1 }, ['y']), 'UNIMPLEMENTED', 'must form whole loops');
  }
  const short = await loadGraph(
    ctx,
    counting([node('y', 'Neg', ['x'])], undefined, loop('short', ['x'], 'test', 'step')),
  );
  expectThrow(() => short.run({ x: 1 }, ['short']), 'INVALID_ARGUMENT', "node 'short'", 'its 1 inputs');
});
