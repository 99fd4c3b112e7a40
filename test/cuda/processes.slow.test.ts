// What only a whole process shows: missing libraries, the kernel cache on disk, and endings.
import { cpSync, mkdirSync, readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { CLI, node, outputOf, project } from '../support/processes.js';
import { librariesWithout, nodeWith, SECOND_CARD } from './devices.js';
import { HAS_CUDA, ON_CARD, ON_STAND_IN } from './support.js';

const compute = (variables: Record<string, string>) => outputOf(nodeWith(variables, 'test/cuda/fixtures/compute.mjs'));

describe.runIf(HAS_CUDA)('a machine that lacks something', () => {
  async function expectUnavailable(variables: Record<string, string>, message: RegExp): Promise<void> {
    const [opened, listed] = await Promise.all([
      compute(variables),
      outputOf(nodeWith(variables, CLI, 'devices', '--cards')),
    ]);
    expect(opened).toMatch(/^UNAVAILABLE cudaDevice: /);
    expect(listed).toMatch(/^CUDA cards: none/);
    for (const printed of [opened, listed]) expect(printed).toMatch(message);
  }

  test('is told when it has no card', () =>
    expectUnavailable({ STANDIN_SETTINGS: 'cards=0', CUDA_VISIBLE_DEVICES: '' }, /finds no card.*nvidia-smi/));

  test('is told how to install NVRTC', () =>
    expectUnavailable(
      { TENSORYARD_CUDA_PATH: ON_CARD ? project() : librariesWithout('nvrtc') },
      /no NVRTC: libnvrtc.so.*not found.*cuda-nvrtc/,
    ));

  test.runIf(ON_STAND_IN)('is told when a library is damaged', () => {
    const folder = librariesWithout('nvrtc');
    writeFileSync(join(folder, 'libnvrtc.so.13'), 'not a library');
    return expectUnavailable({ TENSORYARD_CUDA_PATH: folder }, /libnvrtc.so.13 cannot be used/);
  });

  test.runIf(ON_STAND_IN)('is told when its card is too old', () =>
    expectUnavailable({ STANDIN_SETTINGS: 'capability=61' }, /compute capability 6.1.*older NVRTC/),
  );

  test.runIf(ON_STAND_IN)('is told how to install the driver', async ({ skip }) => {
    // The system's loader is always asked for the driver.
    const { status } = await node('.', '--eval', "require('koffi').load('libcuda.so.1')");
    skip(status === 0, "this machine has NVIDIA's driver");
    await expectUnavailable(
      { TENSORYARD_CUDA_PATH: librariesWithout('cuda') },
      /no CUDA driver.*Install NVIDIA's driver/,
    );
  });
});

describe.runIf(HAS_CUDA)('the kernel cache', () => {
  const entriesOf = (cache: string) => readdirSync(join(cache, 'cuda')).map((name) => join(cache, 'cuda', name));

  test('serves later processes, and is mended when damaged', async () => {
    const variables = { TENSORYARD_CACHE: project() };
    expect([await compute(variables), await compute(variables)]).toEqual(['-14 3\n', '-14 0\n']);
    const [first, second, third] = entriesOf(variables.TENSORYARD_CACHE);
    cpSync(second, first);
    truncateSync(second, 200);
    const bytes = readFileSync(third);
    bytes[bytes.length >> 1] ^= 1;
    writeFileSync(third, bytes);
    expect([await compute(variables), await compute(variables)]).toEqual(['-14 3\n', '-14 0\n']);
    truncateSync(first, 0);
    rmSync(second);
    mkdirSync(second);
    expect(await compute(variables)).toBe('-14 2\n');
  });

  test('is filled by several processes at once', async () => {
    const variables = { TENSORYARD_CACHE: project() };
    for (const printed of await Promise.all([1, 2, 3].map(() => compute(variables)))) expect(printed).toMatch(/^-14 /);
    expect([entriesOf(variables.TENSORYARD_CACHE).length, await compute(variables)]).toEqual([3, '-14 0\n']);
  });

  test('need not be writable', async () => {
    expect(await compute({ TENSORYARD_CACHE: join(project({ file: '' }), 'file') })).toBe('-14 3\n');
  });
});

describe.runIf(HAS_CUDA)('a program with two CUDA devices', () => {
  const side = ON_CARD ? 2048 : 64;

  test.each(['closes', 'ends-busy', 'exits-busy', 'throws-busy', 'closes-busy', 'exits-opening'])(
    'leaves cleanly when it %s',
    async (ending) => {
      const { status, stdout, stderr } = await nodeWith(
        {},
        'test/cuda/fixtures/endings.mjs',
        ending,
        `${SECOND_CARD}`,
        `${side}`,
      );
      expect([status, stdout], stderr).toEqual([ending === 'throws-busy' ? 1 : 0, `${side},${side}\n`]);
      expect(stderr).not.toContain('CUDA stand-in');
    },
  );
});

describe.runIf(HAS_CUDA)("a CUDA device in a program's own worker", () => {
  test('holds back terminate() for as long as it is in koffi', async () => {
    const calls = ['dlopen', 'cuda', 'cublas', 'alloc', 'view', 'nvrtcCompileProgram', 'status'];
    const printed = await outputOf(
      nodeWith({ TENSORYARD_CACHE: project() }, 'test/cuda/fixtures/terminated.mjs', ...calls),
    );
    expect(printed).toBe(calls.map((call) => `${call} true\n`).join(''));
  });

  test.each(['closes', 'ends-busy', 'exits-busy'])(
    'computes, and leaves cleanly when the worker %s',
    async (ending) => {
      const argv = JSON.stringify([ending, SECOND_CARD, 8]);
      const program = `new worker_threads.Worker('./test/cuda/fixtures/endings.mjs', { argv: ${argv}, execArgv: [] })`;
      const { status, stdout, stderr } = await nodeWith({}, '--eval', program);
      expect([status, stdout, stderr]).toEqual([0, '8,8\n', '']);
    },
  );
});
