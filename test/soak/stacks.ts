// Random stacks of devices: wrappers, parallel devices and meshes, in any order, over physical devices of every kind.
import fc from 'fast-check';
import { ALL_TYPES, wrapDevice, type Context } from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { loggingDevice } from 'tensoryard/devices/logging';
import { meshDevice, type MeshHandle } from 'tensoryard/devices/mesh';
import { parallelDevice, type ParallelHandle } from 'tensoryard/devices/parallel';
import { processDevice, workerDevice } from 'tensoryard/devices/worker';
import arrayDevice from '../parallel/array-device.mjs';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

const LEAVES = ['cpu', 'cpu', 'threads', 'plugin', 'async', 'narrow', 'sparse', 'worker', 'process'] as const;
const WRAPPERS = ['plain', 'logging', 'compiling', 'delaying', 'float16', 'bfloat16'] as const;

export type Stack =
  | { readonly leaf: (typeof LEAVES)[number] }
  | { readonly wrapper: (typeof WRAPPERS)[number]; readonly over: Stack }
  | { readonly components: readonly Stack[]; readonly isMesh?: boolean };

/** Strikes the leaf of this index, after so many ops. */
export interface Fault {
  readonly leaf: number;
  readonly fault: 'throw' | 'die' | 'stall';
  readonly at: number;
}

/** A mesh is made of no groups, and is no component of one. */
export function stacks(depth: number, inside?: 'parallel' | 'mesh'): fc.Arbitrary<Stack> {
  const leaf = fc.record({ leaf: fc.constantFrom(...LEAVES) });
  if (depth === 0) return leaf;
  const components = (of: fc.Arbitrary<Stack>, maxLength: number) => fc.array(of, { minLength: 1, maxLength });
  const mesh = fc.record({
    components: components(stacks(Math.min(depth - 1, 1), 'mesh'), 4),
    isMesh: fc.constant(true),
  });
  return fc.oneof(
    { weight: depth > 2 ? 0 : 2, arbitrary: leaf },
    { weight: 2, arbitrary: fc.record({ wrapper: fc.constantFrom(...WRAPPERS), over: stacks(depth - 1, inside) }) },
    {
      weight: inside === 'mesh' ? 0 : 2,
      arbitrary: fc.record({ components: components(stacks(depth - 1, 'parallel'), 3) }),
    },
    { weight: inside ? 0 : 2, arbitrary: mesh },
  );
}

/** The kind of each leaf and wrapper. */
export const kindsIn = (stack: Stack): string[] =>
  'leaf' in stack
    ? [stack.leaf]
    : 'over' in stack
      ? [stack.wrapper, ...kindsIn(stack.over)]
      : stack.components.flatMap(kindsIn);

const leafCount = (stack: Stack): number =>
  kindsIn(stack).filter((kind) => LEAVES.some((leaf) => leaf === kind)).length;

interface Built {
  readonly name: string;
  /** The outermost parallel device, if there is one. */
  readonly group?: ParallelHandle;
  /** The mesh, if one is outermost. */
  readonly mesh?: MeshHandle;
}

const module = new URL('../parallel/array-device.mjs', import.meta.url);

/**
 * Registers the stack. `complaints` says, after the context has closed, how the SDK mistreated its plugins.
 * `promises` says whether a device on this thread answers with promises.
 */
export async function build(ctx: Context, top: Stack, fault: Fault | undefined) {
  const live = { count: 0 };
  const acmes: { faults: string[] }[] = [];
  let [names, leaves, promises] = [0, 0, false];

  async function addLeaf(kind: (typeof LEAVES)[number], index: number): Promise<Built> {
    const isStruck = fault !== undefined && leaves++ === fault.leaf % leafCount(top);
    const options = {
      name: `LEAF:${index}`,
      dtypes: kind === 'narrow' ? ['float32'] : ALL_TYPES,
      ...(isStruck && fault),
    };
    if (kind === 'worker') return ctx.register(workerDevice({ module, options }));
    if (kind === 'process') {
      const crashing = options.fault === 'die' && { fault: 'crash' };
      return ctx.register(processDevice({ module, options: { ...options, ...crashing } }));
    }
    promises ||= kind === 'async' || options.fault === 'stall' || (kind === 'sparse' && index % 2 === 1);
    if (isStruck || kind === 'plugin' || kind === 'async' || kind === 'narrow') {
      return ctx.register(arrayDevice({ ...options, live, async: kind === 'async' }));
    }
    if (kind !== 'sparse') return ctx.register(cpuDevice({ name: `CPU:${index}`, threads: kind === 'cpu' ? 1 : 2 }));
    acmes.push(await addAcme(ctx, { name: options.name, delay: index % 2 ? randomDelay(index) : undefined }));
    return { name: options.name };
  }

  async function add(stack: Stack): Promise<Built> {
    const index = ++names;
    if ('leaf' in stack) return { name: (await addLeaf(stack.leaf, index)).name };
    if ('components' in stack) {
      const components: string[] = [];
      for (const component of stack.components) components.push((await add(component)).name);
      if (stack.isMesh) {
        const y = components.length === 4 ? 2 : 1;
        const axes = { x: components.length / y, y };
        const mesh = await ctx.register(meshDevice({ name: `MESH:${index}`, axes, devices: components }));
        return { name: mesh.name, mesh };
      }
      const group = await ctx.register(parallelDevice({ name: `PARALLEL:${index}`, components }));
      return { name: group.name, group };
    }
    const [{ name: over, group, mesh }, name] = [await add(stack.over), `WRAP:${index}`];
    if (stack.wrapper === 'logging') await ctx.register(loggingDevice({ name, over, sink() {} }));
    else if (stack.wrapper === 'compiling')
      await ctx.register(wrapDevice({ name, over, dtypes: ALL_TYPES, compile: (_, next) => next }));
    else if (stack.wrapper === 'float16' || stack.wrapper === 'bfloat16')
      await ctx.register(autocastDevice({ name, over, dtype: stack.wrapper }));
    else {
      // A wrapper over a parallel device must answer at once.
      const delays = stack.wrapper === 'delaying' && !group;
      promises ||= delays;
      await addWrapper(ctx, name, over, delays ? randomDelay(index) : undefined);
    }
    return { name, group, mesh };
  }

  const complaints = (): string[] => [
    ...acmes.flatMap(({ faults }) => faults),
    ...(live.count === 0 ? [] : [`${live.count} payloads were not released`]),
  ];
  return { ...(await add(top)), complaints, promises };
}
