import { cond, createContext, defineDevice, grad, remat, runReference, sgd, whileLoop, wrapDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, cast, exp, greater, less, matMul, mul, neg, sin, square, sum, tanh } from 'tensoryard/ops';
import { afterEach, beforeEach, describe, expect, test } from 'vitest';

let ctx;
beforeEach(async () => (ctx = await createContext({ cpus: 2 })));
afterEach(() => ctx.close());

const int = (n) => ctx.tensor(n, { dtype: 'int32' });
const PLACES = {
  cpu: async () => 'CPU:1',
  wrapper: () => ctx.register(wrapDevice({ name: 'W:0', execute: (op, next) => next(op) })),
  'a one-part group': () => ctx.register(parallelDevice({ components: ['CPU:1'] })),
};
const MODES = { eager: (f) => f, traced: (f) => ctx.fn(f) };
const piecewise = (x, w) =>
  cond(
    greater(sum(x), 0),
    () => mul(exp(mul(x, 0.5)), w),
    () =>
      cond(
        less(sum(x), -5),
        () => x,
        () => mul(sin(x), x),
      ),
  );
const derivative = (x, w) => (x > 0 ? 0.5 * Math.exp(x / 2) * w : x < -5 ? 1 : Math.cos(x) * x + Math.sin(x));

describe.each(Object.keys(PLACES))('on %s', (place) => {
  test.each(['eager', 'tape inside', 'tape outside'])('cond differentiates: %s', async (how) => {
    const device = await PLACES[place]();
    const w = ctx.variable(3, { device });
    const traced = ctx.fn(piecewise);
    const both = (x) => grad(([x]) => (how === 'tape outside' ? traced : piecewise)(x, w))([x, w]);
    const f = how === 'tape inside' ? ctx.fn(both) : both;
    const before = ctx.memory().tensors;
    for (const x of [1, -2, -7]) {
      await ctx.tidy(async () => {
        const [dx, dw] = ctx.device(device, () => f(ctx.tensor(x)));
        expect(await dx.array()).toBeCloseTo(derivative(x, 3), 5);
        expect(await dw.array()).toBeCloseTo(x > 0 ? Math.exp(x / 2) : 0, 5);
      });
    }
    await ctx.sync();
    expect(ctx.memory().tensors).toBe(before);
  });

  test('ops may use the result of a traced loop that outlasts its turn', async () => {
    const device = await PLACES[place]();
    const slow = wrapDevice({
      name: 'SLOW:0',
      over: device,
      execute(op, next) {
        if (op.name === 'AddV2') Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 30);
        return next(op);
      },
    });
    await ctx.register(slow);
    const f = ctx.fn((x) =>
      neg(
        whileLoop(
          (n) => less(n, 4),
          (n) => add(n, 1),
          x,
        ),
      ),
    );
    expect(await ctx.device('SLOW:0', () => f(ctx.tensor(0))).array()).toBe(-4);
  });

  test.each(Object.keys(MODES))('a %s loop carries a structure, and assigns variables', async (mode) => {
    const device = await PLACES[place]();
    const calls = ctx.variable(0, { device });
    const f = MODES[mode]((n, x) =>
      whileLoop(
        ({ i }) => less(i, n),
        ({ i, y: [y] }) => (calls.assignAdd(1), { y: [mul(y, x)], i: add(i, 1) }),
        { i: int(0), y: [x] },
      ),
    );
    for (const n of [0, 3])
      expect(await ctx.device(device, () => f(int(n), ctx.tensor(2))).y[0].array()).toBe(2 ** (n + 1));
    expect(await calls.read().array()).toBe(3);
  });
});

test('each body is traced once, compiled, and frees what it makes', async () => {
  const counts = [0, 0, 0, 0];
  const f = ctx.fn(
    (n) =>
      whileLoop(
        ([i]) => (counts[0]++, less(i, n)),
        ([i, x]) => (
          counts[1]++,
          [
            add(i, 1),
            cond(
              less(i, 2),
              () => (counts[2]++, add(mul(x, 2), 1)),
              () => (counts[3]++, neg(x)),
            ),
          ]
        ),
        [int(0), ctx.tensor(1)],
      )[1],
  );
  const before = ctx.memory();
  for (const [n, expected] of [
    [2, 7],
    [5, -7],
  ])
    expect(await ctx.tidy(() => f(int(n)).array())).toBe(expected);
  expect(counts).toEqual([1, 1, 1, 1]);
  expect(ctx.tidy(() => String(f.graph(int(1))))).toMatch(/While[^]*Cond[^]*Mul\+AddV2/);
  f.dispose();
  await ctx.sync();
  expect(ctx.memory()).toEqual(before);
});

