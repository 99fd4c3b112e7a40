// Real builds of OpenBLAS that race, or that start threads of their own. Each runs in a process of its own.
import { mkdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { node, outputOf, project, run, writeFiles } from '../support/processes.js';
import { HAS_BLAS, STATUS } from './support.js';

const { TENSORYARD_SERIAL_BLAS: SERIAL, TENSORYARD_OPENMP_BLAS: OPENMP } = process.env;
if (!SERIAL) console.warn('The tests of a serial OpenBLAS are skipped. Set TENSORYARD_SERIAL_BLAS to its path.');
if (!OPENMP) console.warn('The tests of an OpenMP OpenBLAS are skipped. Set TENSORYARD_OPENMP_BLAS to its path.');

/** Prints the status, how many of many overlapping products were wrong, and how many threads the library started. */
const PRODUCTS = `
  import { readdirSync } from 'node:fs';
  import { createContext } from 'tensoryard';
  import { abs, exp, matMul, max, ones, sub } from 'tensoryard/ops';
  import { blasStatus } from 'tensoryard/plugins/blas';
  const threads = () => readdirSync('/proc/self/task').length;
  const [ctx, portable] = [await createContext({ threads: 4 }), await createContext({ threads: 1, blas: false })];
  const cases = [];
  for (const shape of [[128, 48, 48], [400, 400]]) {
    const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => ((i * 7) % 11) - 5);
    const x = portable.tensor(data, { shape });
    cases.push([data, await matMul(x, x).data()].map((values) => ctx.tensor(values, { shape })));
  }
  // This starts all the device's threads.
  await exp(ones(ctx, [1000, 1000])).ready();
  const before = threads();
  const errors = cases.flatMap(([x, square]) =>
    Array.from({ length: 20 }, () => ctx.tidy(() => max(abs(sub(matMul(x, x), square))).array())),
  );
  const wrong = (await Promise.all(errors)).filter((error) => error !== 0).length;
  console.log(JSON.stringify({ status: blasStatus(), wrong, started: threads() - before }));`;

/** A folder in which `libraries` are found, in order. */
function folderWith(libraries: readonly string[], folder: string): string {
  const lib = join(folder, 'lib');
  const names = ['libopenblas.so.0', 'libopenblasp.so.0'];
  mkdirSync(lib);
  libraries.forEach((library, i) => symlinkSync(library, join(lib, names[i])));
  return lib;
}

async function outcomeOf(folder: string, program: string, ...env: string[]): Promise<any> {
  writeFiles(folder, { 'main.mjs': program });
  return JSON.parse(
    await outputOf(
      run(folder, 'env', 'TENSORYARD_BLAS=', 'TENSORYARD_MACHINE_CODE=off', ...env, process.execPath, 'main.mjs'),
    ),
  );
}

describe.runIf(SERIAL && HAS_BLAS)('a serial build', () => {
  const reason = expect.stringMatching(/is not safe to use: it is a serial build.*libopenblas0-pthread/);

  test('that is found is passed over for the next, with the reason', async () => {
    const folder = project();
    const lib = folderWith([SERIAL!, STATUS.native ? STATUS.path : ''], folder);
    const { status, wrong } = await outcomeOf(folder, PRODUCTS, `LD_LIBRARY_PATH=${lib}`);
    expect(status).toEqual({ ...STATUS, path: join(lib, 'libopenblasp.so.0'), passedOver: [reason] });
    expect(wrong).toBe(0);
  });

  test('that is the only one leaves the products to the portable kernels', async () => {
    const folder = project();
    const lib = folderWith([SERIAL!], folder);
    // The system's own libraries are hidden, as on a machine that has none.
    writeFiles(folder, {
      'hide.cjs': `const fs = require('node:fs');
        const { existsSync } = fs;
        fs.existsSync = (path) => !/^\\/usr\\/.*libopenblas/.test(path) && existsSync(path);`,
    });
    const env = [`LD_LIBRARY_PATH=${lib}`, 'NODE_OPTIONS=--require ./hide.cjs'];
    expect(await outcomeOf(folder, PRODUCTS, ...env)).toMatchObject({ status: { native: false, reason }, wrong: 0 });
  });

  test('that is named is refused, by path and by the environment', async () => {
    const program = `
      import { createContext } from 'tensoryard';
      import { blasStatus } from 'tensoryard/plugins/blas';
      const refusal = (blas) => createContext({ blas }).catch(({ code, message }) => ({ code, message }));
      const given = { path: process.env.TENSORYARD_BLAS };
      console.log(JSON.stringify([blasStatus(), blasStatus(given), await refusal('auto'), await refusal(given)]));`;
    const [status, refusal] = [
      { native: false, reason },
      { code: 'FAILED_PRECONDITION', message: reason },
    ];
    const outcome = await outcomeOf(project(), program, `TENSORYARD_BLAS=${SERIAL}`);
    expect(outcome).toEqual([status, status, refusal, refusal]);
  });
});

test.runIf(OPENMP)('an OpenMP build starts no threads, whatever the environment asks for', async () => {
  const outcome = await outcomeOf(project(), PRODUCTS, `TENSORYARD_BLAS=${OPENMP}`, 'OMP_NUM_THREADS=8');
  expect(outcome).toEqual({
    status: { native: true, path: OPENMP, build: expect.stringContaining('USE_OPENMP') },
    wrong: 0,
    started: expect.any(Number),
  });
  // OpenMP would add seven threads for each caller. The device's own four can still be starting when they are first counted.
  expect(outcome.started).toBeLessThanOrEqual(4);
});

test.runIf(HAS_BLAS)("in a program's own worker, a library is used only if it is named", async () => {
  const folder = project({
    'main.mjs': `
      import { isMainThread, Worker } from 'node:worker_threads';
      import { blasStatus } from 'tensoryard/plugins/blas';
      process.env.TENSORYARD_BLAS = '';
      if (isMainThread) new Worker(import.meta.filename);
      else console.log(JSON.stringify([blasStatus(), blasStatus({ path: ${JSON.stringify(STATUS.native && STATUS.path)} })]));`,
  });
  expect(JSON.parse(await outputOf(node(folder, 'main.mjs')))).toEqual([
    { native: false, reason: expect.stringContaining('In a worker thread') },
    STATUS,
  ]);
});
