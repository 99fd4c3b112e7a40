// Exported models, as onnxruntime-node itself runs them.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import ort from 'onnxruntime-node';
import { cond, defineOp, definePlugin, expr, grad, STANDARD_OPS, whileLoop } from 'tensoryard';
import type { Context, OpRecord, Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { exportOnnx, loadOnnx, saveOnnx } from 'tensoryard/plugins/onnx';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow, open } from '../support/core.js';
import { project } from '../support/processes.js';
import { expectClose, wavy } from './runtime-support.js';

type Fn = (...inputs: Tensor[]) => Tensor | Tensor[];
const VECTOR = { dtype: 'float32', shape: [3] } as const;

async function runInEngine(bytes: Uint8Array, feeds: Record<string, Tensor>): Promise<Record<string, ort.Tensor>> {
  const session = await ort.InferenceSession.create(bytes, { intraOpNumThreads: 1, logSeverityLevel: 4 });
  const tensors = Object.entries(feeds).map(([name, x]) => [
    name,
    new ort.Tensor(x.dtype as 'float32', x.dataSync() as Float32Array, x.shape),
  ]);
  return session.run(Object.fromEntries(tensors), { logSeverityLevel: 4 }).finally(() => session.release());
}

/** Exports `f` once, and compares the model with it on each list of arguments, in the engine and imported again. */
async function expectExports(ctx: Context, f: Fn, calls: Tensor[][], label?: string): Promise<void> {
  const named = (args: Tensor[]) => Object.fromEntries(args.map((x, i) => [`x${i}`, x]));
  const bytes = await exportOnnx(ctx, f, { inputs: named(calls[0]) });
  using model = await loadOnnx(ctx, bytes, { compile: false });
  for (const args of calls) {
    const imported = model.run(named(args));
    const results = await runInEngine(bytes, named(args));
    [f(...args)].flat().forEach((expected, i) => {
      const name = i === 0 ? 'output' : `output_${i}`;
      const { type, dims, data } = results[name];
      expect([type, dims], label).toEqual([expected.dtype, expected.shape]);
      expectClose(data, expected, label);
      expectClose(imported[name].dataSync(), expected, label);
    });
  }
}

test('every op is written, whole or in pieces', async () => {
  const ctx = await open();
  // The other random ops are built on StatelessRandomUniform's long decomposition.
  const tried = STANDARD_OPS.filter(
    ({ name }) => !/^(Assert|NoOp|Categorical|Dropout|StatelessRandom(?!Uniform$).*)$/.test(name),
  );
  for (const { name, attrs, inputs, samples } of tried) {
    const allowed = Object.values(attrs).find(({ kind }) => kind === 'type')?.allowed ?? ['bool'];
    const sample = samples!(allowed.includes('float32') ? 'float32' : allowed[0])[0];
    const all = sample.inputs.map(({ dtype, shape, data }) => ctx.tensor(data, { dtype: dtype as 'float32', shape }));
    const isHost = (i: number): boolean => (name === 'ConcatV2' ? i === all.length - 1 : inputs[i]?.host === true);
    const fed = all.filter((_, i) => !isHost(i));
    const f: Fn = (...args) =>
      ctx.execute(
        name,
        all.map((x) => args[fed.indexOf(x)] ?? x),
        sample.attrs,
      );
    await expectExports(ctx, f, [fed], name);
  }
});

test('variables and captured tensors are frozen, and inputs and outputs have their names', async () => {
  const ctx = await open();
  const bytes = await (async () => {
    using weights = ctx.variable([1, 2, 3], { device: 'CPU:1' });
    using bias = ctx.tensor([10, 20, 30]);
    const f = (x: Tensor) => {
      const y = ops.add(ops.mul(x, weights), bias);
      return { Mul_1: y, again: y, same: x, 'the bias': bias };
    };
    return await exportOnnx(ctx, f, { inputs: { constant_0: VECTOR, unused: VECTOR } });
  })();
  await expectNoLeaks(ctx);
  const x = ctx.tensor([1, 1, 2]);
  const results = await runInEngine(bytes, { constant_0: x, unused: x });
  expect(Object.fromEntries(Object.entries(results).map(([name, { data }]) => [name, [...data]]))).toEqual({
    Mul_1: [11, 22, 36],
    again: [11, 22, 36],
    same: [1, 1, 2],
    'the bias': [10, 20, 30],
  });
});

test('branches, their gradients and loops are decided when the model runs', async () => {
  const ctx = await open();
  const [weights, calls] = [
    ctx.variable([1, 2, 3]),
    [
      [1, 2, -1],
      [-1, -2, 1],
      [90, 0, 0],
    ].map((x) => [ctx.tensor(x)]),
  ];
  // Selu is written in pieces.
  for (const activation of [ops.tanh, ops.selu]) {
    const branch = (x: Tensor) =>
      cond(
        ops.greater(ops.sum(x), 0),
        () => activation(ops.mul(x, weights)),
        () => ops.exp(ops.sin(x)),
      );
    const loop = (x: Tensor) =>
      whileLoop(
        ([total]) => ops.less(ops.sum(total), 20),
        ([total, count]) => [ops.add(total, ops.add(ops.abs(branch(x)), [1, 1, 1])), ops.add(count, 1)],
        [x, ctx.tensor(0, { dtype: 'int32' })],
      );
    for (const f of [branch, (at: Tensor) => grad((x: Tensor) => ops.sum(branch(x)))(at), loop])
      await expectExports(ctx, f, calls);
  }
});

