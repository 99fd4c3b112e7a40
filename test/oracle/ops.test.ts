// Every recorded case, on every kind of device: values, gradients and refusals, with no tensor left behind.
import { createContext, PRIMITIVE_OPS, type Context } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { HAS_BLAS } from '../blas/support.js';
import { referenceDevice, upload } from '../ops/support.js';
import { HAS_GPU } from '../support/gpu.js';
import { faultsOfOp, plain, RECORDED_OPS, type Target } from './faults.js';

const WITH_BLAS = 'a CPU device with a native BLAS';

const TARGETS: Record<string, (ctx: Context) => Promise<Target>> = {
  'the reference kernels': async (ctx) => plain(ctx, await ctx.register(referenceDevice('REFERENCE:0'))),
  'the primitives and decompositions': async (ctx) =>
    plain(ctx, await ctx.register(referenceDevice('PRIMITIVE:0', (op) => PRIMITIVE_OPS.includes(op)))),
  'a CPU device': async (ctx) => plain(ctx, ctx.listDevices()[1]),
  ...(HAS_BLAS && { [WITH_BLAS]: async (ctx) => plain(ctx, ctx.listDevices()[1]) }),
  ...(HAS_GPU && {
    async 'a WebGPU device'(ctx) {
      const device = await webgpuDevice();
      return { ...plain(ctx, await ctx.register(device)), dtypes: device.dtypes };
    },
  }),
  'the logging device': async (ctx) =>
    plain(ctx, await ctx.register(loggingDevice({ name: 'LOG:0', over: 'CPU:0', sink() {} }))),
  async 'a parallel device'(ctx) {
    const components = ['CPU:0', 'CPU:1'];
    const device = await ctx.register(parallelDevice({ name: 'PARALLEL:0', components }));
    return {
      name: device.name,
      put: (value) => device.pack(components.map((component) => upload(ctx, value, component))),
      partsOf: (tensor) => device.unpack(tensor),
    };
  },
};

describe.each(Object.keys(TARGETS))('on %s', (kind) => {
  let ctx: Context;
  let target: Target;
  beforeAll(async () => {
    ctx = await createContext({ cpus: 2, blas: kind === WITH_BLAS && { everySize: true } });
    target = await TARGETS[kind](ctx);
  });
  afterAll(() => ctx.close());

  test.each(RECORDED_OPS)('%s', async (op) => {
    expect(await faultsOfOp(ctx, target, op)).toEqual([]);
  });
});
