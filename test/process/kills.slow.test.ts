// Kills the child at seeded moments, each time under a new registration of the same name.
import { readdirSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { StatusError, type Context, type Tensor } from 'tensoryard';
import { processDevice } from 'tensoryard/devices/worker';
import { add, neg } from 'tensoryard/ops';
import { expect, it } from 'vitest';
import { open } from '../plugins/support.js';
import { seededRandom } from '../support/core.js';
import { SEED } from '../support/soak.js';
import { DRIVER, exists } from './support.js';

const KILLS = 200;
const SIGNALS = ['SIGKILL', 'SIGTERM', 'SIGHUP'] as const;

/** Gives how many reads succeeded and how many failed. */
async function killOnce(ctx: Context, definition: ReturnType<typeof processDevice>, seed: number) {
  const random = seededRandom(seed);
  const below = (limit: number) => Math.floor(random() * limit);
  const device: any = await ctx.register(definition);
  const pid = await device.pid();
  const [signal, killAt, length] = [SIGNALS[below(3)], below(30), [1, 2000, 100_000][below(3)]];
  const counts = { read: 0, failed: 0 };
  const check = async (read: () => unknown, value: number) => {
    try {
      const data = (await read()) as Float32Array;
      expect([data.length, data.findIndex((each) => each !== value)], `seed ${seed}`).toEqual([length, -1]);
      counts.read++;
    } catch (error) {
      if (!(error instanceof StatusError)) throw error;
      expect([error.code, error.message], `seed ${seed}`).toEqual(['UNAVAILABLE', expect.stringContaining(signal)]);
      counts.failed++;
    }
  };
  await ctx.tidy(async () => {
    const upload = (value: number): [Tensor, number] => [
      ctx.tensor(new Float32Array(length).fill(value), { device }),
      value,
    ];
    const live = [upload(1)];
    const reads: Promise<void>[] = [];
    for (let step = 0; step < 36; step++) {
      if (step === killAt) {
        // The child gets on with its queue meanwhile, so the signal finds it at any point of a command.
        for (const end = performance.now() + random() * 2; performance.now() < end;);
        process.kill(pid, signal);
      }
      const [[x, a], [y, b]] = [live[below(live.length)], live[below(live.length)]];
      const choice = below(12);
      if (choice < 3) live.push([add(x, y), a + b]);
      else if (choice < 5) live.push([neg(x), -a]);
      else if (choice < 7) live.push(upload(step));
      else if (choice < 8) live.push([x.to('CPU:0').to(device), a]);
      else if (choice < 9) reads.push(check(() => x.data(), a));
      else if (choice < 10) await check(() => x.dataSync(), a);
      else if (choice < 11 && live.length > 1) live.splice(below(live.length), 1)[0][0].dispose();
      else await sleep(0);
    }
    await Promise.all(reads);
    await expect(device.pid()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });
  await ctx.unregister(device);
  await ctx.sync().catch((error) => expect(error.code).toBe('UNAVAILABLE'));
  expect(exists(pid), `seed ${seed}`).toBe(false);
  return counts;
}

it(`gives right values or UNAVAILABLE over ${KILLS} kills, and leaks nothing`, { timeout: 600_000 }, async () => {
  const ctx = await open({ threads: 1, blas: false });
  const start = () => processDevice({ module: DRIVER });
  const usage = () => ({ descriptors: readdirSync('/dev/fd').length, memory: ctx.memory() });
  // The first device loads modules, and makes descriptors that Node keeps.
  await killOnce(ctx, start(), SEED);
  const before = usage();
  const totals = { read: 0, failed: 0 };
  // Starting takes most of the time, so the next child does that while this one is used.
  const starting = [start()];
  for (let kill = 1; kill <= KILLS; kill++) {
    if (kill < KILLS) starting.push(start());
    const { read, failed } = await killOnce(ctx, starting.shift()!, SEED + kill);
    totals.read += read;
    totals.failed += failed;
  }
  expect(usage()).toEqual(before);
  expect(Math.min(totals.read, totals.failed)).toBeGreaterThan(KILLS);
});