test('empty tensors, narrow weights and ops on a wrapper are written', async () => {
  const ctx = await open();
  const [none, x] = [ops.zeros(ctx, [2, 0]), wavy(ctx, [2, 3])];
  await expectExports(ctx, (a, b) => [ops.concat([a, b], 1), ops.max(a, 1), ops.neg(a)], [[none, x]]);
  for (const dtype of ['float16', 'bfloat16', 'int8'] as const) {
    const weights = ops.cast(ops.mul(x, 9), dtype);
    await expectExports(ctx, (a) => ops.cast(ops.mul(ops.cast(a, dtype), weights), 'float32'), [[ops.mul(x, 5)]]);
  }
  const logged = await ctx.register(loggingDevice({ sink: () => undefined }));
  await expectExports(ctx, (a) => ctx.device(logged, () => ops.sum(ops.selu(ops.reshape(a, [3, 2])), 1)), [[x]]);
});

test('an index out of range fails the model, though ONNX would count it from the end', async () => {
  const ctx = await open();
  const i = ctx.tensor([-1], { dtype: 'int32' });
  const bytes = await exportOnnx(ctx, (at) => ops.gather([1, 2, 3], at), { inputs: { i } });
  await expect(runInEngine(bytes, { i })).rejects.toThrow('an index is not in [0, 3)');
  using model = await loadOnnx(ctx, bytes);
  expectThrow(() => model.run({ i }).output.dataSync(), 'INVALID_ARGUMENT');
});

test("a plugin's op is written from its scalar or its decomposition, and else refused with the others", async () => {
  const unary = (name: string, members: Partial<OpRecord>) =>
    defineOp({
      name,
      inputs: [{ name: 'x', type: 'float32' }],
      attrs: {},
      infer: ({ inputs }) => inputs,
      reference: ({ inputs }) => [(inputs[0].data as Float32Array).map((x) => 2 * x)],
      ...members,
    });
  const records = [
    unary('Gelu', { scalar: ([x]) => expr.add(x, x) }),
    unary('Twice', { decompose: ({ inputs: [x] }) => [ops.add(x, x)] }),
    unary('Opaque', {}),
  ];
  const plugin = definePlugin({
    name: 'own',
    apiVersion: 1,
    setup: (host) => records.forEach((each) => host.registerOp(each)),
  });
  const ctx = await open({ plugins: [plugin] });
  const run = (op: string, x: Tensor) => ctx.execute(op, [x])[0];
  const refused = (x: Tensor) => [run('Opaque', x), ops.erf(ops.cast(x, 'float64')), ops.prod(ops.cast(x, 'int32'))];
  await expectReject(
    exportOnnx(ctx, refused, { inputs: { x: VECTOR } }),
    'UNIMPLEMENTED',
    'Opaque on float32, Erf on float64, Prod on int32',
  );
  await expectNoLeaks(ctx);
  await expectExports(ctx, (x) => [run('Gelu', x), run('Twice', x), ops.gelu(x)], [[wavy(ctx, [3])]]);
});

test('what a model cannot hold, and bad arguments, are refused', async () => {
  const ctx = await open();
  const [total, inputs] = [ctx.variable([0, 0, 0]), { x: VECTOR }];
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const counting = (x: Tensor) => (total.assignAdd(x), x);
  const cases: [Fn, object, string, string][] = [
    [counting, inputs, 'UNIMPLEMENTED', 'changes a variable'],
    [
      (x) =>
        cond(
          ops.less(ops.sum(x), 0),
          () => counting(x),
          () => x,
        ),
      inputs,
      'UNIMPLEMENTED',
      'changes a variable',
    ],
    [(x) => (ctx.execute('Assert', [ops.less(ops.sum(x), 0), x]), x), inputs, 'UNIMPLEMENTED', 'Assert'],
    [(x) => group.pack([x, x]), inputs, 'UNIMPLEMENTED', 'tensors with parts'],
    [() => ctx.tensor('text'), inputs, 'UNIMPLEMENTED', 'string'],
    [() => [], inputs, 'INVALID_ARGUMENT', 'Return a tensor'],
    [(x) => x, { output: VECTOR }, 'INVALID_ARGUMENT', 'names both'],
    [(x) => x, { 1: VECTOR }, 'INVALID_ARGUMENT', 'cannot name'],
    [(x) => x, { x: 3 }, 'INVALID_ARGUMENT', 'inputs'],
  ];
  for (const [f, given, code, fragment] of cases)
    await expectReject(exportOnnx(ctx, f, { inputs: given as never }), code as never, 'exportOnnx', fragment);
  expect(await total.read().array()).toEqual([0, 0, 0]);
});

test('saveOnnx writes the same bytes', async () => {
  const [ctx, path, options] = [await open(), join(project(), 'model.onnx'), { inputs: { x: VECTOR } }];
  await saveOnnx(ctx, path, ops.relu, options);
  expect(readFileSync(path).equals(await exportOnnx(ctx, ops.relu, options))).toBe(true);
});
