// Two tasks, on real servers: copies, collectives, coordination, clients that come and go, and then tasks that do.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { createContext, sgd, type Context, type DeviceHandle, type Tensor } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';
import { dataParallelStep, parallelDevice, type ParallelHandle, type Reduction } from 'tensoryard/devices/parallel';
import {
  connectCluster,
  connectCoordination,
  startLocalCluster,
  type ClusterOptions,
  type LocalCluster,
} from 'tensoryard/devices/remote';
import * as ops from 'tensoryard/ops';
import { restore, saveTensors } from 'tensoryard/plugins/checkpoint';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { expectTrainsAsOneDevice } from '../mesh/training.js';
import { node, outputOf, project, ROOT } from '../support/processes.js';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { connected, failureOf, figuresOf, isRunning, START_MS, until } from './support.js';

const TASKS = [0, 1].map((k) => `/job:worker/replica:0/task:${k}`);
/** Long enough for a healthy call on a busy machine. */
const SHORT_MS = 3000;

const partsOf = (mesh: ParallelHandle, tensor: Tensor) => Promise.all(mesh.unpack(tensor).map((part) => part.array()));
const sumOn = (mesh: ParallelHandle) => partsOf(mesh, mesh.allReduce(mesh.pack([1, 2])));
const totalOf = (ctx: Context, devices: readonly DeviceHandle[], figure: string) =>
  devices.reduce((sum, device) => sum + figuresOf(ctx, device)[figure], 0);

/** Some seconds of work. */
function longWork(ctx: Context, device: DeviceHandle): Tensor {
  let x = ctx.device(device, () => ops.zeros(ctx, [1024, 1024]));
  for (let i = 0; i < 300; i++) {
    using last = x;
    x = ops.matMul(last, last);
  }
  return ops.sum(x);
}

