// Loops, lists and branches that TensorFlow froze give TensorFlow's answers, compiled or not, on every kind of device.
import { readFileSync } from 'node:fs';
import { gunzipSync } from 'node:zlib';
import { createContext, type Context, type HostTensor, type Tensor } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { square, sum } from 'tensoryard/ops';
import { loadGraph, type LoadedGraph } from 'tensoryard/plugins/graphdef';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { parseRecorded } from '../oracle/recorded.js';
import { expectNoLeaks, expectThrow } from '../support/core.js';
import { HAS_GPU } from '../support/gpu.js';
import { expectOutputs } from './graphs.js';

interface Recorded {
  name: string;
  graph: string;
  runs: { x: HostTensor<'float32'>; outputs: Record<string, HostTensor> }[];
}

const FILE = process.env.RECORDED_LOOPS ?? new URL('../oracle/loops.jsonl', import.meta.url);
const CASES: Recorded[] = readFileSync(FILE, 'utf8').trim().split('\n').map(parseRecorded);
const DATA_DEPENDENT = /^(decoder|detection)/;
/** The others run only on CPU devices, unless a recording is named. */
const EVERYWHERE = /^(dynamic_rnn v1|decoder frames|compaction while|cases while|detection v1)/;

let ctx: Context;
let distribute: (x: Tensor) => Tensor;

beforeAll(async () => {
  ctx = await createContext({ cpus: 2, threads: 1 });
  const mesh = await ctx.register(meshDevice({ name: 'MESH:0', axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'] }));
  distribute = (x) => mesh.distribute(x, ['data']);
  await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:1', sink: () => undefined }));
  if (HAS_GPU) await ctx.register(webgpuDevice());
});
afterEach(() => expectNoLeaks(ctx));
afterAll(() => ctx.close());

const load = ({ graph }: Recorded, compile = true): Promise<LoadedGraph> =>
  loadGraph(ctx, gunzipSync(Buffer.from(graph, 'base64')), { compile });

async function expectRuns({ runs }: Recorded, run: (x: Tensor) => Tensor[]): Promise<void> {
  for (const { x, outputs } of runs)
    await ctx.tidy(() => expectOutputs(run(ctx.tensor(x.data, { shape: x.shape })), outputs));
}

describe.each(CASES)('$name', (recorded) => {
  const fetches = Object.keys(recorded.runs[0].outputs);

  test('op by op', async () => {
    using graph = await load(recorded, false);
    expect(graph.inputs.map(({ name }) => name)).toEqual(['x:0']);
    expect(graph.outputs.toSorted()).toEqual(fetches.toSorted());
    await expectRuns(recorded, (x) => ctx.device('CPU:1', () => graph.run({ x }, fetches)));
  });

  test('is traced whole, unless a shape depends on data', async () => {
    using graph = await load(recorded);
    const run = (x: Tensor) => graph.run({ x }, fetches);
    using outer = ctx.fn(run);
    if (!DATA_DEPENDENT.test(recorded.name)) return await expectRuns(recorded, outer);
    await expectRuns(recorded, run);
    const { data, shape } = recorded.runs[0].x;
    using x = ctx.tensor(data, { shape });
    expectThrow(() => outer(x), 'FAILED_PRECONDITION');
  });

  if (process.env.RECORDED_LOOPS || EVERYWHERE.test(recorded.name))
    test.each(['CPU:0', 'LOG:0', 'MESH:0', ...(HAS_GPU ? ['GPU:0'] : [])])('on %s', async (device) => {
      using graph = await load(recorded);
      const place = (x: Tensor) => (device === 'MESH:0' ? distribute(x) : x.to(device));
      await expectRuns(recorded, (x) => graph.run({ x: place(x) }, fetches));
    });
});

const DIFFERENTIATED = /^(keras_stacked while|dynamic_rnn v1|loop_in_cond while)/;

test.each(CASES.filter(({ name }) => DIFFERENTIATED.test(name)))('a tape differentiates $name', async (recorded) => {
  for (const compile of [true, false]) {
    using graph = await load(recorded, compile);
    for (const { x, outputs } of recorded.runs.slice(0, compile ? 1 : 2)) {
      await ctx.tidy(async () => {
        const values = x.data as Float32Array;
        const loss = (input: Tensor) => sum(square(graph.run({ x: input }, Object.keys(outputs))[0]));
        const at = (shift: number) => ctx.tensor(values.with(1, values[1] + shift), { shape: x.shape });
        using tape = ctx.tape();
        const input = at(0);
        tape.watch(input);
        const [gradient] = tape.gradient([tape.record(() => loss(input))], [input]);
        const [above, below] = await Promise.all([0.004, -0.004].map((shift) => loss(at(shift)).array()));
        expect((await gradient!.data())[1]).toBeCloseTo(((above as number) - (below as number)) / 0.008, 1);
      });
    }
  }
});
