import { adam, createContext, defineDevice, runReference, StatusError } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { abs, add, einsum, exp, matMul, mul, neg, square, sum, tanh, zeros } from 'tensoryard/ops';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';

let ctx;
beforeEach(async () => (ctx = await createContext()));
afterEach(() => ctx.close());

const STORAGE = { name: 'NPU:0', copyIn: ({ data }) => data, copyOut: (data) => data };
const reference = (op, host) =>
  runReference(
    host.record(op.name),
    op,
    op.inputs.map(({ payload }) => payload),
  );

function interpret(graph, host) {
  return {
    run({ inputs }) {
      const values = new Map<number, any>(graph.inputs.map(({ id }, i) => [id, inputs[i].payload]));
      for (const node of graph.nodes) {
        const results = runReference(
          host.record(node.name),
          node,
          node.inputs.map(({ id }) => values.get(id)),
        );
        node.outputs.forEach(({ id }, i) => values.set(id, results[i]));
      }
      return graph.outputs.map(({ id }) => values.get(id));
    },
  };
}

const TIMING = { 'at once': (compile) => compile, later: (compile) => async (graph, host) => compile(graph, host) };

describe.each(Object.keys(TIMING))('a compiler that answers %s', (timing) => {
  const register = (compile, rest = {}) =>
    ctx.register(defineDevice({ ...STORAGE, compile: TIMING[timing](compile), ...rest }));

  test('is a whole device, which compiles an eager op once for each signature', async () => {
    const seen: string[] = [];
    const device = await register(
      (graph, host) => (seen.push(graph.nodes.map(({ name }) => name).join()), interpret(graph, host)),
    );
    const x = ctx.tensor([[1, -2]], { device });
    for (let i = 0; i < 3; i++) expect(await sum(abs(x), 1).array()).toEqual([3]);
    expect(await sum(x, 0).array()).toEqual([1, -2]);
    expect(
      await ctx
        .fn((x) => neg(abs(x)))(x)
        .array(),
    ).toEqual([[-1, -2]]);
    expect(seen).toEqual(['Abs', 'Sum', 'Sum', 'Abs,Neg']);
  });

  test.each([
    ['undefined', () => undefined, /its compiler declined/],
    ['a reason', () => 'too big', /declined: too big/],
    [
      'UNIMPLEMENTED',
      () => {
        throw new StatusError('UNIMPLEMENTED', 'no SRAM');
      },
      /declined: no SRAM/,
    ],
  ])('declines by %s', async (_, compile, why) => {
    const device = await register(compile);
    const x = ctx.tensor([0, 1], { device });
    const f = ctx.fn((x) => mul(exp(x), x));
    for (const y of [f(x), f(x), mul(exp(x), x)]) {
      expect((await y.array())[1]).toBeCloseTo(Math.E);
      expect(y.device).toBe(device.name);
    }
    expect(ctx.explain('Exp', [x]).declined.why).toMatch(why);
    expect(String(f.graph(x))).toMatch(why);
  });

  test('leaves a fused stretch that it declines to its kernels', async () => {
    const ran: string[] = [];
    const device = await register(() => undefined, {
      fuses: true,
      execute: (op, host) => (ran.push(op.name), reference(op, host)),
    });
    expect(
      await ctx
        .fn((x) => sum(neg(abs(matMul(x, x)))))(ctx.tensor([[2]], { device }))
        .array(),
    ).toBe(-4);
    expect(ran).toEqual(['MatMul', 'Abs', 'Neg', 'Sum']);
  });

  test('poisons an eager op when it fails', async () => {
    const device = await register(() => {
      throw new Error('ICE');
    });
    await expect(neg(ctx.tensor(1, { device })).data()).rejects.toThrow(/compile failed on NPU:0: ICE/);
  });

  test('is asked again for a traced function after it has failed', async () => {
    let asked = 0;
    const device = await register((graph, host) => {
      if (asked++ === 0) throw new Error('the licence server is busy');
      return interpret(graph, host);
    });
    const w = ctx.tensor([2], { device });
    const f = ctx.fn((x) => neg(mul(x, w)));
    const call = async () => f(ctx.tensor([3], { device })).array();
    await expect(call()).rejects.toThrow(/licence server/);
    expect([await call(), await call(), asked]).toEqual([[-6], [-6], 2]);
  });

  test('sees constants, and a fingerprint without their values', async () => {
    const graphs: any[] = [];
    const device = await register((graph, host) => (graphs.push(graph), interpret(graph, host)), {
      copyOut: TIMING[timing]((data) => data),
    });
    for (const [weight, op] of [
      [3, mul],
      [5, mul],
      [5, add],
    ] as const) {
      const w = ctx.tensor([[weight]], { device });
      expect(
        await ctx
          .fn((x) => op(matMul(x, w), 2))(ctx.tensor([[1]], { device }))
          .array(),
      ).toEqual([[op === mul ? 2 * weight : 7]]);
    }
    expect(graphs[0].inputs.map(({ constant }) => constant && [...constant])).toEqual([undefined, [3], [2]]);
    expect(graphs[0].fingerprint).toBe(graphs[1].fingerprint);
    expect(graphs[2].fingerprint).not.toBe(graphs[1].fingerprint);
  });

  test('works as a component, and disposes of every program', async () => {
    let live = 0;
    const device = await register((graph, host) => (live++, { ...interpret(graph, host), dispose: () => live-- }));
    const group = await ctx.register(parallelDevice({ components: ['CPU:0', device] }));
    const f = ctx.fn((x) => group.allReduce(square(neg(x))));
    const y = f(ctx.pack(group, [2, 3]));
    f.dispose();
    expect(await Promise.all(group.unpack(y).map((part) => part.array()))).toEqual([13, 13]);
    await ctx.close();
    expect(live).toBe(0);
  });
});

