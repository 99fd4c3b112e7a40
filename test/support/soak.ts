// How long the randomised tests run, and on what. `npm run soak` sets both.
const { TENSORYARD_SOAK = 1, TENSORYARD_SEED = 1 } = process.env;

export const SOAK = Number(TENSORYARD_SOAK);
export const SEED = Number(TENSORYARD_SEED);

/** Settings for a fast-check property that runs so many times outside a soak. */
export const runs = (count: number) => ({ seed: SEED, numRuns: Math.ceil(count * SOAK), includeErrorInReport: true });

/** The numbers from `SEED` on, for a test that takes so many seeds outside a soak. */
export const seeds = (count: number): number[] => Array.from({ length: count * SOAK }, (_, i) => SEED + i);

/** The size of a job in an ordinary run, or in `npm run soak`. */
export const sized = (quick: number, full: number): number => (SOAK > 1 ? full : quick);

/** A size that takes seconds to reach: itself in a soak, and else a fraction of it. */
export const scaled = (size: number, divisor = 32): number => (SOAK > 1 ? size : size / divisor);
