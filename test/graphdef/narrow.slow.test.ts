// Graphs in float16, bfloat16 and int8 go to TensorFlow and come from it.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { decodeData, type Context, type HostTensor, type Tensor, type ValueType } from 'tensoryard';
import * as ops from 'tensoryard/ops';
import { loadNpy, saveNpy } from 'tensoryard/plugins/checkpoint';
import { exportGraph, loadGraph } from 'tensoryard/plugins/graphdef';
import { expect, test } from 'vitest';
import { open } from '../support/core.js';
import { mismatchIn, NARROW, samplesIn, tensorOf } from '../support/narrow.js';
import { CLI, node as runNode, outputOf, project, ROOT, run } from '../support/processes.js';
import { HAS_TENSORFLOW, PYTHON } from '../support/tensorflow.js';
import { hostTensor } from './graphs.js';

type Results = Record<string, { dtype: ValueType; shape: number[]; values: string[] }>;

/** One graph with the first sample of every op. Its inputs in `dtype` are fed, so that nothing is folded away. */
async function everyOp(ctx: Context, dtype: ValueType) {
  // Where cannot be traced, and TensorFlow has the other two for no integer.
  const leftOut = dtype === 'int8' ? ['Where', 'Reciprocal', 'RealDiv'] : ['Where'];
  const calls = samplesIn(dtype).filter(
    ({ record }, i, all) => !leftOut.includes(record.name) && record !== all[i - 1]?.record,
  );
  const fed = calls.flatMap(({ inputs }) => inputs.filter((x) => x.dtype === dtype && x.shape.length > 0));
  const f = (...args: Tensor[]): Record<string, Tensor> => ({
    // Sums of these stall in 16 bits, and the weights are a constant.
    long: ops.sum(ops.mul(ops.tile(ops.reshape(ops.onesLike(args[0]), [-1]), [3000]), ctx.tensor([3], { dtype }))),
    ...Object.fromEntries(
      calls.flatMap(({ record: { name }, inputs, attrs }) =>
        ctx
          .execute(
            name,
            inputs.map((x) => args[fed.indexOf(x)] ?? tensorOf(ctx, x)),
            attrs,
          )
          // TensorFlow's reserve spaces are its own affair.
          .slice(0, name === 'FusedBatchNormV3' ? 3 : undefined)
          .map((y, i) => [`out/${name}/${i}`, y]),
      ),
    ),
  });
  const inputs = Object.fromEntries(fed.map((x, i) => [`in${i}`, x]));
  const args = fed.map((x) => tensorOf(ctx, x));
  return { bytes: await exportGraph(ctx, f, { inputs }), inputs, args, outputs: f(...args) };
}

async function faultsOf(ours: Record<string, Tensor>, theirs: Results): Promise<string[]> {
  expect(Object.keys(ours).sort()).toEqual(Object.keys(theirs).sort());
  const faults: string[] = [];
  for (const [name, { dtype, shape, values }] of Object.entries(theirs)) {
    const got = await hostTensor(ours[name]);
    const data = values.map((text) => (dtype === 'int64' ? BigInt(Number(text)) : Number(text))) as never;
    const fault = mismatchIn(got, { dtype, shape, data });
    if (fault) faults.push(`${name} in ${dtype}: ${fault}`);
  }
  return faults;
}

test.runIf(HAS_TENSORFLOW)('every op gives the same values in TensorFlow, and its graphs give its values', async () => {
  const ctx = await open();
  const folder = project();
  const graphs = [];
  for (const dtype of NARROW) graphs.push(await everyOp(ctx, dtype));
  const plain = ({ dtype, shape, data }: HostTensor) => {
    const values = Array.from(decodeData(dtype, data) as Float32Array, (x) => (Number.isFinite(x) ? x : `${x}`));
    return { dtype, shape, values };
  };
  const jobs = graphs.map(({ bytes, inputs, outputs }, i) => {
    writeFileSync(join(folder, `${i}.pb`), bytes);
    const feeds = Object.fromEntries(Object.entries(inputs).map(([name, x]) => [name, plain(x)]));
    return { file: `${i}.pb`, feeds, fetches: Object.keys(outputs) };
  });
  writeFileSync(join(folder, 'jobs.json'), JSON.stringify(jobs));
  const script = join(ROOT, 'test/graphdef/narrow.py');
  const { ours, theirs } = JSON.parse(await outputOf(run(folder, PYTHON!, '-B', script, 'jobs.json')));

  const runs = async (bytes: Uint8Array, feeds: object, wanted: Results, compile: boolean) => {
    const names = Object.keys(wanted);
    const results = (await loadGraph(ctx, bytes, { compile })).run({ ...feeds }, names);
    return faultsOf(Object.fromEntries(names.map((name, i) => [name, results[i]])), wanted);
  };
  for (const [i, { bytes, args, outputs }] of graphs.entries()) {
    expect.soft(await faultsOf(outputs, ours[i])).toEqual([]);
    expect.soft(await runs(bytes, Object.fromEntries(args.map((x, k) => [`in${k}`, x])), ours[i], false)).toEqual([]);
  }
  const x = [
    [1, -2, 3],
    [4, 0, -6],
  ];
  const feeds = Object.fromEntries(NARROW.map((dtype) => [`x_${dtype}`, x]));
  for (const compile of [true, false])
    expect(await runs(readFileSync(join(folder, 'theirs.pb')), feeds, theirs, compile)).toEqual([]);
});

test('tensoryard run converts its inputs to a narrow dtype, and prints and writes results in it', async () => {
  const ctx = await open();
  const folder = project();
  const inputs = { x: { dtype: 'bfloat16', shape: [2] }, n: { dtype: 'int8', shape: [1] } } as const;
  writeFileSync(join(folder, 'g.pb'), await exportGraph(ctx, (x, n) => ({ y: ops.neg(x), m: ops.neg(n) }), { inputs }));
  await saveNpy(ctx, join(folder, 'x.npy'), ctx.tensor([0.1, 3], { dtype: 'float64' }));
  await saveNpy(ctx, join(folder, 'n.npy'), ctx.tensor([5n]));
  await saveNpy(ctx, join(folder, 'large.npy'), ctx.tensor([128n]));
  const command = (...flags: string[]) =>
    runNode(folder, CLI, 'run', 'g.pb', '--input', 'x=x.npy', '--input', ...flags);
  expect(await outputOf(command('n=n.npy'))).toMatch(/bfloat16\[2\] +-0.1000977 -3\n.*int8\[1\] +-5$/m);
  await outputOf(command('n=n.npy', '--out', 'out'));
  const y = await loadNpy(ctx, join(folder, 'out/y.npy'), { keepDtypes: true });
  expect([y.dtype, await y.array()]).toEqual(['bfloat16', [-0.10009765625, -3]]);
  expect((await command('n=large.npy')).stderr).toMatch(/large.npy does not convert to int8/);
});
