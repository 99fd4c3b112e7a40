import { defineConfig } from 'vitest/config';

export default defineConfig({
  test: {
    include: ['test/**/*.test.ts'],
    testTimeout: 60_000 * Number(process.env.TENSORYARD_SOAK ?? 1),
    // Tests import the built package, untransformed: worker threads load the same files.
    server: { deps: { external: [/\/dist\//] } },
  },
});
