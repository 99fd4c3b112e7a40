// The benchmark's rows of many lines, at small sizes, and the recording of their results.
import { chmodSync, cpSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { node, outputOf, project, ROOT, run } from '../support/processes.js';

interface Result {
  readonly line: string;
  readonly error?: string;
  readonly figures: object;
  readonly targets: readonly object[];
}

const TORCH = process.env.TENSORYARD_TORCH_PYTHON;
const TRIAL = ['--small', '--stand-in', '--json'];

const bench = (python: string, ...args: string[]) =>
  run(ROOT, 'env', `TENSORYARD_TORCH_PYTHON=${python}`, process.execPath, 'bench/index.js', ...args);
const resultsOf = (json: string) => (JSON.parse(json) as { results: Result[] }).results;

/** In Python's place: it crashes on a product, hangs on a softmax, is wrong about GELU, and otherwise adds. */
const FAULTY_PEER = `#!${process.execPath}
import(${JSON.stringify(join(ROOT, 'bench/protocol.js'))}).then(({ serve }) => {
  if (process.argv[2] === '-c') return console.log('0.0');
  return serve(({ work, inputs: [{ values }] }) => {
    if (work === 'matmul') throw new Error('no products today');
    if (work === 'softmax') return new Promise(() => {});
    return { read: () => values.map((value) => value + value), repeat() {} };
  });
});`;

test.skipIf(process.platform === 'win32')('a line that crashes, hangs or differs does not stop the next', async () => {
  const folder = project({ 'peer.cjs': FAULTY_PEER });
  const [peer, saved] = [join(folder, 'peer.cjs'), join(folder, 'run.json')];
  chmodSync(peer, 0o755);
  const rows = ['cuda:matmul-1024,gelu', 'cuda:tiny'];
  const { status, stdout } = await bench(peer, ...TRIAL, '--save', saved, ...rows);
  const [crashed, wrong, right] = resultsOf(stdout);
  expect(status).toBe(1);
  expect(crashed!.error).toContain('no products today');
  expect(wrong!.error).toContain('differs from that of PyTorch');
  expect(right!.targets).toMatchObject([{ ours: 'tensoryard', peer: 'PyTorch', limit: 1 }]);
  expect(readFileSync(saved, 'utf8')).toBe(stdout);

  const hung = resultsOf((await bench(peer, ...TRIAL, '--timeout', '1', 'cuda:softmax,conv')).stdout);
  expect(hung.map(({ line }) => line)).toEqual(['softmax', 'conv']);
  expect(hung[0]!.error).toContain('gave no answer in 1 s');
});

test.skipIf(process.platform === 'win32')('without PyTorch, a sweep times our side and says so', async () => {
  const { status, stdout, stderr } = await bench('', '--small', '--json', '--threads', '1,2', 'gpt');
  expect(status, stderr).toBe(0);
  expect(stderr).toContain('TENSORYARD_TORCH_PYTHON');
  expect(resultsOf(stdout).map(({ line, figures, targets }) => [line, Object.keys(figures), targets])).toEqual([
    ['gpt-1', ['tensoryard'], []],
    ['gpt-2', ['tensoryard'], []],
  ]);
});

test.skipIf(!TORCH)('every line gives the result that PyTorch gives', { timeout: 300_000 }, async () => {
  const results = resultsOf(await outputOf(bench(TORCH!, ...TRIAL, 'webgpu')));
  expect(results.map(({ figures }) => Object.keys(figures))).toEqual(Array(12).fill(['tensoryard', 'PyTorch']));
});

test('a run from another machine is recorded in its own section, and a trial is refused', async () => {
  const folder = project({}, ['prettier']);
  for (const path of ['bench', 'docs/performance.md', 'package.json', '.prettierrc.json'])
    cpSync(join(ROOT, path), join(folder, path), { recursive: true });
  const page = () => readFileSync(join(folder, 'docs/performance.md'), 'utf8');
  const outside = (text: string) => text.replace(/<!-- cuda -->[^]*<!-- end of cuda -->/, '');
  function save(file: string, line: string, median: number, more = {}) {
    const figures = { tensoryard: { median, min: median, max: median, unit: 'ms' } };
    const results = [{ row: 'cuda', line, work: 'Work', hardware: 'Card', figures, targets: [] }];
    writeFileSync(join(folder, file), JSON.stringify({ setting: 'Host.', results, ...more }));
    return file;
  }
  const record = (...files: string[]) => node(folder, 'bench/report/index.js', ...files);
  const before = page();

  const trial = await record(save('trial', 'conv', 1, { trial: true }));
  const mixed = await record(save('a', 'conv', 7), save('other', 'mlp', 1, { setting: 'Another host.' }));
  expect([trial.status, mixed.status, page()]).toEqual([2, 2, before]);

  await outputOf(record('a', save('b', 'mlp', 8), save('c', 'conv', 9)));
  expect(page()).toMatch(/Card; Host\.[^]*\| conv +\| Work +\| 9 ms .*\n\| mlp +\| Work +\| 8 ms /);
  expect(outside(page())).toBe(outside(before));
});
