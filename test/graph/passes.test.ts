// What each pass makes of a graph, and how a graph prints.
import { API_VERSION, attr, defineOp, definePlugin, reuseBuffers, type Context, type Tensor } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { full, open, seededRandom } from '../support/core.js';
import { addAcme } from '../support/core-devices.js';
import { expectAsEager, opsOf, piecesOf } from './support.js';

/** Small whole numbers, on which arithmetic is exact in any order. */
function integers(ctx: Context, shape: number[], seed = 1): Tensor {
  const random = seededRandom(seed);
  const length = shape.reduce((a, b) => a * b, 1);
  return ctx.tensor(
    Float32Array.from({ length }, () => Math.floor(random() * 7) - 3),
    { shape },
  );
}

/** Checks the results, and gives the ops that are left. */
async function passesOver(f: (...args: Tensor[]) => unknown, ...shapes: number[][]): Promise<string[]> {
  const ctx = await open({ cpus: 1, blas: false });
  const args = shapes.map((shape, i) => integers(ctx, shape, i + 1));
  await expectAsEager(ctx, f, args);
  return opsOf(ctx.fn(f).graph(...args));
}

test('dead code goes, but for what an Assert needs', async () => {
  const f = (x: Tensor) => {
    ops.softmax(ops.exp(x));
    ops.assert(ops.less(ops.max(x), 9), [x]);
    return ops.neg(x);
  };
  expect(await passesOver(f, [3])).toEqual(['Max', 'Less', 'Assert', 'Neg']);
});

describe('common subexpressions', () => {
  test('are computed once, however deep', async () => {
    const branch = (x: Tensor) => ops.cumsum(ops.mul(ops.softmax(x), 2));
    expect(await passesOver((x) => [branch(x), branch(x)], [3])).toEqual(['Softmax', 'Mul', 'Cumsum']);
  });

  test('differ by attributes, axes, shapes, operand order and the sign of zero', async () => {
    const f = (x: Tensor, y: Tensor) => [
      [ops.matMul(x, y), ops.matMul(y, x), ops.matMul(x, y, { transposeB: true })],
      [ops.sum(x, 0), ops.sum(x, 1), ops.sum(ops.reshape(x, [4, 1]), 0)],
      [ops.div(x, 0), ops.div(x, -0), ops.cast(x, 'int32'), ops.cast(x, 'float64')],
      [0, -0, NaN, Infinity].map((alpha) => ops.leakyRelu(x, alpha)),
    ];
    expect(await passesOver(f, [2, 2], [2, 2])).toHaveLength(14);
  });
});

describe('a transposition', () => {
  test('of the last two axes becomes a flag of the product that reads it', async () => {
    const f = (x: Tensor, y: Tensor) => ops.matMul(ops.transpose(x), ops.transpose(y, [0, 2, 1]), { transposeB: true });
    expect(await passesOver(f, [3, 2], [5, 3, 4])).toEqual(['BatchMatMulV2']);
  });

  test('stays if it moves other axes, or is reshaped', async () => {
    const f = (x: Tensor, y: Tensor) => ops.matMul(ops.reshape(ops.transpose(x), [2, 3]), ops.transpose(y, [1, 0, 2]));
    expect(await passesOver(f, [2, 3], [3, 5, 4])).toEqual(['Transpose', 'Transpose', 'BatchMatMulV2']);
  });

  test("stays if a plugin's kernel took the product as it was", async () => {
    const ctx = await open({ cpus: 1, blas: false });
    const kernel = { op: 'MatMul', deviceType: 'CPU', run: () => [Float32Array.of(7)] };
    await ctx.use(definePlugin({ name: 'own', apiVersion: API_VERSION, setup: (host) => host.registerKernel(kernel) }));
    const [x, f] = [integers(ctx, [3, 1]), ctx.fn((x: Tensor) => ops.matMul(ops.transpose(x), x))];
    expect(opsOf(f.graph(x))).toEqual(['Transpose', 'MatMul']);
  });
});

