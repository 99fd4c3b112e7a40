import { inspect } from 'node:util';
import type { Literal } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { identity, mean, range, reshape } from 'tensoryard/ops';
import { describe, expect, test, vi } from 'vitest';
import { expectNoLeaks, expectTensor, expectThrow, full, keepBusy, open, poisoned } from '../support/core.js';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

describe('values', () => {
  test.each<[string, Literal, unknown]>([
    ['float32', [-0, NaN, Infinity], Float32Array.of(-0, NaN, Infinity)],
    ['float64', Float64Array.of(Number.MIN_VALUE), Float64Array.of(Number.MIN_VALUE)],
    ['int32', Int16Array.of(-7), Int32Array.of(-7)],
    ['int64', [-(2n ** 63n), 2n ** 63n - 1n], BigInt64Array.of(-(2n ** 63n), 2n ** 63n - 1n)],
    ['uint8', Buffer.from([0, 255]), Uint8Array.of(0, 255)],
    ['bool', [true, false], Uint8Array.of(1, 0)],
    ['string', ['', 'é'], ['', 'é']],
    ['float32', [], new Float32Array()],
  ])('%s survives a queued copy between devices: %o', async (dtype, values, data) => {
    const ctx = await open();
    keepBusy(ctx, 'CPU:1', 256);
    const tensor = ctx.execute('Tile', [ctx.tensor(values, { device: 'CPU:1' }), [1]])[0].to('CPU:2');
    expect(tensor.dtype).toBe(dtype);
    expect(await tensor.data()).toEqual(data);
  });

  test('shared and offset views are copied in, and reads are copied out', async () => {
    const ctx = await open();
    const view = new Float32Array(new SharedArrayBuffer(16), 4, 2).fill(3);
    const tensor = ctx.tensor(view, { shape: [2, 1] });
    view.fill(0);
    const read = (await tensor.data()) as Float32Array;
    expect(read.buffer).toEqual(Float32Array.of(3, 3).buffer);
    read.fill(0);
    await expectTensor(tensor, 'CPU:0', [[3], [3]]);
  });

  test("a shape is frozen, and is not the caller's array", async () => {
    const shape = [2];
    const tensor = (await open()).tensor([1, 2], { shape });
    shape[0] = 5;
    expect([tensor.shape, Object.isFrozen(tensor.shape)]).toEqual([[2], true]);
  });
});

describe('adopt', () => {
  test('uses the memory in place where it can, until the last tensor on it goes', async () => {
    const ctx = await open();
    await addAcme(ctx, { adopt: ({ data }) => ({ data }), copyOut: ({ data }) => data });
    const [memory, deallocator] = [Float32Array.of(1, 2), vi.fn()];
    const alias = ctx.tidy(() => identity(ctx.adopt(memory, { device: 'ACME:0', deallocator })));
    memory[0] = 5;
    await expectTensor(alias, 'ACME:0', [5, 2]);
    expect(deallocator).not.toHaveBeenCalled();
    alias.dispose();
    await ctx.close();
    expect(deallocator).toHaveBeenCalledOnce();
  });

  test('elsewhere copies the memory and gives it back at once', async () => {
    const ctx = await open();
    const memory = Float32Array.of(1, 2);
    const deallocator = vi.fn(() => void memory.fill(0));
    const tensor = ctx.adopt(memory, { shape: [1, 2], deallocator });
    await expectTensor(tensor, 'CPU:0', [[1, 2]]);
    tensor.dispose();
    expect(deallocator).toHaveBeenCalledOnce();
    await expectNoLeaks(ctx);
  });

  test.each([{ shape: [3] }, { dtype: 'int32' as const }, { device: 'GPU:0' }])(
    'gives it back when %o is refused',
    async (options) => {
      const [ctx, deallocator] = [await open(), vi.fn()];
      expectThrow(() => ctx.adopt(Float32Array.of(1, 2), { ...options, deallocator }), 'INVALID_ARGUMENT');
      expect(deallocator).toHaveBeenCalledOnce();
    },
  );
});

describe('printing', () => {
  test('shows dtype, shape, device and values', async () => {
    const ctx = await open();
    await addWrapper(ctx, 'WRAP:0');
    const matrix = ctx.tensor([0.1, -0, 3, 4], { shape: [2, 2], device: 'WRAP:0' });
    expect(inspect(matrix)).toBe('Tensor float32[2,2] on WRAP:0\n[[0.1, -0],\n [3, 4]]');
    expect(inspect(ctx.variable([true]))).toBe('Variable bool[1] on CPU:0 [true]');
    expect(`${matrix}`).toBe('Tensor float32[2,2] on WRAP:0');
    expect(JSON.parse(JSON.stringify(matrix))).toEqual({ dtype: 'float32', shape: [2, 2], device: full('WRAP:0') });
  });

  test('waits for a thread, and cuts large tensors short', async () => {
    const ctx = await open();
    expect(inspect(mean(keepBusy(ctx, 'CPU:0')))).toBe('Tensor float32[] on CPU:0 512');
    expect(inspect(range(ctx, 0, 1000))).toContain('[0, 1, 2, ..., 997, 998, 999]');
    expect(inspect(reshape(range(ctx, 0, 2 ** 16), Array(16).fill(2))).length).toBeLessThan(5000);
  });

  test('says why there are no values, and never throws', async () => {
    const ctx = await open();
    await addAcme(ctx, { delay: randomDelay(1) });
    const [gone, pending] = [ctx.tensor(1), ctx.tensor(1, { device: 'ACME:0' })];
    gone.dispose();
    expect(inspect(gone)).toContain('<disposed>');
    expect(inspect(poisoned(ctx))).toContain('<INVALID_ARGUMENT: FloorDiv');
    expect(inspect(pending)).toContain('await its data');
    await ctx.close();
    expect(inspect(pending)).toContain('<context closed>');
  });
});

test('a Buffer is copied even when its upload has to wait for room', async () => {
  const ctx = await open();
  await ctx.register(cpuDevice({ name: 'SMALL:0', threads: 1, memoryLimit: 3 << 20 }));
  keepBusy(ctx, 'SMALL:0').dispose();
  const bytes = Buffer.alloc(2 << 20, 7);
  const tensor = ctx.tensor(bytes, { device: 'SMALL:0' });
  bytes.fill(0);
  expect((await tensor.data())[0]).toBe(7);
});
