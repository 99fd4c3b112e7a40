// Traced functions across devices: scopes, copies, fallback, wrappers, compile hooks, groups and observers.
import { API_VERSION, attr, defineOp, definePlugin, FLOAT_TYPES, grad, HOST_VALUE, PRIMITIVE_OPS } from 'tensoryard';
import { runReference, shortName, wrapDevice } from 'tensoryard';
import type { Explanation, Graph, Tensor, TensorData, Variable } from 'tensoryard';
import { formatEvent, loggingDevice } from 'tensoryard/devices/logging';
import * as ops from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, test, vi } from 'vitest';
import { LAYOUTS, openMesh } from '../parallel/support.js';
import { expectNoLeaks, expectReject, expectTensor, expectThrow, full, open, poisoned } from '../support/core.js';
import { addAcme, addBox, addWrapper, randomDelay, type Held } from '../support/core-devices.js';
import { addGroup, HOMES, openHome } from './homes.js';
import { expectAsEager, knowGroups, opsOf, piecesOf, snapshot } from './support.js';

describe.each(Object.keys(HOMES))('on %s', (home) => {
  test('results are as without tracing, whether the scope is around, inside or absent', async () => {
    const { ctx, device } = await openHome(home);
    const make = (n: number): [Tensor] => [ctx.device(device, () => ctx.tensor([n, 2, 3, 4], { shape: [2, 2] }))];
    const f = (x: Tensor) => {
      const flat = ops.reshape(ops.matMul(x, ops.transpose(x)), [4]);
      return [x, flat, ops.split(ops.mul(flat, flat), 2), ops.sum(ops.add(ops.expandDims(x, 1), x), [0]), ops.shape(x)];
    };
    const calls = [make(1), make(5)];
    await expectAsEager(ctx, f, ...calls);
    await expectAsEager(ctx, (x: Tensor) => ctx.device(device, () => f(x)), ...calls);
    await ctx.device(device, () => expectAsEager(ctx, f, ...calls));
  });

  test('shapes, and arithmetic on them, may decide shapes', async () => {
    const { ctx, device } = await openHome(home);
    const f = (x: Tensor) => [
      ops.reshape(x, ops.reverse(ops.shape(x), [0])),
      ops.ones(ctx, ops.mul(ops.shape(x), 2)),
      ops.range(ctx, 0, ops.size(x), 1),
      ops.reshape(x, ctx.tensor([3], { dtype: 'int32' })),
      home.includes('parallel') ? null : ops.reshape(x, ops.shape(x).to('CPU:2').to(device)),
    ];
    await ctx.device(device, () => expectAsEager(ctx, f, [ctx.tensor([[1, 2, 3]])]));
  });

  test('the values of small integers are not fixed by the first call', async () => {
    const { ctx, device } = await openHome(home);
    const f = (x: Tensor) => [ops.add(x, 1), ops.gather(ctx.tensor([5, 6, 7]), x), ops.mul(ops.identity(x), 2)];
    const make = (n: number): [Tensor] => [ctx.tensor([n, 1], { dtype: 'int32' })];
    await ctx.device(device, () => expectAsEager(ctx, f, make(0), make(2)));
  });

  test('a poisoned argument and a failed Assert are reported, and spoil no later call', async () => {
    const { ctx, device } = await openHome(home);
    const f = ctx.fn((x: Tensor) => ops.neg(x));
    await expectReject(snapshot(ctx, f(poisoned(ctx, device))), 'INVALID_ARGUMENT', 'FloorDiv');
    const sound = ctx.device(device, () => ctx.tensor([1, 2], { dtype: 'int32' }));
    expect(await snapshot(ctx, f(sound))).toEqual(await snapshot(ctx, ops.neg(sound)));
    await ctx.sync().catch((error) => expect(error.op).toBe('FloorDiv'));
    const check = ctx.fn((x: Tensor) => ops.assert(ops.greater(x, 0), ['must be positive']));
    ctx.device(device, () => check(ctx.tensor(1)));
    await ctx.sync();
    ctx.device(device, () => check(ctx.tensor(-1)));
    await expectReject(ctx.sync(), 'INVALID_ARGUMENT', 'must be positive');
  });

  test('a trace that fails leaves nothing behind', async () => {
    const { ctx, device } = await openHome(home);
    const f = ctx.fn(
      (v: Variable, x: Tensor) => (v.assignAdd(x), ops.reshape(x, ops.cast(ops.mul(v, [2, 3]), 'int32'))),
    );
    ctx.tidy(() =>
      ctx.device(device, () => {
        using v = ctx.variable(ctx.tensor([1, 2]));
        expectThrow(() => f(v, ctx.tensor([1, 2])), 'FAILED_PRECONDITION', 'ctx.fn is tracing');
      }),
    );
    await expectNoLeaks(ctx);
  });

  test('an argument may still be on its way', async () => {
    const { ctx, device } = await openHome(home);
    const traced = ctx.fn((x: Tensor) => ops.mul(x, 2));
    const chain = (f: (x: Tensor) => Tensor) => () => ctx.device(device, () => f(f(f(ops.neg(ctx.tensor([1, 2]))))));
    const eager = await snapshot(ctx, chain((x) => ops.mul(x, 2))());
    expect(await snapshot(ctx, chain(traced)())).toEqual(eager);
  });

  // Nothing can simply be copied onto a parallel device.
  if (home.includes('parallel')) return;
  test('values cross to it and back, under several shapes', async () => {
    const { ctx, device } = await openHome(home);
    const f = (x: Tensor) => {
      const [column, doubled] = [ops.reshape(x, [2, 1]), ops.mul(x, 2)];
      const there = ctx.device(device, () => [ops.add(x, column), ops.add(ops.reshape(doubled, [2, 1]), doubled)]);
      const moved = column.to(device);
      return [there, moved, ops.neg(ops.reshape(moved, [1, 2]).to('CPU:2')), ops.sub(there[0].to('CPU:0'), x)];
    };
    await expectAsEager(ctx, f, [ctx.tensor([1, 2])], [ctx.tensor([3, 5])]);
  });
});