describe('constant folding', () => {
  test('computes what depends on no argument and no variable', async () => {
    const ctx = await open();
    const [captured, v] = [ctx.tensor([1, 2]), ctx.variable(ctx.tensor([3, 4]))];
    const f = (x: Tensor) => [ops.add(x, ops.cumsum(ops.neg(captured))), ops.softmax(captured), ops.cumsum(v)];
    await expectAsEager(ctx, f, [captured]);
    const graph = ctx.fn(f).graph(captured);
    expect(opsOf(graph).sort()).toEqual(['AddV2', 'Cumsum', 'ReadVariableOp']);
    expect(graph.constants).toHaveLength(3);
  });

  test('keeps no large result of small constants', async () => {
    const ctx = await open();
    const f = ctx.fn(() => ops.ones(ctx, [1024, 1024]));
    expect(opsOf(f.graph())).toEqual(['Fill']);
    expect(ctx.memory().bytes).toBeLessThan(1024);
  });
});

describe('fusion', () => {
  test.each<[string, (...args: Tensor[]) => unknown, number[][], string[]]>([
    ['a chain that broadcasts', (x, y) => ops.relu(ops.add(ops.mul(x, y), 1)), [[5, 1], [7]], ['Mul+AddV2+Relu']],
    ['a diamond', (x) => ((y) => ops.mul(ops.abs(y), ops.relu(y)))(ops.neg(x)), [[9]], ['Neg+Abs+Relu+Mul']],
    ['several dtypes', (x) => ops.cast(ops.where(ops.less(x, 0), x, 2), 'int32'), [[9]], ['Less+SelectV2+Cast']],
    ['small powers', (x) => ops.add(ops.pow(x, 2), ops.pow(x, 3)), [[9]], ['Pow+Pow+AddV2']],
    ['a power that adds axes', (x) => ops.pow(x, [[2]]), [[9]], ['Pow']],
    ['a reduction', (x, y) => ops.sum(ops.square(ops.sub(x, y)), 0), [[5, 3], [3]], ['Sub+Square+Sum']],
    ['a reduction of booleans', (x) => ops.any(ops.greater(x, 2), 1), [[5, 3]], ['Greater+Any']],
    [
      'a product',
      (x, w, b) => ops.relu(ops.biasAdd(ops.matMul(x, w), b)),
      [[5, 3], [3, 7], [7]],
      ['MatMul+BiasAdd+Relu'],
    ],
    ['a product and its own input', (x) => ops.sub(x, ops.matMul(x, x)), [[5, 5]], ['MatMul+Sub']],
    [
      'a convolution',
      (x, w) => ops.relu(ops.conv2d(x, w)),
      [
        [2, 5, 5, 3],
        [2, 2, 3, 4],
      ],
      ['Conv2D+Relu'],
    ],
    [
      'a transposed convolution',
      (w, dy) => ops.neg(ops.conv2dBackpropInput([1, 3, 3, 2], w, dy)),
      [
        [2, 2, 2, 3],
        [1, 2, 2, 3],
      ],
      ['Conv2DBackpropInput+Neg'],
    ],
    ['not past a result', (x) => ((y) => [y, ops.abs(y)])(ops.neg(x)), [[9]], ['Neg', 'Abs']],
    ['not past a broadcast', (x, y) => ops.add(ops.neg(x), y), [[3], [5, 3]], ['Neg', 'AddV2']],
    ['not past a reshape', (x) => ops.abs(ops.reshape(ops.neg(x), [3, 2])), [[2, 3]], ['Neg', 'Abs']],
    ['not a product into another dtype', (x) => ops.less(ops.matMul(x, x), 0), [[5, 5]], ['MatMul', 'Less']],
  ])('%s', async (_, f, shapes, expected) => {
    expect(await passesOver(f, ...shapes)).toEqual(expected);
  });

  test('is only for devices that ask for it', async () => {
    const ctx = await open();
    await addAcme(ctx);
    const graph = ctx.fn((x: Tensor) => ops.neg(ops.mul(x, x))).graph(ctx.tensor([1], { device: 'ACME:0' }));
    expect(piecesOf(graph)).toEqual(['Mul', 'Neg']);
  });

  describe.each([3, 100_000])('over %i elements', (length) => {
    const repeat = (count: number, step: (y: Tensor, i: number) => Tensor) => (x: Tensor) =>
      Array.from({ length: count }).reduce<Tensor>((y, _, i) => step(y, i), x);

    test('a chain that uses each value twice does not grow exponentially', async () => {
      const fused = await passesOver(
        repeat(46, (y) => ops.add(y, y)),
        [length],
      );
      expect(fused).toHaveLength(1);
    });

    test('a chain with many inputs is cut up', async () => {
      const fused = await passesOver(
        repeat(100, (y, i) => ops.add(y, i)),
        [length],
      );
      expect(fused.length).toBeLessThan(10);
    });
  });

  test('a program of thousands of nodes is one stretch', async () => {
    const ctx = await open({ cpus: 1 });
    const f = (x: Tensor) => Array.from({ length: 1000 }).reduce<Tensor>((y) => ops.neg(ops.reverse(y, [0])), x);
    const x = integers(ctx, [500]);
    const traced = ctx.fn(f);
    expect(piecesOf(traced.graph(x))).toEqual(['[CPU:0]']);
    expect(await traced(x).data()).toEqual(await x.data());
  });
});

