import { inspect } from 'node:util';
import {
  adam,
  adamW,
  attr,
  clipByGlobalNorm,
  createContext,
  defineDevice,
  defineOp,
  definePlugin,
  grad,
  runReference,
  sgd,
  whileLoop,
} from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { formatEvent, loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice } from 'tensoryard/devices/mesh';
import * as T from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { fakeDevice, record } from 'tensoryard/testing';
import 'tensoryard/testing/vitest';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';
import { expectClose, openMesh } from './support.js';

let ctx, mesh;
beforeEach(async () => ({ ctx, mesh } = await openMesh({ data: 2, model: 2 })));
afterEach(() => ctx.close());

const normal = (shape, seed = 1) => T.randomNormal(ctx, shape, { seed });
const on = (layout, shape, seed = 1) => mesh.distribute(normal(shape, seed), layout);
const SILENT = { kinds: [] };

test('a tensor is whole, and its layout is a picture', async () => {
  const x = mesh.distribute(
    [
      [1, 2, 3],
      [4, 5, 6],
      [7, 8, 9],
    ],
    ['data', 'model'],
  );
  expect(x.shape).toEqual([3, 3]);
  expect(await x.to('CPU:3').array()).toEqual([
    [1, 2, 3],
    [4, 5, 6],
    [7, 8, 9],
  ]);
  expect(inspect(x)).toMatch(/on MESH:0 as \[data,model\]\n\[\[1, 2, 3\]/);
  expect(mesh.layoutOf(x)).toEqual({ axes: ['data', 'model'], partial: [] });
  expect(String(mesh.layoutOf(x)).split('\n').slice(1, 4)).toEqual([
    '+------------+------------+',
    '| [0:2, 0:2] | [0:2, 2:3] |',
    '| CPU:0      | CPU:1      |',
  ]);
  expect(mesh.distribute(x, [['model', 'data']])).toHaveLayout([['model', 'data']]);
  expect(x).not.toHaveLayout(['data']);
});

test('ops move nothing that need not move', () => {
  const [x, w, image] = [
    on(['data'], [6, 4]),
    ctx.variable(on([null, 'model'], [4, 6])),
    on(['data', null, null, 'model'], [3, 5, 5, 4]),
  ];
  const heads = on(['data', 'model'], [3, 4, 5, 2]);
  const labels = mesh.distribute(Int32Array.of(0, 1, 2, 3, 0, 1), ['data']);
  const cases = [
    [() => T.matMul(x, w), ['data', 'model']],
    [() => T.reshape(T.matMul(x, w), [2, 3, 2, 3]), ['data', null, 'model']],
    [() => T.transpose(T.matMul(x, w)), ['model', 'data']],
    [() => T.slice(T.add(x, normal([6, 4])), [1, 0], [4, 2]), ['data']],
    [() => T.stridedSlice(x, [1, 3], [5, -5], [1, -1]), ['data']],
    [() => T.slice(x, [0, 0], [0, 4]), []],
    [() => T.concat([on(['data', 'model'], [3, 4, 0, 2]), heads], 2), ['data', 'model']],
    [() => T.layerNorm(x, normal([4]), normal([4])), ['data']],
    [() => T.attention(heads, heads, heads, { causal: true }), ['data', 'model']],
    [() => T.gather(w, labels), ['data', 'model']],
    [() => T.sparseSoftmaxCrossEntropy(x, labels), ['data']],
    [() => T.dropout(x, 0.5, 1), ['data']],
    [() => T.conv2d(image, normal([3, 3, 4, 2]), { padding: 'SAME' }), { axes: ['data'], partial: ['model'] }],
    [() => T.mul(T.add(T.sum(x), T.mean(x)), 2), { axes: [], partial: ['data'] }],
  ] as const;
  for (const [run, layout] of cases) {
    const recording = record(ctx, run);
    expect(recording, String(run)).toCommunicate(SILENT);
    expect(recording.value, String(run)).toHaveLayout(layout as any);
  }
  expect(ctx.explain('MatMul', [x, w]).collectives).toEqual([]);
});

test('a slice may go backwards along one axis while another is split', () => {
  const x = normal([5, 4]);
  for (const [begin, end, stride] of [
    [3, -5, -1],
    [3, -5, -2],
    [2, 0, -1],
    [-9, -9, -1],
  ]) {
    const take = (x) => T.stridedSlice(x, [1, begin], [5, end], [1, stride]);
    for (const f of [take, grad((x: any) => T.sum(T.sin(take(x))))])
      expectClose(f(mesh.distribute(x, ['data', 'model'])).dataSync(), f(x).dataSync() as any);
  }
});

test('explain tells the cost without paying it, and a sum is reduced once', () => {
  const partial = T.matMul(on([null, 'model'], [3, 4]), on(['model'], [4, 5]));
  const before = ctx.memory();
  expect(ctx.explain('Relu', [partial]).collectives).toMatchObject([
    { kind: 'allReduce', axis: 'model', bytes: 60, cause: expect.stringMatching(/^Relu/) },
  ]);
  expect(ctx.memory()).toEqual(before);
  expect(record(ctx, () => T.add(T.relu(partial), T.exp(partial)))).toCommunicate({
    kinds: ['allReduce'],
    axes: ['model'],
    maxCount: 1,
  });
  expect(Object.values(mesh.traffic())).toEqual([60, 60, 60, 60]);
  expect(ctx.explain('Softmax', [on([null, 'model'], [3, 1000])])).toCommunicate({
    kinds: ['allReduce'],
    maxBytes: 24,
  });
});

test('in a conflict the smaller input moves, unless the mesh is strict', async () => {
  const [x, w] = [on(['data'], [64, 4]), on(['data'], [4, 4])];
  expect(ctx.explain('MatMul', [x, w]).collectives).toMatchObject([{ kind: 'allGather', axis: 'data', bytes: 64 }]);
  const strict = await ctx.register(
    meshDevice({ name: 'MESH:1', axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'], strict: true }),
  );
  expect(() => T.add(strict.distribute(w, ['data']), strict.distribute(w, [null, 'data']))).toThrow(
    /\[data,_\] and float32\[4,4\] as \[_,data\]/,
  );
  await ctx.unregister(strict);
  expect(ctx.listDevices().filter(({ name }) => /MESH.*:1$/.test(name))).toEqual([]);
});

test("a plugin's op gathers its inputs, unless it states a rule", async () => {
  const op = (name, sharding?) =>
    defineOp({
      name,
      sharding,
      inputs: [{ name: 'x', type: 'T' }],
      attrs: { T: attr.type() },
      infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape: [shape[0]] }],
      reference: ({ inputs: [{ data, shape }] }) => [
        Float32Array.from({ length: shape[0] }, (_, i) =>
          (data as any).subarray(i * shape[1], (i + 1) * shape[1]).reduce((a, b) => a + b),
        ),
      ],
    });
  const ops = [op('Plain'), op('Ruled', 'rc->r'), op('Wrong', 'r->r')];
  await ctx.use(
    definePlugin({ name: 'rows', apiVersion: 1, setup: (host) => ops.forEach((each) => host.registerOp(each)) }),
  );
  const x = mesh.distribute(
    [
      [1, 2],
      [3, 4],
    ],
    ['data', 'model'],
  );
  expect(ctx.explain('Plain', [x]).collectives[0].cause).toMatch(/Plain, which has no sharding rule/);
  expect(ctx.explain('Ruled', [x])).toCommunicate(SILENT);
  for (const name of ['Plain', 'Ruled']) expect(await ctx.execute(name, [x])[0].array()).toEqual([3, 7]);
  expect(() => ctx.execute('Wrong', [x])).toThrow(/sharding rule 'r->r' does not fit input 0/);
});

test('the logging device, a printed graph and the profiler show layouts and collectives', async () => {
  const lines: string[] = [];
  const profile = profiler();
  await ctx.use(profile);
  const logger = await ctx.register(loggingDevice({ over: mesh, sink: (event) => lines.push(formatEvent(event)) }));
  const x = on(['data'], [4, 2]);
  const f = (x) => T.exp(T.sum(x, 0));
  await ctx.device(logger, () => f(x)).data();
  expect(lines.join('\n')).toMatch(
    /Exp\(float32\[2\] as \[_\] partial\(data\)\) -> float32\[2\] as \[_\].*allReduce over data, 8 bytes, for Exp/,
  );
  expect(String(ctx.fn(f).graph(x))).toMatch(/layout: '\[data,_\]'[^]*does: allReduce over data, 8 bytes, cause: Exp/);
  await ctx.sync();
  expect(JSON.stringify(profile.trace())).toMatch(/allReduce over data, 8 bytes, for Exp/);
});

describe.each(['eager', 'traced', 'donating'])('%s training', (mode) => {
  test('follows one device, with state in the layout of its variable', async () => {
    const train = (lay) => {
      const weights = {
        gain: lay(normal([6], 2), []),
        up: lay(normal([6, 5], 3), ['data', 'model']),
        down: lay(normal([5, 3], 4), ['model']),
      };
      const variables = Object.fromEntries(Object.entries(weights).map(([name, value]) => [name, ctx.variable(value)]));
      const optimizer = adamW(variables, { learningRate: 0.05 });
      const loss = ({ gain, up, down }: any, x) =>
        T.mean(T.square(T.matMul(T.dropout(T.relu(T.matMul(T.mul(x, gain), up)), 0.2, 5), down)));
      const step = (x) => optimizer.apply(clipByGlobalNorm(grad(loss)(variables, x), 1));
      const run = mode === 'eager' ? step : ctx.fn(step, { donate: mode === 'donating' });
      for (let i = 0; i < 4; i++) ctx.tidy(() => run(lay(normal([7, 6], i), ['data'])));
      return { variables, optimizer };
    };
    const [one, many] = [train((x) => x), train(mesh.distribute)];
    for (const name of ['gain', 'up', 'down'])
      expectClose(many.variables[name].read().dataSync(), one.variables[name].read().dataSync());
    expect(many.optimizer.state['up/m']).toHaveLayout(['data', 'model']);
  });
});

test('data-parallel gradients are reduced in one bucket', () => {
  const variables = [1, 2, 3].map((seed) => ctx.variable(on([], [4, 4], seed)));
  const [x, optimizer] = [on(['data'], [8, 4]), sgd(variables)];
  const step = () => optimizer.minimize(() => T.mean(variables.reduce((h, w) => T.tanh(T.matMul(h, w)), x)));
  for (const run of [step, ctx.fn(step)])
    expect(record(ctx, run).collectives).toMatchObject([{ kind: 'allReduce', axis: 'data', bytes: 3 * 64 }]);
});

test('recover undoes a failed step on every device', async () => {
  const table = ctx.variable(on(['model'], [5, 2]));
  const optimizer = adam(table);
  const step = ctx.fn((ids) => optimizer.minimize(() => T.sum(T.gather(table, ids))));
  step(mesh.distribute(Int32Array.of(0, 4), ['data']));
  const good = await table.read().data();
  step(mesh.distribute(Int32Array.of(0, 5), ['data']));
  expect((await optimizer.recover()).message).toMatch(/= 5 is not in \[0, 5\)/);
  expect(await table.read().data()).toEqual(good);
});

test('autocast and loops work over a mesh', async () => {
  const amp = await ctx.register(autocastDevice({ over: mesh }));
  const [x, w] = [normal([5, 6]), normal([6, 3], 2)];
  const f = (x, w) => grad((w) => T.sum(T.tanh(T.matMul(x, w))))(w);
  const single = await ctx.register(autocastDevice({ name: 'AUTOCAST:1' }));
  const want = ctx.device(single, () => f(x, w)).dataSync();
  const spread = [mesh.distribute(x, ['data']), mesh.distribute(w, ['model'])];
  for (const run of [f, ctx.fn(f)]) expectClose(ctx.device(amp, () => run(...spread)).dataSync(), want, 2 ** -7);
  const halve = (x) =>
    whileLoop(
      (y) => T.greater(T.sum(T.abs(y)), 1),
      (y) => T.mul(y, 0.5),
      x,
    );
  expectClose(ctx.fn(halve)(spread[0]).dataSync(), halve(x).dataSync());
});

test('a tensor larger than any device is created in parts, with the values that one device would draw', async () => {
  const devices = await Promise.all(
    [0, 1, 2, 3].map((k) => ctx.register(fakeDevice({ name: `SMALL:${k}`, properties: { memoryBytes: 3000 } }))),
  );
  const small = await ctx.register(meshDevice({ name: 'MESH:1', axes: { all: 4 }, devices }));
  const make = () => T.mul(normal([30, 40]), 0.02);
  expect(await small.distribute(make, [null, 'all']).data()).toEqual(await make().data());
  const gradientOf = (table) =>
    grad((table) => T.sum(T.square(T.gather(table, Int32Array.of(29, 3, 3)))))(table).dataSync();
  const roomy = await Promise.all(
    [4, 5, 6, 7, 8, 9].map((k) => ctx.register(fakeDevice({ name: `SMALL:${k}`, properties: { memoryBytes: 4700 } }))),
  );
  const rows = await ctx.register(meshDevice({ name: 'MESH:2', axes: { all: 6 }, devices: roomy }));
  const tall = () => T.mul(normal([480, 4]), 0.02);
  expect(gradientOf(rows.distribute(tall, ['all']))).toEqual(gradientOf(tall()));
  expect(() => ctx.device(small, make)).toThrow(expect.objectContaining({ code: 'RESOURCE_EXHAUSTED' }));
});

test.each(['eager', 'traced'])('local runs on parts, with collectives over an axis and gradients: %s', async (mode) => {
  const model = mesh.axis('model');
  const byHand = mesh.local((x, w) => T.tanh(model.allReduce(T.matMul(x, w))), {
    inputs: [['data', 'model'], ['model']],
    outputs: [['data']],
  });
  const inputs = [normal([5, 3]), normal([3, 4], 2)];
  const gradientOf = (f) => grad(([x, w]: any) => T.sum(T.square(f(x, w))));
  const want = gradientOf((x, w) => T.tanh(T.matMul(x, w)))(inputs);
  const run = mode === 'eager' ? gradientOf(byHand) : ctx.fn(gradientOf(byHand));
  run(inputs.map((x) => mesh.distribute(x))).forEach((got, i) => expectClose(got.dataSync(), want[i].dataSync()));
  expect(record(ctx, () => byHand(...inputs))).toCommunicate({ kinds: ['allReduce'], axes: ['model'] });
  const places = mesh.local(() => T.reshape(model.index(), [1]), { inputs: [], outputs: [['model']] });
  expect(await places().array()).toEqual([0, 1]);
  expect(() => mesh.local((x) => x, { inputs: [['data']], outputs: [[]] })(inputs[0])).toThrow(/do not make a whole/);
});

test('mistakes are INVALID_ARGUMENT, and leave nothing behind', () => {
  const x = normal([4, 4]);
  const mistakes = [
    [() => mesh.distribute(x, ['batch']), /no axis 'batch'. Its axes are data, model/],
    [() => mesh.distribute(x, ['data', 'data']), /uses mesh axis data twice/],
    [() => mesh.distribute(x, [null, null, 'data']), /more entries than shape/],
    [() => mesh.distribute(x, 'data'), /Give an array/],
    [() => meshDevice({ axes: { data: 2 }, devices: ['CPU:0'] }), /1 devices were given.*Give 2/],
    [() => mesh.local((x) => x, { inputs: [['data']], outputs: [{ axis: ['data'] }] }), /axis/],
    [() => mesh.local(T.isNaN, { inputs: [[]], outputs: [{ axes: [], partial: ['data'] }] })(x), /no sum/],
    [() => ctx.pack(mesh, [x, x, x, x]), /one whole value/],
  ] as const;
  for (const [run, message] of mistakes)
    expect(run).toThrow(expect.objectContaining({ code: 'INVALID_ARGUMENT', message: expect.stringMatching(message) }));
  expect(ctx.memory().tensors).toBe(1);
});

test('a lost device fails the call by name', async () => {
  await using own = await createContext();
  let host;
  const execute = (op) =>
    runReference(
      host.record(op.name),
      op,
      op.inputs.map(({ payload }) => payload),
    );
  await own.register(
    defineDevice({
      name: 'FRAIL:0',
      open: (given) => void (host = given),
      copyIn: ({ data }) => data,
      copyOut: (data) => data,
      execute,
    }),
  );
  const frail = await own.register(meshDevice({ axes: { data: 2 }, devices: ['CPU:0', 'FRAIL:0'] }));
  const x = frail.distribute([1, 2], ['data']);
  host.lost('unplugged');
  for (const f of [(x) => T.exp(T.sum(x)), own.fn((x) => T.exp(T.sum(x)))])
    await expect(async () => f(x).data()).rejects.toMatchObject({
      code: 'UNAVAILABLE',
      message: expect.stringMatching(/FRAIL:0 is lost/),
    });
});

test.each(['micro-batch by micro-batch', 'stage by stage'])(
  'the stages of a traced pipeline alternate, written %s',
  async (order) => {
    const [first, second] = ['CPU:0', 'CPU:1'].map((device) => {
      const w = ctx.variable(normal([4, 4]), { device });
      return (x) => ctx.device(device, () => T.relu(T.matMul(x, w)));
    });
    const pipeline = (xs) => (order === 'stage by stage' ? xs.map(first).map(second) : xs.map((x) => second(first(x))));
    const xs = [1, 2, 3].map((seed) => normal([2, 4], seed));
    const f = ctx.fn(pipeline);
    const stretches = f
      .graph(xs)
      .pieces.flatMap((piece) => piece.device?.at(-1) ?? [])
      .join('');
    expect(stretches).toMatch(/^0(01|10){2}1$/);
    f(xs).forEach((y, i) => expectClose(y.dataSync(), pipeline(xs)[i].dataSync()));
  },
);
