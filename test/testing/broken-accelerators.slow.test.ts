// The conformance kit catches a mistake in each optional part of the contract, and passes the same device without it.
import { wrapDevice, type Context, type Device } from 'tensoryard';
import { checkDevice, fakeDevice, formatReport, type Pattern } from 'tensoryard/testing';
import { describe, expect, test } from 'vitest';
import { open } from '../support/core.js';
import { compiling, device, donating, evicting, failingLate, halved, peer, refusing, staging } from './accelerators.js';

const FUSES = { fuses: true };
const GRAPH_ONLY = { kernels: undefined };

/** Only the check that is meant to catch it runs. */
const BROKEN: Record<string, [factory: () => Device, check: string, message: string]> = {
  'stores bfloat16 without saying so': [() => halved('bfloat16', undefined), 'storage/float32', 'should have 0.1'],
  'declares float16 but stores bfloat16': [
    () => halved('bfloat16', 'float16'),
    'storage/float32',
    'should have 1.0009',
  ],
  'declares bfloat16 but stores float16': [() => halved('float16', 'bfloat16'), 'storage/float32', 'has 0'],
  'keeps a bit less than it declares': [
    () => halved('bfloat16', 'bfloat16', 'drops a bit'),
    'storage/float32/rounding',
    'kept as bfloat16',
  ],
  'hides a wrong kernel behind its precision': [
    () => halved('bfloat16', 'bfloat16', 'is a tenth off'),
    'op/Exp',
    'should have',
  ],
  'accumulates in 16 bits': [() => halved('float16', 'float16', 'sums in 16 bits'), 'op/Sum/many-terms', 'has 4096'],
  'takes the bits of bfloat16 for numbers': [
    () => device({ dtypes: ['bfloat16'], kernels: { Neg: { run: ({ inputs: [x] }) => [x.payload.map((v) => -v)] } } }),
    'op/Neg/bfloat16',
    'should have',
  ],

  'compiles garbage': [() => compiling('returns garbage'), 'graph/Neg', 'has 666'],
  'is graph-only and compiles garbage': [() => compiling('returns garbage', GRAPH_ONLY), 'op/Neg', 'has 666'],
  'takes its first arguments for constants': [
    () => compiling('keeps its first arguments'),
    'graph/random',
    'in a second run',
  ],
  'reuses the output buffers of a program': [
    () => compiling('reuses its output buffers'),
    'graph/random',
    'in the first run',
  ],
  'caches constants by fingerprint': [
    () => compiling('caches constants by fingerprint'),
    'graph/random',
    'but other constants',
  ],
  'caches programs without their shapes': [() => compiling('caches programs by op names'), 'graph/other-shapes', ''],
  'compiles each op once, whatever its attributes': [
    () => compiling('ignores the attributes of later nodes'),
    'graph/MatMul',
    'of MatMul',
  ],
  'swaps the operands in a fused expression': [() => compiling('swaps fused operands', FUSES), 'graph/Sub', 'of Sub'],
  'drops the tail of a product': [() => compiling('drops a tail', FUSES), 'graph/fusion/tail', 'should have'],
  'drops the head of a reduction': [() => compiling('drops a head', FUSES), 'graph/fusion/head', 'of Sum'],
  'never frees a program': [() => compiling('never frees a program'), 'graph/leaks', 'programs'],

  'takes donatable for donated': [
    () => compiling('writes over what is only donatable'),
    'donation/random',
    'which was not donated',
  ],
  'transposes a donated input in place': [
    () => donating('transposes in place'),
    'donation/Transpose',
    'with every argument donated',
  ],
  'puts its result in a smaller donated input': [
    () => donating('writes over a broadcast input'),
    'donation/AddV2',
    'elements',
  ],
  'writes over an argument beside the donated one': [
    () => donating('takes one donation for both'),
    'donation/AddV2',
    'which was not donated',
  ],
  "writes over a variable's increment": [() => donating('takes one donation for both'), 'behaviour/updates', ''],

  "shares a peer's payload": [() => peer('shares the payload'), 'peers/copies', 'after its source was released'],
  'borrows without copying': [() => peer('borrows without copying'), 'peers/loans', 'after its source was released'],
  'sums for a maximum': [() => peer('sums for a maximum'), 'peers/collectives', 'allReduce max'],
  'reduces only two pieces': [() => peer('reduces only two pieces'), 'peers/collectives', 'over 3 devices'],
  'gathers backwards': [() => peer('gathers backwards'), 'peers/collectives', 'allGather'],
  'cuts a long broadcast short': [() => peer('broadcasts the wrong length'), 'peers/collectives', 'at [65536]'],
  'gives every device the same payload': [() => peer('gives all one result'), 'peers/collectives', 'on device 1'],
  'has a wrong allReduce of the older kind': [
    () => device({ family: 'acme', allReduce: (pieces) => pieces.map(({ payload }) => payload.slice()) }),
    'peers/collectives',
    'allReduce sum',
  ],

  'hides a late failure from sync': [
    () => failingLate('tells nobody'),
    'behaviour/late-failures',
    'ctx.sync() resolved',
  ],
  'computes with a failed tensor': [
    () => failingLate('does not pass it on'),
    'behaviour/late-failures',
    'the Neg of its result could be read',
  ],
  'calls a failed tensor ready': [
    () => failingLate('is always ready'),
    'behaviour/late-failures',
    'ready() of its result resolved',
  ],

  'overlaps its copies in one buffer': [
    () => staging({ independentCopies: true }, 'has one buffer'),
    'behaviour/independent-copies',
    'with other copies under way',
  ],
  'gives away a buffer that it reuses': [
    () => staging({ separateMemory: true }, 'has one buffer'),
    'behaviour/lent-memory',
    'separateMemory',
  ],
  'lends a buffer that it reuses': [
    () => staging({ hostMemory: true }, 'has one buffer'),
    'behaviour/lent-memory',
    'hostMemory',
  ],
  'runs kernels on evicted memory': [() => evicting('forgets it in kernels'), 'behaviour/eviction', 'mayEvict'],
  'fails to clear its caches': [() => device({ clearCaches: refusing }), 'behaviour/clear-caches', 'confused'],
  'has a summary that is no text': [
    () => device({ summary: (payload) => payload.length as never }),
    'behaviour/summary',
    'returned 70',
  ],
  'is always overloaded': [() => device({ load: () => NaN }), 'behaviour/load', 'NaN'],
};

