import { createContext } from 'tensoryard';
import { meshDevice } from 'tensoryard/devices/mesh';

export const GRIDS = { '1-D': { a: 3 }, '2-D': { a: 2, b: 2 }, '3-D': { a: 2, b: 1, c: 3 } };

export async function openMesh(axes: Record<string, number>, options = {}) {
  const count = Object.values(axes).reduce((a, b) => a * b);
  const ctx = await createContext({ cpus: count, threads: 1, blas: false });
  const devices = Array.from({ length: count }, (_, k) => `CPU:${k}`);
  return { ctx, mesh: await ctx.register(meshDevice({ name: 'MESH:0', axes, devices, ...options })) };
}

/** Gives whole numbers below `n`. */
export function seeded(seed: number) {
  let state = Math.imul(seed + 1, 2654435761);
  return (n: number) => Math.floor((((state = Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32) * n);
}

/** Most mesh axes split some axis, in any order. */
export function randomLayout(draw: (n: number) => number, axes: object, rank: number): string[][] {
  const layout = Array.from({ length: rank }, (): string[] => []);
  for (const name of Object.keys(axes))
    if (rank > 0 && draw(5) > 0) layout[draw(rank)][draw(2) ? 'push' : 'unshift'](name);
  return layout;
}

export function expectClose(got: ArrayLike<number>, want: ArrayLike<number>, tolerance = 1e-4, what = '') {
  if (got.length !== want.length) throw new Error(`${what}: ${got.length} values, not ${want.length}`);
  for (let i = 0; i < want.length; i++)
    if (!(Math.abs(got[i] - want[i]) <= tolerance * (1 + Math.abs(want[i]))))
      throw new Error(`${what}: element ${i} is ${got[i]}, not ${want[i]}`);
}
