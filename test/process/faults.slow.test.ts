// Children that crash, hang or never start, and parents that end first.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { processDevice } from 'tensoryard/devices/worker';
import { abs, neg } from 'tensoryard/ops';
import { describe, expect, it, onTestFinished } from 'vitest';
import { carriesTheContract } from '../plugins/accelerator-contract.js';
import { failure, open } from '../plugins/support.js';
import { node, project } from '../support/processes.js';
import { DRIVER, exists, inProcess, isRunning } from './support.js';

describe('an accelerator in a process', () => carriesTheContract(processDevice));

describe('a child process', () => {
  it.each([
    ['segfaults', 'data', 'UNAVAILABLE', /killed by SIGSEGV.*running Abs/],
    ['aborts', 'dataSync', 'UNAVAILABLE', /killed by SIGABRT.*running Abs/],
    ['exits', 'sync', 'UNAVAILABLE', /exited with code 3.*running Abs/],
    ['throwsLater', 'dataSync', 'UNAVAILABLE', /process failed: .*JSON.*running Abs/],
    ['reportsLoss', 'data', 'UNAVAILABLE', /unplugged/],
    ['garbles', 'dataSync', 'UNAVAILABLE', /cannot be understood/],
    ['spins', 'dataSync', 'DEADLINE_EXCEEDED', /finish Abs.*SIGKILL/],
    ['blocksNatively', 'data', 'DEADLINE_EXCEEDED', /finish Abs.*SIGKILL/],
    ['neverSettles', 'sync', 'DEADLINE_EXCEEDED', /finish Abs.*SIGKILL/],
  ])('that %s, seen through %s, loses its device alone', async (onAbs, read, code, message) => {
    const { ctx, device, x } = await inProcess({ onAbs }, { timeoutMs: code === 'UNAVAILABLE' ? 60_000 : 1000 });
    const [pid, helper] = [await device.pid(), await device.startHelper()];
    const y = neg(abs(neg(neg(x))));
    const error = await failure(() => (read === 'sync' ? ctx.sync() : y[read]()));
    expect([error.code, error.device, error.message]).toEqual([code, device.name, expect.stringMatching(message)]);
    await ctx.sync();
    expect((await failure(() => neg(x).data())).code).toBe(code);
    expect([ctx.listDevices()[1].state, await neg(ctx.tensor(1)).array()]).toEqual(['lost', -1]);
    await ctx.unregister(device);
    expect(exists(pid)).toBe(false);
    await expect.poll(() => isRunning(helper)).toBe(false);
  });

  it.each([
    [{ module: './absent.mjs' }, 'NOT_FOUND', /processDevice: .*absent.mjs cannot be loaded/],
    [{ module: 'data:text/javascript,process.kill(process.pid,"SIGBUS")' }, 'UNAVAILABLE', /made no device.*SIGBUS/],
    [{ module: DRIVER, execArgv: ['--no-such-flag'] }, 'UNAVAILABLE', /exited with code 9/],
  ])('says why it made no device (%#)', async (options, code, message) => {
    const error = await failure(() => processDevice(options));
    expect([error.code, error.message]).toEqual([code, expect.stringMatching(message)]);
  });

  it('is listed as lost when it dies while idle', async () => {
    const { ctx, device } = await inProcess();
    process.kill(await device.pid(), 'SIGTERM');
    await expect.poll(() => ctx.listDevices()[1].state, { timeout: 10_000 }).toBe('lost');
  });

  it('takes and returns a tensor of 300 MB', async () => {
    const ctx = await open();
    const device = await ctx.register(processDevice({ module: DRIVER }));
    const data = new Int32Array(75_000_001);
    for (let i = 0; i < data.length; i += 1000) data[i] = i + 1;
    const back = ctx.tensor(data, { device }).dataSync() as Int32Array;
    expect(Buffer.from(back.buffer).equals(Buffer.from(data.buffer))).toBe(true);
  });
});

describe('a program with a child process', () => {
  const program = (options: object, body: string, before = '') =>
    project({
      'main.mjs': `import { createContext } from 'tensoryard';
        import { processDevice } from 'tensoryard/devices/worker';
        import { abs, neg } from 'tensoryard/ops';
        ${before}
        const ctx = await createContext({ blas: false });
        const device = await ctx.register(processDevice({ module: '${DRIVER}', options: ${JSON.stringify(options)} }));
        const x = ctx.tensor([1], { device });
        console.log(await device.pid());
        ${body}`,
    });

  /** Runs it in a process group of its own, until its output has `text`. */
  async function runUntil(cwd: string, text: string) {
    const parent = spawn(process.execPath, ['main.mjs'], { cwd, stdio: ['ignore', 'pipe', 'inherit'], detached: true });
    onTestFinished(() => void parent.kill('SIGKILL'));
    let output = '';
    parent.stdout.on('data', (chunk) => (output += chunk));
    await expect.poll(() => output, { timeout: 30_000 }).toContain(text);
    const child = parseInt(output);
    onTestFinished(() => void (isRunning(child) && process.kill(child, 'SIGKILL')));
    return { parent, child, output: () => output };
  }

  it('shows what the driver prints, and ends without being closed, even with no temporary folder', async () => {
    const body = "await device.print('text'); console.log(neg(x).dataSync()[0]);";
    const { status, stdout, stderr } = await node(program({}, body, "process.env.TMPDIR = '/absent';"), 'main.mjs');
    const [pid, ...rest] = stdout.split('\n');
    expect([status, rest, stderr, exists(Number(pid))]).toEqual([0, ['text', '-1', ''], 'text', false]);
  });

  it.each(['spins', 'blocksNatively'])('takes along a child that %s when it is killed', async (onAbs) => {
    const { parent, child } = await runUntil(program({ onAbs, announces: true }, 'abs(x).dataSync();'), 'stuck');
    expect(isRunning(child)).toBe(true);
    parent.kill('SIGKILL');
    await expect.poll(() => isRunning(child), { timeout: 10_000 }).toBe(false);
  });

  it.runIf(process.platform === 'linux')('keeps its device after Ctrl-C, and passes on no debugging port', async () => {
    const body = `const timer = setInterval(() => {}, 1000);
      process.on('SIGINT', () => (console.log(neg(x).dataSync()[0]), clearInterval(timer)));
      console.log('ready');`;
    const { parent, child, output } = await runUntil(
      program({}, body, "process.env.NODE_OPTIONS = '--inspect=0';"),
      'ready',
    );
    const sockets = readdirSync(`/proc/${child}/fd`).flatMap(
      (fd) => /^socket:\[(\d+)/.exec(readlinkSync(`/proc/${child}/fd/${fd}`))?.[1] ?? [],
    );
    const local = readFileSync('/proc/net/unix', 'utf8').split(/\s+/);
    expect([sockets.length > 0, sockets.filter((inode) => !local.includes(inode))]).toEqual([true, []]);
    process.kill(-parent.pid!, 'SIGINT');
    expect(await once(parent, 'close')).toEqual([0, null]);
    expect(output()).toMatch(/ready\n-1\n$/);
  });
});
