import { defineDevice, StatusError, type DeviceHost } from 'tensoryard';
import { add, cast, exp, identity, less, matMul, mul, neg, reshape, square, sum } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import {
  expectNoLeaks,
  expectReject,
  expectTensor,
  expectThrow,
  full,
  gate,
  keepBusy,
  memoryOn,
  open,
} from '../support/core.js';
import { acmeDevice, addAcme, addBox, randomDelay, runUnboxed } from '../support/core-devices.js';

const device = 'ACME:0';

describe('kernels', () => {
  test('a device with one kernel runs a whole model', async () => {
    const ctx = await open();
    const acme = await addAcme(ctx, { runs: ['Neg'] });
    await expectTensor(sum(neg(matMul(ctx.tensor([[1, 2]], { device }), [[3], [4]]))), device, -11);
    expect(acme.calls.filter((call) => !call.startsWith('copy'))).toEqual(['Neg']);
  });

  test('a decomposition runs on the device, even without fallback', async () => {
    const ctx = await open({ fallback: false });
    const acme = await addAcme(ctx);
    await expectTensor(square(ctx.tensor(3, { device })), device, 9);
    expect(acme.calls).toEqual(['copyIn', 'Mul', 'copyOut']);
  });

  test('a kernel declines by dtype, or by its own supports with a reason', async () => {
    const ctx = await open({ fallback: false });
    await addAcme(ctx, {
      kernels: {
        Exp: { dtypes: ['float32'] },
        MatMul: { supports: ({ attrs }) => !attrs.transpose_a || 'no transposes' },
      },
    });
    const x = ctx.tensor([[2]], { device });
    await expectTensor(matMul(x, x), device, [[4]]);
    expectThrow(() => matMul(x, x, { transposeA: true }), 'INVALID_ARGUMENT', 'no transposes');
    expectThrow(
      () => exp(ctx.tensor(1, { dtype: 'float64', device })),
      'INVALID_ARGUMENT',
      'takes float32, not float64',
    );
  });

  test('kernels come before execute, which takes what supports accepts', async () => {
    const ctx = await open();
    await addAcme(ctx, {
      supports: ({ name }) => name !== 'Exp',
      execute: () => [{ data: Float32Array.of(42) }],
      copyOut: ({ data }) => data,
    });
    const x = ctx.tensor(0, { device });
    expect([add(x, 5), sum(x), exp(x)].map((result) => result.dataSync()[0])).toEqual([5, 42, 1]);
  });

  test('what a device does not store stays on the host', async () => {
    const ctx = await open();
    await addAcme(ctx, { dtypes: ['float32'], runs: ['Less'] });
    const smaller = less(ctx.tensor(1, { device }), 2);
    await expectTensor(smaller, 'CPU:0', true);
    await expectTensor(ctx.tensor('text', { device }), 'CPU:0', 'text');
    await expectTensor(
      ctx.device(device, () => cast(smaller, 'float32')),
      device,
      1,
    );
    expectThrow(() => smaller.to(device), 'INVALID_ARGUMENT', 'does not store bool', 'float32');
  });

  test('a misspelt kernel name draws a warning', async () => {
    const warnings: string[] = [];
    await addAcme(await open({ onWarning: (message) => warnings.push(message) }), { runs: ['Matmul'] });
    expect(warnings).toEqual([expect.stringContaining('meant for MatMul')]);
  });
});

