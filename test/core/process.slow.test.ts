import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

const SCRIPT = fileURLToPath(new URL('scripts/never-closes.mjs', import.meta.url));
const PRELUDE = `
  import { createContext, defineDevice } from 'tensoryard';
  import { matMul, mean, ones } from 'tensoryard/ops';
  import { setTimeout as sleep } from 'node:timers/promises';
  const ctx = await createContext({ cpus: 2, threads: 2 });
  const product = (n) => ctx.tidy(() => mean(matMul(ones(ctx, [n, n]), ones(ctx, [n, n]))));
`;

/** What Node prints. It must exit by itself, with code 0 and nothing on standard error. */
async function node(...args: string[]): Promise<string> {
  const cwd = fileURLToPath(new URL('../..', import.meta.url));
  const env = { ...process.env, FORCE_COLOR: undefined };
  const { stdout, stderr } = await promisify(execFile)(process.execPath, args, { cwd, env, timeout: 30_000 });
  expect(stderr).toBe('');
  return stdout.trim();
}

const evaluate = (code: string, ...flags: string[]) => node(...flags, '--input-type=module', '-e', PRELUDE + code);

test('a script that never closes its context prints its result and exits', async () => {
  expect(await node(SCRIPT)).toBe('512');
});

test('so does one given with -e, whose read nothing awaits', async () => {
  expect(await evaluate(`product(512).to('CPU:1').array().then(console.log);`)).toBe('512');
});

test('a blocking read works before the event loop has turned', async () => {
  expect(await evaluate(`console.log(product(512).dataSync()[0]);`)).toBe('512');
});

test('work that nobody reads does not keep the process alive', async () => {
  const code = `await product(256).ready(); for (let i = 0; i < 200; i++) product(3000).dispose(); console.log('queued');`;
  expect(await evaluate(code)).toBe('queued');
});

test('a read that can never finish ends in an error, not in a silent exit', async () => {
  const code = `
    const strict = await createContext({ timeoutMs: 50 });
    await strict.register(defineDevice({ name: 'MUTE:0', copyIn: () => new Promise(() => {}), copyOut: (data) => data }));
    await strict.tensor(1, { device: 'MUTE:0' }).data().catch(({ code }) => console.log(code));`;
  expect(await evaluate(code)).toBe('DEADLINE_EXCEEDED');
});

test('an idle context uses no CPU, and its tensors survive', async () => {
  const code = `
    const kept = product(512).to('CPU:1');
    await kept.ready();
    // Threads that started late may still be loading, so the quietest of several spells counts.
    let least = Infinity;
    for (let spell = 0; spell < 20 && least > 10_000; spell++) {
      const before = process.cpuUsage();
      await sleep(250);
      const { user, system } = process.cpuUsage(before);
      least = Math.min(least, user + system);
    }
    console.log(least <= 10_000, await kept.array());`;
  expect(await evaluate(code)).toBe('true 512');
});

test('close ends threads that are still at work', async () => {
  const code = `
    await product(256).ready();
    for (let i = 0; i < 200; i++) product(3000).dispose();
    const read = product(256).array().catch(({ code }) => code);
    await ctx.close({ timeoutMs: 50 });
    console.log(await read);`;
  expect(await evaluate(code)).toBe('CANCELLED');
});

test('the collector frees tensors and variables that the program has dropped, and no others', async () => {
  const code = `
    const kept = ctx.tensor([7]);
    (() => {
      for (let i = 0; i < 100; i++) [ctx.tensor([i]), ctx.variable([i])];
    })();
    for (let round = 0; round < 50 && ctx.memory().tensors > 1; round++) {
      await sleep(5);
      gc();
    }
    console.log(ctx.memory().tensors, ctx.memory().bytes, kept.dataSync()[0]);`;
  expect(await evaluate(code, '--expose-gc')).toBe('1 4 7');
});

test('a loop that disposes of nothing ends in RESOURCE_EXHAUSTED before the heap is full', async () => {
  const code = `
    try {
      for (;;) ctx.tensor(1);
    } catch ({ code, message }) {
      console.log(code, message.includes('ctx.tidy'));
    }`;
  expect(await evaluate(code, '--max-old-space-size=128')).toBe('RESOURCE_EXHAUSTED true');
});