describe('placement', () => {
  test('scopes inside merge with the one around, and null leaves it', async () => {
    const ctx = await open();
    const f = (x: Tensor) => [
      ops.neg(x),
      ctx.device('CPU:2', () => [ops.neg(x), ctx.device(null, () => ops.neg(x)), ops.identity(x), ctx.tensor(1)]),
      ctx.device('/job:localhost', () => ops.neg(x)),
    ];
    await ctx.device('CPU:1', () => expectAsEager(ctx, f, [ctx.tensor([1], { device: 'CPU:0' })]));
  });

  test('a value is copied to a device once, however many ops use it there', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ctx.device('CPU:1', () => [ops.neg(x), ops.exp(x)]));
    expect(piecesOf(f.graph(ctx.tensor([1])))).toEqual(['Copy', '[CPU:1]']);
  });

  test('a missing device and a forbidden copy are refused as outside', async () => {
    const ctx = await open({ copyPolicy: 'explicit' });
    const x = ctx.tensor([1]);
    for (const device of ['CPU:7', 'CPU:1']) {
      const body = (x: Tensor) => ctx.device(device, () => ops.neg(x));
      const { message } = expectThrow(() => body(x), 'INVALID_ARGUMENT');
      expectThrow(() => ctx.fn(body)(x), 'INVALID_ARGUMENT', message);
    }
  });

  test('an op without a kernel falls back to the host, unless that is forbidden', async () => {
    const [ctx, strict] = [await open(), await open({ fallback: false })];
    const [seen] = [await addAcme(ctx, { dtypes: ['float32'] }), await addAcme(strict)];
    const f = (x: Tensor) => [ops.neg(ops.exp(x)), ops.greater(x, 1)];
    const x = ctx.tensor([1, 2], { device: 'ACME:0' });
    await expectAsEager(ctx, f, [x]);
    const devices = ctx
      .fn(f)
      .graph(x)
      .nodes.map(({ name, device }) => `${name} ${shortName(device)}`);
    expect(devices).toEqual(expect.arrayContaining(['Exp CPU:0', 'Neg ACME:0']));
    expect(seen.faults).toEqual([]);
    expectThrow(() => strict.fn(f)(strict.tensor([1], { device: 'ACME:0' })), 'INVALID_ARGUMENT', 'Exp');
  });

  test('an op is decomposed for a device that has the pieces', async () => {
    const ctx = await open({ fallback: false });
    await addAcme(ctx, { runs: PRIMITIVE_OPS });
    const x = ctx.tensor([[1, 2]], { device: 'ACME:0' });
    await expectAsEager(ctx, (x: Tensor) => ops.softmax(x), [x]);
    const { nodes } = ctx.fn((x: Tensor) => ops.softmax(x)).graph(x);
    expect(nodes.filter(({ name, device }) => !PRIMITIVE_OPS.includes(name) || device !== x.device)).toEqual([]);
  });

  test('C22: a function may be called on a custom device, and its body may place ops on one', async () => {
    const ctx = await open();
    const seen = await addBox(ctx);
    const neg = ctx.fn((x: Tensor) => ops.neg(x));
    const placing = ctx.fn((x: Tensor) => ctx.device('BOX:0', () => ops.abs(x)));
    const x = ctx.tensor([1, -2]);
    await expectTensor(
      ctx.device('BOX:0', () => neg(x)),
      'BOX:0',
      [-1, 2],
    );
    await expectTensor(placing(x), 'BOX:0', [1, 2]);
    expect(seen.ops.map(({ name, requested }) => [name, requested])).toEqual([
      ['Neg', full('BOX:0')],
      ['Abs', full('BOX:0')],
    ]);
  });
});

