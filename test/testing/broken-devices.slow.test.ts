// The conformance kit catches each of these deliberately broken devices, with the check that is meant to.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { defineDevice, sameShape, StatusError, wrapDevice } from 'tensoryard';
import type { Device, Kernel, PhysicalDevice } from 'tensoryard';
import { checkDevice, type CheckDeviceOptions } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';

type Floats = Float32Array;
type Members<Payload = Floats> = Partial<PhysicalDevice<Payload>>;

const negate = (x: Floats): Floats => x.map((value) => -value);
const unary = (compute: (x: Floats) => Floats): Kernel<Floats> => ({
  run: ({ inputs }) => [compute(inputs[0].payload)],
});
const withNeg = (compute: (x: Floats) => Floats) => sound({ kernels: { Neg: unary(compute) } });
const never = () => new Promise<never>(() => undefined);

/** Each broken device is this one with one mistake. */
function sound<Payload = Floats>(members: Members<Payload> = {}): Device {
  const base = { name: 'ACME:0', dtypes: ['float32'], kernels: { Neg: unary(negate) } };
  const copies = { copyIn: ({ data }: any) => data, copyOut: (payload: Floats) => payload };
  return defineDevice({ ...base, ...copies, ...members } as PhysicalDevice);
}

/** A device with a queue of its own: it answers at once, and computes when it is flushed. */
function queueing(mistake?: 'reads early' | 'frees early' | 'runs backwards'): Device {
  const queue: (() => void)[] = [];
  const flush = () =>
    (mistake === 'runs backwards' ? queue.splice(0).reverse() : queue.splice(0)).forEach((job) => job());
  return sound({
    kernels: {
      Neg: unary((x) => {
        const out = new Float32Array(x.length);
        queue.push(() => out.set(negate(x)));
        return out;
      }),
    },
    copyOut: (payload) => (mistake === 'reads early' || flush(), payload),
    release(payload) {
      if (mistake === 'frees early') payload.fill(77);
      else if (mistake !== 'runs backwards') queue.push(() => payload.fill(77));
    },
    sync: flush,
  });
}

/** A device that counts its bytes. */
function counting(mistake?: 'keeps a temporary'): Device {
  let usedBytes = 0;
  const count = (data: Floats) => ((usedBytes += data.byteLength), data);
  return sound({
    copyIn: ({ data }) => count(data as Floats),
    kernels: { Neg: unary((x) => count(negate(mistake ? count(x.slice()) : x))) },
    release: (payload) => void (usedBytes -= payload.byteLength),
    memory: () => ({ usedBytes }),
  });
}

/** A device that cuts the right operand of a product into rows once, and keeps them. */
function multiplying(mistake?: 'ignores the shape'): Device {
  const packed = new WeakMap<Floats, Floats[]>();
  const MatMul: Kernel<Floats> = {
    supports: ({ attrs }) => !attrs.transpose_a && !attrs.transpose_b,
    run({ inputs: [a, { payload, shape }] }) {
      const [inner, columns] = shape;
      if (!packed.has(payload) || (!mistake && packed.get(payload)!.length !== inner))
        packed.set(
          payload,
          Array.from({ length: inner }, (_, k) => payload.slice(k * columns, (k + 1) * columns)),
        );
      const dot = (i: number, j: number) =>
        packed.get(payload)!.reduce((total, row, k) => total + a.payload[i * inner + k] * row[j], 0);
      return [new Float32Array(a.shape[0] * columns).map((_, at) => dot(Math.floor(at / columns), at % columns))];
    },
  };
  return sound({ kernels: { Neg: unary(negate), MatMul } });
}

/** A device that sums vectors, and rounds its total after each term. */
function summing(round: (total: number) => number): Device {
  const Sum: Kernel<Floats> = {
    supports: ({ inputs: [x], outputs: [y] }) => x.shape.length === 1 && y.shape.length === 0,
    run: ({ inputs: [x] }) => [Float32Array.of(x.payload.reduce((total, term) => round(total + term), 0))],
  };
  return sound({ kernels: { Neg: unary(negate), Sum } });
}

const timers: NodeJS.Timeout[] = [];
const sharedHeap = new Map<object, Floats>();
const QUICK = { timeoutMs: 1000 };

