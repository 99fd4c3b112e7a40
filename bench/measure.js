// Times the sides of a row in turn, so that a drifting machine treats them alike.
import assert from 'node:assert/strict';
import { setTimeout } from 'node:timers/promises';

const WARM_UPS = 4;

/**
 * @param sides By name, a function that does `repeats` units of work and waits for them to complete. One that runs in
 *   another process returns `{ ms }`, its own timing. A side that is undefined is left out.
 * @param options `turnMs` is about how long a side runs each round, and `pauseMs` lets its threads stop spinning.
 * @returns By name, the median, least and greatest milliseconds per unit.
 */
export async function measure(sides, { rounds = 15, turnMs = 60, pauseMs = 2 } = {}) {
  const present = Object.entries(sides).flatMap(([name, run]) => (run ? { name, run, repeats: 1, times: [] } : []));
  const turn = async ({ run, repeats }) => {
    await setTimeout(pauseMs);
    const start = performance.now();
    return ((await run(repeats))?.ms ?? performance.now() - start) / repeats;
  };
  for (let round = -WARM_UPS; round < rounds; round++) {
    for (const side of present) {
      const ms = await turn(side);
      if (round >= 0) side.times.push(ms);
      else side.repeats = Math.max(side.repeats, Math.ceil(turnMs / ms));
    }
  }
  return Object.fromEntries(present.map(({ name, times }) => [name, summary(times, 'ms')]));
}

export function summary(values, unit) {
  const sorted = values.toSorted((a, b) => a - b);
  return { median: sorted[sorted.length >> 1], min: sorted[0], max: sorted.at(-1), unit };
}

/** A side that does one unit at a time, and waits for each. */
export function each(unit) {
  return async (repeats) => {
    for (let i = 0; i < repeats; i++) await unit();
  };
}

/** A side that makes a tensor, frees it, and waits for the context's devices. */
export function eachIn(ctx, compute) {
  return each(() => {
    compute().dispose();
    return ctx.sync();
  });
}

/** A target: figure `ours` is at most `limit` times figure `peer`. Undefined if either was left out. */
export function atMost(figures, ours, limit, peer) {
  if (!figures[ours] || !figures[peer]) return undefined;
  const ratio = figures[ours].median / figures[peer].median;
  return { ours, peer, ratio, limit, met: figures[peer].median > 0 && ratio <= limit };
}

/** The side that a user gets who sets nothing. */
export const defaultSide = (figures) => (figures.native ? 'native' : 'portable');

/** Of the named sides that were not left out, the one that took least time. */
export const fastest = (figures, names) =>
  names.filter((name) => figures[name]).sort((a, b) => figures[a].median - figures[b].median)[0];

/** The same values in `scale` times -0.5..0.5 on every run. */
export function sampleValues(length, seed = 1, scale = 1) {
  let state = seed;
  const next = () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32 - 0.5;
  return new Float32Array(length).map(() => scale * next());
}

/** An input that every side can take. */
export function sample(shape, seed, scale) {
  return {
    shape,
    values: sampleValues(
      shape.reduce((a, b) => a * b),
      seed,
      scale,
    ),
  };
}

export function assertClose(actual, expected, tolerance = 1e-3) {
  assert.equal(actual.length, expected.length);
  const wrong = actual.findIndex((value, i) => !(Math.abs(value - expected[i]) <= tolerance));
  assert.equal(wrong, -1, `element ${wrong} is ${actual[wrong]}, not ${expected[wrong]}`);
}
