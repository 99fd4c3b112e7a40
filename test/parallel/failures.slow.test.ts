// Random programs on random components, one of which throws, dies or stalls.
import { StatusError, type Tensor } from 'tensoryard';
import { parallelDevice, type ParallelHandle } from 'tensoryard/devices/parallel';
import * as ops from 'tensoryard/ops';
import { expect, test } from 'vitest';
import { seeds } from '../support/soak.js';
import { KINDS, type Kind } from './components.js';
import { openContext, replicasOf, seeded } from './support.js';
import { CODES, FAULTS, timeoutFor } from './faults.js';

/** Each keeps one number per replica in every replica's part, and comes with its effect on those rows. */
const STEPS: [(mesh: ParallelHandle, x: Tensor) => Tensor, (rows: number[][], k: number, i: number) => number][] = [
  [(mesh, x) => mesh.allReduce(x), (rows, _, i) => rows.reduce((sum, row) => sum + row[i], 0)],
  [(mesh, x) => mesh.allReduce([x, x], 'max')[1], (rows, _, i) => Math.max(...rows.map((row) => row[i]))],
  [(mesh, x) => mesh.allGather(mesh.reduceScatter(x, 'min')), (rows, _, i) => Math.min(...rows.map((row) => row[i]))],
  [(mesh, x) => mesh.broadcast(x, 1), (rows, _, i) => rows[1][i]],
  [(mesh, x) => mesh.allToAll(x), (rows, k, i) => rows[i][k]],
  [(mesh, x) => mesh.shard(ops.neg(mesh.gather(x))), (rows, k, i) => -rows[k][i]],
];
const STEP_COUNT = 5;

/** Runs a random program on random components, one of which fails at a random op. */
async function inject(seed: number): Promise<void> {
  const next = seeded(seed);
  const below = (count: number) => Math.floor(next() * count);
  const pick = <T>(choices: readonly T[]) => choices[below(choices.length)];
  const IN_THREAD: Kind[] = ['plugin', 'async', 'narrow', 'wrapper', 'group'];
  const fault = FAULTS[seed % 3];
  const kinds = Array.from({ length: 2 + below(3) }, () => pick<Kind>(['cpu', 'cpu', ...IN_THREAD]));
  const victim = below(kinds.length);
  kinds[victim] = seed % 5 === 0 ? 'worker' : pick(IN_THREAD);
  const canBlock = !kinds.includes('async') && (fault !== 'stall' || kinds[victim] === 'worker');
  const label = `seed ${seed}: ${fault} on component ${victim} of ${kinds}`;

  const ctx = await openContext();
  const live = { count: 0 };
  const optionsOf = (k: number) => ({ live, ...(k === victim && { fault, at: below(STEP_COUNT) }) });
  const components = await Promise.all(kinds.map((kind, k) => KINDS[kind](ctx, k, optionsOf(k))));
  const mesh = await ctx.register(parallelDevice({ components, timeoutMs: timeoutFor(fault) }));
  const randomRows = () => kinds.map(() => kinds.map(() => 1 + below(9)));

  let failures = 0;
  const checkCause = (error: StatusError) => {
    failures++;
    expect([error instanceof StatusError, error.code], `${label}: ${error.stack}`).toEqual([true, CODES[fault]]);
    expect(error.message, label).toMatch(`ARRAY:${victim}`);
  };
  await ctx.tidy(async () => {
    let rows = randomRows();
    let x = mesh.pack(rows);
    const reads: { part: Tensor; expected: number[] }[] = [];
    for (let step = 0; step < STEP_COUNT; step++) {
      // The addition runs on the victim, so the fault always strikes.
      const [extra, [run, model]] = [randomRows(), pick(STEPS)];
      x = run(mesh, ops.add(x, mesh.pack(extra)));
      const sums = rows.map((row, k) => row.map((value, i) => value + extra[k][i]));
      rows = sums.map((row, k) => row.map((_, i) => model(sums, k, i)));
      reads.splice(below(reads.length + 1), 0, ...mesh.unpack(x).map((part, k) => ({ part, expected: rows[k] })));
    }
    if (below(2)) await ctx.sync().catch(checkCause);
    for (const { part, expected } of reads) {
      const read = async () => (canBlock && below(2) ? part.dataSync() : part.data());
      await read().then((data) => expect([...data], label).toEqual(expected), checkCause);
    }
    await ctx.sync().catch(checkCause);
    expect(failures, label).toBeGreaterThan(0);
    if (fault === 'throw')
      expect(await replicasOf(mesh, mesh.allReduce(mesh.replicate(1))), label).toEqual(kinds.map(() => kinds.length));
  });
  await ctx.sync().catch(checkCause);
  expect(ctx.memory(), label).toMatchObject({ tensors: 0, bytes: 0 });
  expect(live.count, label).toBe(0);
  await ctx.close();
}

// Ten at a time, so that their deadlines pass together.
test.each(seeds(20).map((batch) => 10 * batch))('random faults, ten from seed %i', async (first) => {
  const outcomes = await Promise.allSettled(Array.from({ length: 10 }, (_, i) => inject(first + i)));
  for (const outcome of outcomes) if (outcome.status === 'rejected') throw outcome.reason;
});
