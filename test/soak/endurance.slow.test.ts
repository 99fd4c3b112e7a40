// Long runs leave nothing behind. Each has a process of its own, whose memory and threads can be counted.
import { fileURLToPath } from 'node:url';
import { expect, test, vi } from 'vitest';
import { outputOf, run } from '../support/processes.js';
import { sized, SOAK } from '../support/soak.js';

vi.setConfig({ testTimeout: 240_000 });

const PROGRAMS = fileURLToPath(new URL('programs', import.meta.url));
/** Ops for the slower devices. The first half must fill the 4,096 errors that a process's proxy remembers. */
const SOAK_ONLY: Record<string, number> = { mesh: 300_000, process: 840_000 };

async function measure(program: string, ...args: unknown[]) {
  // Left to itself, glibc comes to keep some 150 MB of freed buffers, in steps that may fall between the two readings.
  const ending = run(
    PROGRAMS,
    'env',
    'MALLOC_MMAP_THRESHOLD_=131072',
    process.execPath,
    '--expose-gc',
    program,
    ...args.map(String),
  );
  const figures = JSON.parse(await outputOf(ending));
  expect((await ending).stderr).toBe('');
  return figures;
}

test('1,000 contexts are opened and closed', async () => {
  const { warm, end } = await measure('contexts.mjs', 1000, sized(200, 4));
  expect(end).toMatchObject({ threads: warm.threads, files: warm.files, listeners: warm.listeners });
  expect(end.heapMb - warm.heapMb).toBeLessThan(2);
  expect(end.residentMb - warm.residentMb).toBeLessThan(60);
});

test.each(['cpu', 'wrapper', 'parallel', 'worker', ...(SOAK > 1 ? Object.keys(SOAK_ONLY) : [])])(
  'memory stays flat over a long run on a %s device',
  async (kind) => {
    const { warm, end } = await measure('long-run.mjs', kind, sized(60_000, SOAK_ONLY[kind] ?? 2_000_000));
    expect(end).toMatchObject({ tensors: warm.tensors, bytes: warm.bytes });
    expect(end.heapMb - warm.heapMb).toBeLessThan(1.5);
    expect(end.residentMb - warm.residentMb).toBeLessThan(40);
  },
);
