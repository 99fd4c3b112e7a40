// Getting work to another thread, and data between devices.
import { Piscina } from 'piscina';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { processDevice, workerDevice } from 'tensoryard/devices/worker';
import { add } from 'tensoryard/ops';
import { assertClose, atMost, each, eachIn, measure, sample } from '../measure.js';
import { programPath } from '../outside.js';
import { portableContext, upload } from '../sides.js';

const CHAIN = 10_000;

/** A side that adds `increment` to itself `length` times, one op after another, and reads the result. */
export function chainSide(increment, length, expected) {
  return each(async () => {
    let sum = add(increment, increment);
    for (let i = 1; i < length; i++) {
      const last = sum;
      sum = add(last, increment);
      last.dispose();
    }
    assertClose(await sum.data(), expected, 0);
    sum.dispose();
  });
}

export async function worker() {
  const filename = programPath('adder.js');
  const step = new Float32Array([1, 2, 3, 4]);
  const expected = step.map((value) => value * (CHAIN + 1));
  const ctx = await portableContext();
  const increment = ctx.tensor(step, { device: await ctx.register(workerDevice({ module: filename })) });
  const pool = new Piscina({ filename, name: 'task', minThreads: 1, maxThreads: 1 });
  const sides = {
    tensoryard: chainSide(increment, CHAIN, expected),
    'piscina tasks': each(async () => {
      let sum = step;
      for (let i = 0; i < CHAIN; i++) sum = await pool.run([sum, step]);
      assertClose(sum, expected, 0);
    }),
  };
  const figures = await measure(sides, { rounds: 9 });
  return { figures, targets: [atMost(figures, 'tensoryard', 1 / 10, 'piscina tasks')] };
}

export async function childProcess() {
  const module = programPath('adder.js');
  const step = new Float32Array([1, 2, 3, 4]);
  const expected = step.map((value) => value * (CHAIN + 1));
  const ctx = await portableContext();
  const side = async (device) => chainSide(ctx.tensor(step, { device: await ctx.register(device) }), CHAIN, expected);
  const sides = {
    tensoryard: await side(processDevice({ module, name: 'ADDER:1' })),
    worker: await side(workerDevice({ module })),
  };
  const figures = await measure(sides, { rounds: 9 });
  return { figures, targets: [atMost(figures, 'tensoryard', 3, 'worker')] };
}

export async function allReduce() {
  const [a, b] = [1, 2].map((seed) => sample([1 << 22], seed));
  const ctx = await portableContext({ cpus: 2 });
  const parallel = await ctx.register(parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
  const parts = parallel.pack(upload(ctx, [a, b]));
  const expected = a.values.map((value, i) => value + b.values[i]);
  await ctx.tidy(async () => {
    for (const part of parallel.unpack(parallel.allReduce(parts))) assertClose(await part.data(), expected, 0);
  });
  const figures = await measure({
    tensoryard: eachIn(ctx, () => parallel.allReduce(parts)),
    'one copy': each(() => b.values.set(a.values)),
  });
  return { figures, targets: [atMost(figures, 'tensoryard', 3, 'one copy')] };
}