test('a composite op comes whole only if asked for', async () => {
  const names = [];
  for (const [name, compiles] of [
    ['A:0', undefined],
    ['B:0', ({ name }) => name === 'Einsum'],
  ] as const) {
    const compile = (graph, host) => (names.push(graph.nodes.map(({ name }) => name).join()), interpret(graph, host));
    const device = await ctx.register(defineDevice({ ...STORAGE, name, compiles, compile }));
    expect(
      await ctx
        .fn((x) => einsum('ij->j', x))(ctx.tensor([[1], [2]], { device }))
        .array(),
    ).toEqual([3]);
  }
  expect(names).toEqual(['Sum', 'Einsum']);
});

test('a device with kernels compiles other ops only if it asks to', async () => {
  for (const [name, compilesWithoutKernels] of [
    ['A:0', false],
    ['B:0', true],
  ] as const) {
    const device = await ctx.register(
      defineDevice({
        ...STORAGE,
        name,
        kernels: { Neg: { run: reference } },
        compile: interpret,
        compiles: () => true,
        compilesWithoutKernels,
      }),
    );
    expect(ctx.explain('Exp', [ctx.tensor(1, { device })]).reason).toBe(compilesWithoutKernels ? 'input' : 'fallback');
  }
});

describe('donation', () => {
  function inPlace(op, host) {
    const results = reference(op, host);
    const target = op.inputs.find(({ donated, payload }) => donated && payload.length === results[0].length)?.payload;
    if (!target) return results;
    target.set(results[0]);
    reused++;
    return [target];
  }
  let reused;
  beforeEach(() => void (reused = 0));

  describe.each(Object.keys(TIMING))('on a device that answers %s', (timing) => {
    const register = (rest = {}) =>
      ctx.register(defineDevice({ ...STORAGE, execute: TIMING[timing](inPlace), ...rest }));

    test('updates a 600 KB variable in 1 MB', async () => {
      const device = await register({ properties: { memoryBytes: 1e6 } });
      const v = ctx.variable(new Float32Array(150_000), { device });
      const f = ctx.fn(() => v.assign(mul(add(v, 1), 2)), { donate: true });
      for (let i = 0; i < 3; i++) f();
      expect((await v.read().data())[7]).toBe(14);
      await expect(async () => add(v, 1).ready()).rejects.toMatchObject({ code: 'RESOURCE_EXHAUSTED' });
    });

    test('spares what a snapshot, a tape or adopted memory can see', async () => {
      const device = await register({ adopt: ({ data }) => data });
      const memory = Float32Array.of(1);
      const v = ctx.variable(ctx.adopt(memory, { device }));
      v.assignAdd([1]);
      const snapshot = v.read();
      v.assignAdd([1]);
      const tape = ctx.tape();
      const y = tape.record(() => square(v));
      v.assignAdd([1]);
      await ctx.sync();
      expect(reused).toBe(0);
      v.assignAdd([1]);
      await ctx.sync();
      expect(reused).toBe(1);
      expect(await Promise.all([snapshot, tape.gradient(y, v), v.read()].map((x) => x.array()))).toEqual([
        [2],
        [6],
        [5],
      ]);
      expect(memory[0]).toBe(1);
    });

    test('takes the arguments that it names', async () => {
      const device = await register();
      const f = ctx.fn((x, { cache }) => add(cache, x), { donate: ['cache'] });
      const [x, cache] = [[1], [2]].map((values) => ctx.tensor(values, { device }));
      expect(await f(x, { cache }).array()).toEqual([3]);
      expect([x.disposed, cache.disposed, reused]).toEqual([false, true, 1]);
      expect(() => f(x, {})).toThrow(/donate names 'cache'/);
    });
  });

  test('a call that throws gives a variable its value back, or says that it is lost', async () => {
    let failing = 'AddV2';
    const execute = (op, host) => {
      if (op.name === failing) throw new StatusError('RESOURCE_EXHAUSTED', 'full');
      return inPlace(op, host);
    };
    const v = ctx.variable([1], { device: await ctx.register(defineDevice({ ...STORAGE, execute })) });
    const f = ctx.fn(() => v.assign(mul(add(v, 1), 2)), { donate: true });
    expect(f).toThrow(/full/);
    expect(await ctx.tidy(() => v.read().array())).toEqual([1]);
    failing = 'Mul';
    expect(f).toThrow(/full/);
    await expect(v.read().data()).rejects.toThrow(/donated to a call that then failed/);
  });

  test('an optimizer keeps no old values, and recover says so', async () => {
    const device = await ctx.register(
      defineDevice({
        ...STORAGE,
        execute: (op, host) => {
          if (op.inputs.some(({ payload }) => payload?.[0] === 13)) throw new Error('unlucky');
          return inPlace(op, host);
        },
      }),
    );
    const v = ctx.variable([1], { device });
    const optimizer = adam(v);
    const step = ctx.fn((x) => optimizer.minimize(() => sum(mul(square(v), x))), { donate: true });
    step(ctx.tensor([1], { device }));
    expect(await optimizer.recover()).toBeUndefined();
    step(ctx.tensor([13], { device }));
    await expect(optimizer.recover()).rejects.toThrow(/traced with donate/);
  });
});