describe('buffer reuse', () => {
  test('a chain needs two buffers, however long', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => Array.from({ length: 20 }).reduce<Tensor>((y) => ops.cumsum(y), x));
    expect(reuseBuffers(f.graph(integers(ctx, [1024]))).bytes).toBe(2 * 4096);
  });

  test('no two things that are needed at once overlap', () => {
    const sketch = fc.record({
      lengths: fc.array(fc.nat(100), { minLength: 1, maxLength: 2 }),
      uses: fc.array(fc.nat(), { maxLength: 3 }),
      workspace: fc.nat(300),
    });
    const property = fc.property(fc.array(sketch, { minLength: 1, maxLength: 25, size: 'max' }), (sketches) => {
      const values = [{ id: 0, dtype: 'float32' as const, shape: [1], device: full('CPU:0') }];
      const nodes = sketches.map(({ lengths, uses }) => {
        const inputs = uses.map((n) => values[n % values.length]);
        const outputs = lengths.map((length, i) => ({ ...values[0], id: values.length + i, shape: [length] }));
        values.push(...outputs);
        return {
          kind: 'kernel' as const,
          name: 'Op',
          attrs: {},
          device: values[0].device,
          inputs,
          outputs,
          hasEffects: false,
        };
      });
      const plan = reuseBuffers({ inputs: [values[0]], nodes, outputs: [] }, (_, i) => sketches[i].workspace);
      nodes.forEach((node, at) => {
        const made = nodes.slice(0, at + 1).flatMap(({ outputs }) => outputs);
        const live = made.filter(
          (value) => node.outputs.includes(value) || nodes.slice(at).some(({ inputs }) => inputs.includes(value)),
        );
        const ranges = [
          [plan.workspaces[at], sketches[at].workspace],
          ...live.map(({ id, shape }) => [plan.offsets.get(id)!, 4 * shape[0]]),
        ]
          .filter(([, size]) => size > 0)
          .sort(([a], [b]) => a - b);
        expect(ranges.filter(([start, size], i) => start + size > (ranges[i + 1]?.[0] ?? plan.bytes))).toEqual([]);
      });
    });
    fc.assert(property, { seed: 1, numRuns: 100 });
  });
});

