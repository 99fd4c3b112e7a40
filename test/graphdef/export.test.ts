// Exported graphs give the same values through `loadGraph`, and in TensorFlow.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  cond,
  createContext,
  defineDevice,
  grad,
  remat,
  STANDARD_OPS,
  whileLoop,
  type Context,
  type HostTensor,
  type Tensor,
  type ValueType,
} from 'tensoryard';
import { add, assert, greater, matMul, relu, reshape, sum } from 'tensoryard/ops';
import { exportGraph, loadGraph, saveGraph, wire } from 'tensoryard/plugins/graphdef';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { mismatch, parseRecorded } from '../oracle/recorded.js';
import { expectNoLeaks, expectReject, full, open } from '../support/core.js';
import { outputOf, project, ROOT, run } from '../support/processes.js';
import { PYTHON } from '../support/tensorflow.js';
import { expectOutputs, graphDef, hostTensor, recordedGraph } from './graphs.js';

const inputs = { x: { dtype: 'float32', shape: [1, 2] } } as const;

let shared: Context;
beforeAll(async () => void (shared = await createContext({ threads: 1 })));
afterAll(() => shared.close());

test('variables are frozen as they are at the call, and the results keep their names', async () => {
  const ctx = await open();
  const weights = ctx.variable([[1], [2]], { device: 'CPU:1' });
  const bias = ctx.tensor([10]);
  const f = ctx.fn((x: Tensor) => {
    const y = relu(add(matMul(x, weights), bias));
    return { y: reshape(y, []), 'out/echo': x, bias };
  });
  const saving = saveGraph(ctx, 'mem://f.pb', f, { inputs });
  weights.assign([[0], [0]]);
  await saving;
  const graph = await loadGraph(ctx, 'mem://f.pb');
  expect(graph.inputs).toEqual([{ name: 'x:0', ...inputs.x, optional: false }]);
  expect(graph.outputs).toEqual(['y:0', 'out/echo:0', 'bias:0']);
  const results = graph.run({ x: [[3, 4]] });
  expect(await Promise.all(results.map((result) => result.array()))).toEqual([21, [[3, 4]], [10]]);
  for (const each of [...results, graph, weights, bias, f]) each.dispose();
  await expectNoLeaks(ctx);
});

test('it writes a version, keeps assertions, and writes placements on request', async () => {
  const ctx = await open();
  const f = (x: Tensor) => {
    assert(greater(sum(x), 0), ['not positive']);
    return ctx.device('CPU:2', () => relu(x));
  };
  const [cleared, kept] = await Promise.all([
    exportGraph(ctx, f, { inputs }),
    exportGraph(ctx, f, { inputs, devices: 'keep' }),
  ]);
  expect(graphDef.decode(cleared).versions?.producer).toBe(2129);
  expect(graphDef.decode(cleared).node.filter(({ device }) => device)).toEqual([]);
  expect(graphDef.decode(kept).node.find(({ op }) => op === 'Relu')?.device).toBe(full('CPU:2'));
  (await loadGraph(ctx, cleared)).run({ x: [[1, -2]] });
  await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'not positive');
});

test('what cannot be exported is named, and leaks nothing', async () => {
  const ctx = await open();
  const counter = ctx.variable([[0, 0]]);
  const counting = (x: Tensor) => (counter.assignAdd(x), x);
  await expectReject(exportGraph(ctx, counting, { inputs }), 'UNIMPLEMENTED', 'changes a variable');
  await expectReject(
    exportGraph(ctx, (x) => ({ x }), { inputs }),
    'INVALID_ARGUMENT',
    "'x' names both",
  );
  await expectReject(
    exportGraph(ctx, (x) => ({ 'a b': x }), { inputs }),
    'INVALID_ARGUMENT',
    'cannot name a node',
  );
  await expectReject(
    exportGraph(ctx, () => 3 as never, { inputs }),
    'INVALID_ARGUMENT',
    'returned 3',
  );
  await expectReject(
    exportGraph(ctx, relu, { inputs: { x: { dtype: 'float32', shape: [-1] } } }),
    'INVALID_ARGUMENT',
    'shape of x',
  );
  await expectReject(exportGraph(ctx, relu, undefined as never), 'INVALID_ARGUMENT', 'inputs is missing');
  expect(await counter.read().array()).toEqual([[0, 0]]);
  counter.dispose();
  expect(ctx.memory().tensors).toBe(1);
});

