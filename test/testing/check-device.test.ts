// The conformance kit's options and report.
import {
  API_VERSION,
  attr,
  defineDevice,
  defineOp,
  definePlugin,
  STANDARD_OPS,
  StatusError,
  type Device,
} from 'tensoryard';
import { mul } from 'tensoryard/ops';
import { assertConforms, checkDevice, fakeDevice, formatReport } from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { expectReject, open } from '../support/core.js';

function mapping(maps: Record<string, (x: number) => number>, members = {}): () => Device {
  const kernel = (f: (x: number) => number) => ({
    dtypes: ['float32'],
    run: (op: any) => [op.inputs[0].payload.map(f)],
  });
  const kernels: any = Object.fromEntries(Object.entries(maps).map(([op, f]) => [op, kernel(f)]));
  return () =>
    defineDevice({ name: 'ACME:0', copyIn: ({ data }) => data, copyOut: (data) => data, kernels, ...members });
}

const roughExp = mapping({ Exp: (x) => Math.exp(x) * 1.001, Neg: (x) => -x });

function triple(slope: number) {
  return defineOp({
    name: 'Triple',
    inputs: [{ name: 'x', type: 'T' }],
    attrs: { T: attr.type(['float32']) },
    infer: ({ inputs }) => [inputs[0]],
    reference: ({ inputs }) => [(inputs[0].data as Float32Array).map((x) => 3 * x)],
    gradient: (_, [dy]) => [() => mul(dy, slope)],
    samples: (dtype) => [{ inputs: [{ dtype, shape: [2], data: Float32Array.of(1, -2) }] }],
  });
}

test('the report says which ops are native, decomposed and fallen back', async () => {
  const report = await checkDevice(() => fakeDevice({ dtypes: ['float32'], supports: ['AddV2', 'Neg'] }));
  expect(report).toMatchObject({ device: 'GPU:0', failures: [], skipped: 0 });
  expect(report.coverage.native).toEqual({ AddV2: ['float32'], Neg: ['float32'] });
  expect(report.coverage.decomposed.Sub).toEqual(['float32']);
  expect(report.coverage.fallback.Sub).toEqual(['float64', 'int32', 'int64', 'uint8']);
  expect(report.coverage.fallback.MatMul).toContain('float32');
  expect(JSON.parse(JSON.stringify(report))).toEqual(report);
  expect(formatReport(report)).toContain('Native: 2 ops: Neg (float32), AddV2 (float32)');
  const counts = [...formatReport(report).matchAll(/^[\w ]+: (\d+) ops?/gm)].map(([, count]) => Number(count));
  expect([counts.pop(), counts.reduce((a, b) => a + b)]).toEqual([STANDARD_OPS.length, STANDARD_OPS.length]);
  expect(report.otherOps).toMatchObject({ sdk: expect.arrayContaining(['Reshape', 'Shape']), untried: [] });
  expect(formatReport(report)).toMatch(new RegExp(`GPU:0: ${report.passed} passed, 0 failed, 0 skipped$`));
  assertConforms(report);
});

test('skips are counted and listed with their reasons', async () => {
  const only = ['Exp', 'Neg'];
  const whole = await checkDevice(roughExp, { only });
  const skipping = await checkDevice(roughExp, { only, skip: { 'Exp/float32': 'a fast approximation' } });
  expect(skipping.failures).toEqual([]);
  expect(skipping.passed + skipping.skipped).toBe(whole.passed + whole.failures.length);
  expect(skipping.skips).toContainEqual({ id: 'gradient/Exp/float32/sample-0', reason: 'a fast approximation' });
  expect(formatReport(skipping)).toMatch(/Skipped op\/Exp\/float32\/sample-0 and \d+ more: a fast approximation/);
  expect((await checkDevice(roughExp, { only, skip: [/Exp/] })).skipped).toBe(skipping.skipped);
});

test('the most specific tolerance wins', async () => {
  const failures = async (tolerance: any) =>
    (await checkDevice(roughExp, { only: ['Exp'], tolerance })).failures.length;
  expect(await failures(0.01)).toBe(0);
  expect(await failures({ 'Exp/float32': 0.01, float32: 0 })).toBe(0);
  expect(await failures({ 'Exp/float32': 1e-4, float32: 1 })).toBeGreaterThan(0);
  expect(await failures({ Neg: 1 })).toBeGreaterThan(0);
});