describe('wrappers see every op on every call', () => {
  const UNDER = {
    'a CPU device': HOMES['a CPU device'],
    'a parallel device': HOMES['a parallel device'],
    'a wrapper that compiles': HOMES['a wrapper that compiles'],
  };
  /** It has something for each pass to take away. */
  const wasteful = (x: Tensor) => {
    ops.exp(x);
    const constant = ops.add(ops.zerosLike(x), 1);
    return ops.sum(ops.mul(ops.add(ops.neg(x), ops.neg(x)), ops.reshape(constant, [1, 2])));
  };

  describe.each(Object.entries(UNDER))('over %s', (_, add) => {
    test.each([undefined, randomDelay(3)])('in a stack (%#)', async (delay) => {
      const ctx = await open();
      const inner = await addWrapper(ctx, 'INSIDE:0', await add(ctx));
      const outer = await addWrapper(ctx, 'OUTSIDE:0', 'INSIDE:0', delay);
      const x = ctx.tensor([1, 2], { device: 'OUTSIDE:0' });
      const seenIn = async (f: (x: Tensor) => Tensor) => {
        await f(x).ready();
        await ctx.sync();
        return [outer.splice(0), inner.splice(0)];
      };
      const [eager, traced] = [await seenIn(wasteful), ctx.fn(wasteful)];
      expect(eager[0]).toContain('Exp');
      expect([await seenIn(traced), await seenIn(traced)]).toEqual([eager, eager]);
    });
  });

  test('as components of a parallel device', async () => {
    const ctx = await open();
    const seen = [await addWrapper(ctx, 'SPY:0', 'CPU:1'), await addWrapper(ctx, 'SPY:1', 'CPU:2')];
    const mesh = await addGroup(ctx, ['SPY:0', 'SPY:1']);
    const x = mesh.pack([
      [1, 2],
      [3, 4],
    ]);
    const body = (x: Tensor) => mesh.allReduce(wasteful(x), 'sum');
    const seenIn = (f: typeof body) => (f(x), seen.map((names) => names.splice(0)));
    const [eager, traced] = [seenIn(body), ctx.fn(body)];
    expect([seenIn(traced), seenIn(traced)]).toEqual([eager, eager]);
  });

  test("the logging device's events are those of plain calls, variables and copies included", async () => {
    const ctx = await open();
    const events: string[] = [];
    const log = await ctx.register(loggingDevice({ over: 'CPU:1', sink: (event) => events.push(formatEvent(event)) }));
    const [v, x] = [ctx.variable(ctx.tensor([1]), { device: log }), ctx.tensor([2])];
    const body = (x: Tensor) => (v.assignAdd(x.to(log)), ops.mul(v, v).to('CPU:0'));
    const linesOf = (f: typeof body) => (events.splice(0), f(x), [...events]);
    const [eager, traced] = [linesOf(body), ctx.fn(body)];
    expect([linesOf(traced), linesOf(traced)]).toEqual([eager, eager]);
  });

  test('a wrapper may change what an op does, or refuse it, from call to call', async () => {
    const ctx = await open();
    const names = ['Neg', 'Square', undefined, 'Abs'];
    const device = await ctx.register(
      wrapDevice({
        name: 'FICKLE:0',
        execute(op, next) {
          const name = names.shift();
          if (!name) throw new Error('not today');
          return next({ ...op, name });
        },
      }),
    );
    const f = ctx.fn((x: Tensor) => ops.neg(x));
    const call = () => ctx.tidy(() => f(ctx.tensor(-3, { device })).dataSync()[0]);
    expect([call(), call()]).toEqual([3, 9]);
    expect(call).toThrow('not today');
    expect(call()).toBe(3);
    await expectNoLeaks(ctx);
  });
});

