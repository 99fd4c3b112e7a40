// Each kind of device that a traced function may run on.
import { ALL_TYPES, wrapDevice, type Context } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { open } from '../support/core.js';
import { addAcme, addBox, addWrapper, randomDelay } from '../support/core-devices.js';
import { knowGroups } from './support.js';

export async function addGroup(ctx: Context, components = ['CPU:1', 'CPU:2'], name = 'PARALLEL:0') {
  const group = await ctx.register(parallelDevice({ name, components }));
  knowGroups(ctx, group);
  return group;
}

async function addLog(ctx: Context, over: string, name = 'LOG:0'): Promise<string> {
  return (await ctx.register(loggingDevice({ name, over, sink() {} }))).name;
}

async function addCompiling(ctx: Context, over: string): Promise<string> {
  return (await ctx.register(wrapDevice({ name: 'WHOLE:0', over, dtypes: ALL_TYPES, compile: (_graph, next) => next })))
    .name;
}

const module = new URL('../parallel/array-device.mjs', import.meta.url);

/** Each registers what it needs, and gives the device's name. */
export const HOMES: Record<string, (ctx: Context) => Promise<string>> = {
  'a CPU device': async () => 'CPU:1',
  'a device with few kernels': async (ctx) => (await addAcme(ctx), 'ACME:0'),
  'an asynchronous device': async (ctx) => (await addAcme(ctx, { delay: randomDelay(1) }), 'ACME:0'),
  'a worker device': async (ctx) => (await ctx.register(workerDevice({ name: 'ARRAY:0', module }))).name,
  'a custom device': async (ctx) => (await addBox(ctx), 'BOX:0'),
  'a logging device': (ctx) => addLog(ctx, 'CPU:1'),
  'an asynchronous wrapper': async (ctx) => (await addWrapper(ctx, 'SLOW:0', 'CPU:1', randomDelay(2)), 'SLOW:0'),
  'a stack of wrappers': async (ctx) => addLog(ctx, await addLog(ctx, 'CPU:1'), 'LOG:1'),
  'a wrapper that compiles': (ctx) => addCompiling(ctx, 'CPU:1'),
  'a parallel device': async (ctx) => (await addGroup(ctx)).name,
  'a wrapper over a parallel device': async (ctx) => addLog(ctx, (await addGroup(ctx)).name),
  'a wrapper that compiles, over a parallel device': async (ctx) => addCompiling(ctx, (await addGroup(ctx)).name),
  'a parallel device with a wrapped component': async (ctx) =>
    (await addGroup(ctx, [await addLog(ctx, 'CPU:1'), 'CPU:2'])).name,
  'a parallel device with an asynchronous wrapper as a component': async (ctx) =>
    (await addGroup(ctx, [await HOMES['an asynchronous wrapper'](ctx), 'CPU:2'])).name,
  'nested parallel devices': async (ctx) =>
    (await addGroup(ctx, [(await addGroup(ctx, undefined, 'INNER:0')).name, 'CPU:0'])).name,
};

export async function openHome(home: string): Promise<{ ctx: Context; device: string }> {
  const ctx = await open();
  return { ctx, device: await HOMES[home](ctx) };
}
