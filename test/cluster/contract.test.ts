// The members of the device contract that a cluster needs, on devices that need no server.
import { createContext, defineDevice, definePlugin, type DeviceHost, type PhysicalDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { neg } from 'tensoryard/ops';
import { expect, onTestFinished, test } from 'vitest';
import { failureOf } from './support.js';

async function context() {
  const ctx = await createContext();
  onTestFinished(() => ctx.close());
  return ctx;
}

const arrayDevice = (name: string, members?: Partial<PhysicalDevice<Float32Array>>) =>
  defineDevice<Float32Array>({
    name,
    copyIn: ({ data }) => data as Float32Array,
    copyOut: (payload) => payload,
    kernels: { Neg: { run: ({ inputs: [x] }) => [x.payload.map((value) => -value)] } },
    ...members,
  });

test('a device that has recovered takes ops again, and its mirrors are made anew', async () => {
  const ctx = await context();
  let host!: DeviceHost;
  const device = await ctx.register(arrayDevice('ACME:0', { open: (given) => void (host = given) }));
  const x = ctx.tensor([1]);
  const run = () => ctx.device(device, () => neg(x)).array();
  await run();
  host.lost('the cable is out');
  expect(await failureOf(run())).toMatchObject({ code: 'UNAVAILABLE' });
  host.recovered();
  expect([ctx.listDevices()[1].state, ctx.memory().devices[device.name].mirrorBytes]).toEqual(['ready', 0]);
  expect(await run()).toEqual([-1]);
  await ctx.unregister(device);
  host.recovered();
  expect(ctx.listDevices()).toHaveLength(1);
});

test("a family's collective gets pieces that were still on their way", async () => {
  const ctx = await context();
  const members: Partial<PhysicalDevice<Float32Array>> = {
    family: 'acme',
    copyIn: async ({ data }) => data as Float32Array,
    // No sum, so that its results can be told from those of copies and arithmetic.
    collective: (asked) =>
      asked.kind === 'allReduce' && asked.reduction === 'sum'
        ? { run: ([a, b]) => [b.payload.slice(), a.payload.slice()] }
        : undefined,
  };
  const components = await Promise.all([0, 1].map((k) => ctx.register(arrayDevice(`ACME:${k}`, members))));
  const mesh = await ctx.register(parallelDevice({ components }));
  const reduced = (reduction: 'sum' | 'max') =>
    Promise.all(mesh.unpack(mesh.allReduce(mesh.pack([1, 2]), reduction)).map((part) => part.array()));
  expect([await reduced('sum'), await reduced('max')]).toEqual([
    [2, 1],
    [2, 2],
  ]);
});

test('a list of devices is unregistered whole, or not at all', async () => {
  const ctx = await context();
  const devices = await Promise.all([0, 1].map((k) => ctx.register(arrayDevice(`ACME:${k}`))));
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', devices[1]] }));
  expect(await failureOf(ctx.unregister([...devices, mesh]))).toMatchObject({ code: 'FAILED_PRECONDITION' });
  expect(ctx.listDevices()).toHaveLength(4);
  await ctx.unregister([mesh, ...devices]);
  expect(ctx.listDevices()).toHaveLength(1);
});

test("ownKernelsOnly keeps a plugin's kernels off a device", async () => {
  const ctx = await context();
  const kernel = { op: 'Neg', deviceType: 'ACME', run: () => [Float32Array.of(7)] };
  await ctx.use(definePlugin({ name: 'seven', apiVersion: 1, setup: (host) => host.registerKernel(kernel) }));
  const results = [];
  for (const [k, ownKernelsOnly] of [false, true].entries()) {
    const device = await ctx.register(arrayDevice(`ACME:${k}`, { ownKernelsOnly }));
    results.push(await neg(ctx.tensor([1], { device })).array());
  }
  expect(results).toEqual([[7], [-1]]);
});
