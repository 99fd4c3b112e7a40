// The members for accelerators, across a thread or a process.
import { parallelDevice } from 'tensoryard/devices/parallel';
import type { workerDevice } from 'tensoryard/devices/worker';
import { abs, add, cast, einsum, exp, floor, mul, neg } from 'tensoryard/ops';
import { expect, it } from 'vitest';
import { HELD } from './fixtures/npu.mjs';
import { failure, open } from './support';

export const NPU = new URL('fixtures/npu.mjs', import.meta.url);
const namesIn = ({ graphs }) => graphs.map(({ nodes }) => nodes.map(({ name }) => name).join());

export function carriesTheContract(make: typeof workerDevice): void {
  async function start(options?, rest?) {
    const ctx = await open();
    const definition = await make({ module: NPU, options, ...rest });
    const device: any = await ctx.register(definition);
    return { ctx, device, definition, on: (values) => ctx.tensor(values, { device }) };
  }

  it('carries narrow dtypes bit for bit, its precision, and properties that it learns by opening', async () => {
    const { ctx, device, definition } = await start();
    expect(definition.precision).toEqual({ float32: 'bfloat16' });
    expect(ctx.listDevices()[1].properties).toEqual({ model: 'Test NPU', driver: 'for NPU:0' });
    for (const length of [3, 65_536]) {
      const bits = Uint16Array.from({ length }, (_, i) => 65_535 - i);
      for (const dtype of ['float16', 'bfloat16'] as const) {
        const there = ctx.tensor(bits, { dtype, bits: true }).to(device);
        const back = there.to('CPU:0').dataSync({ bits: true });
        expect([back.constructor, Buffer.from(back.buffer).equals(Buffer.from(bits.buffer))]).toEqual([
          Uint16Array,
          true,
        ]);
      }
    }
    const bytes = ctx.tensor([-128, 127, -1], { dtype: 'int8', device });
    expect(bytes.dataSync()).toEqual(Int8Array.of(-128, 127, -1));
    expect(neg(cast(bytes, 'bfloat16')).dataSync()).toEqual(Float32Array.of(128, -127, 1));
  });

  it('compiles an eager op once, and a stretch with its constants and fingerprint', async () => {
    const { ctx, device, on } = await start();
    const [x, weights] = [on([1, -2]), on([3, 4])];
    expect([...neg(neg(neg(x))).dataSync()]).toEqual([-1, 2]);
    for (const f of [ctx.fn((x) => abs(mul(x, weights))), ctx.fn((x) => abs(mul(x, weights)))]) {
      for (let i = 0; i < 2; i++) expect([...f(x).dataSync()]).toEqual([3, 8]);
      f.dispose();
    }
    await ctx.sync();
    const seen = await device.seen();
    expect([namesIn(seen), seen.disposed]).toEqual([['Neg', 'Mul,Abs', 'Mul,Abs'], 2]);
    const [eager, first, second] = seen.graphs;
    expect(first.inputs.map(({ isConstant, constant }) => isConstant && constant).filter(Boolean)).toEqual([
      Float32Array.of(3, 4),
    ]);
    expect([first.fingerprint === second.fingerprint, first.fingerprint === eager.fingerprint]).toEqual([true, false]);
  });

  it('is a parallel component, eagerly and in a traced function', async () => {
    const { ctx, device, on } = await start();
    const parallel = await ctx.register(parallelDevice({ components: [device, 'CPU:0'] }));
    const parts = parallel.pack([on([1, 2]), ctx.tensor([10, 20])]);
    const step = (x) => neg(parallel.allReduce(mul(x, x)));
    for (const f of [step, ctx.fn(step)])
      expect(parallel.unpack(f(parts)).flatMap((sum) => [...sum.dataSync()])).toEqual([-101, -404, -101, -404]);
  });

  it('is asked what it compiles, and gets a composite op whole with its record', async () => {
    const { ctx, device, on } = await start({ takes: ['Einsum', 'Mul'], ignoresConstants: true });
    const x = on([1, 2]);
    expect([...einsum('i,i->', x, x).dataSync()]).toEqual([5]);
    expect(ctx.explain('Exp', [x]).declined?.why).toMatch(/compiler does not take Exp/);
    expect([
      ...ctx
        .fn((y) => mul(y, x))(on([2, 2]))
        .dataSync(),
    ]).toEqual([2, 4]);
    const seen = await device.seen();
    expect(namesIn(seen)).toEqual(['Einsum', 'Mul']);
    expect(seen.graphs[1].inputs.filter(({ isConstant }) => isConstant).map(({ constant }) => constant)).toEqual([
      undefined,
    ]);
  });

  it('may decline a graph, and a failure to compile poisons the outputs', async () => {
    const { ctx, device, on } = await start();
    let length = 0;
    const next = () => on(new Float32Array(++length));
    for (const how of ['silent', 'reason', 'unimplemented']) {
      await device.refuse(how);
      const x = next();
      expect([
        exp(x).dataSync()[0],
        ctx
          .fn((y) => neg(exp(y)))(x)
          .dataSync()[0],
      ]).toEqual([1, -1]);
      expect(ctx.explain('Exp', [x]).declined?.why).toMatch(
        how === 'silent' ? /declined$/ : /declined: it does not fit in SRAM$/,
      );
    }
    for (const how of ['throws', 'rejects', 'garbage']) {
      await device.refuse(how);
      for (const y of [exp(next()), ctx.fn((x) => neg(exp(x)))(next())]) {
        const error = await failure(() => y.dataSync());
        expect([error.code, error.hook]).toEqual([how === 'garbage' ? 'INTERNAL' : 'DATA_LOSS', 'compile']);
      }
      await ctx.sync();
    }
    await device.refuse(undefined);
    expect(exp(next()).dataSync()[0]).toBe(1);
  });

  it('may write over a donated input, unless another tensor shares its payload', async () => {
    const { ctx, device, on } = await start();
    const one = on([1, 1]);
    const variable = ctx.tidy(() => ctx.variable(on([0, 10])));
    const lastDonated = async () => (await ctx.sync(), await device.seen()).donated.at(-1);
    for (let i = 0; i < 3; i++) ctx.tidy(() => void variable.assignAdd(one));
    expect([await lastDonated(), (await device.seen()).live]).toEqual([1, 2]);

    // The device returns the input's payload from Floor, which only its own side knows.
    const alias = ctx.tidy(() => floor(variable));
    await ctx.sync();
    ctx.tidy(() => void variable.assignAdd(one));
    expect([await lastDonated(), ...alias.dataSync(), ...ctx.tidy(() => variable.read().dataSync())]).toEqual([
      0, 3, 13, 4, 14,
    ]);

    const step = ctx.fn((x) => add(neg(x), one), { donate: [0] });
    const y = step(on([5, 6]));
    expect([...y.dataSync(), await lastDonated()]).toEqual([-4, -5, 1]);
    expect((await device.seen()).graphs.at(-1).inputs.filter(({ donatable }) => donatable)).toHaveLength(1);
    for (const each of [y, alias, variable, one, step]) each.dispose();
    await ctx.clearCaches();
    expect((await device.seen()).live).toBe(0);
  });

  it('does not repeat a call that may have written over an input before the device was full', async () => {
    const { ctx, on } = await start({ room: 2 });
    const mirrored = ctx.tensor([7]);
    ctx.device('NPU:0', () => floor(mirrored)).dispose();
    const [sum] = ctx.fn((x) => [add(x, x), neg(x)], { donate: [0] })(on([1]));
    expect((await failure(() => sum.data())).code).toBe('RESOURCE_EXHAUSTED');
  });

  it('is not held back by independent copies, which may end or fail in any order', async () => {
    const { ctx, device, on } = await start({ independentCopies: true });
    const x = on([HELD.out]);
    const [slow, arriving] = [x.data(), on([HELD.in])];
    on([HELD.in]).dispose();
    x.dispose();
    expect([...neg(on([1])).dataSync()]).toEqual([-1]);
    expect(await device.letCopiesEnd()).toBe(3);
    expect([...(await slow), ...neg(arriving).dataSync()]).toEqual([HELD.out, -HELD.in]);

    const [read, lost] = [failure(() => on([HELD.out]).data()), on([HELD.in])];
    expect(await device.failCopies()).toBe(2);
    for (const error of [await read, await failure(() => neg(lost).data())])
      expect(error.message).toMatch(/the bus failed/);
    await ctx.sync();
    // The operand and result of the first neg, `arriving` and its result, and the tensor that could not be read.
    expect((await device.seen()).live).toBe(5);
  });

  it('is lost if an independent read never ends', async () => {
    const { on } = await start({ independentCopies: true }, { timeoutMs: 700 });
    const error = await failure(() => on([HELD.out]).dataSync());
    expect([error.code, error.message]).toEqual(['DEADLINE_EXCEEDED', expect.stringMatching(/did not finish CopyOut/)]);
  });
}