const BROKEN: Record<string, [factory: () => Device, id: RegExp, message: string, options?: CheckDeviceOptions]> = {
  'computes the wrong function': [() => withNeg((x) => x.map(Math.abs)), /^op\/Neg\/float32\/sample-0$/, 'should have'],
  'is off by one part in ten thousand': [() => withNeg((x) => x.map((v) => -v * 1.0001)), /^op\/Neg/, 'tolerance'],
  'drops the tail after its last whole vector': [
    () => withNeg((x) => x.map((v, i) => (x.length < 64 || i < (x.length & ~63) ? -v : 0))),
    /^op\/Neg\/float32\/shape-67$/,
    'at [64]',
  ],
  'indexes with 16 bits': [() => withNeg((x) => x.map((_, i) => -x[i & 0xffff])), /shape-70001$/, 'at [65536]'],
  'throws on an empty tensor': [
    () => withNeg((x) => (x.reduce((a, b) => a + b), negate(x))),
    /^op\/Neg\/float32\/shape-0$/,
    'empty array',
  ],
  'loses NaN': [
    () => sound({ kernels: { Relu: unary((x) => x.map((v) => (v > 0 ? v : 0))) } }),
    /^op\/Relu\/float32\/special-values$/,
    'should have NaN',
  ],
  'ignores broadcasting': [
    () => sound({ kernels: { AddV2: { run: ({ inputs: [x, y] }) => [x.payload.map((v, i) => v + y.payload[i])] } } }),
    /^op\/AddV2\/float32\/sample-1$/,
    'has NaN',
  ],
  'ignores an attribute': [
    () => sound({ kernels: { LeakyRelu: unary((x) => x.map((v) => (v < 0 ? 0.2 * v : v))) } }),
    /^op\/LeakyRelu\/float32\/sample/,
    'should have',
  ],
  'claims a dtype that its kernel cannot do': [
    () => sound({ dtypes: ['float32', 'float64'], kernels: { Neg: unary((x) => negate(Float32Array.from(x))) } }),
    /^op\/Neg\/float64/,
    'Float64Array',
  ],
  'has a wrong backward kernel': [
    () => sound({ kernels: { Tanh: unary((x) => x.map(Math.tanh)), TanhGrad: unary((y) => y.map((v) => 1 - v * v)) } }),
    /^gradient\/Tanh\/float32/,
    'the gradient for input 0',
  ],
  'returns two outputs for one': [
    () => sound({ kernels: { Neg: { run: ({ inputs: [x] }) => [negate(x.payload), negate(x.payload)] } } }),
    /^op\/Neg/,
    'one item per output',
  ],
  'overwrites its input': [
    () => withNeg((x) => (x.set(negate(x)), x.slice())),
    /^op\/Neg\/float32\/sample-0$/,
    'inputs are borrowed',
  ],
  'divides integers by zero without failing': [
    () =>
      sound({
        dtypes: ['int32'],
        kernels: {
          FloorDiv: {
            supports: ({ inputs: [x, y] }) => sameShape(x.shape, y.shape),
            run: ({ inputs: [x, y] }) => [x.payload.map((v, i) => Math.floor(v / y.payload[i]))],
          },
        },
      }),
    /^op\/FloorDiv\/int32\/bad-data-0$/,
    'gave a result for bad data',
  ],
  'stores int64 as doubles': [
    () =>
      sound<number[]>({
        dtypes: ['int64'],
        kernels: {},
        copyIn: ({ data }) => Array.from(data as BigInt64Array, Number),
        copyOut: (numbers) => BigInt64Array.from(numbers, BigInt),
      }),
    /^storage\/int64/,
    '9223372036854775807n',
  ],
  'loses the sign of zero': [
    () => sound({ copyIn: ({ data }) => (data as Floats).map((v) => v + 0) }),
    /^storage\/float32/,
    'should have -0',
  ],
  "keeps the caller's array": [() => sound({ hostMemory: true }), /^behaviour\/aliasing$/, "caller's array"],
  'scribbles on adopted memory': [
    () => sound({ adopt: ({ data }) => data as Floats, release: (payload) => void payload.fill(0) }),
    /^behaviour\/adoption$/,
    'adopted array',
  ],
  'reuses one buffer for its results': [
    () => {
      const scratch = new Float32Array(100_000);
      return withNeg((x) => (scratch.set(negate(x)), scratch.subarray(0, x.length)));
    },
    /^behaviour\/live-tensors$/,
    'after later ops',
  ],
  'takes shapes from its payloads': [
    () =>
      sound<{ data: Floats; columns: number }>({
        copyIn: ({ data, shape }) => ({ data: data as Floats, columns: shape.at(-1) ?? 1 }),
        copyOut: ({ data }) => data,
        kernels: {
          BiasAdd: {
            supports: ({ attrs }) => attrs.data_format === 'NHWC',
            run: ({ inputs: [{ payload: x }, { payload: bias }] }) => [
              { ...x, data: x.data.map((v, i) => v + bias.data[i % x.columns]) },
            ],
          },
        },
      }),
    /^behaviour\/views$/,
    'take shapes from the op',
  ],
  'caches its packed weights by payload alone': [
    () => multiplying('ignores the shape'),
    /^behaviour\/caches$/,
    'output 0 of MatMul',
  ],
  'keeps one float32 total in a sum': [() => summing(Math.fround), /^op\/Sum\/float32\/many-terms$/, 'tolerance 0.001'],
  'hands over one payload twice': [
    () => {
      const results = new WeakMap<Floats, Floats>();
      const cached = (x: Floats) => results.get(x) ?? results.set(x, negate(x)).get(x)!;
      return sound({ kernels: { Neg: unary(cached) }, release: () => undefined });
    },
    /^behaviour\/release$/,
    'release would get it twice',
  ],
  'throws from release': [
    () => sound({ release: (payload) => void (payload as any).free() }),
    /^storage\/float32/,
    'release failed on ACME:0',
  ],
  'reads before its queue has run': [() => queueing('reads early'), /^op\/Neg/, 'should have'],
  'frees ahead of its queue': [() => queueing('frees early'), /^behaviour\/order$/, 'inputs released without a wait'],
  'runs its queue out of order': [() => queueing('runs backwards'), /^behaviour\/order$/, 'in a chain'],
  'leaks a temporary': [() => counting('keeps a temporary'), /^behaviour\/leaks$/, 'usedBytes'],
  'is a wrapper that leaks tensors': [
    () => wrapDevice({ name: 'WRAP:0', execute: (op, next, host) => (op.inputs.forEach(host.retain), next(op)) }),
    /^behaviour\/leaks$/,
    'the bytes on physical devices',
    { only: ['behaviour/leaks'] },
  ],
  'stays broken after a failure': [
    () => {
      let failure: Error | undefined;
      const run: Kernel<Floats>['run'] = ({ inputs: [x, y] }) => {
        if (y.payload.includes(0)) failure = new StatusError('INVALID_ARGUMENT', 'division by zero');
        if (failure) throw failure;
        return [x.payload.map((v, i) => Math.floor(v / y.payload[i]))];
      };
      const supports: Kernel['supports'] = ({ inputs: [x, y] }) => sameShape(x.shape, y.shape);
      return sound({ dtypes: ['int32'], kernels: { FloorDiv: { supports, run } } });
    },
    /^behaviour\/errors$/,
    'division by zero',
  ],
  'shares a heap between its instances': [
    () =>
      sound<object>({
        kernels: {},
        copyIn({ data }) {
          const key = {};
          sharedHeap.set(key, data as Floats);
          return key;
        },
        copyOut: (key) => sharedHeap.get(key)!,
        dispose: () => sharedHeap.clear(),
      }),
    /^behaviour\/instances$/,
    'copyOut',
  ],
  'cannot be disposed unopened': [
    () => {
      let driver: { close(): void };
      return sound({ open: () => void (driver = { close() {} }), dispose: () => driver.close() });
    },
    /^behaviour\/refusal$/,
    'never opened',
  ],
  'leaves a timer running': [
    () => sound({ open: () => void timers.push(setInterval(() => undefined, 1000)) }),
    /^behaviour\/shutdown$/,
    'a timer',
    QUICK,
  ],
  'never finishes disposing': [
    () => sound({ dispose: never }),
    /^behaviour\/shutdown$/,
    'DEADLINE_EXCEEDED',
    { timeoutMs: 500, only: ['behaviour/shutdown'] },
  ],
  'never finishes an op': [() => sound({ kernels: { Neg: { run: never } } }), /^op\/Neg/, 'DEADLINE_EXCEEDED', QUICK],
  'loops for ever in a kernel': [
    () =>
      withNeg(() => {
        for (;;);
      }),
    /^op\/Neg/,
    'endless loop',
    QUICK,
  ],
  'loops for ever in supports': [
    () =>
      sound({
        kernels: {
          Erf: {
            ...unary(negate),
            supports() {
              for (;;);
            },
          },
        },
      }),
    /^op\/Erf/,
    'endless loop',
    QUICK,
  ],
  'never comes out of its factory': [never as never, /^behaviour\/open$/, 'The factory did not end', QUICK],
  'is no device': [() => ({ name: 'ACME:0' }) as Device, /^behaviour\/open$/, 'copyIn is missing'],
};

