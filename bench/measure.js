// Times the sides of a row in turn, so that a drifting machine treats them alike.
import assert from 'node:assert/strict';

/**
 * @param sides By name, a function that does `repeats` units of work and waits for them to complete.
 * @returns By name, the median, least and greatest milliseconds per unit.
 */
export async function measure(sides, { repeats = 1, rounds = 15, warmUps = 3 } = {}) {
  const times = Object.fromEntries(Object.keys(sides).map((name) => [name, []]));
  for (let round = -warmUps; round < rounds; round++) {
    for (const [name, run] of Object.entries(sides)) {
      const start = performance.now();
      await run(repeats);
      if (round >= 0) times[name].push((performance.now() - start) / repeats);
    }
  }
  const summary = (sorted) => ({ median: sorted[sorted.length >> 1], min: sorted[0], max: sorted.at(-1) });
  return Object.fromEntries(Object.entries(times).map(([name, list]) => [name, summary(list.sort((a, b) => a - b))]));
}

/** A target: side `ours` takes at most `limit` times as long as side `peer`. */
export function atMost(times, ours, limit, peer) {
  const ratio = times[ours].median / times[peer].median;
  return { ours, peer, ratio, limit, met: ratio <= limit };
}

/** The same values in -0.5..0.5 on every run. */
export function sampleValues(length, seed = 1) {
  let state = seed;
  return Float32Array.from({ length }, () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32 - 0.5);
}

export function assertClose(actual, expected, tolerance = 1e-3) {
  assert.equal(actual.length, expected.length);
  const wrong = actual.findIndex((value, i) => !(Math.abs(value - expected[i]) <= tolerance));
  assert.equal(wrong, -1, `element ${wrong} is ${actual[wrong]}, not ${expected[wrong]}`);
}
