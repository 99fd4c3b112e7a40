import { availableParallelism } from 'node:os';
import { defineConfig } from 'vitest/config';
import { BaseSequencer } from 'vitest/node';

const SLOW = 'test/**/*.slow.test.ts';

/**
 * The quick files of these folders take turns in one process, so that the package is loaded and compiled once. None may
 * change that process for good, as by setting a variable or mocking a module. Those that do so are `ALONE`.
 */
const FOLDERS = 'checkpoint,core,cpu,graph,graphdef,kit,limits,mesh,ops,oracle,parallel,testing,training';
const ALONE = ['wrong-types', 'masked-classes'];
const TOGETHER = `test/{${FOLDERS}}/**/!(${ALONE.join('|')}).test.ts`;

/** These take minutes, so one that started late would end alone. Vitest's own guess, with no earlier run, is by size. */
const isLongest = ({ moduleId }) =>
  /\/test\/package\/|(conformance|built-in-devices|recorded|cluster\/memory)\.slow\./.test(moduleId);

class LongestFirst extends BaseSequencer {
  async sort(files) {
    return (await super.sort(files)).toSorted((a, b) => isLongest(b) - isLongest(a));
  }
}

// Node 20 parses these certificates at every start, which takes three times as long as the rest of it, and the tests
// start hundreds of processes. The tests that reach a registry get them back from `trustExtraCertificates`.
if (process.env.NODE_EXTRA_CA_CERTS) process.env.SAVED_EXTRA_CA_CERTS = process.env.NODE_EXTRA_CA_CERTS;
delete process.env.NODE_EXTRA_CA_CERTS;

// Otherwise onnxruntime-node reports its use to Microsoft. It reads the process's own environment, not a thread's.
process.env.ORT_DISABLE_TELEMETRY = '1';

/**
 * Node 20 spends a quarter of a short file's CPU time on optimizing, mostly too late to gain by it. These lessen that.
 * The programs that tests start, and later versions of Node, keep their defaults.
 */
const LATE_OPTIMIZING = ['--interrupt-budget=500000', '--max-inlined-bytecode-size-cumulative=150'];

const shared = {
  execArgv: process.version.startsWith('v20.') ? LATE_OPTIMIZING : [],
  // Otherwise TensorFlow may ask a cloud's metadata service where it is.
  env: { NO_GCE_CHECK: 'true' },
  hookTimeout: 60_000,
  testTimeout: 60_000 * Number(process.env.TENSORYARD_SOAK ?? 1),
  // Tests import the built package, untransformed: worker threads load the same files.
  server: { deps: { external: [/\/dist\//] } },
};

export default defineConfig({
  test: {
    // They do not extend this configuration, since a project's own `maxWorkers` would override the command line's.
    projects: [
      { test: { ...shared, name: 'quick-alone', include: ['test/**/*.test.ts'], exclude: [SLOW, TOGETHER] } },
      {
        test: {
          ...shared,
          name: 'quick-together',
          include: [TOGETHER],
          exclude: [SLOW],
          isolate: false,
          setupFiles: ['test/support/fresh-modules.ts'],
        },
      },
      { test: { ...shared, name: 'slow', include: [SLOW] } },
    ],
    sequence: { sequencer: LongestFirst },
    // Tests start threads and processes of their own, but also wait a good deal, so two cores take two files.
    maxWorkers: Math.max(2, Math.floor(availableParallelism() / 2)),
  },
});
