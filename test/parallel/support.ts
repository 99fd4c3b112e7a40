// Contexts, device layouts and assertions for the tests of the parallel device.
import { createContext, StatusError, type Context, type ContextOptions, type Tensor, type Variable } from 'tensoryard';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice, type ParallelHandle, type ParallelOptions } from 'tensoryard/devices/parallel';
import { expect, onTestFinished } from 'vitest';

/** So many CPU devices, or a group of layouts. */
export type Layout = number | readonly Layout[];

export const LAYOUTS: readonly { name: string; layout: Layout; logged: boolean }[] = [
  ...[1, 2, 3, 8].map((layout) => ({ name: `${layout} components`, layout, logged: false })),
  { name: 'nested 2x2', layout: [2, 2], logged: false },
  { name: 'lopsided nesting', layout: [1, [3, 1]], logged: false },
  { name: '3 components, logged', layout: 3, logged: true },
  { name: 'nested 2x2, logged', layout: [2, 2], logged: true },
];

export async function openContext(options?: ContextOptions): Promise<Context> {
  const ctx = await createContext({ threads: 1, ...options });
  onTestFinished(() => ctx.close({ timeoutMs: 1000 }));
  return ctx;
}

/** The outermost group is PARALLEL:0. `scope` is that, or a logging device over it. */
export async function openMesh(
  layout: Layout = 2,
  { logged, ...options }: Partial<ParallelOptions> & { logged?: boolean } = {},
): Promise<{ ctx: Context; mesh: ParallelHandle; scope: string; log: string[] }> {
  const count = (node: Layout): number =>
    typeof node === 'number' ? node : node.reduce<number>((n, each) => n + count(each), 0);
  const ctx = await openContext({ cpus: count(layout) + 1 });
  let [cpus, groups] = [0, 0];
  const build = async (node: Layout, extra = {}): Promise<ParallelHandle> => {
    const name = `PARALLEL:${groups++}`;
    const components = typeof node === 'number' ? Array.from({ length: node }, () => `CPU:${cpus++}`) : [];
    for (const each of typeof node === 'number' ? [] : node) components.push((await build(each)).name);
    return ctx.register(parallelDevice({ name, components, ...extra }));
  };
  const mesh = await build(layout, options);
  const log: string[] = [];
  const scope = logged ? await ctx.register(loggingDevice({ over: mesh, sink: ({ op }) => log.push(op) })) : mesh;
  return { ctx, mesh, scope: scope.name, log };
}

/** The values of each part, one level down. */
export function partsOf(mesh: ParallelHandle, value: Tensor | Variable): Promise<any[]> {
  return mesh.context.tidy(() => Promise.all(mesh.unpack(value).map((part) => part.array())));
}

/** The values on each replica, which must have one shape. */
export function replicasOf(mesh: ParallelHandle, value: Tensor | Variable): Promise<any> {
  const ctx = mesh.context;
  return ctx.tidy(() => mesh.gather(ctx.device(mesh, () => ctx.execute('ExpandDims', [value, 0])[0])).array());
}

export async function failure(work: () => unknown): Promise<StatusError> {
  try {
    await work();
  } catch (error) {
    expect(error).toBeInstanceOf(StatusError);
    return error as StatusError;
  }
  throw new Error(`It did not fail: ${String(work)}`);
}

export async function expectFailure(work: () => unknown, code: string, message: RegExp | string): Promise<void> {
  const error = await failure(work);
  expect(error.message).toMatch(message);
  expect(error.code, error.message).toBe(code);
}

export function expectClose(actual: ArrayLike<any>, expected: ArrayLike<any>, tolerance: number): void {
  expect(actual.length).toBe(expected.length);
  const errors = Array.from(expected, (value, i) => Math.abs(actual[i] - value) / Math.max(1, Math.abs(value)));
  expect(errors.reduce((a, b) => Math.max(a, b), 0)).toBeLessThanOrEqual(tolerance);
}

/** Numbers in [0, 1) that depend only on `seed`. */
export function seeded(seed: number): () => number {
  return () => {
    let bits = (seed = (seed + 0x9e3779b9) | 0);
    bits = Math.imul(bits ^ (bits >>> 16), 0x21f0aaad);
    bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
    return ((bits ^ (bits >>> 15)) >>> 0) / 2 ** 32;
  };
}

export function randomTensor(
  ctx: Context,
  shape: number[],
  seed: number,
  dtype: 'float32' | 'float64' = 'float64',
): Tensor {
  const next = seeded(seed);
  const values = Float64Array.from({ length: shape.reduce((a, b) => a * b, 1) }, () => 2 * next() - 1);
  return ctx.tensor(values, { shape, dtype, device: 'CPU:0' });
}

/** The lengths that `shard` gives. */
export function shardLengths(length: number, count: number): number[] {
  return Array.from({ length: count }, (_, k) => Math.ceil((length - k) / count) + 0);
}
