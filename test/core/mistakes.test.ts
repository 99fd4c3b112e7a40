import { createContext, StatusError } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, randomNormal, zeros } from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { expectNoLeaks, expectReject, expectThrow, open } from '../support/core.js';

/** A mistake, then the parts of the message that say what was given and what to do. */
type Mistake = [name: string, make: (ctx: any) => unknown, given: string, remedy: string];

const endless: unknown[] = [];
endless.push(endless);

test.each<Mistake>([
  ['a misspelt device', (ctx) => ctx.device('CUP:0', () => 1), 'CUP:0', 'a type among CPU'],
  [
    'options for a dtype',
    (ctx) => zeros(ctx, [2], { device: 'CPU:1' } as never),
    "dtype is { device: 'CPU:1' }",
    'ctx.device',
  ],
  ['a function to explain', (ctx) => ctx.explain(add, []), 'explain: the op is [Function', "such as 'MatMul'"],
  ['a context for an operand', (ctx) => add(ctx, ctx.tensor(1)), 'the value is a context,', 'Give numbers'],
  ['a number for a device', (ctx) => ctx.tensor(1).to(0), 'is 0', "such as 'CPU:0'"],
  ['an undefined scope', (ctx) => ctx.device(undefined, () => 1), 'missing', 'Give a device name'],
  ['a scope without a function', (ctx) => ctx.device('CPU:0'), 'missing', 'Give a function'],
  ['a promise for tidy', (ctx) => ctx.tidy(Promise.resolve()), 'an unawaited promise', 'Give a function'],
  ['a ragged array', (ctx) => ctx.tensor([[1, 2], [3]]), 'values[1] has length 1', 'same length'],
  ['an array among numbers', (ctx) => ctx.tensor([1, [2]]), 'values[1] has length 1', 'same length'],
  ['a ragged operand', (ctx) => add(ctx.tensor(1), [[1], []]), 'input 1', 'same length'],
  ['an array inside itself', (ctx) => ctx.tensor(endless), 'nested over 32', 'inside itself'],
  ['mixed values', (ctx) => ctx.tensor([1, 'a']), "values[1] is 'a'", 'Give numbers only'],
  ['a promise for values', (ctx) => ctx.tensor(Promise.resolve([1])), 'an unawaited promise', 'Await it'],
  [
    'a promise among devices',
    () => parallelDevice({ components: ['CPU:0', Promise.resolve() as never] }),
    'an array with an unawaited promise',
    'ctx.register',
  ],
  ['a device that is not registered', (ctx) => ctx.tensor(1, { device: 'ACME:0' }), 'ACME', 'a registered device'],
  ['no seed', (ctx) => randomNormal(ctx, [2], undefined as never), 'the seed is missing', 'a whole number'],
  ['no values', (ctx) => ctx.tensor(), 'undefined', 'Give numbers'],
  ['tensors as values', (ctx) => ctx.tensor([ctx.tensor(1)]), 'Tensor float32[]', 'stack'],
  ['a fraction as an integer', (ctx) => ctx.tensor(1.5, { dtype: 'int32' }), '1.5', 'whole numbers'],
  ['a byte out of range', (ctx) => ctx.tensor(256, { dtype: 'uint8' }), '256', 'from 0 to 255'],
  ['an unknown dtype', (ctx) => ctx.tensor(1, { dtype: 'float' }), "'float'", "'float32'"],
  ['a shape of another size', (ctx) => ctx.tensor([1, 2], { shape: [3] }), '[3] needs 3 values, but 2', 'Change'],
  ['a negative length', (ctx) => ctx.tensor([1], { shape: [-1] }), '-1', 'none negative'],
  ['a shape in place of options', (ctx) => ctx.tensor([1], [1]), '[ 1 ]', 'Give an object'],
  ['a misspelt option', (ctx) => ctx.tensor(1, { type: 'int32' }), "'type'", 'shape, dtype, device'],
  ['shapes that do not broadcast', (ctx) => add(ctx.tensor([1, 2]), [1, 2, 3]), '[2] and [3]', 'equal or 1'],
  ['mixed dtypes', (ctx) => add(ctx.tensor(1), ctx.tensor(1n)), 'int64', 'cast'],
  ['too few inputs', (ctx) => ctx.execute('AddV2', [1]), '1 input was given', 'Give ['],
  ['inputs outside an array', (ctx) => ctx.execute('Neg', ctx.tensor(1)), 'Tensor float32[]', 'Give an array'],
  [
    'a misspelt attribute',
    (ctx) => ctx.execute('MatMul', [[[1]], [[1]]], { transposeB: true }),
    'transposeB',
    'transpose_b',
  ],
  [
    'an attribute of the wrong type',
    (ctx) => ctx.execute('LeakyRelu', [1], { alpha: '1' }),
    "alpha is '1'",
    'a number',
  ],
  ['a missing attribute', (ctx) => ctx.execute('Cast', [1]), 'DstT is missing', 'Give it'],
  ['a dtype for a tensor made variable', (ctx) => ctx.variable(ctx.tensor(1), { dtype: 'int32' }), 'dtype', 'Cast'],
  ['an unknown copy policy', (ctx) => ctx.copyPolicy('loud', () => 1), "'loud'", "'warn'"],
  ['watching a number', (ctx) => ctx.tape().watch(1), '1 is not a tensor', 'ctx.tensor'],
  ['a logging sink that is no function', () => loggingDevice({ sink: 'out' } as never), "'out'", 'Give a function'],
  ['a negative memory limit', () => cpuDevice({ name: 'CPU:5', memoryLimit: -1 }), '-1', 'whole number'],
  ['an unknown status code', () => new StatusError('OOPS' as never, ''), 'OOPS', 'INVALID_ARGUMENT'],
])('%s throws at the call', async (_name, make, given, remedy) => {
  const ctx = await open();
  expectThrow(() => ctx.tidy(() => make(ctx)), 'INVALID_ARGUMENT', given, remedy);
  await expectNoLeaks(ctx);
});

