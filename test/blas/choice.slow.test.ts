// Which library a program gets, when it is loaded, and what happens without one.
import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { createContext } from 'tensoryard';
import { describe, expect, test } from 'vitest';
import { CLI, node, outputOf, project, ROOT, writeFiles } from '../support/processes.js';
import { HAS_BLAS, INSTRUCTIONS, STATUS } from './support.js';

const LIBRARY = STATUS.native ? STATUS.path : '';
const onLinux = process.platform === 'linux';

/** Prints a corner of a product of ones after each `[rows, depth, columns]`, and whether koffi is loaded by then. */
const program = (env: object, options: object, ...products: number[][]) => `
  import { createRequire } from 'node:module';
  import { createContext } from 'tensoryard';
  import { matMul } from 'tensoryard/ops';
  Object.assign(process.env, ${JSON.stringify({ TENSORYARD_BLAS: '', ...env })});
  const ctx = await createContext(${JSON.stringify(options)});
  const ones = (...shape) => ctx.tensor(new Float32Array(shape[0] * shape[1]).fill(1), { shape });
  for (const [rows, depth, columns] of ${JSON.stringify(products)}) {
    const values = await matMul(ones(rows, depth), ones(depth, columns)).data();
    console.log(values.at(-1), Object.keys(createRequire(import.meta.url).cache).some((file) => /koffi.*\\.node$/.test(file)));
  }`;

async function linesOf(text: string, folder = project()): Promise<string[]> {
  writeFiles(folder, { 'main.mjs': text });
  const { status, stdout, stderr } = await node(folder, 'main.mjs');
  expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
  return stdout.trim().split('\n');
}

/** A project with a copy of the package, which finds its dependencies but not the optional one. */
function projectWithoutKoffi(): string {
  const manifest = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'));
  const folder = project({}, Object.keys(manifest.dependencies));
  const copy = join(folder, 'node_modules/tensoryard');
  rmSync(copy);
  mkdirSync(copy);
  for (const path of ['package.json', 'dist']) cpSync(join(ROOT, path), join(copy, path), { recursive: true });
  return folder;
}

const LARGE = [300, 300, 300];

describe.runIf(HAS_BLAS)('with a library', () => {
  test('nothing is loaded until a product that it does faster', async () => {
    const products = [[8, 8, 8], [1, 900, 900], [900, 2, 900], LARGE];
    const env = { TENSORYARD_BLAS: process.env.TENSORYARD_BLAS ?? '' };
    const early = env.TENSORYARD_BLAS !== '';
    expect(await linesOf(program(env, {}, ...products))).toEqual([
      `8 ${early}`,
      `900 ${early}`,
      `2 ${early}`,
      '300 true',
    ]);
  });

  test('its kernels run, and round otherwise than the portable ones', async () => {
    const values = Float32Array.from({ length: 200 * 200 }, (_, i) => Math.sin(i));
    const square = async (blas: false | { path: string }) => {
      await using ctx = await createContext({ blas });
      const x = ctx.tensor(values, { shape: [100, 400] });
      return await ctx.execute('MatMul', [x, x], { transpose_b: true })[0].data();
    };
    const [native, portable] = [await square({ path: LIBRARY }), await square(false)];
    expect(native).not.toEqual(portable);
    expect(native[0]).toBeCloseTo(portable[0] as number, 3);
  });

  test.runIf(onLinux)('a relative path is from the working directory', async () => {
    const folder = project();
    symlinkSync(LIBRARY, join(folder, 'my blas.so'));
    expect(await linesOf(program({}, { blas: { path: 'my blas.so' } }, LARGE), folder)).toEqual(['300 true']);
  });

  test('the environment is left as it was', async () => {
    const report = 'console.log(process.env.OPENBLAS_NUM_THREADS);';
    const text = program({ OPENBLAS_NUM_THREADS: '7' }, { blas: { path: LIBRARY } }, LARGE) + report;
    expect(await linesOf(text)).toEqual(['300 true', '7']);
  });

  test('without koffi it is passed over in silence, unless it was named', async () => {
    const folder = projectWithoutKoffi();
    expect(await linesOf(program({}, {}, LARGE), folder)).toEqual(['300 false']);
    expect(await outputOf(node(folder, 'node_modules/tensoryard/dist/cli.js', 'devices'))).toMatch(
      /portable WebAssembly[^]*npm install koffi/,
    );
    writeFiles(folder, { 'main.mjs': program({}, { blas: { path: LIBRARY } }) });
    expect((await node(folder, 'main.mjs')).stderr).toContain('npm install koffi');
  });

  test('tensoryard devices names it', async () => {
    expect(await outputOf(node(project(), CLI, 'devices'))).toContain(`native, by ${LIBRARY}`);
    expect(JSON.parse(await outputOf(node(project(), CLI, 'devices', '--json')))[0].blas).toEqual(STATUS);
  });
});