describe('the kit catches a device that', () => {
  test.each(Object.entries(BROKEN))('%s', async (_, [factory, check, message]) => {
    const { failures } = await checkDevice(factory, { only: [check] });
    expect(failures).toContainEqual(expect.objectContaining({ message: expect.stringContaining(message) }));
  });
});

const LATER = ['graph', 'donation', 'peers', 'behaviour'];
const SOUND: Record<string, [factory: () => Device, ran: string, only?: Pattern[]]> = {
  float16: [() => halved('float16', 'float16'), 'storage/float32/rounding'],
  bfloat16: [() => halved('bfloat16', 'bfloat16'), 'op/Sum/float32/many-terms'],
  'graph-only': [() => compiling(undefined, GRAPH_ONLY), 'graph/random/float32/seed-5'],
  fusing: [() => compiling(undefined, FUSES), 'graph/fusion/head', ['graph', 'donation']],
  donating: [donating, 'donation/Transpose/float32', LATER],
  peer: [peer, 'peers/loans', ['peers']],
  'late-failing': [failingLate, 'behaviour/late-failures', LATER],
  overlapping: [
    () => staging({ independentCopies: true, separateMemory: true }),
    'behaviour/independent-copies',
    LATER,
  ],
  evicting: [evicting, 'behaviour/eviction', ['eviction']],
};

test.each(Object.entries(SOUND))('the %s device passes without its mistake', async (_, [factory, ran, only]) => {
  const ids = new Set<string>();
  const report = await checkDevice(factory, { only, onCheck: (id) => ids.add(id) });
  expect(report, formatReport(report)).toMatchObject({ failures: [], skips: [] });
  expect(ids).toContain(ran);
});

test('a compiler that declines everything is right, and the report says that it was not tried', async () => {
  const { failures, skips } = await checkDevice(() => device({ compile: async () => 'no room' }), { only: ['graph'] });
  expect(failures).toEqual([]);
  expect(skips).toContainEqual({
    id: 'graph/random/float32/seed-0',
    reason: expect.stringContaining('compile took no part'),
  });
});

test('the code printed for a graph repeats it', async () => {
  const [{ code }] = (await checkDevice(() => compiling('drops a tail', FUSES), { only: ['graph/fusion/tail'] }))
    .failures;
  const paste = async (made: Device) => {
    const [ctx, printed] = [await open(), [] as Float32Array[]];
    await ctx.register(made);
    await new Function('ctx', 'console', `return (async () => {${code}\n})()`)(ctx, {
      log: (data: Float32Array) => printed.push(data),
    });
    return [...printed[0].slice(0, 12)].map((x) => x + 0);
  };
  const expected = JSON.parse(/Expected result 0: (\[.*\])/.exec(code!)![1])
    .slice(0, 12)
    .map((x: number) => x + 0);
  expect(await paste(compiling(undefined, FUSES))).toEqual(expected);
  expect(await paste(compiling('drops a tail', FUSES))).not.toEqual(expected);
});

test('a fault in storage is not blamed on a kernel, a cache or the caller', async () => {
  const { failures } = await checkDevice(() => halved('bfloat16', undefined), {
    only: ['Neg/sample-0', 'aliasing', 'views'],
    tolerance: 0.1,
  });
  expect(failures.map(({ id }) => id)).toEqual(
    expect.arrayContaining(['op/Neg/float32/sample-0', 'behaviour/aliasing']),
  );
  for (const { message } of failures)
    expect(message).toMatch(/after nothing but copyIn and copyOut.*its precision must say/);
});

test('a wrapper is judged by the precision that the options give', async () => {
  const failures = async (precision?: { float32: 'float16' }) => {
    const setup = (ctx: Context) => ctx.register(fakeDevice({ precision: { float32: 'float16' } }));
    const only = ['storage/float32', 'op/Exp/float32'];
    return (await checkDevice(() => wrapDevice({ name: 'WRAP:0', over: 'GPU:0' }), { setup, only, precision }))
      .failures;
  };
  expect(await failures({ float32: 'float16' })).toEqual([]);
  expect(await failures()).not.toEqual([]);
});
