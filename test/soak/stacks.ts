// Random stacks of devices: wrappers and parallel devices, in any order, over physical devices of every kind.
import fc from 'fast-check';
import { ALL_TYPES, wrapDevice, type Context } from 'tensoryard';
import { cpuDevice } from 'tensoryard/devices/cpu';
import { loggingDevice } from 'tensoryard/devices/logging';
import { parallelDevice, type ParallelHandle } from 'tensoryard/devices/parallel';
import { workerDevice } from 'tensoryard/devices/worker';
import arrayDevice from '../parallel/array-device.mjs';
import { addAcme, addWrapper, randomDelay } from '../support/core-devices.js';

const LEAVES = ['cpu', 'cpu', 'threads', 'plugin', 'async', 'narrow', 'sparse', 'worker'] as const;
const WRAPPERS = ['plain', 'logging', 'compiling', 'delaying'] as const;

export type Stack =
  | { readonly leaf: (typeof LEAVES)[number] }
  | { readonly wrapper: (typeof WRAPPERS)[number]; readonly over: Stack }
  | { readonly components: readonly Stack[] };

/** Strikes the leaf of this index, after so many ops. */
export interface Fault {
  readonly leaf: number;
  readonly fault: 'throw' | 'die' | 'stall';
  readonly at: number;
}

export function stacks(depth: number): fc.Arbitrary<Stack> {
  const leaf = fc.record({ leaf: fc.constantFrom(...LEAVES) });
  if (depth === 0) return leaf;
  const below = stacks(depth - 1);
  return fc.oneof(
    { weight: depth > 2 ? 0 : 2, arbitrary: leaf },
    { weight: 2, arbitrary: fc.record({ wrapper: fc.constantFrom(...WRAPPERS), over: below }) },
    { weight: 2, arbitrary: fc.record({ components: fc.array(below, { minLength: 1, maxLength: 3 }) }) },
  );
}

const leafCount = (stack: Stack): number =>
  'leaf' in stack
    ? 1
    : 'over' in stack
      ? leafCount(stack.over)
      : stack.components.reduce((n, s) => n + leafCount(s), 0);

interface Built {
  readonly name: string;
  /** The outermost parallel device, if there is one. */
  readonly mesh?: ParallelHandle;
}

const module = new URL('../parallel/array-device.mjs', import.meta.url);

/** Registers the stack. `complaints` says, after the context has closed, how the SDK mistreated its plugins. */
export async function build(ctx: Context, top: Stack, fault: Fault | undefined) {
  const live = { count: 0 };
  const acmes: { faults: string[] }[] = [];
  let [names, leaves] = [0, 0];

  async function addLeaf(kind: (typeof LEAVES)[number], index: number): Promise<Built> {
    const isStruck = fault !== undefined && leaves++ === fault.leaf % leafCount(top);
    const options = { name: `LEAF:${index}`, ...(isStruck && fault) };
    if (kind === 'worker') return ctx.register(workerDevice({ module, options }));
    if (isStruck || kind === 'plugin' || kind === 'async' || kind === 'narrow') {
      const dtypes = kind === 'narrow' ? ['float32'] : undefined;
      return ctx.register(arrayDevice({ ...options, live, dtypes, async: kind === 'async' }));
    }
    if (kind !== 'sparse') return ctx.register(cpuDevice({ name: `CPU:${index}`, threads: kind === 'cpu' ? 1 : 2 }));
    acmes.push(await addAcme(ctx, { name: options.name, delay: index % 2 ? randomDelay(index) : undefined }));
    return options;
  }

  async function add(stack: Stack): Promise<Built> {
    const index = ++names;
    if ('leaf' in stack) return { name: (await addLeaf(stack.leaf, index)).name };
    if ('components' in stack) {
      const components: string[] = [];
      for (const component of stack.components) components.push((await add(component)).name);
      const mesh = await ctx.register(parallelDevice({ name: `PARALLEL:${index}`, components }));
      return { name: mesh.name, mesh };
    }
    const [{ name: over, mesh }, name] = [await add(stack.over), `WRAP:${index}`];
    if (stack.wrapper === 'logging') await ctx.register(loggingDevice({ name, over, sink() {} }));
    else if (stack.wrapper === 'compiling')
      await ctx.register(wrapDevice({ name, over, dtypes: ALL_TYPES, compile: (_, next) => next }));
    // A wrapper over a group must answer at once.
    else await addWrapper(ctx, name, over, stack.wrapper === 'delaying' && !mesh ? randomDelay(index) : undefined);
    return { name, mesh };
  }

  const complaints = (): string[] => [
    ...acmes.flatMap(({ faults }) => faults),
    ...(live.count === 0 ? [] : [`${live.count} payloads were not released`]),
  ];
  return { ...(await add(top)), complaints };
}