test('a composite op that its device takes whole is written as its pieces', async () => {
  const ctx = await open();
  const copyIn = ({ data }: HostTensor) => data;
  const kernels = { Einsum: { run: () => expect.fail('an export runs nothing') } };
  await ctx.register(defineDevice({ name: 'WHOLE:0', copyIn, copyOut: (data) => data, kernels }));
  const weights = ctx.variable([[1, 2, 3]]);
  const f = (x: Tensor) =>
    ctx.device('WHOLE:0', () =>
      sum(ctx.execute('Einsum', [reshape(x, [2, 1]), weights], { equation: 'ij,jk->ki' })[0], 1),
    );
  using traced = ctx.fn(f);
  expect(traced.graph(ctx.tensor([[1, 2]])).nodes.map(({ name }) => name)).toContain('Einsum');
  const before = ctx.memory().tensors;
  const bytes = await exportGraph(ctx, f, { inputs });
  expect(ctx.memory().tensors).toBe(before);
  expect(graphDef.decode(bytes).node.map(({ op }) => op)).not.toContain('Einsum');
  expect(await (await loadGraph(ctx, bytes)).run({ x: [[1, 2]] })[0].array()).toEqual([3, 6, 9]);
});

test('traced control flow is refused by name, and remat is only its ops', async () => {
  const ctx = await open();
  const weights = ctx.variable([[1, 2]]);
  const branching = (x: Tensor) =>
    cond(
      greater(sum(x), 0),
      () => add(x, weights),
      () => relu(x),
    );
  const looping = (x: Tensor) =>
    whileLoop(
      (y) => greater(9, sum(y)),
      (y) => add(y, 1),
      x,
    );
  await expectReject(exportGraph(ctx, branching, { inputs }), 'UNIMPLEMENTED', 'Cond is a control node');
  await expectReject(exportGraph(ctx, looping, { inputs }), 'UNIMPLEMENTED', 'While is a control node');
  const gradient = (x: Tensor) => grad(remat((y: Tensor) => sum(relu(add(y, weights)))))(x);
  const graph = await loadGraph(ctx, await exportGraph(ctx, gradient, { inputs }));
  expect(await graph.run({ x: [[1, -3]] })[0].array()).toEqual([[1, 0]]);
});

interface Exported {
  bytes: Uint8Array;
  feeds: Record<string, HostTensor>;
  outputs: Record<string, HostTensor>;
}

const tensorOf = ({ dtype, shape, data }: HostTensor) => shared.tensor(data, { dtype: dtype as ValueType, shape });

