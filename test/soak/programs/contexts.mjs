// Opens and closes so many contexts, and prints what the process holds after the first half and at the end.
import assert from 'node:assert/strict';
import { existsSync, readdirSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import { add, matMul, mean, ones } from 'tensoryard/ops';

const [count, threadsEvery] = process.argv.slice(2).map(Number);
const module = new URL('../../parallel/array-device.mjs', import.meta.url);

async function use(round) {
  const ctx = await createContext({ cpus: 2, threads: 2 });
  const mesh = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const total = await ctx.tidy(async () =>
    mesh.gather(ctx.fn((x) => mesh.allReduce(add(x, 1)))(mesh.shard([0, round]))),
  );
  assert.deepEqual(await total.array(), [round + 2, round + 2]);
  if (round % threadsEvery === 0) {
    const worker = await ctx.register(workerDevice({ module }));
    const x = ones(ctx, [256, 256]);
    assert.equal(await mean(matMul(x, x)).to(worker).array(), 256);
    // Left in flight, and not disposed.
    matMul(x, x);
  }
  await ctx.close();
}

async function holdings() {
  for (let i = 0; i < 3; i++) await sleep(20).then(() => globalThis.gc());
  const [threads, files] = ['task', 'fd'].map((kind) =>
    existsSync('/proc/self') ? readdirSync(`/proc/self/${kind}`).length : 0,
  );
  const { heapUsed, rss } = process.memoryUsage();
  return { threads, files, listeners: process.listenerCount('exit'), heapMb: heapUsed / 1e6, residentMb: rss / 1e6 };
}

let warm;
for (let round = 0; round < count; round += 4) {
  if (round >= count / 2) warm ??= await holdings();
  await Promise.all([0, 1, 2, 3].map((k) => use(round + k)));
}
console.log(JSON.stringify({ warm, end: await holdings() }));
