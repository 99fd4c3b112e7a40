// Real servers behind relays that break their connections. The tasks reach each other through the relays too.
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Tensor } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { startLocalCluster, type ClusterOptions, type LocalCluster } from 'tensoryard/devices/remote';
import { add, fill, gather, matMul, max, mul, neg, sum } from 'tensoryard/ops';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { seededRandom } from '../support/core.js';
import { ROOT } from '../support/processes.js';
import { SEED, sized } from '../support/soak.js';
import { HAS_TENSORFLOW } from '../support/tensorflow.js';
import { Relay } from './relay.js';
import { connected, failureOf, figuresOf, START_MS, until } from './support.js';

const valuesOf = (tensors: readonly Tensor[]) => Promise.all(tensors.map((tensor) => tensor.array()));
const count = (length: number) => Array.from({ length }, (_, i) => i);

describe.runIf(HAS_TENSORFLOW)('when connections break', () => {
  let local: LocalCluster;
  beforeAll(async () => void (local = await startLocalCluster()), START_MS);
  afterAll(() => local?.stop());

  async function relayed(options?: ClusterOptions) {
    const relays = await Promise.all(local.spec.worker.map(Relay.open));
    const connection = await connected({ worker: relays.map(({ address }) => address) }, options);
    const expectReady = () => expect(connection.cluster.tasks.map(({ state }) => state)).toEqual(['ready', 'ready']);
    return { ...connection, relays, relay: relays[0], device: connection.devices[0], expectReady };
  }

  test('while the server is at a batch, its ops and all later ones give their own values', async () => {
    const { ctx, device, relay, expectReady } = await relayed();
    const size = 1024;
    const [big, one] = ctx.device(device, () => [fill(ctx, [size, size], 1), fill(ctx, [], 1)]);
    await ctx.sync();
    relay.resetAt('MatMul', 5);
    const slow = max(matMul(matMul(big, big), big));
    const first = count(8).map((i) => add(one, 100 + i));
    expect(await valuesOf([slow, ...first])).toEqual([size * size, ...count(8).map((i) => 101 + i)]);
    await until(() => relay.resets === 1);
    for (let round = 0; round < 4; round++) {
      const later = await ctx.tidy(() => valuesOf(count(12).map((i) => max(mul(big, 1000 + i)))));
      expect(later).toEqual(count(12).map((i) => 1000 + i));
    }
    await ctx.sync();
    expectReady();
  });

  test("when a batch's reply is lost, a bad op in it is still the one to fail", async () => {
    const { ctx, device, relay, expectReady } = await relayed();
    const x = ctx.tensor([1, 2], { device });
    await ctx.sync();
    relay.dropReplyTo('Neg');
    const [before, bad, after] = [neg(x), gather(x, 5), add(x, x)];
    expect(await failureOf(bad.data())).toMatchObject({ code: 'INVALID_ARGUMENT', op: 'GatherV2' });
    expect((await valuesOf([before, after])).flat()).toEqual([-1, -2, 2, 4]);
    expect(relay.resets).toBe(1);
    expectReady();
  });

  test('an op by name is never sent twice, and its error says that it may have run', async () => {
    const { ctx, cluster, device, relay, expectReady } = await relayed();
    const x = ctx.tensor([1, 1, 2], { device });
    await ctx.sync();
    const unique = () => cluster.execute('Unique', [x], { outputs: ['float32', 'int32'] });
    relay.dropReplyTo('Unique');
    expect(await failureOf(unique())).toMatchObject({
      code: 'UNAVAILABLE',
      message: expect.stringContaining('may or may not have run'),
    });
    expect(await valuesOf(await unique())).toEqual([
      [1, 2],
      [0, 0, 1],
    ]);
    expectReady();
  });

  test('what an interrupted call has made for nobody is freed on the server', async () => {
    const { ctx, cluster, device, relay } = await relayed();
    const megabytes = () => Number(execFileSync('ps', ['-o', 'rss=', '-p', String(local.pids[0])])) / 1024;
    const inputs = [ctx.tensor([2 ** 25], { dtype: 'int32', device }), ctx.tensor(1, { device })];
    await ctx.sync();
    const halfway = megabytes() + 64;
    relay.onChunk = (chunk) => void (chunk.includes('Fill') && relay.silence());
    const failure = failureOf(cluster.execute('Fill', inputs, { outputs: ['float32'] }));
    await until(() => megabytes() > halfway);
    relay.reset();
    expect(await failure).toMatchObject({ code: 'UNAVAILABLE' });
    await until(() => megabytes() < halfway);
  });

  test('an op whose every call is interrupted fails in the end, and the task stays', async () => {
    const { ctx, device, relay, expectReady } = await relayed();
    const x = ctx.tensor(3, { device });
    await ctx.sync();
    relay.onChunk = (chunk) => (chunk.includes('Neg') ? 'instead' : undefined);
    expect(await failureOf(neg(x).data())).toMatchObject({
      code: 'UNAVAILABLE',
      op: 'Neg',
      message: expect.stringContaining('interrupted 8 times'),
    });
    expect(await add(x, x).array()).toBe(6);
    expectReady();
  });

  test('heartbeats that fail lose no task, and nor does a short outage', async () => {
    const { ctx, device, relay, expectReady } = await relayed({ leaseMs: 8000 });
    const x = neg(ctx.tensor(1, { device }));
    await ctx.sync();
    // Nothing but heartbeats is sent.
    relay.onChunk = (chunk, isRequest) => (isRequest && relay.resets < 3 ? 'instead' : undefined);
    await until(() => relay.resets === 3);
    expect(await neg(x).array()).toBe(1);

    relay.isDown = true;
    relay.reset();
    const y = add(x, x);
    await sleep(500);
    relay.isDown = false;
    expect(await y.array()).toBe(-2);
    expectReady();
  });

  test('a connection that goes silent is replaced, and its ops are sent again', async () => {
    const { ctx, device, relay, expectReady } = await relayed({ leaseMs: 8000 });
    const x = neg(ctx.tensor(1, { device }));
    await ctx.sync();
    relay.silence();
    expect(await add(x, x).array()).toBe(-2);
    expectReady();
  });

  test('a task that stays out of reach is lost, and comes back by reconnect', async () => {
    const { ctx, cluster, device, relay, expectReady } = await relayed();
    const x = ctx.tensor(1, { device });
    await ctx.sync();
    relay.isDown = true;
    relay.reset();
    expect(await failureOf(neg(x).data())).toMatchObject({
      code: 'UNAVAILABLE',
      message: expect.stringContaining('cannot be reached'),
    });
    relay.isDown = false;
    await cluster.reconnect();
    expect(await neg(ctx.tensor(2, { device })).array()).toBe(-2);
    expectReady();
  });

  test.each(['CollectiveReduceV2', 'AssignVariableOp', 'CreateContext', 'ReadVariableOp', 'DestroyResourceOp'])(
    'a collective is interrupted, and then the renewal of the contexts is, at %s',
    async (text) => {
      const { ctx, devices, relays, expectReady } = await relayed();
      const mesh = await ctx.register(parallelDevice({ components: devices }));
      const x = neg(mesh.pack([1, 2]));
      await ctx.sync();
      relays[0].resetAt('CollectiveReduceV2', 'instead');
      // A method's name travels compressed, but only this one's request holds the other task's address.
      relays[1].dropReplyTo(text === 'CreateContext' ? relays[0].address : text);
      const totals = [mesh.allReduce(x), mesh.allReduce(mul(x, 10))];
      expect(await valuesOf([x, ...totals].flatMap((each) => mesh.unpack(each)))).toEqual([-1, -2, -3, -3, -30, -30]);
      expect(relays.map(({ resets }) => resets)).toEqual([1, 1]);
      expectReady();
    },
  );

  test.each(count(sized(3, 10)))('at seeded moments, every value is right: run %i', async (run) => {
    const { ctx, devices, relays, expectReady } = await relayed();
    const mesh = await ctx.register(parallelDevice({ components: devices }));
    const random = seededRandom(SEED + 7919 * run);
    const below = (limit: number) => Math.floor(random() * limit);
    const scaled = ctx.fn((x: Tensor, by: Tensor) => sum(mul(x, by)));

    for (let round = 0; round < 12; round++) {
      // One reset in each round, at one of its first chunks.
      const relay = relays[below(2)];
      const moment = random() < 0.5 ? 'instead' : below(4);
      let chunks = below(12);
      relay.onChunk = () => (chunks-- === 0 ? moment : undefined);

      const numbers = count(24).map((i) => 100 * round + i);
      const [here, there] = random() < 0.5 ? devices : devices.toReversed();
      const [values, totals] = await ctx.tidy(async () => {
        const inputs = numbers.map((n) => ctx.tensor(new Float32Array(64).fill(n), { device: here }));
        const moved = inputs.map((x, i) => (i % 4 === 0 ? add(x, 1).to(there) : add(x, 1)));
        const results = moved.map((x) => ctx.device(x.device, () => scaled(x, ctx.tensor(2))));
        const reduced = round % 3 === 0 ? mesh.unpack(mesh.allReduce(mesh.pack(results.slice(0, 2)))) : [];
        return [await valuesOf(results), await valuesOf(reduced)];
      });
      const expected = numbers.map((n) => 128 * (n + 1));
      expect(values).toEqual(expected);
      for (const total of totals) expect(total).toBe(expected[0] + expected[1]);
      relay.onChunk = undefined;
    }
    expect(relays[0].resets + relays[1].resets).toBeGreaterThan(5);
    expectReady();
    scaled.dispose();
    await ctx.clearCaches();
    await ctx.sync();
    await until(() => devices.every((device) => figuresOf(ctx, device).tensors === 0));
  });

  test('a client that is suspended for longer than its deadline keeps its tasks', async () => {
    const relay = await Relay.open(local.spec.worker[0]);
    const program = `
      import { createContext } from 'tensoryard';
      import { connectCluster } from 'tensoryard/devices/remote';
      import { neg } from 'tensoryard/ops';
      const ctx = await createContext();
      const spec = { worker: ${JSON.stringify([relay.address, local.spec.worker[1]])} };
      const { devices: [device] } = await connectCluster(ctx, spec, { timeoutMs: 3000 });
      console.log(neg(ctx.tensor(1, { device })).dataSync()[0]);
      await ctx.close();`;
    const child = spawn(process.execPath, ['--input-type=module', '--eval', program], { cwd: ROOT });
    onTestFinished(() => void child.kill('SIGKILL'));
    let printed = '';
    for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (printed += text));
    relay.onChunk = (chunk) => {
      if (!chunk.includes('Neg')) return undefined;
      child.kill('SIGSTOP');
      setTimeout(() => child.kill('SIGCONT'), 3500);
      return (relay.onChunk = undefined);
    };
    expect([await once(child, 'close'), printed]).toEqual([[0, null], '-1\n']);
  });
});