test('a pending read holds back later ops only if copies are not independent', async () => {
  for (const [name, independentCopies] of [
    ['A:0', false],
    ['B:0', true],
  ] as const) {
    let finish;
    let ran: boolean;
    const copyOut = (data) => new Promise((resolve) => (finish = () => resolve(data)));
    const device = await ctx.register(
      defineDevice({
        ...STORAGE,
        name,
        independentCopies,
        copyOut,
        execute: (op, host) => ((ran = true), reference(op, host)),
      } as any),
    );
    const x = neg(ctx.tensor([1], { device }));
    const read = x.array();
    ran = false;
    neg(x);
    await new Promise(setImmediate);
    expect(ran).toBe(independentCopies);
    finish();
    expect(await read).toEqual([-1]);
  }
});

test("a device's own memory does not count against the host's", async () => {
  await using small = await createContext({ memoryLimit: 1e6 });
  const properties = { model: 'Planner', memoryBytes: 120e9 };
  const device = await small.register(
    defineDevice({
      name: 'PLAN:0',
      properties,
      copyIn: () => ({}),
      copyOut: () => [],
      execute: ({ outputs }) => outputs.map(() => ({})),
    }),
  );
  const allocate = () => small.device(device, () => zeros(small, [5e4, 5e4]));
  const weights = Array.from({ length: 11 }, allocate);
  expect(small.memory().devices[device.name].bytes).toBe(weights.length * 10e9);
  expect(small.listDevices().at(-1)!.properties).toEqual(properties);
  expect(() => [allocate(), allocate()]).toThrow(/whose memory is 120000000000 bytes/);
});

test("a decomposition's constants are uploaded once, and observers hear of it", async () => {
  let [uploads, recorded] = [0, 0];
  const device = await ctx.register(
    defineDevice({
      ...STORAGE,
      copyIn: ({ data }) => (uploads++, data),
      supports: ({ name }) => name !== 'Tanh',
      execute: reference,
    }),
  );
  const x = ctx.tensor([0.5], { device });
  const count = ({ copies, children }) => (children.forEach(count), (recorded += copies.length));
  ctx.observe(count);
  const before = ctx.memory();
  for (let i = 0; i < 3; i++) expect((await ctx.tidy(() => tanh(x).array()))[0]).toBeCloseTo(Math.tanh(0.5));
  expect([uploads, recorded]).toEqual([3, 2]);
  expect(ctx.memory()).toEqual(before);
  await ctx.clearCaches();
  expect(ctx.memory({ detail: true }).devices[device.name].cachedBytes).toBe(0);
});