describe('compile hooks', () => {
  const body = (x: Tensor) => ops.neg(ops.mul(ops.exp(ops.add(x, x)), x));

  test('a physical device gets each stretch once, runs it as one op, and disposes it', async () => {
    const ctx = await open();
    const [graphs, dispose] = [[] as string[][], vi.fn()];
    const seen = await addAcme(ctx, {
      compile(graph: Graph, host) {
        graphs.push(opsOf(graph));
        const run = ({ inputs }: { inputs: readonly { payload: Held }[] }): Held[] => {
          seen.calls.push('Call');
          const values = new Map<number, TensorData>(graph.inputs.map(({ id }, i) => [id, inputs[i].payload.data]));
          for (const node of graph.nodes) {
            const operands = node.inputs.map(({ id, value }) => (id === HOST_VALUE ? value! : values.get(id)!));
            runReference(host.record(node.name)!, node, operands).forEach((data, i) =>
              values.set(node.outputs[i].id, data),
            );
          }
          const payloads = graph.outputs.map(({ id }) => ({ data: values.get(id)! }));
          for (const payload of payloads) seen.live.add(payload);
          return payloads;
        };
        return { run, dispose };
      },
    });
    await expectAsEager(ctx, body, [ctx.tensor([1, 2], { device: 'ACME:0' })]);
    expect(graphs).toEqual([['AddV2'], ['Mul', 'Neg']]);
    expect(seen.calls.filter((call) => !call.startsWith('copy'))).toEqual([
      'AddV2',
      'Mul',
      'Neg',
      ...Array(4).fill('Call'),
    ]);
    expect([dispose.mock.calls.length, seen.faults]).toEqual([2, []]);
  });

  test.each([
    ['throws', () => JSON.parse('{')],
    ['returns no program', () => ({})],
  ])('a hook that %s is named, and nothing is left', async (_, compile) => {
    const ctx = await open();
    await addAcme(ctx, { compile: compile as never });
    const f = ctx.fn((x: Tensor) => ops.mul(x, [2, 3]));
    ctx.tidy(() => expect(() => f(ctx.tensor([1, 2], { device: 'ACME:0' }))).toThrow(/compile .* ACME:0/));
    await expectNoLeaks(ctx);
  });

  test('a program that returns too few outputs poisons them', async () => {
    const ctx = await open();
    await addAcme(ctx, { compile: () => ({ run: () => [] }) });
    await expectReject(
      ctx
        .fn(ops.neg)(ctx.tensor([1], { device: 'ACME:0' }))
        .data(),
      'INTERNAL',
      'ACME:0',
    );
  });

  test('a custom device gets the stretch in place of its ops', async () => {
    const ctx = await open();
    const graphs: string[][] = [];
    const seen = await addBox(ctx, {
      compile(graph, host) {
        graphs.push(opsOf(graph));
        const below = host.compile(graph, 'CPU:0');
        return {
          run: ({ inputs }) =>
            below(inputs.map(({ payload, tensor }) => payload?.inner ?? tensor)).map((inner) => ({ inner })),
          dispose: () => below.dispose(),
        };
      },
    });
    await expectAsEager(ctx, body, [ctx.tensor([1, 2], { device: 'BOX:0' })]);
    expect(graphs).toEqual([['AddV2', 'Exp', 'Mul', 'Neg']]);
    expect(seen.ops.map(({ name }) => name)).toEqual(graphs[0]);
  });

  test.each([false, true])('a wrapper gets the stretch, which is fused below it (async: %s)', async (isAsync) => {
    const profile = profiler();
    const ctx = await open({ plugins: [profile] });
    const [execute, runs] = [vi.fn(), vi.fn()];
    const device = await ctx.register(
      wrapDevice({
        name: 'WHOLE:0',
        execute: (op, next) => (execute(), next(op)),
        compile: (_graph, next) => (inputs) => (
          runs(),
          isAsync ? Promise.resolve().then(() => next(inputs)) : next(inputs)
        ),
      }),
    );
    await expectAsEager(ctx, body, [ctx.tensor([1, 2], { device })]);
    expect([execute.mock.calls.length, runs.mock.calls.length]).toEqual([4, 2]);
    expect(profile.rows()).toContainEqual(expect.objectContaining({ op: 'AddV2+Exp+Mul+Neg', calls: 2 }));
  });
});

