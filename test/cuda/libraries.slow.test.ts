// NVIDIA's libraries load others by their bare names, which must work outside the loader's path too.
import { readdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { cudaDevice } from 'tensoryard/devices/cuda';
import { expect, onTestFinished, test, vi } from 'vitest';
import { open } from '../support/core.js';
import { outputOf, project } from '../support/processes.js';
import { librariesWithout, nodeWith } from './devices.js';
import { ON_STAND_IN, STAND_IN } from './support.js';
import { TOOLKIT } from './toolkit.js';

test.runIf(ON_STAND_IN && TOOLKIT)('the real NVRTC compiles where it cannot find its built-ins itself', async () => {
  const [first, second, cache] = [project(), project(), project()];
  const lib = join(TOOLKIT!, 'lib');
  symlinkSync(join(lib, 'libnvrtc.so.13'), join(first, 'libnvrtc.so.13'));
  for (const file of readdirSync(lib).filter((name) => name.startsWith('libnvrtc-builtins.so')))
    symlinkSync(join(lib, file), join(second, file));
  const variables = {
    TENSORYARD_CUDA_PATH: `${first}:${second}:${STAND_IN}`,
    TENSORYARD_CACHE: cache,
    LD_LIBRARY_PATH: '',
  };
  const stdout = await outputOf(nodeWith(variables, 'test/cuda/fixtures/compute.mjs'));
  // The stand-in is handed the machine code, which it cannot run.
  expect(stdout).toContain('cuModuleLoadData failed');
  expect(readdirSync(join(cache, 'cuda'))).not.toEqual([]);
});

test.runIf(ON_STAND_IN)('cuDNN is left alone where there is no cuBLAS', async () => {
  vi.stubEnv('TENSORYARD_CUDA_PATH', librariesWithout('cublas'));
  onTestFinished(() => void vi.unstubAllEnvs());
  const gpu = await (await open({ blas: false })).register(cudaDevice());
  expect(await gpu.card()).toMatchObject({ cublas: false, cudnn: false });
});
