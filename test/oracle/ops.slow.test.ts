// Every recorded case, on a GPU and on the devices that wrap others.
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { webgpuDevice } from 'tensoryard/devices/webgpu';
import { upload } from '../ops/support.js';
import { HAS_GPU } from '../support/gpu.js';
import { plain } from './faults.js';
import { testRecordedOps } from './targets.js';

testRecordedOps({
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
});
