// Starting servers and connecting: mistakes, the command and the example.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync } from 'node:fs';
import { createServer, type AddressInfo } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { createContext } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { connectCluster, connectCoordination, serverScript, startLocalCluster } from 'tensoryard/devices/remote';
import { describe, expect, onTestFinished, test } from 'vitest';
import { CLI, node, outputOf, project, ROOT } from '../support/processes.js';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { connected, failureOf, isRunning, START_MS, until } from './support.js';

/** A port of our own, which takes connections and says nothing. */
async function silentServer() {
  const server = createServer((socket) => socket.resume().on('error', () => {})).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => void server.close());
  return { server, address: `127.0.0.1:${(server.address() as AddressInfo).port}` };
}

async function context() {
  const ctx = await createContext();
  onTestFinished(() => ctx.close());
  return ctx;
}

function fakePython(script: string): string {
  const path = join(project({ python: `#!/bin/sh\n${script}\n` }), 'python');
  chmodSync(path, 0o755);
  return path;
}

test('a cluster or an option that makes no sense is refused, and nothing is dialled', async () => {
  const [ctx, { server, address }] = [await context(), await silentServer()];
  let dialled = 0;
  server.on('connection', () => dialled++);
  const worker = [address];
  const mistakes: [unknown, unknown, RegExp][] = [
    [undefined, undefined, /the cluster is missing/],
    [{}, undefined, /the cluster is \{\}/],
    [worker, undefined, /Give each job's addresses/],
    [{ worker: [] }, undefined, /job worker is \[\]/],
    [{ worker: address }, undefined, /job worker is '127/],
    [{ worker: ['127.0.0.1'] }, undefined, /host0:2222/],
    [{ worker: ['127.0.0.1:65536'] }, undefined, /host0:2222/],
    [{ worker: [`grpc://${address}`] }, undefined, /host0:2222/],
    [{ worker: [address, address] }, undefined, /listed twice/],
    [{ localhost: worker }, undefined, /localhost is this process's/],
    [{ 'a/b': worker }, undefined, /a job is named 'a\/b'/],
    [{ worker }, { timeout: 5 }, /unknown option 'timeout'/],
    [{ worker }, { timeoutMs: 0 }, /timeoutMs is 0/],
    [{ worker }, { leaseMs: 10 }, /at least 1000/],
  ];
  for (const [spec, options, message] of mistakes) {
    const error = await failureOf(connectCluster(ctx, spec as never, options as never));
    expect([error.code, error.message]).toEqual(['INVALID_ARGUMENT', expect.stringMatching(message)]);
  }
  expect(await failureOf(connectCluster({} as never, { worker }))).toMatchObject({ code: 'INVALID_ARGUMENT' });
  await ctx.close();
  expect(await failureOf(connectCluster(ctx, { worker }))).toMatchObject({ code: 'FAILED_PRECONDITION' });
  expect(dialled).toBe(0);
});

test('a server that is silent, or not there, is named, and nothing is registered', async () => {
  const [ctx, { server, address }] = [await context(), await silentServer()];
  const message = expect.stringContaining(`task /job:worker/replica:0/task:0 (${address})`);
  expect(await failureOf(connectCluster(ctx, { worker: [address] }, { timeoutMs: 200 }))).toMatchObject({
    code: 'DEADLINE_EXCEEDED',
    message,
  });
  server.removeAllListeners('connection').on('connection', (socket) => socket.resetAndDestroy());
  expect(await failureOf(connectCluster(ctx, { worker: [address] }, { waitMs: 300 }))).toMatchObject({
    code: 'UNAVAILABLE',
    message,
  });
  const { message: text } = await failureOf(connectCoordination({ worker: [address] }, { namespace: 'run' }));
  expect([text, text.includes('Resolution note')]).toEqual([message, false]);
  expect(ctx.listDevices()).toHaveLength(1);
});

test.skipIf(process.platform === 'win32')(
  'a Python that is missing, lacks TensorFlow or hangs gives a clear error',
  async () => {
    const start = (python: string, timeoutMs?: number) => failureOf(startLocalCluster({ python, timeoutMs }));
    expect((await start(join(project(), 'absent'))).message).toMatch(/absent cannot be run .*TENSORYARD_TF_PYTHON/);
    const bare = fakePython(`echo "ModuleNotFoundError: No module named 'tensorflow'" >&2; exit 1`);
    expect((await start(bare)).message).toMatch(/has no TensorFlow.*pip install/);
    expect(await start(fakePython('exec cat'), 100)).toMatchObject({ code: 'DEADLINE_EXCEEDED' });
    expect(await node(ROOT, CLI, 'cluster', '--python', bare)).toMatchObject({
      status: 2,
      stdout: '',
      stderr: expect.stringContaining('has no TensorFlow'),
    });
    expect(await outputOf(node(ROOT, CLI, 'cluster', '--script'))).toBe(`${serverScript()}\n`);
  },
);

describe.runIf(HAS_TENSORFLOW)('with TensorFlow', { timeout: START_MS }, () => {
  test('the command warns, prints addresses that the example works on, and its servers end when it is killed', async () => {
    const command = spawn(process.execPath, [CLI, 'cluster', '--tasks', '3']);
    onTestFinished(() => void command.kill('SIGKILL'));
    let told = '';
    command.stderr.on('data', (text) => (told += text));
    const { value: addresses } = await createInterface({ input: command.stdout })[Symbol.asyncIterator]().next();
    expect(addresses, told).toMatch(/^127\.0\.0\.1:\d+(,127\.0\.0\.1:\d+){2}$/);
    for (const example of ['examples/cluster.mjs', 'test/release/0.1.0/examples/cluster.mjs'])
      expect(await outputOf(node(ROOT, example, addresses))).toMatch(/weights: 2\.00, -3\.00\n$/);
    expect(told).toMatch(/^warning: .*all interfaces, with no authentication/);

    const pids = [...told.matchAll(/process (\d+)/g)].map(([, pid]) => Number(pid));
    expect(pids.map(isRunning)).toEqual([true, true, true]);

    // Since there are three tasks: the leader's death is named by a collective that it is no member of.
    const { ctx, devices } = await connected({ worker: addresses.split(',') });
    const mesh = await ctx.register(parallelDevice({ components: devices.slice(1) }));
    process.kill(pids[0], 'SIGSTOP');
    const [part] = mesh.unpack(mesh.allReduce(mesh.pack([1, 2])));
    process.kill(pids[0], 'SIGKILL');
    expect(await failureOf(part.data())).toMatchObject({
      code: 'UNAVAILABLE',
      message: expect.stringContaining('task /job:worker/replica:0/task:0 ('),
    });
    await until(() => told.includes('task:0 has ended'));
    command.kill('SIGKILL');
    await until(() => !pids.some(isRunning));
  });
});
