// However a program ends with work in flight, it ends at once and does not crash.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { describe, expect, onTestFinished, test } from 'vitest';
import { node } from '../support/processes.js';
import { sized } from '../support/soak.js';

const cwd = fileURLToPath(new URL('programs', import.meta.url));
const BUSY = 'busy after 384\n';
const repeats = sized(0, 9);

/** With `interrupts`, the program gets Ctrl-C as soon as it is busy. */
async function run(program: string, ending: string, interrupts = false) {
  const child = spawn(process.execPath, [program, ending], { cwd, env: { ...process.env, FORCE_COLOR: undefined } });
  onTestFinished(() => void child.kill('SIGKILL'));
  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'] as const) child[name].on('data', (text) => (output[name] += text));
  if (interrupts) child.stdout.once('data', () => child.kill('SIGINT'));
  const [code, signal] = await once(child, 'close');
  return { status: signal ?? code, ...output };
}

describe('on the main thread', () => {
  test.each([
    ['returns', { status: 0, stdout: BUSY, stderr: '' }],
    ['closes', { status: 0, stdout: `${BUSY}CANCELLED\n`, stderr: '' }],
    ['exits', { status: 0, stdout: BUSY, stderr: '' }],
    ['throws', { status: 1, stdout: BUSY, stderr: expect.stringContaining('its own mistake') }],
  ])('a program that %s', { repeats }, async (ending, expected) => {
    expect(await run('busy.mjs', ending)).toEqual(expected);
  });

  test.each([
    ['awaits', { status: 'SIGINT', stdout: BUSY, stderr: '' }],
    ['blocks', { status: 'SIGINT', stdout: BUSY, stderr: '' }],
    ['closesOnSignal', { status: 0, stdout: `${BUSY}CANCELLED\n`, stderr: '' }],
  ])('Ctrl-C in a program that %s', { repeats }, async (ending, expected) => {
    expect(await run('busy.mjs', ending, true)).toEqual(expected);
  });
});

test.each([
  ['returns', ''],
  ['closes', 'CANCELLED\n'],
  ['exits', ''],
  ['throws', 'its own mistake\n'],
  ['awaits', ''],
  ['blocks', ''],
])(
  "a context in the program's own worker, which %s, leaves the main thread's alone",
  { repeats },
  async (ending, said) => {
    const { stdout, ...rest } = await run('in-worker.mjs', ending);
    expect(rest).toEqual({ status: 0, stderr: '' });
    // A worker's error can overtake its messages.
    expect(stdout.split('\n').sort()).toEqual(`${BUSY}${said}256 256\n`.split('\n').sort());
  },
);

test('threads that are stopped at any moment of their start do not take the process with them', async () => {
  expect(await run('starting.mjs', String(sized(12, 400)))).toEqual({ status: 0, stdout: 'done\n', stderr: '' });
});

test('no thread requires an ES module, since a stop in the middle of that aborts Node 20', async () => {
  const { status, stderr } = await node(cwd, '--trace-require-module=all', 'traced-start.mjs');
  expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
});