describe.runIf(INSTRUCTIONS)('machine code', () => {
  /** Prints a digest of a product, and the bytes of anonymous executable memory that it and a later context add. */
  const DIGEST = (env: object, options: object) => `
    import { createHash } from 'node:crypto';
    import { readFileSync } from 'node:fs';
    import { createContext } from 'tensoryard';
    import { matMul } from 'tensoryard/ops';
    Object.assign(process.env, ${JSON.stringify({ TENSORYARD_BLAS: '', ...env })});
    // V8's own code is writable too, so it is not counted.
    const codeBytes = () => [...readFileSync('/proc/self/maps', 'utf8').matchAll(/^(\\w+)-(\\w+) r-xp \\S+ \\S+ 0 *$/gm)]
      .reduce((sum, [, begin, end]) => sum + parseInt(end, 16) - parseInt(begin, 16), 0);
    for (let round = 0; round < 2; round++) {
      const before = codeBytes();
      const ctx = await createContext({ threads: 2, ...${JSON.stringify(options)} });
      const x = ctx.tensor(Float32Array.from({ length: 70_000 }, (_, i) => Math.sin(i)), { shape: [100, 700] });
      const values = await matMul(x, x, { transposeB: true }).data();
      await ctx.close();
      if (round === 0) console.log(createHash('sha1').update(values).digest('hex'));
      else console.log(codeBytes() - before);
    }`;
  const digestOf = async (env: object, options: object, folder?: string) =>
    (await linesOf(DIGEST(env, options), folder))[0];

  /** Its koffi logs the protection that each page is given, and may refuse to make one executable. */
  function projectWithWatchedKoffi(refuses: boolean): string {
    const folder = projectWithoutKoffi();
    writeFiles(folder, {
      'node_modules/koffi/index.js': `
        const koffi = require(${JSON.stringify(join(ROOT, 'node_modules/koffi'))});
        const watched = (func, prototype) => (...args) => {
          require('node:fs').appendFileSync(${JSON.stringify(join(folder, 'protections'))}, args[2] + ' ');
          return ${refuses} && prototype.includes('mprotect') ? -1 : func(...args);
        };
        const load = (path, library = koffi.load(path)) => ({
          func: (text) => (/mmap|mprotect/.test(text) ? watched(library.func(text), text) : library.func(text)),
        });
        module.exports = { ...koffi, load };`,
    });
    return folder;
  }

  test('is the default, is emitted once in a process, and is never writable and executable at once', async () => {
    const folder = projectWithWatchedKoffi(false);
    const [digest, added] = await linesOf(DIGEST({}, {}), folder);
    expect(added).toBe('0');
    expect(new Set(readFileSync(join(folder, 'protections'), 'utf8').trim().split(' '))).toEqual(new Set(['3', '5']));
    expect(await digestOf({ TENSORYARD_MACHINE_CODE: 'avx2' }, { threads: 3 })).toBe(digest);
    expect(await outputOf(node(folder, CLI, 'devices'))).toContain(`CPU devices: ${INSTRUCTIONS} machine code`);
  });

  test('gives way to the library, or to WebAssembly, if the system refuses it', async () => {
    const folder = projectWithWatchedKoffi(true);
    expect(await digestOf({}, {}, folder)).toBe(await digestOf({}, { blas: HAS_BLAS && { path: LIBRARY } }));
    expect(await outputOf(node(folder, 'node_modules/tensoryard/dist/cli.js', 'devices'))).toContain(
      'refuses to make memory executable',
    );
  });

  test('is not so much as tried once it is turned off', async () => {
    const folder = projectWithWatchedKoffi(false);
    await linesOf(program({}, { blas: false }, LARGE), folder);
    await linesOf(program({ TENSORYARD_BLAS: 'off' }, {}, LARGE), folder);
    await linesOf(program({ TENSORYARD_MACHINE_CODE: 'off' }, {}, LARGE), folder);
    expect(existsSync(join(folder, 'protections'))).toBe(false);
  });

  test('a misspelt setting is refused', async () => {
    const folder = project({ 'main.mjs': program({ TENSORYARD_MACHINE_CODE: 'no' }, {}) });
    expect((await node(folder, 'main.mjs')).stderr).toContain("Give 'off' or 'avx2'");
  });
});

describe('without a library', () => {
  test.each([
    [{}, { blas: false }],
    [{ TENSORYARD_BLAS: 'off' }, {}],
    [{ TENSORYARD_BLAS: 'missing.so' }, { blas: false }],
  ])('nothing is loaded, given %j and %j', async (env, options) => {
    expect(await linesOf(program(env, options, LARGE))).toEqual(['300 false']);
  });

  test.runIf(onLinux)('one that is found but broken leaves the products to the portable kernels', async () => {
    const folder = project({ 'lib/libopenblas.so.0': 'This is not a library.' });
    const lines = await linesOf(program({ LD_LIBRARY_PATH: join(folder, 'lib') }, {}, LARGE, LARGE), folder);
    expect(lines.map((line) => parseInt(line))).toEqual([300, 300]);
  });

  test('tensoryard devices says how to get one', async () => {
    const folder = project({ 'tensoryard.config.mjs': 'export default { blas: false };' });
    expect(await outputOf(node(folder, CLI, 'devices'))).toMatch(/portable WebAssembly[^]*blas: false. Give 'auto'/);
  });
});

describe('mistakes', () => {
  test.each([
    [true, "Give 'auto', false or { path }"],
    [{ path: '' }, 'Give the path of a shared library'],
    [{ file: 'libopenblas.so' }, "unknown option 'file'"],
  ])('blas: %j', (blas: any, message) =>
    expect(createContext({ blas })).rejects.toMatchObject({
      code: 'INVALID_ARGUMENT',
      message: expect.stringContaining(message),
    }),
  );

  test.runIf(HAS_BLAS).each([join(ROOT, 'missing.so'), join(ROOT, 'package.json'), 'libm.so.6'])(
    'the path %s',
    (path) =>
      expect(createContext({ blas: { path } })).rejects.toMatchObject({
        code: 'INVALID_ARGUMENT',
        message: expect.stringContaining(`${path} cannot be used as a BLAS`),
      }),
  );

  test('a bad path in the environment is traced to it', async () => {
    const folder = project({ 'main.mjs': program({ TENSORYARD_BLAS: './missing.so' }, {}) });
    expect((await node(folder, 'main.mjs')).stderr).toContain('TENSORYARD_BLAS names it');
  });
});
