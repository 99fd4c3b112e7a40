// Whether ten times the work takes about ten times the time and memory.
import assert from 'node:assert/strict';
import { setTimeout } from 'node:timers/promises';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { add, addN, maximum } from 'tensoryard/ops';
import { fakeDevice } from 'tensoryard/testing';
import { atMost, each, measure, summary } from '../measure.js';
import { portableContext } from '../sides.js';

/** Adds one `count` times, with two kinds of op. */
function chain(x, one, count) {
  for (let i = 0; i < count / 2; i++) x = maximum(add(x, one), one);
  return x;
}

/** `count` waits at once for a device that is busy, each started by `wait`. */
function waiters(wait, queued) {
  return async (ctx, count, atPeak) => {
    let open;
    const gate = new Promise((resolve) => (open = resolve));
    const fake = fakeDevice();
    const device = await ctx.register({ ...fake, execute: (op, host) => gate.then(() => fake.execute(op, host)) });
    const one = ctx.tensor(1, { device });
    const last = Array.from({ length: queued(count) }, () => add(one, one)).at(-1);
    const { signal } = new AbortController();
    const waits = Array.from({ length: count }, () => wait(ctx, last, { signal }));
    await atPeak();
    open();
    await Promise.all(waits);
    assert.equal(await last.array(), 2);
  };
}

// Each does `count` of its thing in a context, and waits for `atPeak` while it holds the most.
const WORKS = {
  ops: [
    10_000,
    async (ctx, count, atPeak) => {
      const one = ctx.tensor([1, 1, 1, 1]);
      assert.equal((await chain(one, one, count).data())[3], 1 + count / 2);
      await atPeak();
    },
  ],
  tensors: [
    10_000,
    async (ctx, count, atPeak) => {
      const tensors = Array.from({ length: count }, (_, i) => ctx.tensor([i, i, i, i]));
      await atPeak();
      assert.equal((await tensors.at(-1).data())[3], count - 1);
    },
  ],
  nodes: [
    1000,
    async (ctx, count, atPeak) => {
      const f = ctx.fn((x) => chain(x, x, count));
      const one = ctx.tensor([1, 1, 1, 1]);
      f(one);
      await atPeak();
      assert.equal((await f(one).data())[3], 1 + count / 2);
    },
  ],
  'taped results': [
    100,
    async (ctx, count, atPeak) => {
      const one = ctx.tensor([1, 1, 1, 1]);
      const f = ctx.fn((x, h = x) => Array.from({ length: count }, () => (h = chain(h, x, 2))));
      const tape = ctx.tape();
      tape.watch(one);
      const total = tape.record(() => addN(f(one)));
      await atPeak();
      assert.equal((await tape.gradient(total, one).data())[3], (count * (count + 3)) / 2);
    },
  ],
  'waiting reads': [
    2000,
    waiters(
      (_, tensor, options) => tensor.data(options),
      () => 1,
    ),
  ],
  'waiting syncs': [
    1000,
    waiters(
      (ctx, _, options) => ctx.sync(options),
      (count) => count,
    ),
  ],
  // A device's queue is full at 4,096 ops.
  'waits for room': [
    5000,
    waiters(
      (ctx, _, options) => ctx.room(options),
      (count) => count,
    ),
  ],
  devices: [
    20,

    async (_, count, atPeak) => {
      const ctx = await portableContext({ cpus: count });
      const parallel = await ctx.register(parallelDevice({ components: ctx.listDevices().map(({ name }) => name) }));
      const one = parallel.replicate([1, 1, 1, 1]);
      const total = parallel.allReduce(chain(one, one, 100));
      await atPeak();
      assert.equal((await parallel.unpack(total).at(-1).data())[3], 51 * count);
      await ctx.close();
    },
  ],
};

/** What the collector cannot free, and what the context's tensors take. */
async function heldBytes(ctx) {
  // Finalizers run between collections, and let go of more.
  for (let pass = 0; pass < 3; pass++) {
    await setTimeout(5);
    globalThis.gc();
  }
  return process.memoryUsage().heapUsed + ctx.memory().bytes;
}

/** Runs a work in a context of its own, and gives the MB that it held if `weigh` is set. */
async function runWork(work, count, weigh) {
  const ctx = await portableContext();
  const before = weigh && (await heldBytes(ctx));
  let megabytes;
  await ctx.tidy(() => work(ctx, count, async () => weigh && (megabytes = ((await heldBytes(ctx)) - before) / 1e6)));
  await ctx.close();
  return megabytes;
}

export async function growth() {
  const figures = {};
  const targets = [];
  for (const [name, [few, work]] of Object.entries(WORKS)) {
    const counts = [few, 10 * few];
    const labels = counts.map((count) => `${count.toLocaleString('en')} ${name}`);
    const sides = counts.map((count, i) => [labels[i], each(() => runWork(work, count, false))]);
    Object.assign(figures, await measure(Object.fromEntries(sides), { rounds: 7, turnMs: 150 }));
    for (const [i, count] of counts.entries()) {
      const sizes = [];
      while (sizes.length < 3) sizes.push(await runWork(work, count, true));
      figures[`${labels[i]}: memory`] = summary(sizes, 'MB');
    }
    targets.push(...['', ': memory'].map((kind) => atMost(figures, labels[1] + kind, 12, labels[0] + kind)));
  }
  return { figures, targets };
}
