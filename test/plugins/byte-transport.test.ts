// A worker device's two ends, joined by nothing but bytes, as they would be across a pipe to a child process.
import { deserialize, serialize } from 'node:v8';
import type { CommandOptions } from 'tensoryard/kit';
import { abs, floor, neg } from 'tensoryard/ops';
import { describe, expect, it, vi } from 'vitest';
/* eslint-disable tensoryard/layering -- The package does not export the client and server of a worker device. */
import { forwardingDevice } from '../../devices/worker/forwarding.js';
import { describeDevice } from '../../devices/worker/load.js';
import { DeviceServer } from '../../devices/worker/server.js';
import type { ClientTransport } from '../../devices/worker/transport.js';
/* eslint-enable tensoryard/layering */
import acme from './fixtures/acme.mjs';
import { failure, open } from './support';

// The source must share its classes with the built package.
vi.mock('../../sdk/index.js', () => import('tensoryard/sdk'));
vi.mock('../../kit/index.js', () => import('tensoryard/kit'));

/** V8's serializer refuses shared memory and ports, and moves nothing. Commands run only when somebody waits. */
class ByteTransport implements ClientTransport {
  failure = undefined;
  place = 'process' as const;
  timeoutMs = Infinity;
  load = 0;
  done = 0;
  isClosed = false;
  readonly commands: Buffer[] = [];
  readonly #options: (CommandOptions | undefined)[] = [];

  constructor(readonly server: DeviceServer) {}

  get sent() {
    return this.commands.length;
  }

  attach() {}

  collect() {}

  listen() {}

  fail() {}

  send(command, options?: CommandOptions) {
    this.#options.push(options);
    return this.commands.push(serialize(command));
  }

  async whenDone<T>(ticket: number, result: () => T) {
    while (this.done < ticket) this.#reply(await this.#handleNext());
    return result();
  }

  blockUntilDone(ticket: number) {
    while (this.done < ticket) this.#reply(this.#handleNext());
  }

  finish(command) {
    let reply;
    return this.whenDone(this.send(command, { onDone: (given) => (reply = given) }), () => reply);
  }

  async close() {
    this.isClosed = true;
  }

  #handleNext() {
    return this.server.handle(deserialize(Buffer.from(this.commands[this.done])));
  }

  #reply(value: unknown) {
    this.#options[this.done++]?.onDone?.(deserialize(serialize({ ticket: this.done, value })));
  }
}

async function overBytes(options?, members?) {
  const ctx = await open();
  const real = { ...acme(options), ...members };
  const transport = new ByteTransport(new DeviceServer(real, { isTiming: () => false, stop() {}, notify() {} }));
  const device = await ctx.register(forwardingDevice(transport, deserialize(serialize(describeDevice(real)))));
  const sent = () => transport.commands.map((bytes) => deserialize(bytes));
  return { ctx, device, transport, sent, x: ctx.tensor([1, 2], { device }) };
}

describe('a device behind a transport of bytes', () => {
  it('runs ops, answers questions and offers its methods', async () => {
    const { ctx, device, x } = await overBytes({ declineScalars: true });
    const y = neg(floor(x));
    expect([y.device, ...(await y.data())]).toEqual([device.name, -1, -2]);
    expect(ctx.explain('Neg', [ctx.tensor(1, { device })]).declined?.why).toMatch(/scalars are too small/);
    expect(await device.double(4)).toBe(8);
  });

  it('carries strings, and large uploads whose buffers come back as copies', async () => {
    const copyIn = ({ data }) => data.slice();
    const { ctx, device } = await overBytes({}, { separateMemory: true, copyIn, copyOut: (data) => data.slice() });
    const large = (first) => Float32Array.from({ length: 70_000 }, (_, i) => first + i);
    for (const data of [large(0), large(1)]) {
      const back = await ctx.tensor(data, { device }).data();
      expect(data.every((value, i) => value === back[i])).toBe(true);
    }
    expect(await ctx.tensor(['', '\ud800é'], { device }).data()).toEqual(['', '\ud800é']);
  });

  it('is sent a call in full only when it differs from the last of its op', async () => {
    const { ctx, device, x, sent } = await overBytes();
    const longer = ctx.tensor([1, 2, 3], { device });
    const results = [neg(x), floor(x), neg(x), neg(longer), neg(longer), neg(x)];
    const runs = sent().filter(([, [kind]]) => kind === 'run');
    expect(runs.map(([, request]) => request[4] !== undefined)).toEqual([true, true, false, true, false, true]);
    expect(await results[4].data()).toEqual(Float32Array.of(-1, -2, -3));
  });

  it('is sent releases in batches, each id once, and is disposed before the transport closes', async () => {
    const counters = new Int32Array(2);
    const { ctx, x, sent, transport } = await overBytes({ counters });
    for (const y of Array.from({ length: 300 }, () => neg(x))) y.dispose();
    await ctx.sync();
    expect(sent().flatMap(([released]) => released.length || [])).toEqual([256, 44]);
    expect([...counters]).toEqual([300, 0]);
    await ctx.close();
    expect([...counters, transport.isClosed]).toEqual([301, 1, true]);
  });

  it('gives one error for a failure, wherever it spreads', async () => {
    const { ctx, x } = await overBytes({ onAbs: 'throws' });
    const failed = abs(x);
    const dependent = neg(failed);
    const error = await failure(() => failed.data());
    expect([error.code, error.op]).toEqual(['OUT_OF_RANGE', 'Abs']);
    expect(await failure(() => dependent.data())).toBe(error);
    await ctx.sync();
  });
});