/** One graph with the last sample of every op. Its placed inputs are fed, so that nothing is folded away. */
async function everyOp(): Promise<Exported> {
  const feeds: Record<string, HostTensor> = {};
  const calls = STANDARD_OPS.filter(({ name }) => name !== 'Where').map((record) => {
    const allowed = Object.values(record.attrs).find(({ kind }) => kind === 'type')?.allowed ?? ['bool'];
    const { inputs, attrs } = record.samples!(allowed.includes('float32') ? 'float32' : allowed[0])[0];
    const isHost = (i: number) =>
      record.inputs[0]?.count ? i === inputs.length - 1 && record.inputs[1]?.host : record.inputs[i]?.host;
    const operands = inputs.map((value, i) =>
      isHost(i) ? value : Object.keys(Object.assign(feeds, { [`in/${record.name}/${i}`]: value })).length - 1,
    );
    return { op: record.name, operands, attrs };
  });
  const f = (...args: Tensor[]) =>
    Object.fromEntries(
      calls.flatMap(({ op, operands, attrs }) =>
        shared
          .execute(
            op,
            operands.map((each) => (typeof each === 'number' ? args[each] : tensorOf(each))),
            attrs,
          )
          // TensorFlow's reserve spaces are its own affair.
          .slice(0, op === 'FusedBatchNormV3' ? 3 : undefined)
          .map((result, i) => [`out/${op}/${i}`, result]),
      ),
    );
  const results = Object.entries(f(...Object.values(feeds).map(tensorOf)));
  const outputs = Object.fromEntries(await Promise.all(results.map(async ([name, y]) => [name, await hostTensor(y)])));
  return { bytes: await exportGraph(shared, f, { inputs: feeds }), feeds, outputs };
}

async function again(name: string): Promise<Exported> {
  const { path, x, outputs } = recordedGraph(name);
  const graph = await loadGraph(shared, path);
  return { bytes: await exportGraph(shared, (x) => graph.run({ x }), { inputs: { x } }), feeds: { x }, outputs };
}

let exporting: Promise<Exported[]> | undefined;
const exported = () => (exporting ??= Promise.all([everyOp(), again('mobilenet'), again('keras_attention')]));

test('every op, and whole models, come back through loadGraph', async () => {
  for (const { bytes, feeds, outputs } of await exported()) {
    const graph = await loadGraph(shared, bytes, { compile: false });
    const tensors = Object.fromEntries(Object.entries(feeds).map(([name, value]) => [name, tensorOf(value)]));
    await expectOutputs(graph.run(tensors, Object.keys(outputs)), outputs);
  }
});

test("a function's body refers to outputs by TensorFlow's names", () => {
  const signatures = JSON.parse(readFileSync(join(ROOT, 'test/oracle/op-signatures.json'), 'utf8'));
  for (const { name } of STANDARD_OPS.filter(({ name }) => name in signatures)) {
    const wanted: string[] = signatures[name].outputs.map((output: { name: string }) => `${name}_0:${output.name}:0`);
    const outputs = wanted.map((_, id) => ({ id, dtype: 'float32' as const, shape: [], device: '' }));
    const node = { kind: 'kernel', name, attrs: {}, device: '', inputs: [], outputs, hasEffects: false } as const;
    expect(wire.encodeGraph({ inputs: [], nodes: [node], outputs }, { inputs: [], inFunction: true }).outputs).toEqual(
      wanted,
    );
  }
});

test('they give the same values in TensorFlow', async ({ skip }) => {
  skip(!PYTHON, 'TENSORYARD_TF_PYTHON names no Python with TensorFlow');
  const folder = project();
  const graphs = await exported();
  const plain = (_: string, value: unknown) =>
    ArrayBuffer.isView(value)
      ? Array.from(value as Int32Array, Number).map((x) => (Number.isFinite(x) ? x : `${x}`))
      : value;
  graphs.forEach(({ bytes }, i) => writeFileSync(join(folder, `${i}.pb`), bytes));
  const runs = graphs.map(({ feeds, outputs }, i) => ({ path: `${i}.pb`, feeds, fetches: Object.keys(outputs) }));
  writeFileSync(join(folder, 'runs.json'), JSON.stringify(runs, plain));
  const script = join(ROOT, 'test/oracle/record/run_graphs.py');
  const results: HostTensor[][] = parseRecorded(await outputOf(run(folder, PYTHON!, '-B', script, 'runs.json')));
  graphs.forEach(({ outputs }, i) => {
    const faults = Object.entries(outputs).map(([name, want], k) => [name, mismatch(results[i][k], want)]);
    expect(faults.filter(([, fault]) => fault)).toEqual([]);
  });
});