test('a traced cond has a second derivative, through nested branches', async () => {
  const f = ctx.fn(grad(grad((x) => piecewise(x, 3))));
  expect(await f(ctx.tensor(1)).array()).toBeCloseTo(0.75 * Math.exp(0.5), 5);
  expect(await f(ctx.tensor(-2)).array()).toBeCloseTo(2 * Math.cos(-2) + 2 * Math.sin(-2), 5);
});

test('only the branch that is taken assigns', async () => {
  const v = ctx.variable(1);
  const f = ctx.fn((flag) => {
    v.assignAdd(1);
    cond(
      flag,
      () => v.assign(mul(v, 10)),
      () => undefined,
    );
    return add(v, 0.5);
  });
  expect(await f(ctx.tensor(false)).array()).toBe(2.5);
  expect(await f(ctx.tensor(true)).array()).toBe(30.5);
});

test('a traced branch or loop refuses to assign a learning rate', async () => {
  const optimizer = sgd(ctx.variable(1), { learningRate: 1 });
  const halve = (x) => ((optimizer.learningRate /= 2), add(x, 1));
  const branch = (x) =>
    cond(
      less(x, 0),
      () => halve(x),
      () => x,
    );
  const loop = (x) => whileLoop((n) => less(n, 3), halve, x);
  for (const f of [branch, loop]) expect(() => ctx.fn(f)(ctx.tensor(0))).toThrow(/Assign it outside them/);
  expect(optimizer.learningRate).toBe(1);
  ctx.fn((x) =>
    halve(
      cond(
        less(x, 0),
        () => neg(x),
        () => x,
      ),
    ),
  )(ctx.tensor(0));
  expect(optimizer.learningRate).toBe(0.5);
});

test('an eager loop differentiates, and a traced one refuses by name', async () => {
  const cube = (x) =>
    whileLoop(
      ([i]) => less(i, 2),
      ([i, y]) => [add(i, 1), mul(y, x)],
      [int(0), x],
    )[1];
  expect(await grad(cube)(ctx.tensor(2)).array()).toBe(12);
  expect(() => ctx.fn(grad(cube))(ctx.tensor(2))).toThrow(/whileLoop has no gradient/);
  expect(() => grad(ctx.fn(cube))(ctx.tensor(2))).toThrow(/whileLoop has no gradient/);
});

describe('a loop that never ends', () => {
  const forever = (options) => (x) =>
    whileLoop(
      (y) => greater(y, 0),
      (y) => mul(y, 1),
      x,
      options,
    );

  test.each(Object.keys(MODES))('meets its deadline: %s', async (mode) => {
    const x = ctx.tensor(1);
    const run = () => ctx.tidy(() => MODES[mode](forever({ timeoutMs: 120 }))(x).dataSync());
    expect(run).toThrow(expect.objectContaining({ code: 'DEADLINE_EXCEEDED' }));
    expect(ctx.memory().tensors).toBe(1);
  });

  test.each(Object.keys(MODES))('meets the deadline of a loop around it: %s', async (mode) => {
    const forever = (x) =>
      whileLoop(
        () => true,
        (n) => add(n, 1),
        x,
      );
    const body = (x) =>
      cond(
        less(x, 1),
        () => forever(x),
        () => x,
      );
    const f = MODES[mode]((x) => whileLoop((n) => less(n, 5), body, x, { timeoutMs: 120 }));
    await expect((async () => f(ctx.tensor(0)).array())()).rejects.toThrow(/still held after 120 ms/);
  });

  test('leaves the event loop free for a signal', async () => {
    const stop = new AbortController();
    const y = ctx.fn(forever({ signal: stop.signal }))(ctx.tensor(1));
    await expect(y.data({ signal: AbortSignal.timeout(20) })).rejects.toMatchObject({ code: 'DEADLINE_EXCEEDED' });
    expect(await add(ctx.tensor(1), 1).array()).toBe(2);
    stop.abort();
    await expect(y.data()).rejects.toMatchObject({ code: 'CANCELLED' });
  });
});

test('traced control flow runs on a device that answers with promises', async () => {
  const device = await ctx.register(
    defineDevice({
      name: 'SLOW:0',
      copyIn: async ({ data }) => data,
      copyOut: async (data) => data,
      execute: async (op, host) =>
        runReference(
          host.record(op.name),
          op,
          op.inputs.map(({ payload }) => payload),
        ),
    }),
  );
  const step = ctx.variable(2, { device });
  const f = ctx.fn((x) =>
    neg(
      whileLoop(
        (y) => less(y, 100),
        (y) => mul(y, step),
        x,
      ),
    ),
  );
  expect(await f(ctx.tensor(1, { device })).array()).toBe(-128);
});