describe.each([
  ['a device that answers at once', undefined],
  ['an asynchronous device', randomDelay(7)],
])('%s', (_name, delay) => {
  test('gets its calls in order, on live payloads, and each payload is released once', async () => {
    const ctx = await open();
    const acme = await addAcme(ctx, { delay });
    const reads = Array.from({ length: 30 }, (_, i) =>
      ctx.tidy(() => {
        const x = ctx.tensor(i, { device });
        return [neg(mul(x, x)).array()];
      }),
    );
    expect(await Promise.all(reads.flat())).toEqual(reads.map((_, i) => -(i * i)));
    await expectNoLeaks(ctx);
    expect(acme.calls).toEqual(reads.flatMap(() => ['copyIn', 'Mul', 'Neg', 'copyOut']));
    expect([acme.faults, acme.live.size]).toEqual([[], 0]);
  });

  test("may return an input's payload, which then lives as long as either tensor", async () => {
    const ctx = await open();
    const acme = await addAcme(ctx, { delay, kernels: { Abs: { run: ({ inputs }) => [inputs[0].payload] } } });
    const same = ctx.tidy(() => ctx.execute('Abs', ctx.execute('Abs', [ctx.tensor(1, { device })]))[0]);
    await expectTensor(same, device, 1);
    same.dispose();
    await expectNoLeaks(ctx);
    expect([acme.faults, acme.live.size]).toEqual([[], 0]);
  });

  test('shares storage for Identity and Reshape, without a kernel', async () => {
    const ctx = await open({ fallback: false });
    await addAcme(ctx, { delay, runs: [] });
    await expectTensor(identity(reshape(ctx.tensor([1, 2], { device }), [2, 1])), device, [[1], [2]]);
    expect(memoryOn(ctx, device)).toMatchObject({ buffers: 1, bytes: 8 });
  });

  test('shares no array with the caller', async () => {
    const ctx = await open();
    await addAcme(ctx, { delay });
    const values = Float32Array.of(1, 2);
    const tensors = [ctx.tensor(values, { device }), ctx.tensor(values, { device })];
    values.fill(0);
    for (const tensor of tensors) {
      ((await tensor.data()) as Float32Array).fill(9);
      await expectTensor(tensor, device, [1, 2]);
    }
  });

  test('has its remaining payloads released at close, and is then disposed', async () => {
    const ctx = await open();
    const acme = await addAcme(ctx, { delay });
    const y = neg(ctx.tensor(1, { device }));
    await ctx.close();
    y.dispose();
    expect(acme).toMatchObject({ calls: ['copyIn', 'Neg'], faults: [], disposals: 1 });
  });
});

describe('optional members', () => {
  test('devices of one family copy directly', async () => {
    const ctx = await open();
    const source = await addAcme(ctx, { family: 'acme' });
    await addAcme(ctx, {
      name: 'ACME:1',
      family: 'acme',
      copyFrom: ({ payload }) => ({ data: payload.data.slice() }),
      copyOut: ({ data }) => data,
    });
    await expectTensor(ctx.tensor([1, 2], { device }).to('ACME:1'), 'ACME:1', [1, 2]);
    expect(source.calls).toEqual(['copyIn']);
  });

  test('a device with its own queue can be read synchronously through defer and watch', async () => {
    const ctx = await open();
    await addAcme(ctx, {
      copyOut({ data }, _spec, host) {
        const result = host.defer<typeof data>();
        let polls = 0;
        host.watch(() => ++polls < 3 || (result.resolve(data), false));
        return result;
      },
    });
    expect(neg(ctx.tensor(1, { device })).dataSync()).toEqual(Float32Array.of(-1));
  });

  test('sync waits for the queue of a device, and reports what it has failed', async () => {
    const ctx = await open();
    const late = new StatusError('DATA_LOSS', 'bit flip');
    await addAcme(ctx, { sync: (host) => randomDelay(1)().then(() => void host.fail('Neg', late)) });
    expect(await expectReject(ctx.sync(), 'DATA_LOSS', 'bit flip')).toMatchObject({ op: 'Neg', device: full(device) });
  });
});

