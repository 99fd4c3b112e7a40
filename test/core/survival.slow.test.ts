// What the system, or the program's other threads, may do to a process. Each case is a process of its own.
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { assertConforms, checkDevice, fakeDevice } from 'tensoryard/testing';
import { expect, onTestFinished, test } from 'vitest';
import { node, outputOf, ROOT, run } from '../support/processes.js';

const script = (name: string) => fileURLToPath(new URL(`scripts/${name}.mjs`, import.meta.url));

test.skipIf(process.platform === 'win32')('being suspended for longer than timeoutMs loses no device', async () => {
  const child = spawn(process.execPath, [script('suspended')], { stdio: ['pipe', 'pipe', 'inherit'] });
  onTestFinished(() => void child.kill('SIGKILL'));
  const lines: string[] = [];
  child.stdout.on('data', (chunk) => lines.push(String(chunk).trim()));
  const closed = once(child, 'close');
  await once(child.stdout, 'data');
  child.kill('SIGSTOP');
  await sleep(3500);
  child.kill('SIGCONT');
  // Long enough for a deadline that has passed to be noticed.
  await sleep(300);
  child.stdin.end();
  await closed;
  expect(lines).toEqual(['waiting', 'thread ok, promise ok, setup ok, unregister ok']);
});

test('the conformance kit repeats a check during which the thread stood still', async () => {
  let stalls = 1;
  // Like a suspension, and unlike a loop, this cannot be cut short.
  const fail = () => void (stalls-- > 0 && spawnSync(process.execPath, ['-e', 'setTimeout(() => {}, 3500)']));
  const report = await checkDevice(() => fakeDevice({ fail }), { only: ['op/Neg/float32'], timeoutMs: 3000 });
  assertConforms(report);
  expect(stalls).toBeLessThan(0);
});

test("an unregistered CPU device's memory is freed, whoever has used it", async () => {
  const { afterEach, lost } = JSON.parse(await outputOf(node(ROOT, script('unregistered'))));
  // Each device held 160 MB.
  expect(Math.max(...afterEach)).toBeLessThan(100);
  expect(lost).toBe('UNAVAILABLE');
});

test('a context that is collected does not stop the finalizers of others', async () => {
  expect(await outputOf(node(ROOT, '--expose-gc', script('collected-context')))).toBe('0\n');
});

test.runIf(process.platform === 'linux' && process.arch === 'x64')(
  'under ulimit -v, an op runs on the threads that fit or is refused',
  async () => {
    const under = async (kib: number | string) =>
      JSON.parse(
        await outputOf(run(ROOT, 'sh', '-c', `ulimit -v ${kib}; exec "$0" "$1"`, process.execPath, script('limited'))),
      );
    const { contextKib } = await under('unlimited');
    const outcomes: unknown[] = [];
    for (const spareMib of [0, 300, 600, 900, 1800, 2600])
      outcomes.push((await under(contextKib + 1024 * spareMib)).outcome);
    const refusal = expect.stringMatching(/^RESOURCE_EXHAUSTED.*ulimit -v/);
    const either = expect.toBeOneOf([refusal, 2e6]);
    // Node 20 has no room for a thread within the first two limits. Node 26 finds some.
    const tight = process.versions.node.startsWith('20.') ? refusal : either;
    expect(outcomes).toEqual([tight, tight, either, either, 2e6, 2e6]);
  },
);

test("terminating a program's worker around its first large product leaves the process running", async () => {
  expect(JSON.parse(await outputOf(node(ROOT, script('terminated'))))).toEqual({ terminated: 12, native: [false] });
});
