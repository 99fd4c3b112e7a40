// Devices that run collectives themselves: by `collective`, or by the released `allReduce` through its adapter.
import { defineDevice, StatusError, type PhysicalDevice } from 'tensoryard';
import { parallelDevice } from 'tensoryard/devices/parallel';
import { describe, expect, test } from 'vitest';
import { expectThrow, full, gate, open } from '../support/core.js';

type Members = Partial<PhysicalDevice<Float32Array>>;
type Reduce = (pieces: readonly { readonly payload: Float32Array }[]) => Float32Array[];

/** Not a sum, so that its results can be told from those of copies and arithmetic. */
const swap: Reduce = ([a, b]) => [b.payload.slice(), a.payload.slice()];
const [SWAPPED, SUMMED] = [
  [2, 1],
  [3, 3],
];

async function peers(members: Members, second: Members = {}) {
  const ctx = await open();
  const live = new Set<Float32Array>();
  const components = [];
  for (const [index, own] of [{}, second].entries()) {
    const device = defineDevice<Float32Array>({
      name: `ACME:${index}`,
      family: 'acme',
      copyIn: ({ data }) => data as Float32Array,
      copyOut: (payload) => payload,
      release: (payload) => void live.delete(payload),
      ...members,
      ...own,
    });
    components.push(await ctx.register(device));
  }
  const mesh = await ctx.register(parallelDevice({ components }));
  const start = () => mesh.allReduce(mesh.pack([1, 2]));
  const read = (tensor = start()) => Promise.all(mesh.unpack(tensor).map((part) => part.array()));
  return { ctx, mesh, live, start, read };
}

const offer =
  (immediate: boolean) =>
  (run: Reduce): Members => ({ collective: ({ kind }) => (kind === 'allReduce' ? { run, immediate } : undefined) });

describe.each<[string, boolean, (reduce: Reduce) => Members]>([
  ['collective', false, offer(false)],
  ['collective', true, offer(true)],
  ['allReduce', true, (allReduce) => ({ allReduce })],
])('by %s, immediate: %s', (hook, immediate, offering) => {
  test("the results are the devices' own, on each device, and are released", async () => {
    const { ctx, mesh, live, start, read } = await peers(
      offering((pieces) => swap(pieces).map((payload) => (live.add(payload), payload))),
    );
    await ctx.tidy(async () => {
      const result = start();
      expect(mesh.unpack(result).map(({ device }) => device)).toEqual([full('ACME:0'), full('ACME:1')]);
      expect([await read(result), live.size]).toEqual([SWAPPED, 2]);
    });
    expect(live.size).toBe(0);
  });

  test('another kind of collective is done by copies', async () => {
    const { mesh, read } = await peers(offering(swap));
    expect(await read(mesh.broadcast(mesh.pack([1, 2]), 1))).toEqual([2, 2]);
  });

  test('with a device of another family, it is not asked', async () => {
    expect(await (await peers(offering(swap), { family: 'other' })).read()).toEqual(SUMMED);
  });

  test('out of memory, it gives way to copies and arithmetic', async () => {
    const { read } = await peers(
      offering(() => {
        throw new StatusError('RESOURCE_EXHAUSTED', 'no room.');
      }),
    );
    expect(await read()).toEqual(SUMMED);
  });

  test('any other failure, or a wrong result, names the member', async () => {
    const failing = await peers(
      offering(() => {
        throw new StatusError('DATA_LOSS', 'a link is down.');
      }),
    );
    expectThrow(failing.start, 'DATA_LOSS', `AllReduce failed on ACME:0 (${hook}): a link is down.`);
    const short = await peers(offering((pieces) => swap(pieces).slice(1)));
    expectThrow(short.start, 'INTERNAL', `${hook} of ACME:0 returned`, 'one payload for each of the 2 pieces');
  });

  test('it waits for pieces that are still on their way, unless it is immediate', async () => {
    const upload = gate();
    const copyIn: Members['copyIn'] = ({ data }) => upload.passed.then(() => data as Float32Array);
    const { start, read } = await peers(offering(swap), { copyIn });
    const result = start();
    upload.open();
    expect(await read(result)).toEqual(immediate ? SUMMED : SWAPPED);
  });
});

test('`allReduce` gets the reduction and the pieces, and may decline after seeing them', async () => {
  const calls: unknown[] = [];
  const { mesh, read } = await peers({ allReduce: (pieces, reduction) => void calls.push([pieces, reduction]) });
  expect(await read(mesh.allReduce(mesh.pack([1, 2]), 'max'))).toEqual([2, 2]);
  const pieces = [1, 2].map((value) => ({ dtype: 'float32', shape: [], payload: Float32Array.of(value) }));
  expect(calls).toEqual([[pieces, 'max']]);
});

test('`allReduce` is asked only after `collective` has declined', async () => {
  const run = () => [Float32Array.of(7), Float32Array.of(7)];
  expect(await (await peers({ collective: () => ({ run }), allReduce: swap })).read()).toEqual([7, 7]);
  expect(await (await peers({ collective: () => undefined, allReduce: swap })).read()).toEqual(SWAPPED);
});

test('an offer without `run` is refused', async () => {
  const { start } = await peers({ collective: () => ({}) as never });
  expectThrow(start, 'INTERNAL', 'collective of ACME:0 returned', 'an object with a run method');
});
