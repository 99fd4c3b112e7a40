// Assertions that the tests of traced functions share.
import { isTensor, shortName, type Context, type Tensor } from 'tensoryard';
import { expect } from 'vitest';

type Traced = ReturnType<Context['fn']>;
export type PrintedGraph = ReturnType<Traced['graph']>;

/** `value`, with each tensor replaced by all that can be seen of it. */
export async function snapshot(ctx: Context, value: unknown): Promise<unknown> {
  if (isTensor(value)) {
    const { dtype, shape, device, backingDevice } = value;
    const isGroup = /PARALLEL|INNER/.test(backingDevice);
    return { dtype, shape, device, values: isGroup ? await snapshot(ctx, partsOf(ctx, value)) : await value.array() };
  }
  if (typeof value !== 'object' || value === null) return value;
  const entries = await Promise.all(Object.entries(value).map(async ([key, each]) => [key, await snapshot(ctx, each)]));
  return Array.isArray(value) ? entries.map(([, each]) => each) : Object.fromEntries(entries);
}

const groups = new WeakMap<Context, Map<string, { unpack(tensor: Tensor): Tensor[] }>>();

/** Lets `snapshot` look inside the tensors of these parallel devices. */
export function knowGroups(ctx: Context, ...handles: { name: string; unpack(tensor: Tensor): Tensor[] }[]): void {
  groups.set(ctx, new Map([...(groups.get(ctx) ?? []), ...handles.map((handle) => [handle.name, handle] as const)]));
}

function partsOf(ctx: Context, tensor: Tensor): Tensor[] {
  return groups.get(ctx)!.get(tensor.backingDevice)!.unpack(tensor);
}

/** Calls `f` on each list of arguments, as it is and twice traced. All results must be the same, and nothing may be left. */
export async function expectAsEager<Args extends unknown[]>(
  ctx: Context,
  f: (...args: Args) => unknown,
  ...calls: Args[]
): Promise<void> {
  const before = ctx.memory().tensors;
  const traced = ctx.fn(f);
  for (const args of calls) {
    const seen = (g: typeof f) => ctx.tidy(() => snapshot(ctx, g(...args)));
    const eager = await seen(f);
    expect(await seen(traced)).toEqual(eager);
    expect(await seen(traced)).toEqual(eager);
  }
  traced.dispose();
  await ctx.sync();
  expect(ctx.memory().tensors).toBe(before);
}

/** The name of each node, with those of a fused one joined by `+`. */
export function opsOf({ nodes }: Pick<PrintedGraph, 'nodes'>): string[] {
  return nodes.map(({ name, fusion }) => fusion?.ops.join('+') ?? name);
}

/** The name of each node that runs alone, and the device of each stretch in brackets. */
export function piecesOf({ pieces }: PrintedGraph): string[] {
  return pieces.map((piece) => ('node' in piece ? piece.node.name : `[${shortName(piece.device)}]`));
}
