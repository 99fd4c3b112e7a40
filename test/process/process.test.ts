import { parallelDevice } from 'tensoryard/devices/parallel';
import { processDevice } from 'tensoryard/devices/worker';
import { abs, add, exp, neg } from 'tensoryard/ops';
import { profiler } from 'tensoryard/plugins/profiler';
import { describe, expect, it } from 'vitest';
import { failure, open } from '../plugins/support.js';
import { DRIVER, exists, inProcess } from './support.js';

describe('processDevice', () => {
  it('runs a module in a process with its own environment, and ends that on closing', async () => {
    const { ctx, device, x } = await inProcess({}, { env: { BOARD: '3', HOME: undefined } });
    const pid = await device.pid();
    expect(pid).not.toBe(process.pid);
    expect(await Promise.all(['BOARD', 'HOME', 'PATH'].map((name) => device.env(name)))).toEqual([
      '3',
      undefined,
      process.env.PATH,
    ]);

    const y = ctx.tidy(() => Array.from({ length: 3000 }).reduce((sum: any) => add(neg(neg(sum)), x), x) as typeof x);
    expect([y.device, ...y.dataSync()]).toEqual([device.name, 3001, 6002]);
    expect(neg(exp(x)).dataSync()[0]).toBeCloseTo(-Math.E);

    for (const data of [
      Float64Array.of(-0, NaN, 5e-324),
      BigInt64Array.of(-(2n ** 63n)),
      ['', '\ud800é'],
      new Float32Array(0),
      new Int32Array(5000).fill(7),
    ])
      expect(ctx.tensor(data, { device }).dataSync()).toEqual(data);
    const value = { map: new Map([[1n, Uint8Array.of(1, 2, 3).subarray(1)]]), view: new DataView(new ArrayBuffer(2)) };
    expect(await device.echo(value)).toEqual(value);
    for (const call of [
      () => device.echo(() => 1),
      () => device.echo(new Int32Array(new SharedArrayBuffer(4))),
      () => device.shared(),
    ])
      expect((await failure(call)).code).toBe('INVALID_ARGUMENT');

    const profile = profiler();
    await ctx.use(profile);
    neg(x);
    await ctx.sync();
    expect(profile.rows().map(({ op }) => op)).toEqual(['Neg']);
    await ctx.close();
    expect(exists(pid)).toBe(false);
  });

  it('is a parallel component, whose crash fails a collective but not the program', async () => {
    const { ctx, device } = await inProcess({ onAbs: 'segfaults', isAsync: true });
    const parallel = await ctx.register(parallelDevice({ components: [device, 'CPU:0'] }));
    const parts = parallel.pack([ctx.tensor([1, 2], { device }), ctx.tensor([10, 20])]);
    const sums = parallel.unpack(parallel.allReduce(neg(parts)));
    expect(sums.flatMap((sum) => [...sum.dataSync()])).toEqual([-11, -22, -11, -22]);

    const error = await failure(() => parallel.unpack(parallel.allReduce(neg(abs(neg(parts)))))[1].dataSync());
    expect([error.code, error.message]).toEqual(['UNAVAILABLE', expect.stringMatching(/SIGSEGV.*running Abs/)]);
    expect([...neg(ctx.tensor([1])).dataSync()]).toEqual([-1]);
  });

  it.each([
    [{ module: DRIVER, env: { A: 1 } }, /env/],
    [{ module: DRIVER, env: { 'A=B': '' } }, /env/],
    [{ module: DRIVER, guard: true }, /unknown option 'guard'/],
    [{ module: DRIVER, options: { f() {} } }, /plain data/],
    [{ module: DRIVER, options: new Int32Array(new SharedArrayBuffer(4)) }, /Shared memory/],
  ])('refuses bad options (%#)', async (options, message) => {
    const ctx = await open();
    const error = await failure(() => ctx.register(processDevice(options as never)));
    expect([error.code, error.message]).toEqual(['INVALID_ARGUMENT', expect.stringMatching(message)]);
  });
});