describe('parallel devices', () => {
  test('X22: a function in the scope runs per component, with captures, new variables and collectives', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    const captured = mesh.pack([7, 9]);
    const f = ctx.fn(() => ({
      product: mesh.allReduce(captured, 'product'),
      first: mesh.broadcast(captured, 0),
      variable: ctx.variable(ops.add(captured, ops.cast(mesh.replicaIds(), 'float32'))),
    }));
    const { product, first, variable } = ctx.device(mesh, f);
    const parts = [product, first, variable].map((each) => mesh.unpack(each).map((part) => part.dataSync()[0]));
    expect([variable.device, ...parts]).toEqual([mesh.name, [63, 63], [7, 7], [7, 10]]);
  });

  test('X23: the scope may be entered while tracing, and again, with a physical one inside', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    const f = (x: Tensor) =>
      ctx.device(mesh, () => {
        const y = ctx.device(mesh, () => ops.mul(mesh.replicate(x), 2));
        return [y, ctx.device('CPU:0', () => ops.neg(x))];
      });
    await expectAsEager(ctx, f, [ctx.tensor([1, 2])]);
    await expectTensor(ctx.fn(f)(ctx.tensor([1, 2]))[1], 'CPU:0', [-1, -2]);
  });

  test.each(LAYOUTS)('collectives and their gradients on uneven shards: $name', async ({ layout, logged }) => {
    const { ctx, mesh, scope } = await openMesh(layout, { logged });
    knowGroups(ctx, mesh);
    const forward = (x: Tensor) =>
      ctx.device(scope, () => {
        const shards = ops.square(mesh.shard(x, 0));
        const whole = mesh.allGather(shards, 0);
        const columns = mesh.allToAll(shards, 1, 0);
        const mixed = ops.mul(mesh.reduceScatter(whole, 'sum', 0), mesh.allReduce(ops.sum(columns, [0, 1]), 'sum'));
        return mesh.gather(ops.add(mixed, mesh.broadcast(ops.sum(shards), 0)), 0);
      });
    const f = (x: Tensor) => [forward(x), grad(forward)(x)];
    const make = (n: number): [Tensor] => [ctx.tensor(Array.from({ length: 5 }, (_, i) => [i, n, -1]))];
    await expectAsEager(ctx, f, make(1), make(2));
  });

  test('the lengths of the parts are in the signature', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    const f = (x: Tensor) => [mesh.gather(ops.cumsum(x)), ops.shape(x), ops.mean(x), mesh.unpack(x)];
    await expectAsEager(ctx, f, [mesh.pack([[1], [2, 3]])], [mesh.pack([[1, 2], [3]])], [mesh.pack([[], [4, 5, 6]])]);
  });

  test.each([false, true])("a part's own length or id may decide its shape (logged: %s)", async (logged) => {
    const { ctx, mesh, scope } = await openMesh(2, { logged });
    knowGroups(ctx, mesh);
    const f = (x: Tensor, n: Tensor) => {
      const shards = mesh.shard(x, 0);
      return [ops.ones(ctx, ops.shape(shards)), ops.range(ctx, 0, mesh.replicaIds(), 1), ops.add(mesh.replicate(n), 1)];
    };
    const calls = [1, 2].map((n): [Tensor, Tensor] => [ctx.tensor([1, 2, 3]), ctx.tensor(n, { dtype: 'int32' })]);
    await ctx.device(scope, () => expectAsEager(ctx, f, ...calls));
  });

  test('under an asynchronous wrapper, arguments and captured tensors may still be on their way', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    await addWrapper(ctx, 'SLOW:0', mesh.name, randomDelay(4));
    const result = ctx.device('SLOW:0', () => {
      const captured = ops.neg(ctx.tensor(2));
      const f = ctx.fn((x: Tensor) => ops.mul(mesh.allReduce(x, 'sum'), captured));
      return f(f(ops.neg(ctx.tensor([1, 2]))));
    });
    await result.ready();
    const parts = ctx.device(mesh, () => mesh.unpack(result.to(mesh)));
    expect(await Promise.all(parts.map((part) => part.array()))).toEqual(Array(2).fill([-16, -32]));
  });

  test('under an asynchronous wrapper, a variable must be ready when the function is traced', async () => {
    const ctx = await open();
    await addWrapper(ctx, 'SLOW:0', (await addGroup(ctx)).name, randomDelay(5));
    const v = ctx.device('SLOW:0', () => ctx.variable(ctx.tensor(1)));
    const f = ctx.fn(() => (v.assignAdd(1), v.read()));
    expectThrow(f, 'FAILED_PRECONDITION', 'await ctx.sync()');
    await ctx.sync();
    expect([f().device, f.traces]).toEqual([v.device, 2]);
  });

  test('a component may be there twice, with separate values', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx, ['CPU:1', 'CPU:1']);
    const f = (x: Tensor) => [ops.neg(x), mesh.allReduce(ops.square(x), 'sum')];
    const part = ctx.tensor(5, { device: 'CPU:1' });
    await expectAsEager(ctx, f, [mesh.pack([part, part])], [mesh.pack([1, 2])]);
  });

  test('each component gets one stretch between collectives', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    const layer = (x: Tensor) => ops.softmax(ops.relu(ops.matMul(x, x)));
    const f = ctx.fn((x: Tensor) => layer(mesh.allReduce(layer(x), 'sum')));
    const pieces = piecesOf(f.graph(mesh.pack([[[1]], [[2]]]))).filter((name) => !name.endsWith('ackParts'));
    expect(pieces).toEqual(['[CPU:1]', '[CPU:2]', expect.stringContaining('AllReduce'), '[CPU:1]', '[CPU:2]']);
  });

  test('a failure on one component names it, and the next call is sound', async () => {
    const ctx = await open();
    const mesh = await addGroup(ctx);
    const f = ctx.fn((x: Tensor) => mesh.unpack(mesh.allReduce(ops.floorDiv(6, x), 'sum'))[0]);
    const call = (...parts: number[]) => f(mesh.pack(parts.map((n) => ctx.tensor(n, { dtype: 'int32' })))).array();
    await expectReject(call(1, 0), 'INVALID_ARGUMENT', 'FloorDiv', 'CPU:2');
    expect(await call(1, 2)).toBe(9);
  });
});

