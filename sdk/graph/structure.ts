// The arguments and results of a traced function: arrays and plain objects, with tensors somewhere inside.
import { StructureBudget } from '../base/limits.js';
import { invalid, show } from '../base/status.js';
import { isTensor, isVariable } from '../contract/tensor.js';
import { checkTensor, type TensorHandle } from '../core/handle.js';
import { tensorsInside } from '../core/lifetimes.js';
import type { Runtime } from '../core/runtime.js';

function isPlain(value: object): boolean {
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

export function isContainer(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && (Array.isArray(value) || isPlain(value));
}

/** A copy of the arrays and plain objects in `value`, with `map` applied to everything else, in order. */
export function mapLeaves(root: unknown, map: (leaf: unknown) => unknown): unknown {
  const budget = new StructureBudget('ctx.fn');
  const copy = (value: unknown, depth: number): unknown => {
    if (!isContainer(value)) return map(value);
    if (Array.isArray(value)) {
      budget.open(depth, value.length);
      return Array.from(value, (item) => copy(item, depth + 1));
    }
    const entries = Object.entries(value);
    budget.open(depth, entries.length);
    return Object.fromEntries(entries.map(([key, item]) => [key, copy(item, depth + 1)]));
  };
  return copy(root, 0);
}

export function tensorsOf(structure: unknown): TensorHandle[] {
  const tensors: TensorHandle[] = [];
  mapLeaves(structure, (leaf) => isTensor(leaf) && tensors.push(leaf as TensorHandle));
  return tensors;
}

export function withTensors<T>(structure: T, tensors: readonly TensorHandle[]): T {
  let next = 0;
  return mapLeaves(structure, (leaf) => (isTensor(leaf) ? tensors[next++] : leaf)) as T;
}

/** A variable's handle and a JavaScript operand are part of the function rather than fed to it. */
export function isFed(value: unknown): boolean {
  return isTensor(value) && value.dtype !== 'resource' && (value as TensorHandle).storage?.origin !== 'operand';
}

/** Throws if `leaf` holds tensors where they cannot be put back. */
export function checkResult(leaf: unknown): void {
  if (tensorsInside(leaf).size === 0) return;
  throw invalid(`ctx.fn: the function returned tensors inside ${show(leaf)}. Return them in arrays and plain objects.`);
}

/** Tells calls apart that need different graphs. */
export class Signatures {
  readonly #objects = new WeakMap<WeakKey, number>();
  readonly #symbols = new Map<symbol, number>();
  #count = 0;

  constructor(readonly runtime: Runtime) {}

  /** The key, and the distinct tensors to feed, in order. */
  of(args: readonly unknown[]): { key: string; tensors: TensorHandle[] } {
    const positions = new Map<TensorHandle, number>();
    const budget = new StructureBudget('ctx.fn');
    const keyOf = (value: unknown, depth: number): string => {
      if (typeof value !== 'object' || value === null) return this.#keyOfPrimitive(value);
      if (isTensor(value) || isVariable(value)) {
        const tensor = checkTensor(this.runtime, isVariable(value) ? value.handle : value, 'ctx.fn: an argument');
        if (!isFed(tensor)) return `#${this.#identify(isVariable(value) ? value : tensor.storage)}`;
        if (positions.has(tensor)) return `=${positions.get(tensor)}`;
        positions.set(tensor, positions.size);
        return layoutOf(tensor);
      }
      if (ArrayBuffer.isView(value)) {
        throw invalid(
          `ctx.fn: an argument is ${show(value)}, whose values would be fixed at the first call. Make a tensor of it with ctx.tensor.`,
        );
      }
      if (Array.isArray(value)) {
        budget.open(depth, value.length);
        return `[${Array.from(value, (item) => keyOf(item, depth + 1)).join()}]`;
      }
      if (!isPlain(value)) return `#${this.#identify(value)}`;
      const entries = Object.entries(value);
      budget.open(depth, entries.length);
      return `{${entries.map(([name, item]) => `${JSON.stringify(name)}:${keyOf(item, depth + 1)}`).join()}}`;
    };
    return { key: `[${args.map((arg) => keyOf(arg, 0)).join()}]`, tensors: [...positions.keys()] };
  }

  #keyOfPrimitive(value: unknown): string {
    if (typeof value === 'function') return `#${this.#identify(value)}`;
    if (typeof value === 'string') return JSON.stringify(value);
    if (typeof value !== 'symbol') return Object.is(value, -0) ? '-0' : `${typeof value} ${String(value)}`;
    if (!this.#symbols.has(value)) this.#symbols.set(value, this.#count++);
    return `#${this.#symbols.get(value)}`;
  }

  #identify(value: object): number {
    if (!this.#objects.has(value)) this.#objects.set(value, this.#count++);
    return this.#objects.get(value)!;
  }
}

/** Dtype, shape and device, and those of all that is inside. */
function layoutOf(tensor: TensorHandle): string {
  const own = `${tensor.dtype}[${tensor.shape.join()}]${tensor.device}`;
  if (!tensor.storage.device.isCustom) return own;
  const { inner, parts = inner ? [inner] : [] } = tensor;
  return `${own}${tensor.layout ?? ''}(${parts.map(layoutOf).join()})`;
}