test('mistakes say what to give', async () => {
  const [x, flag] = [ctx.tensor([1, 2]), ctx.tensor(true)];
  expect(() =>
    cond(
      x,
      () => x,
      () => x,
    ),
  ).toThrow(/predicate is float32\[2\]. Give one bool/);
  expect(() =>
    ctx.fn((p) =>
      cond(
        p,
        () => x,
        () => sum(x),
      ),
    )(flag),
  ).toThrow(/float32\[2\] and then float32\[\]/);
  expect(() =>
    whileLoop(
      () => flag,
      ({ i, x }) => ({ i: i + 1, x }),
      { i: 0, x },
    ),
  ).toThrow(/\['i'\] is 0 and then 1/);
  expect(() =>
    whileLoop(
      () => true,
      (n) => n,
      0,
    ),
  ).toThrow(/holds no tensor/);
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  expect(() =>
    cond(
      ctx.pack(group, [true, false]),
      () => x,
      () => x,
    ),
  ).toThrow(/differs between the components/);
});

describe('remat', () => {
  const setUp = () => {
    const w = ctx.variable(
      Array.from({ length: 16 }, (_, i) => Array.from({ length: 16 }, (_, j) => Math.sin(i * 16 + j) / 3)),
    );
    const x = ctx.tensor(
      Float32Array.from({ length: 1024 * 16 }, (_, i) => Math.cos(i)),
      { shape: [1024, 16] },
    );
    const block = (h) => [0, 1, 2, 3, 4, 5].reduce((h) => tanh(matMul(h, w)), h);
    const gradientWith = (layer) => (x) =>
      grad(() => sum(square([0, 1, 2, 3].reduce((h) => ctx.tidy(() => layer(h)), x))))(w);
    return { w, x, block, gradientWith };
  };

  test('gives the same gradient with a lower peak', async () => {
    const { x, block, gradientWith } = setUp();
    const peak = () => Object.values<any>(ctx.memory({ detail: true }).devices)[0].peakBytes;
    const lean = await gradientWith(remat(block))(x).data();
    const leanPeak = peak();
    (await gradientWith(block)(x).data()).forEach((value, i) => expect(lean[i]).toBeCloseTo(value, 3));
    expect(leanPeak).toBeLessThan(0.5 * peak());
  });

  test('is not merged away in a graph', async () => {
    const { x, block, gradientWith } = setUp();
    const [plain, lean] = [block, remat(block)].map((layer) => ctx.fn(gradientWith(layer)));
    const products = (f) => String(f.graph(x)).match(/MatMul/g)!.length;
    expect(products(lean)).toBe(products(plain) + 24);
    const expected = await plain(x).data();
    (await lean(x).data()).forEach((value, i) => expect(value).toBeCloseTo(expected[i], 3));
  });

  describe.each(Object.keys(PLACES))('on %s', (place) => {
    const SHAPES = {
      eager: remat,
      'around a traced function': (f) => remat(ctx.fn(f)),
      'inside a traced function': (f) => ctx.fn(remat(f)),
    };
    test.each(Object.keys(SHAPES))('%s, refuses any variable that was assigned, by whatever means', async (how) => {
      const device = await PLACES[place]();
      const variables = [{}, { trainable: false }, { dtype: 'int32', trainable: false }];
      for (const v of variables.map((options) => ctx.variable(2, { device, ...options }))) {
        const f = SHAPES[how]((x) => mul(x, cast(v, 'float32')));
        const gradientAfter = (between) => ctx.device(device, () => grad((x) => [f(x), between()][0])(ctx.tensor(1)));
        const bump = () => v.assignAdd(1);
        const traced = ctx.fn(bump);
        for (const change of [bump, traced, traced])
          expect(() => gradientAfter(change)).toThrow(/a variable was assigned/);
        const other = ctx.variable(0, { device });
        expect(await gradientAfter(() => other.assign(1)).array()).toBe(5);
      }
    });
  });

  test('has a second derivative, and refuses a variable that has changed', async () => {
    expect(await grad(grad(remat((x) => mul(square(x), x))))(ctx.tensor(2)).array()).toBe(12);
    const v = ctx.variable(2);
    const tape = ctx.tape();
    const y = tape.record(() => remat((x) => mul(x, square(v)))(ctx.tensor(1)));
    v.assign(5);
    expect(() => tape.gradient(y, v)).toThrow(/a variable was assigned/);
  });
});
