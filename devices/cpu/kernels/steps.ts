// Small pieces that kernels share when they plan their steps.
import type { OpSpec } from '../../../sdk/index.js';
import type { WalkFunction } from '../codegen/walk.js';
import type { CpuKernel, KernelStep } from '../kernel.js';
import type { Machine } from '../machine.js';

/** By op name: the kernel for a call, or undefined to leave it to the reference kernel. */
export type KernelTable = Readonly<Record<string, (op: OpSpec) => CpuKernel | undefined>>;

/** V8 moves to optimised code only between calls, so no call covers more elements than this. */
export const ELEMENTS_PER_CALL = 1 << 16;

/**
 * Gives the exports of a template for each variant, assembled on first use. Finding them again builds no string,
 * provided that the variant's parts are constants or the same objects.
 */
export function template<Exports, Variant extends unknown[]>(
  render: (...variant: Variant) => Uint8Array,
): (machine: Machine, ...variant: Variant) => Exports {
  interface Node {
    readonly children: Map<unknown, Node>;
    module?: WebAssembly.Module;
  }
  const root: Node = { children: new Map() };
  return (machine, ...variant) => {
    let node = root;
    for (const part of variant) {
      let child = node.children.get(part);
      if (!child) node.children.set(part, (child = { children: new Map() }));
      node = child;
    }
    return machine.instance((node.module ??= new WebAssembly.Module(render(...variant)))) as Exports;
  };
}

export function ceilDiv(a: number, b: number): number {
  return Math.ceil(a / b);
}

/** A float32 as generated code takes it. */
export const bitsOf = (value: number): number => new Int32Array(Float32Array.of(value).buffer)[0];

export const CACHE_LINE_BYTES = 64;

/** Rounds a size in bytes up, so that what follows it in a workspace is aligned. */
export function aligned(bytes: number): number {
  return ceilDiv(bytes, CACHE_LINE_BYTES) * CACHE_LINE_BYTES;
}

/**
 * A step over `groups` groups of `size` units. `run` gets the part of one group that lies in a range, in pieces of
 * at most `longest` units.
 */
export function groupedStep(
  groups: number,
  size: number,
  run: (group: number, begin: number, end: number) => void,
  longest = size,
): KernelStep {
  return {
    units: groups * size,
    run(begin, end) {
      while (begin < end) {
        const group = Math.floor(begin / size);
        const first = begin - group * size;
        const count = Math.min(size - first, end - begin, longest);
        run(group, first, first + count);
        begin += count;
      }
    },
  };
}

/** Elements that are written and then read again while they are in the first-level cache. */
export const CACHED_ELEMENTS = 4096;

/**
 * Runs `tail` after each piece of a step whose units write equal, consecutive parts of the output.
 * @param least Units that are worth running together.
 */
export function withTail(step: KernelStep, tail: KernelStep | undefined, least = 1): KernelStep {
  if (!tail) return step;
  const elements = tail.units / step.units;
  const run = (_: number, begin: number, end: number) => {
    step.run(begin, end);
    tail.run(begin * elements, end * elements);
  };
  return groupedStep(1, step.units, run, Math.max(least, ceilDiv(CACHED_ELEMENTS, elements)));
}

/** A walk over `units` elements. `args` follow the range. */
export class WalkStep implements KernelStep {
  constructor(
    readonly units: number,
    private readonly walk: WalkFunction,
    readonly args: number[],
  ) {}

  run(begin: number, end: number): void {
    const { walk, args } = this;
    for (; begin < end; begin += ELEMENTS_PER_CALL) {
      const stop = Math.min(end, begin + ELEMENTS_PER_CALL);
      // Spreading the arguments takes longer than a small op's arithmetic.
      if (args.length === 2) walk(begin, stop, args[0], args[1]);
      else if (args.length === 3) walk(begin, stop, args[0], args[1], args[2]);
      else walk(begin, stop, ...args);
    }
  }
}

/** Sets `bytes` bytes to zero. */
export function zeroStep(machine: Machine, address: number, bytes: number): KernelStep {
  return { units: bytes, run: (begin, end) => machine.zero(address + begin, end - begin) };
}
