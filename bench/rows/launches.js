// How a step of the GPT is cut into kernels and shared by threads, as the profiler sees it.
import { createContext } from 'tensoryard';
import { threadsEach } from 'tensoryard/devices/cpu';
import { profiler } from 'tensoryard/plugins/profiler';
import { gptTrainer } from '../gpt.js';
import { atMost, summary } from '../measure.js';
import { gpt, SIZES } from '../workloads.js';

const MAX_LAUNCHES = 250;
const MAX_SERIAL_SHARE = 0.03;

/** Gives a function that queues some steps, as row gpt does, and gives their profile. */
async function profiledSteps(model, { small }) {
  const ctx = await createContext({ threads: Math.max(2, threadsEach(1)) });
  const { inputs, options } = gpt(SIZES[small ? 'small' : 'full'][model]);
  const tensors = inputs.map(({ values, shape, integers }) => {
    const size = shape.reduce((a, b) => a * b);
    const repeated = (integers ? Int32Array : Float32Array).from({ length: size }, (_, i) => values[i % values.length]);
    return ctx.tensor(repeated, { shape });
  });
  const { step } = gptTrainer(ctx, tensors, options);
  const profile = profiler();
  await ctx.use(profile);
  return async (steps) => {
    await ctx.sync();
    profile.clear();
    for (let i = 0; i < steps; i++) step().dispose();
    await ctx.sync();
    return profile;
  };
}

export async function kernels(options) {
  const run = await profiledSteps('gpt6', options);
  // The first step also folds constants.
  await run(1);
  const launches = (await run(1)).rows().reduce((sum, { calls }) => sum + calls, 0);
  const figures = { tensoryard: summary([launches], 'launches'), allowed: summary([MAX_LAUNCHES], 'launches') };
  return { figures, targets: [atMost(figures, 'tensoryard', 1, 'allowed')] };
}

/** The microseconds from the first span to the last, and those of them in which fewer than two threads are in one. */
function timesOf({ traceEvents }) {
  const edges = traceEvents
    .filter(({ ph }) => ph === 'X')
    .flatMap(({ ts, dur }) => [
      { time: ts, change: 1 },
      { time: ts + dur, change: -1 },
    ])
    .sort((a, b) => a.time - b.time);
  let [working, alone] = [0, 0];
  edges.forEach(({ time, change }, i) => {
    if (i > 0 && working < 2) alone += time - edges[i - 1].time;
    working += change;
  });
  return [edges.at(-1).time - edges[0].time, alone];
}

export async function serial(options) {
  const [run, steps, rounds] = [await profiledSteps('gpt4', options), 3, []];
  await run(steps);
  for (let round = 0; round < 7; round++) rounds.push(timesOf((await run(steps)).trace()));
  const [step, alone] = [0, 1].map((i) =>
    summary(
      rounds.map((times) => times[i] / steps / 1000),
      'ms',
    ),
  );
  const figures = { 'one thread': alone, 'whole step': step };
  return { figures, targets: [atMost(figures, 'one thread', MAX_SERIAL_SHARE, 'whole step')] };
}