describe('a broken device', () => {
  test.each([
    ['no array', { data: Float32Array.of(1) }],
    ['too few outputs', []],
    ['nothing', undefined],
  ])('a kernel that returns %s poisons its output with INTERNAL', async (_name, result) => {
    const ctx = await open();
    await addAcme(ctx, { kernels: { Neg: { run: () => result as never } } });
    const error = await expectReject(neg(ctx.tensor(1, { device })).data(), 'INTERNAL', 'one item per output');
    expect(error).toMatchObject({ op: 'Neg', device: full(device), hook: 'run' });
  });

  test.each([[Float32Array.of(1, 2)], [Float64Array.of(1)], [[1]]])('copyOut giving %o is INTERNAL', async (data) => {
    const ctx = await open();
    await addAcme(ctx, { copyOut: () => data as never });
    await expectReject(neg(ctx.tensor(1, { device })).data(), 'INTERNAL', 'Float32Array', 'the Neg kernel');
  });

  test('whatever a member throws is stamped with op, device and hook', async () => {
    const ctx = await open();
    const cause = new TypeError('null pointer');
    await addAcme(ctx, {
      kernels: { Neg: { run: () => Promise.reject(cause) }, Exp: { supports: () => expect.unreachable() } },
    });
    const x = ctx.tensor(1, { device });
    expect(await expectReject(neg(x).data(), 'UNKNOWN', 'Neg', device, 'null pointer')).toMatchObject({
      hook: 'run',
      cause,
    });
    expect(expectThrow(() => exp(x), 'UNKNOWN')).toMatchObject({ op: 'Exp', hook: 'supports' });
  });

  test('a release that throws is reported by sync', async () => {
    const ctx = await open();
    await addAcme(ctx, { release: () => expect.unreachable('double free') });
    ctx.tensor(1, { device }).dispose();
    await expectReject(ctx.sync(), 'UNKNOWN', 'release', 'double free');
  });

  test('a custom output of the wrong shape is INTERNAL, and is freed', async () => {
    const ctx = await open();
    await addBox(ctx, { execute: (op, host) => runUnboxed({ ...op, name: 'Size', attrs: {} }, host) });
    expectThrow(() => ctx.device('BOX:0', () => ctx.execute('Neg', [[1, 2]])), 'INTERNAL', 'must be float32[2]');
    await expectNoLeaks(ctx);
  });

  test.each([
    [{ name: undefined }, 'name is missing'],
    [{ kind: 'virtual' }, "'physical', 'custom'"],
    [{ dtypes: ['float8'] }, 'float8'],
    [{ kernels: { Neg: { dtype: ['float32'], run: () => [] } } }, "unknown option 'dtype'"],
    [{ pin: () => true }, "set kind: 'custom'"],
    [{ supports: () => true }, 'no execute'],
  ])('the definition %o is refused', (members, fragment) => {
    expectThrow(() => defineDevice({ ...acmeDevice().device, ...members } as never), 'INVALID_ARGUMENT', fragment);
  });
});

describe('a lost device', () => {
  test('fails its pending and later calls, and leaves the others working', async () => {
    const ctx = await open();
    let host!: DeviceHost;
    await addAcme(ctx, { delay: () => gate().passed, open: (given) => void (host = given) });
    const x = ctx.tensor(1, { device });
    const pending = neg(x).to('CPU:1').data();
    host.lost('the cable is out');
    await expectReject(pending, 'UNAVAILABLE', device, 'the cable is out');
    await expectReject(ctx.tensor(2, { device }).data(), 'UNAVAILABLE', 'the cable is out');
    expect(ctx.listDevices().map(({ state }) => state)).toEqual(['ready', 'ready', 'ready', 'lost']);
    await expectTensor(neg(ctx.tensor(1, { device: 'CPU:1' })), 'CPU:1', -1);
  });

  test('is what a device becomes when a promise outlasts timeoutMs', async () => {
    const ctx = await open({ timeoutMs: 50 });
    await addAcme(ctx, { kernels: { Neg: { run: () => new Promise(() => {}) } } });
    await expectReject(neg(ctx.tensor(1, { device })).data(), 'DEADLINE_EXCEEDED', 'Neg', '50 ms');
    expect(ctx.listDevices().at(-1)!.state).toBe('lost');
  });

  test('is what a CPU device becomes when one op outlasts timeoutMs, and its copies fail with it', async () => {
    const ctx = await open({ timeoutMs: 50 });
    const product = keepBusy(ctx, 'CPU:1', 4096);
    await expectReject(product.ready(), 'DEADLINE_EXCEEDED', 'CPU:1', 'raise timeoutMs');
    await expectReject(sum(product).to('CPU:2').data(), 'DEADLINE_EXCEEDED', 'CPU:1');
    await expectTensor(neg(ctx.tensor(1, { device: 'CPU:2' })), 'CPU:2', -1);
  });

  test('is not what a failed kernel makes of it', async () => {
    const ctx = await open();
    await addAcme(ctx, { kernels: { Exp: { run: () => Promise.reject(new StatusError('ABORTED', 'too hot')) } } });
    const x = ctx.tensor(1, { device });
    await expectReject(exp(x).ready(), 'ABORTED', 'too hot');
    await expectTensor(neg(x), device, -1);
  });
});

test('a load member that throws loses the device', async () => {
  const ctx = await open();
  await addAcme(ctx, {
    load() {
      throw new Error('no figure');
    },
  });
  const read = async () => ctx.tensor(1, { device: 'ACME:0' }).data();
  await expectReject(read(), 'UNAVAILABLE', 'no figure');
});