describe('the kit catches a device that', () => {
  test.each(Object.entries(BROKEN))('%s', async (_, [factory, id, message, options]) => {
    const { failures } = await checkDevice(factory, { only: [id], ...options }).finally(() =>
      timers.forEach(clearInterval),
    );
    expect(failures).toContainEqual(
      expect.objectContaining({ id: expect.stringMatching(id), message: expect.stringContaining(message) }),
    );
  });
});

test.each(
  Object.entries({
    plain: () => sound(),
    queueing: () => queueing(),
    counting: () => counting(),
    multiplying: () => multiplying(),
    summing: () => summing((total) => total),
    asynchronous: () => sound({ kernels: { Neg: { run: ({ inputs }) => nextTurn([negate(inputs[0].payload)]) } } }),
  }),
)('the %s device passes without its mistake', async (_, factory) => {
  const report = await checkDevice(factory);
  expect(report).toMatchObject({ failures: [], skipped: 0, coverage: { native: { Neg: ['float32'] } } });
});

test('a device that always hangs ends the run after three deadlines', async () => {
  const { failures, skips } = await checkDevice(() => sound({ copyIn: never }), { timeoutMs: 300 });
  expect(failures).toHaveLength(3);
  expect(skips.at(-1)).toEqual({ id: 'behaviour/shutdown', reason: 'the device hung or was lost 3 times' });
});