describe('plugins', () => {
  test("a plugin's op runs each time that it is called, needed or not", async () => {
    let calls = 0;
    const tick = defineOp({
      name: 'Tick',
      inputs: [{ name: 'x', type: 'T' }],
      attrs: { T: attr.type(FLOAT_TYPES) },
      infer: ({ inputs: [{ dtype, shape }] }) => [{ dtype, shape }],
      reference: () => [Float32Array.of(++calls)],
    });
    const plugin = definePlugin({ name: 'tick', apiVersion: API_VERSION, setup: (host) => host.registerOp(tick) });
    const ctx = await open({ plugins: [plugin] });
    const x = ctx.tensor(0);
    const f = ctx.fn(() => [1, 2, 3].map(() => ctx.execute('Tick', [x])[0]).slice(1));
    expect([f(), f()].flat().map((result) => result.dataSync()[0])).toEqual([2, 3, 5, 6]);
  });

  test('a kernel that is registered later takes over from a fused one', async () => {
    const ctx = await open();
    const f = ctx.fn((x: Tensor) => ops.add(ops.neg(ops.mul(x, 2)), 1));
    expect(await f(ctx.tensor([1])).array()).toEqual([-1]);
    const run = () => [Float32Array.of(42)];
    const setup = (host: any) => host.registerKernel({ op: 'Neg', deviceType: 'CPU', priority: 1, run });
    await ctx.use(definePlugin({ name: 'neg', apiVersion: API_VERSION, setup }));
    expect(await f(ctx.tensor([1])).array()).toEqual([43]);
  });

  test('observers hear of the same placements on every call, even if they came after the trace', async () => {
    const ctx = await open();
    await addAcme(ctx);
    const body = (x: Tensor) => ctx.device('ACME:0', () => ops.neg(ops.exp(ops.neg(x))));
    const [f, heard] = [ctx.fn(body), [] as Explanation[]];
    f(ctx.tensor([1]));
    ctx.observe((placement) => heard.push(placement));
    const heardIn = (g: typeof body) => {
      const x = ctx.tensor([1]);
      heard.length = 0;
      g(x);
      return [...heard];
    };
    const eager = heardIn(body);
    expect([heardIn(f), heardIn(f), heardIn(ctx.fn(body))]).toEqual([eager, eager, eager]);
  });

  test.each([2, 256])('the profiler times each fused kernel once a call (size %i)', async (size) => {
    const profile = profiler();
    const ctx = await open({ plugins: [profile] });
    const f = ctx.fn((x: Tensor) => ops.sum(ops.square(ops.softmax(ops.relu(ops.matMul(x, x))))));
    const x = ctx.tensor(new Float32Array(size * size), { shape: [size, size] });
    for (let call = 0; call < 3; call++) await f(x).ready();
    await ctx.sync();
    const rows = profile.rows().map(({ op, calls }) => `${op} ${calls}`);
    expect(rows.sort()).toEqual(['MatMul+Relu 3', 'Softmax 3', 'Square+Sum 3']);
  });
});
