// Fills and unregisters CPU devices while keeping all that could lead to them. It never asks for a collection.
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { add, mul, ones, sum } from 'tensoryard/ops';

const ctx = await createContext({ threads: 1 });
await sum(ones(ctx, [1e6])).ready();
const mirrored = ctx.tensor([1, 2]);
const before = process.memoryUsage.rss();
const grownMb = () => (process.memoryUsage.rss() - before) / 1e6;

const kept = [];
const afterEach = [];
for (let i = 0; i < 3; i++) {
  const definition = cpuDevice({ name: 'CPU:1', threads: 1 });
  const device = await ctx.register(definition);
  const f = ctx.fn((x) => mul(add(x, mirrored), 2));
  const total = ctx.device(device, () => sum(ones(ctx, [40e6])));
  kept.push(definition, device, f, f(total), add(total, total), add(total, total), total);
  await total.to('CPU:0').ready();
  await ctx.unregister(device);
  for (let tries = 0; tries < 200 && grownMb() > 100; tries++) await sleep(50);
  afterEach.push(grownMb());
}
const lost = await kept
  .at(-1)
  .data()
  .catch(({ code }) => code);
console.log(JSON.stringify({ afterEach, lost }));
