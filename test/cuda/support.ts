// Chooses what the CUDA tests run on: the stand-in, or with TENSORYARD_CUDA=card a real card and NVIDIA's libraries.
// Importing it points the device there, and gives the test file a kernel cache of its own.
import { spawnSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { mkdirSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import koffi from 'koffi';
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test } from 'vitest';
import { SEED } from '../support/soak.js';
import { buildStandIn } from './stand-in/build.mjs';
import { errorsOfNvrtc, TOOLKIT } from './toolkit.js';

export const ON_CARD = process.env.TENSORYARD_CUDA === 'card';
export const ON_STAND_IN = !ON_CARD && process.platform === 'linux' && spawnSync('g++', ['--version']).status === 0;
export const HAS_CUDA = ON_CARD || ON_STAND_IN;

if (!HAS_CUDA && process.env.TENSORYARD_REQUIRE_CUDA === '1')
  throw new Error('TENSORYARD_REQUIRE_CUDA is set, but the stand-in for a card needs Linux and g++.');
if (!HAS_CUDA) console.warn('The CUDA tests are skipped. They need Linux and g++, or TENSORYARD_CUDA=card.');

/** The folder of the stand-in's libraries. */
export const STAND_IN = ON_STAND_IN ? buildStandIn() : '';

/** It is made only if some test of the file runs. */
const scratch = join(tmpdir(), `tensoryard-test-${randomUUID()}`);
const sources = join(scratch, 'sources');

/** The variables that this module sets, for a child process. */
export const ENVIRONMENT: Record<string, string> = {
  TENSORYARD_CACHE: join(scratch, 'cache'),
  ...(ON_STAND_IN && { TENSORYARD_CUDA_PATH: STAND_IN, STANDIN_SOURCES: sources, STANDIN_SETTINGS: `seed=${SEED}` }),
};
Object.assign(process.env, ENVIRONMENT);

const library = ON_STAND_IN ? koffi.load(join(STAND_IN, 'libstandin.so')) : undefined;

/** The settings and counters that stand-in/controls.cpp lists. */
export const standIn = {
  get: library?.func('int64 standinGet(str)') as (name: string) => number,
  set: library?.func('void standinSet(str, int64)') as (name: string, value: number) => void,
  /** The mistakes that it has seen since the last call. A test fails if it leaves any. */
  takeComplaints: library?.func('str standinTakeComplaints()') as () => string,

  /** Changes a setting until the test ends. */
  with(name: string, value: number): void {
    const before = standIn.get(name);
    standIn.set(name, value);
    onTestFinished(() => standIn.set(name, before));
  },

  /** How much each counter grows during some work. */
  async growthOf(names: readonly string[], work: () => unknown): Promise<Record<string, number>> {
    const before = names.map((name) => standIn.get(name));
    await work();
    return Object.fromEntries(names.map((name, i) => [name, standIn.get(name) - before[i]]));
  },
};

beforeAll(() => void mkdirSync(sources, { recursive: true }));
afterAll(() => rmSync(scratch, { recursive: true }));
if (ON_STAND_IN) {
  const expectNoComplaints = () => expect(standIn.takeComplaints()).toBe('');
  afterEach(expectNoComplaints);
  afterAll(expectNoComplaints);
}

/** The last test of a file. On a card the real NVRTC has compiled every kernel already. */
export function testWithNvrtc(): void {
  test.runIf(ON_STAND_IN && TOOLKIT)(
    'the real NVRTC compiles every kernel of these tests',
    { timeout: 600_000 },
    () => {
      expect(readdirSync(sources)).not.toEqual([]);
      expect(errorsOfNvrtc(sources).slice(0, 3)).toEqual([]);
    },
  );
}