describe.runIf(HAS_TENSORFLOW)('on two servers', () => {
  let local: LocalCluster;
  beforeAll(async () => void (local = await startLocalCluster()), START_MS);
  afterAll(() => local?.stop());

  async function meshed(options?: ClusterOptions) {
    const connection = await connected(local.spec, options);
    return { ...connection, mesh: await connection.ctx.register(parallelDevice({ components: connection.devices })) };
  }

  function freeze(task: number): () => void {
    const pid = local.pids[task];
    const thaw = () => void (isRunning(pid) && process.kill(pid, 'SIGCONT'));
    onTestFinished(thaw);
    process.kill(pid, 'SIGSTOP');
    // On busy cores, its other threads go on serving until the one that got the signal has had a turn.
    const stateOf = () => execFileSync('ps', ['-o', 'stat=', '-p', String(pid)], { encoding: 'utf8' }).trim();
    for (let looks = 0; !stateOf().startsWith('T'); looks++) expect(looks).toBeLessThan(1000);
    return thaw;
  }

  const program = (body: string) =>
    outputOf(
      node(
        ROOT,
        '--input-type=module',
        '--eval',
        `import { createContext } from 'tensoryard';
        import { connectCluster } from 'tensoryard/devices/remote';
        const ctx = await createContext();
        const connect = (options) => connectCluster(ctx, ${JSON.stringify(local.spec)}, options);
        ${body}`,
      ),
    );

  test('tensors go from task to task, and not through the client', async () => {
    const { ctx, devices } = await connected(local.spec);
    const [a, b] = devices;
    expect(devices.map(({ name }) => name)).toEqual(TASKS.map((task) => `${task}/device:CPU:0`));
    const big = ctx.device(a, () => ops.ones(ctx, [1000, 1000]));
    expect(ctx.device('/job:worker/task:1', () => ops.sum(big)).dataSync()[0]).toBe(1e6);
    expect(await ctx.tensor(['text'], { device: b }).to(a).array()).toEqual(['text']);
    expect(totalOf(ctx, devices, 'totalPeerCopies')).toBe(2);
    expect(totalOf(ctx, devices, 'totalBytesSent') + totalOf(ctx, devices, 'totalBytesReceived')).toBeLessThan(10_000);
    // This one goes in two pieces.
    const huge = ctx.device(a, () => ops.tile(ctx.tensor(Uint8Array.of(0, 1, 2), { shape: [3, 1] }), [1, 90_000_000]));
    expect(await ctx.tidy(() => ops.slice(huge.to(b), [0, 89_999_999], [3, 1]).array())).toEqual([[0], [1], [2]]);
    huge.dispose();
    const bad = ops.gather(ctx.tensor([1], { device: a }), 4);
    expect(await failureOf(ops.neg(bad.to(b)).data())).toMatchObject({ op: 'GatherV2', device: a.name });

    // Trap 3: each pulls from the other at once. Trap 2: the ops that servers number themselves spare our tensors.
    let [x, y] = devices.map((device, k) => ctx.tensor([k], { device }));
    for (let i = 0; i < 100; i++) [x, y] = [ops.add(y.to(a), 1), ops.add(x.to(b), 1)];
    expect([await x.array(), await y.array(), await ops.sum(big).array()]).toEqual([[100], [101], 1e6]);
  });

  test("all-reduces, all-gathers and broadcasts are TensorFlow's, and every collective gives what local devices do", async () => {
    const ctx = await createContext({ cpus: 2 });
    onTestFinished(() => ctx.close());
    const { devices } = await connectCluster(ctx, local.spec);
    const groups = {
      LOCAL: ['CPU:0', 'CPU:1'],
      REMOTE: devices,
      TURNED: devices.toReversed(),
      MIXED: ['CPU:1', devices[1]],
      TWICE: [devices[0], devices[0]],
    };
    const results = [];
    for (const [type, components] of Object.entries(groups)) {
      const mesh = await ctx.register(parallelDevice({ name: `${type}:0`, components }));
      const made = (['float32', 'float64', 'int32', 'int64', 'uint8', 'float16', 'bfloat16', 'int8'] as const).flatMap(
        (dtype) => {
          const x = mesh.pack(
            [
              [1, 8, 3, 4],
              [5, 2, 7, 9],
            ].map((values) => ctx.tensor(values, { dtype, shape: [2, 2] })),
          );
          const reduced = (['sum', 'mean', 'product', 'min', 'max'] as Reduction[]).map((how) =>
            mesh.allReduce(x, how),
          );
          const moved = [0, 1].flatMap((k) => [mesh.allGather(x, -k), mesh.broadcast(x, k)]);
          return [...reduced, ...moved, mesh.reduceScatter(x), mesh.allToAll(x, 0, 1)];
        },
      );
      made.push(
        mesh.allReduce(mesh.pack([[], []])),
        mesh.allGather(mesh.pack([[1], [2, 3]])),
        mesh.allReduce(
          mesh.pack([
            [NaN, 1],
            [1, NaN],
          ]),
          'max',
        ),
      );
      results.push(await Promise.all(made.map((tensor) => partsOf(mesh, tensor))));
    }
    for (const result of results) expect(result).toEqual(results[0]);
    // In either order, 19 reductions (none under 32 bits, no mean of integers, one with NaNs) and 10 broadcasts. In one, 10 gathers.
    expect(devices.map((device) => figuresOf(ctx, device).totalCollectives)).toEqual([68, 68]);
  });

  test('a mesh trains over the tasks, alone and beside a CPU, eager and traced', async () => {
    const { ctx, devices } = await connected(local.spec);
    for (const [k, members] of [devices, [devices[1], 'CPU:0', devices[0]]].entries()) {
      const mesh = await ctx.register(
        meshDevice({ name: `MESH:${k}`, axes: { all: members.length }, devices: members }),
      );
      for (const traced of [false, true]) await expectTrainsAsOneDevice(ctx, mesh, 'all', traced);
    }
  });

  test('an all-reduce waits for pieces that local threads are still computing, and poison stops it', async () => {
    const { ctx, devices, mesh } = await meshed();
    const slow = ops.sum(ops.matMul(ops.ones(ctx, [256, 256]), ops.ones(ctx, [256, 256])));
    expect(await partsOf(mesh, mesh.allReduce(mesh.pack([slow, ctx.tensor(2)])))).toEqual([2 ** 24 + 2, 2 ** 24 + 2]);
    const bad = mesh.allReduce(mesh.pack([ctx.tensor(1), ops.gather(ctx.tensor([1], { device: devices[1] }), 3)]));
    for (const part of mesh.unpack(bad)) expect(await failureOf(part.data())).toMatchObject({ op: 'GatherV2' });
    expect(await sumOn(mesh)).toEqual([3, 3]);
    expect(totalOf(ctx, devices, 'totalCollectives')).toBe(4);
    // A broadcast needs only its root's part.
    expect(await partsOf(mesh, mesh.broadcast(mesh.pack([slow, mesh.unpack(bad)[1]]), 0))).toEqual([2 ** 24, 2 ** 24]);
  });

  test('trap 5: shapes may change from one collective to the next, and an error does not stick', async () => {
    const { ctx, cluster, devices, mesh } = await meshed();
    const lengths = Array.from({ length: 200 }, (_, i) => 1 + ((i >> 2) % 7));
    const sums = mesh.allReduce(
      lengths.map((length, i) => mesh.pack([1, i].map((value) => Array(length).fill(value)))),
    );
    expect(await Promise.all(sums.map((sum) => mesh.unpack(sum)[1].array()))).toEqual(
      lengths.map((length, i) => Array(length).fill(i + 1)),
    );

    const f = ctx.fn(ops.exp);
    const kept = [ctx.tensor(['kept'], { device: devices[0] }), f(ctx.tensor([0], { device: devices[1] }))];
    const keys = [2, 12345, 12345].map((key) => ctx.tensor(key, { dtype: 'int32' }));
    const attrs = { merge_op: 'Add', final_op: 'Id', timeout_seconds: 0.01 };
    // On the leader, since such a timeout can crash any other server.
    const lonely = cluster.execute('CollectiveReduceV2', [kept[1], ...keys], {
      outputs: ['float32'],
      attrs,
      device: devices[0],
    });
    expect(await failureOf(lonely)).toMatchObject({ code: 'DEADLINE_EXCEEDED' });
    expect(await sumOn(mesh)).toEqual([3, 3]);
    expect([await kept[0].array(), await f(ops.sub(kept[1], 1)).array()]).toEqual([['kept'], [1]]);
    expect(totalOf(ctx, devices, 'totalCollectives')).toBe(402);
  });

  test('trap 1: a client that never closed is evicted, and its lease running out crashes nothing', async () => {
    // It also shows that an idle connection lets the process end, and that a blocked one keeps its lease.
    const printed = await program(`
      const { devices } = await connect({ leaseMs: 2000 });
      const [x] = ctx.execute('Neg', [ctx.tensor(1, { device: devices[1] })]);
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3500);
      console.log(x.dataSync()[0]);`);
    expect(printed).toBe('-1\n');
    const first = await meshed({ leaseMs: 2000 });
    await sleep(3000);
    expect(await sumOn(first.mesh)).toEqual([3, 3]);

    const second = await meshed();
    await until(() => first.cluster.tasks.every(({ state }) => state === 'lost'));
    expect((await failureOf(sumOn(first.mesh))).message).toMatch(/task:0.*another client connected/);
    await first.ctx.close();
    expect(await sumOn(second.mesh)).toEqual([3, 3]);
  });

  test('a mistaken cluster is refused before anybody is evicted, and a closed one can be connected again', async () => {
    const { ctx, cluster, devices } = await connected(local.spec);
    const x = ops.neg(ctx.tensor(1, { device: devices[0] }));
    const other = await createContext();
    onTestFinished(() => other.close());
    const swapped = await failureOf(connectCluster(other, { worker: local.spec.worker.toReversed() }));
    expect(swapped.message).toMatch(/is listed as .*task:\d, but its server was started as .*task:\d/);
    expect(await failureOf(connectCluster(ctx, { worker: [local.spec.worker[0]] }))).toMatchObject({
      code: 'ALREADY_EXISTS',
    });
    expect(await failureOf(cluster.reconnect({ worker: [local.spec.worker[0]] }))).toMatchObject({
      code: 'INVALID_ARGUMENT',
    });
    await ctx.unregister(devices[1]);
    expect(await connectCluster(ctx, local.spec)).toBe(cluster);
    expect(await x.to(devices[1]).array()).toBe(-1);

    const mixed = await ctx.register(parallelDevice({ components: ['CPU:0', devices[1]] }));
    expect(await failureOf(cluster.close())).toMatchObject({ code: 'FAILED_PRECONDITION' });
    expect(await ops.neg(x).array()).toBe(1);
    await ctx.unregister(mixed);
    await cluster.close();
    expect(ctx.listDevices()).toHaveLength(1);
    expect(await failureOf(cluster.reconnect())).toMatchObject({ code: 'FAILED_PRECONDITION' });
    const [device] = (await connectCluster(ctx, local.spec)).devices;
    expect(await ops.neg(ctx.tensor(2, { device })).array()).toBe(-2);
  });

  test('coordination: keys, barriers and states, and trap 7: no stranger is ever asked for', async () => {
    const namespace = 'run';
    expect((await failureOf(connectCoordination(local.spec, { namespace }))).message).toMatch(
      /starts it with coordinate\(\)/,
    );
    const { ctx, cluster, devices, mesh } = await meshed({ timeoutMs: 2 * SHORT_MS });
    const kept = ops.neg(ctx.tensor(1, { device: devices[1] }));
    const ours = await cluster.coordinate({ namespace });
    const theirs = await connectCoordination(local.spec, { namespace });
    onTestFinished(() => theirs.close());
    expect([await kept.array(), await sumOn(mesh)]).toEqual([-1, [3, 3]]);

    const waiting = theirs.get('a/__proto__');
    await ours.set('a/__proto__', 'é');
    expect(await waiting).toBe('é');
    expect(await failureOf(ours.set('a/__proto__', ''))).toMatchObject({ code: 'ALREADY_EXISTS' });
    await ours.set('a/__proto__', '', { overwrite: true });
    await ours.set('ab', '2');
    expect([...(await theirs.list('a'))]).toEqual([['a/__proto__', '']]);
    expect(await (await cluster.coordinate()).tryGet('ab')).toBeUndefined();
    await theirs.delete('a');
    expect([await ours.tryGet('a/__proto__'), await ours.tryGet('ab')]).toEqual([undefined, '2']);
    expect(await failureOf(ours.get('never', { timeoutMs: 50 }))).toMatchObject({
      code: 'DEADLINE_EXCEEDED',
      message: expect.stringContaining(TASKS[0]),
    });
    expect(await failureOf(ours.get('never', { signal: AbortSignal.timeout(20) }))).toMatchObject({
      code: 'CANCELLED',
    });
    for (const key of ['', 'a//b', '/a', 1])
      expect(await failureOf(ours.get(key as string))).toMatchObject({ code: 'INVALID_ARGUMENT' });

    for (let round = 0; round < 2; round++)
      await Promise.all([ours, theirs].map((each, k) => each.barrier('step', { as: `/job:worker/task:${k}` })));
    const alone = await failureOf(ours.barrier('step', { as: TASKS[0], timeoutMs: 50 }));
    expect([alone.code, alone.message]).toEqual(['DEADLINE_EXCEEDED', expect.stringContaining(TASKS[1])]);

    expect(await failureOf(ours.taskStates(['/job:worker/task:2']))).toMatchObject({ code: 'INVALID_ARGUMENT' });
    // Only the leader is dialled.
    const larger = connectCoordination(
      { ...local.spec, ps: [local.spec.worker[1].replace('127.0.0.1', 'localhost')] },
      { namespace },
    );
    expect((await failureOf(larger)).message).toMatch(/set up without \/job:ps/);
    expect(await ours.taskStates()).toEqual(TASKS.map((task) => ({ task, state: 'connected' })));
  });

  test('a frozen task misses its deadline, and trap 4: what waits for it does not use up the other', async () => {
    const { ctx, cluster, devices, mesh } = await meshed({ timeoutMs: SHORT_MS });
    const [x, y] = devices.map((device) => ops.neg(ctx.tensor([1], { device })));
    const pieces = mesh.pack([x, y]);
    await ctx.sync();
    const thaw = freeze(1);
    const stuck = ops.exp(y);
    expect([ops.neg(x).dataSync()[0], ops.neg(ctx.tensor(2)).dataSync()[0]]).toEqual([1, -2]);
    expect(cluster.tasks.map(({ state }) => state)).toEqual(['ready', 'ready']);

    const sent = mesh.unpack(mesh.broadcast(pieces, 0))[0];
    // Many more than a server has threads.
    const waiting = Array.from({ length: 50 }, () => [y.to(devices[0]), mesh.unpack(mesh.allReduce(pieces))[0]]).flat();
    const error = await failureOf(() => stuck.dataSync());
    expect(error).toMatchObject({ code: 'DEADLINE_EXCEEDED', op: 'Exp', message: expect.stringContaining(TASKS[1]) });
    for (const tensor of [sent, ...waiting]) expect((await failureOf(tensor.data())).message).toContain(TASKS[1]);
    expect([await ops.neg(x).array(), ctx.listDevices().map(({ state }) => state)]).toEqual([
      [1],
      ['ready', 'ready', 'lost', 'ready'],
    ]);

    thaw();
    await cluster.reconnect();
    expect([await x.array(), await sumOn(mesh)]).toEqual([[-1], [3, 3]]);
  });

  test(
    'a task killed in an op: trap 7, the leader lives on, and after a restart training resumes',
    { timeout: START_MS },
    async () => {
      const { ctx, cluster, devices, mesh } = await meshed();
      const coordination = await cluster.coordinate();
      const w = ctx.variable(mesh.replicate(ctx.tensor([[0], [0]])));
      const loss = (batch: Tensor) => ops.square(ops.sub(ops.matMul(batch, w), 1));
      const step = ctx.fn(
        dataParallelStep(mesh, { loss, variables: [w], optimizer: sgd([w], { learningRate: 0.05 }) }),
      );
      const batch = ctx.tensor([
        [1, 2],
        [3, 1],
      ]);
      const path = join(project(), 'w.safetensors');
      await step(batch).ready();
      await saveTensors(ctx, path, { w });
      const unbroken = [await step(batch).array(), await step(batch).array()];
      const [kept, gone] = devices.map((device) => ctx.device(device, () => ops.sum(batch)));
      await ctx.sync();

      const { totalOps } = figuresOf(ctx, devices[1]);
      const interrupted = longWork(ctx, devices[1]);
      await until(() => figuresOf(ctx, devices[1]).totalOps > totalOps + 4);
      process.kill(local.pids[1], 'SIGKILL');
      expect(await failureOf(() => interrupted.dataSync())).toMatchObject({
        code: 'UNAVAILABLE',
        op: 'MatMul',
        message: expect.stringContaining(TASKS[1]),
      });
      expect([await ops.neg(kept).array(), await ops.sum(batch).array()]).toEqual([-7, 7]);
      expect(await failureOf(cluster.reconnect())).toMatchObject({
        code: 'UNAVAILABLE',
        message: expect.stringContaining(TASKS[1]),
      });
      await until(async () => (await coordination.taskStates())[1].state === 'error');

      await Promise.all([local.restart(1), cluster.reconnect(undefined, { waitMs: START_MS })]);
      expect((await failureOf(gone.data())).message).toMatch(
        /the tensor was lost with task \/job:worker\/replica:0\/task:1/,
      );
      expect((await failureOf(step(batch).data())).message).toMatch(/was lost with/);
      // The mirror of the batch was lost too, and is made again.
      expect([await kept.array(), await ctx.device(devices[1], () => ops.sum(batch)).array()]).toEqual([7, 7]);
      await restore(ctx, path, { w });
      const { totalCollectives } = figuresOf(ctx, devices[1]);
      expect([await step(batch).array(), await step(batch).array()]).toEqual(unbroken);
      expect(figuresOf(ctx, devices[1]).totalCollectives).toBe(totalCollectives + 2);
      expect((await coordination.taskStates()).map(({ state }) => state)).toEqual(['connected', 'connected']);
    },
  );

  // The leader, frozen first, so that the other is certain to be waiting inside the collective.
  test(
    'a task killed in a collective fails it on the other, and MNIST follows the local run across the restart',
    { timeout: 2 * START_MS },
    async () => {
      const mnist = async (...args: string[]) => {
        const printed = await outputOf(node(ROOT, 'examples/mnist/index.js', ...args));
        const losses = new Map(
          [...printed.matchAll(/^step (\d+)\/\d+ +loss (\S+)/gm)].map(([, step, loss]) => [+step, +loss]),
        );
        return { printed, losses, accuracy: Number(/accuracy: (\S+)%/.exec(printed)![1]) };
      };
      const remotely = ['--cluster', local.spec.worker.join(), '--checkpoint', join(project(), 'mlp.safetensors')];
      const [want, before] = await Promise.all([mnist('--steps', '20'), mnist(...remotely, '--steps', '10')]);

      const { ctx, cluster, devices, mesh } = await meshed({ timeoutMs: 10 * START_MS });
      const coordination = await cluster.coordinate();
      const pieces = mesh.pack([1, 2]);
      await ctx.sync();
      freeze(0);
      const { totalCalls } = figuresOf(ctx, devices[1]);
      const [, survivor] = mesh.unpack(mesh.allReduce(pieces));
      await until(() => figuresOf(ctx, devices[1]).totalCalls > totalCalls);
      await sleep(100);
      process.kill(local.pids[0], 'SIGKILL');
      expect(await failureOf(survivor.data())).toMatchObject({
        code: 'UNAVAILABLE',
        op: 'AllReduce',
        message: expect.stringContaining(TASKS[0]),
      });
      expect(await ops.neg(mesh.unpack(pieces)[1]).array()).toBe(-2);
      await local.restart(0);
      await connectCluster(ctx, local.spec);
      expect(await sumOn(mesh)).toEqual([3, 3]);
      expect((await coordination.taskStates()).map(({ state }) => state)).toEqual(['connected', 'connected']);
      await ctx.close();

      const after = await mnist(...remotely, '--steps', '20');
      expect(after.printed).toContain('Resuming from step 10');
      const got = new Map([...before.losses, ...after.losses]);
      expect(want.losses.size).toBe(10);
      for (const [step, loss] of want.losses) expect(got.get(step), `step ${step}`).toBeCloseTo(loss, 3);
      expect(Math.abs(after.accuracy - want.accuracy)).toBeLessThan(0.15);
    },
  );
});
