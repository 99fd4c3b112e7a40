import { availableParallelism } from 'node:os';
import { defineConfig } from 'vitest/config';

export default defineConfig({
  test: {
    include: ['test/**/*.test.ts'],
    // Tests start threads and processes of their own, but also wait a good deal, so two cores take two files.
    maxWorkers: Math.max(2, Math.floor(availableParallelism() / 2)),
    // Otherwise TensorFlow may ask a cloud's metadata service where it is.
    env: { NO_GCE_CHECK: 'true' },
    hookTimeout: 60_000,
    testTimeout: 60_000 * Number(process.env.TENSORYARD_SOAK ?? 1),
    // Tests import the built package, untransformed: worker threads load the same files.
    server: { deps: { external: [/\/dist\//] } },
  },
});
