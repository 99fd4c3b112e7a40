// A device that was written for the release lists no narrow dtype, and must never be shown one.
import { ALL_TYPES, defineDevice, wrapDevice } from 'tensoryard';
import { cast, neg } from 'tensoryard/ops';
import { describe, expect, test } from 'vitest';
import { open } from '../support/core.js';

const spying = (seen: string[]) => (specs: any) => void seen.push(...specs.map(({ dtype }: any) => dtype));

const DEVICES: Record<string, (see: (specs: any) => void, more?: object) => any> = {
  wrapper: (see, more) =>
    wrapDevice({
      name: 'OLD:0',
      execute: (op, next) => (see([...op.inputs, ...op.outputs!]), next(op)),
      onCopy: (_, tensor) => see([tensor]),
      ...more,
    }),
  'wrapper that compiles': (see, more) =>
    wrapDevice({
      name: 'OLD:0',
      compile: (graph, next) => (graph.nodes.forEach(({ outputs }) => see(outputs)), next),
      ...more,
    }),
  group: (see, more) =>
    defineDevice<any>({
      kind: 'custom',
      name: 'OLD:0',
      components: ['CPU:0'],
      copyIn: ({ tensor }, host) => (see([tensor]), [host.copy(tensor, 'CPU:0')]),
      copyOut: ([part], _, host) => host.retain(part),
      execute({ name, inputs, outputs, attrs }, host) {
        see([...inputs, ...outputs!]);
        const parts = inputs.map(({ payload, tensor }) => payload?.[0] ?? tensor);
        return host.execute(name, parts, attrs, 'CPU:0').map((part) => [part]);
      },
      pack: (parts, host) => parts.map((part) => host.retain(part)),
      unpack: (parts) => parts,
      release: ([part]) => part.dispose(),
      ...more,
    }),
};

describe.each(Object.keys(DEVICES))('a %s', (kind) => {
  const narrowTypes = ['float16', 'bfloat16', 'int8'] as const;
  const roundTrip = (dtype: any) => (x: any) => cast(neg(cast(x, dtype)), 'float32');

  test.each(narrowTypes)('that lists no dtypes never sees %s', async (dtype) => {
    const [ctx, seen] = [await open(), [] as string[]];
    const device = await ctx.register(DEVICES[kind](spying(seen)));
    const [wide, narrow] = [ctx.tensor([1, 2], { device }), ctx.tensor([1, 2], { dtype })];
    const message = new RegExp(`OLD:0 does not store ${dtype}.*list that in its dtypes`);
    expect(() => narrow.to(device)).toThrow(message);
    expect(() => ctx.device(device, () => neg(narrow))).toThrow(message);
    expect(() => roundTrip(dtype)(wide)).toThrow(message);
    expect(() => ctx.fn(roundTrip(dtype))(wide)).toThrow(message);
    expect(await ctx.fn(neg)(wide).array()).toEqual([-1, -2]);
    expect(new Set(seen)).toEqual(new Set(['float32']));
  });

  test.each(narrowTypes)('that lists them all gets %s', async (dtype) => {
    const [ctx, seen] = [await open(), [] as string[]];
    const device = await ctx.register(DEVICES[kind](spying(seen), { dtypes: ALL_TYPES }));
    expect(
      await ctx
        .fn(roundTrip(dtype))(ctx.tensor([1, 2], { device }))
        .array(),
    ).toEqual([-1, -2]);
    expect(seen).toContain(dtype);
  });
});
