// Runs one long loop alone in its process, and prints its memory in MB.
import assert from 'node:assert/strict';
import { createContext } from 'tensoryard';
import { add } from 'tensoryard/ops';
import { trainingStep } from '../model.js';

/** The laps that count, and those before them. V8's young generation takes over a million ops to reach its full size. */
const LAPS = 100;
const WARM_UP_LAPS = { ops: 200, training: 20 };

const ctx = await createContext();
let live = 0;
const noteLive = () => (live = Math.max(live, ctx.memory().bytes));

const LOOPS = {
  ops() {
    const one = ctx.tensor([1, 1, 1, 1]);
    let sum = ctx.tensor([0, 0, 0, 0]);
    return async (lap) => {
      for (let i = 0; i < 1e6 / LAPS; i++) {
        const last = sum;
        sum = add(last, one);
        last.dispose();
      }
      assert.equal((await sum.data())[3], ((lap + 1) * 1e6) / LAPS);
    };
  },
  training() {
    const step = trainingStep(ctx);
    let last = Infinity;
    return async () => {
      for (let i = 1; i < 1000 / LAPS; i++) step().dispose();
      const loss = await ctx.tidy(() => step().array());
      assert.ok(loss < last, `the loss went from ${last} to ${loss}`);
      last = loss;
    };
  },
};

const [runLap, warmUp] = [LOOPS[process.argv[2]](), WARM_UP_LAPS[process.argv[2]]];
let warm;
for (let lap = 0; lap < warmUp + LAPS; lap++) {
  if (lap === warmUp) warm = process.memoryUsage.rss();
  await runLap(lap);
  noteLive();
}
const bytes = { warm, end: process.memoryUsage.rss(), peak: process.resourceUsage().maxRSS * 1024, live };
console.log(JSON.stringify(bytes, (_, value) => (typeof value === 'number' ? value / 1e6 : value)));
