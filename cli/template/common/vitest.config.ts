import { defineConfig } from 'vitest/config';

// The conformance kit is one test with hundreds of checks, each under a deadline of its own.
export default defineConfig({ test: { include: ['test/**/*.test.ts'], testTimeout: 120_000 } });