describe('printing', () => {
  async function sample() {
    const ctx = await open({ blas: false });
    const [weight, captured] = [ctx.variable(integers(ctx, [2, 3])), ctx.tensor([1, 2, 3], { device: 'CPU:1' })];
    const f = ctx.fn((x: Tensor) => {
      const hidden = ops.mul(ops.matMul(ops.reshape(x, [2, 2]), weight, { transposeA: true }), 0.1);
      return ops.sum(ops.add(hidden.to('CPU:1'), captured), [0]);
    });
    return f.graph(integers(ctx, [4]));
  }

  test('text shows values, attributes, placements and stretches', async () => {
    expect(String(await sample())).toMatchInlineSnapshot(`
      "fn(%0: float32[4] on CPU:0) {
        variable %1: resource[2,3] on CPU:0
        constant %7: float32[3] on CPU:1
        %2: float32[2,3] = ReadVariableOp(%1) on CPU:0
        compiled for CPU:0 {
          %5: float32[2,3] = MatMul+Mul(%0 as [2,2], %2, 0.1) {transpose_a: true}
        }
        %6: float32[2,3] = Copy(%5) on CPU:1
        compiled for CPU:1 {
          %9: float32[3] = AddV2+Sum(%6, %7)
        }
        return %9
      }"
    `);
  });

  test('DOT has a cluster per device and an edge per operand', async () => {
    expect((await sample()).toDot()).toMatchInlineSnapshot(`
      "digraph fn {
        subgraph cluster_0 {
          label="CPU:0";
          in0 [label="input 0", shape=ellipse];
          c1 [label="variable", shape=note];
          n0 [label="ReadVariableOp", shape=box];
          n1 [label="MatMul+Mul {transpose_a: true}", shape=box];
        }
        subgraph cluster_1 {
          label="CPU:1";
          c7 [label="constant", shape=note];
          n2 [label="Copy", shape=box];
          n3 [label="AddV2+Sum", shape=box];
        }
        c1 -> n0 [label="resource[2,3]"];
        in0 -> n1 [label="float32[2,2]"];
        n0 -> n1 [label="float32[2,3]"];
        n1 -> n2 [label="float32[2,3]"];
        n2 -> n3 [label="float32[2,3]"];
        c7 -> n3 [label="float32[3]"];
        out0 [label="output 0"];
        n3 -> out0 [label="float32[3]"];
      }
      "
    `);
  });

  test("a program's own text stays text", async () => {
    const ctx = await open();
    const text = 'a"]; b -> c [label="\\\n\r}<i>\\N\u001b[31m';
    const note = defineOp({
      name: 'Note',
      inputs: [{ name: 'x', type: 'string' }],
      attrs: { text: attr.string('') },
      infer: () => [],
      reference: () => [],
    });
    await ctx.use(definePlugin({ name: 'note', apiVersion: API_VERSION, setup: (host) => host.registerOp(note) }));
    const graphWith = (text: string) => ctx.fn(() => ctx.execute('Note', [text], { text })).graph();
    const [plain, odd] = [graphWith('plain'), graphWith(text)];
    const withoutStrings = (dot: string) => dot.replace(/"(?:[^"\\]|\\.)*"/g, '""');
    expect(withoutStrings(odd.toDot())).toBe(withoutStrings(plain.toDot()));
    expect(odd.toDot()).toContain('b -> c');
    expect(String(odd).split('\n')).toHaveLength(String(plain).split('\n').length);
    for (const control of ['\r', '\u001b']) expect(String(odd) + odd.toDot()).not.toContain(control);
  });

  test('long lists of axes stay on one line', async () => {
    const ctx = await open();
    const graph = ctx
      .fn((x: Tensor) => ops.transpose(x, [7, 6, 5, 4, 3, 2, 1, 0]))
      .graph(integers(ctx, Array(8).fill(2)));
    expect(String(graph)).toContain('Transpose(%0, [7, 6, 5, 4, 3, 2, 1, 0])');
  });
});