test.each(['op/Exp/float32/sample-0', 'op/Exp/float32/shape-70001', 'gradient/Exp/float32/sample-0'])(
  'the code printed for %s repeats it',
  async (id) => {
    const report = await checkDevice(roughExp, { only: [id] });
    const [{ code }] = report.failures;
    expect(() => assertConforms(report)).toThrow(code!.split('\n')[1]);
    const paste = async (factory: () => Device): Promise<number[]> => {
      const [ctx, printed] = [await open(), [] as Float32Array[]];
      await ctx.register(factory());
      await new Function('ctx', 'console', `return (async () => {${code}\n})()`)(ctx, {
        log: printed.push.bind(printed),
      });
      return [...printed[0].slice(0, 20)];
    };
    const expected: number[] = JSON.parse(/Expected result 0: (\[.*\])/.exec(code!)![1]).slice(0, 20);
    expect(await paste(mapping({ Exp: Math.exp }))).toEqual(expected.map(Math.fround));
    expect(await paste(roughExp)).toEqual(expected.map((x) => expect.closeTo(x * 1.001, 4)));
  },
);

test("a device's own op is checked against its reference, and its gradient rule against differences", async () => {
  const failures = async (kernel: number, slope: number) =>
    (await checkDevice(mapping({ Triple: (x) => kernel * x }, { ops: [triple(slope)] }), { only: ['Triple'] }))
      .failures;
  expect(await failures(3, 3)).toEqual([]);
  expect((await failures(2, 3))[0].id).toBe('op/Triple/float32/sample-0');
  expect(await failures(3, 2)).toMatchObject([{ message: expect.stringContaining('gradient rule is wrong') }]);
});

test("a plugin's op and kernel are checked on the device", async () => {
  const plugin = definePlugin({
    name: 'triple',
    apiVersion: API_VERSION,
    async setup(host) {
      await host.registerOp(triple(3));
      await host.registerKernel({ op: 'Triple', deviceType: 'ACME', run: ({ inputs }) => [inputs[0].payload.slice()] });
    },
  });
  const report = await checkDevice(mapping({}), { context: { plugins: [plugin] }, only: ['Triple'] });
  expect(report.coverage.native).toEqual({ Triple: ['float32'] });
  expect(report.failures[0].id).toBe('op/Triple/float32/sample-0');
});

test('an instance of a class with private fields can be checked', async () => {
  class Board {
    readonly name = 'BOARD:0';
    #copies = 0;
    copyIn({ data }: any) {
      this.#copies++;
      return data;
    }
    copyOut = (data: any) => data;
    memory() {
      return { totalCopies: this.#copies };
    }
  }
  expect(await checkDevice(() => Object.freeze(new Board()))).toMatchObject({ failures: [], skipped: 0 });
});

test('a custom device declines an op by throwing UNIMPLEMENTED', async () => {
  const factory = () =>
    defineDevice<any>({
      kind: 'custom',
      name: 'BOX:0',
      copyIn: ({ data }) => data,
      copyOut: (data) => data,
      execute({ name }) {
        throw new StatusError('UNIMPLEMENTED', `no ${name} here`);
      },
    });
  const report = await checkDevice(factory, { only: ['storage', 'Erf'] });
  expect(report.failures).toEqual([]);
  expect(report.skips).toContainEqual({
    id: 'op/Erf/float32/sample-0',
    reason: expect.stringContaining('no Erf here'),
  });
});

test('mistakes in the arguments reject', async () => {
  const refused = (options: any, ...text: string[]) =>
    expectReject(checkDevice(roughExp, options), 'INVALID_ARGUMENT', ...text);
  await expectReject(checkDevice(roughExp() as never), 'INVALID_ARGUMENT', 'a function that makes a new device');
  await refused({ skips: [] }, 'unknown option');
  await refused({ skip: 'Exp' }, 'an array of patterns');
  await refused({ tolerance: { Exp: -1 } }, 'not negative');
  await refused({ precision: { float32: 'int8' } }, 'precision');
  await refused({ context: { cpu: 2 } }, 'unknown option');
  await refused({ only: ['exp'] }, 'matches no check');
  await refused({ only: ['Exp,Neg'] }, 'Commas do not separate');
  await expectReject(checkDevice(roughExp, { signal: AbortSignal.abort() }), 'CANCELLED');
});