test.each<Mistake>([
  ['no CPU devices', () => createContext({ cpus: 0 }), 'cpus is 0', 'from 1'],
  ['a misspelt context option', () => createContext({ cpu: 2 } as never), "'cpu'", 'cpus'],
  ['a malformed default device', () => createContext({ defaultDevice: 'CPU:x' }), 'CPU:x', 'Write TYPE:index'],
  ['a factory that was not called', (ctx) => ctx.register(loggingDevice), 'loggingDevice', 'Call the factory'],
  [
    'a controller for a signal',
    (ctx) => ctx.tensor(1).data({ signal: new AbortController() }),
    'AbortController',
    'an AbortSignal',
  ],
  ['syncing a missing device', (ctx) => ctx.sync({ device: 'CPU:9' }), 'CPU:9', 'CPU:0, CPU:1'],
  ['a negative deadline', (ctx) => ctx.close({ timeoutMs: -1 }), '-1', 'positive'],
])('%s rejects', async (_name, make, given, remedy) => {
  await expectReject(make(await open()) as Promise<unknown>, 'INVALID_ARGUMENT', given, remedy);
});

test('a tensor of another context is refused', async () => {
  const [ctx, other] = [await open(), await open()];
  const error = expectThrow(
    () => add(ctx.tensor(1), other.tensor(1)),
    'INVALID_ARGUMENT',
    'input 1',
    'another context',
  );
  expect(error.op).toBe('AddV2');
});

test('a result too large for any device is RESOURCE_EXHAUSTED', async () => {
  const ctx = await open();
  expectThrow(() => zeros(ctx, [2 ** 20, 2 ** 20]), 'RESOURCE_EXHAUSTED', '[1048576,1048576]');
  expectThrow(() => zeros(ctx, [2 ** 15, 2 ** 16]), 'RESOURCE_EXHAUSTED', 'no room');
});

const half = { Neg: { dtypes: ['float16'], run: () => [] } };
test.each([
  [{ kernel: half }, ['ACME:0 has a member named kernel. Is it meant to be kernels?']],
  [{ kernels: half }, [expect.stringContaining('ACME:0 has kernels for float16, which it does not store')]],
  [{ kernels: half, dtypes: ['float16'] }, []],
])('kernels that would never run get a warning (%#)', async (members, expected) => {
  const warnings: string[] = [];
  const ctx = await open({ onWarning: (text) => warnings.push(text) });
  await ctx.register({
    name: 'ACME:0',
    copyIn: ({ data }: any) => data,
    copyOut: (data: any) => data,
    ...members,
  } as any);
  expect(warnings).toEqual(expected);
});

test("a message names a device's handle, and does not list its members", async () => {
  const ctx = await open();
  const group = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  expectThrow(() => zeros(group as never, [2]), 'INVALID_ARGUMENT', 'the first argument is the handle of PARALLEL:0.');
});
