// Chooses the outputs that are written over donated inputs.
import {
  sizeOf,
  type CompilerGraph,
  type DeviceOp,
  type GraphInput,
  type GraphValue,
  type TensorSpec,
} from '../../sdk/index.js';
import type { Overwrites } from './plan.js';

const NONE: readonly never[] = [];

export const isSameSize = (a: TensorSpec, b: TensorSpec): boolean =>
  a.dtype === b.dtype && sizeOf(a.shape) === sizeOf(b.shape) && sizeOf(a.shape) > 0;

/** The indices of the inputs that may be written over: those that are donated, and are no other input of the call. */
export function donatedInputs({ inputs }: Pick<DeviceOp, 'inputs'>): readonly number[] {
  if (!inputs.some(({ donated }) => donated)) return NONE;
  const counts = new Map<unknown, number>();
  for (const { payload } of inputs) counts.set(payload, (counts.get(payload) ?? 0) + 1);
  return inputs.flatMap(({ donated, payload }, i) => (donated && counts.get(payload) === 1 ? i : []));
}

/** For each output, the donated payload that becomes it in this call, if any. */
export function reusedPayloads<Payload>(
  op: Pick<DeviceOp<Payload>, 'inputs'>,
  overwrites: Overwrites,
): readonly (Payload | undefined)[] {
  if (overwrites.every((input) => input === undefined)) return NONE;
  const donated = new Set<number | undefined>(donatedInputs(op));
  return overwrites.map((input) => (donated.has(input) ? op.inputs[input!].payload : undefined));
}

/** What a device has made of the plans for recent calls, so that a call which repeats the last one of its op needs none. */
export class OpCache<T> {
  /** Keyed by `outputs`, which is the same array for such a call, and then by the donated inputs. */
  readonly #known = new WeakMap<object, Map<string, T>>();

  get({ outputs }: Pick<DeviceOp, 'outputs'>, donated: readonly number[], make: () => T): T {
    let variants = this.#known.get(outputs);
    if (!variants) this.#known.set(outputs, (variants = new Map<string, T>()));
    const key = donated.join();
    if (!variants.has(key)) variants.set(key, make());
    return variants.get(key)!;
  }
}

/** One kernel of a graph. */
export interface Step {
  readonly inputs: readonly GraphInput[];
  readonly outputs: readonly GraphValue[];
  /** The indices of the inputs that an output can be written over, the likeliest first. */
  overwritable(output: GraphValue): readonly number[];
}

/**
 * For each value that is made in the buffer of a donatable input, the id of the value that it replaces there. Each such
 * chain ends in an output of the graph. A value is replaced only by its last reader.
 */
export function chooseOverwrites(graph: CompilerGraph, steps: readonly Step[]): Map<number, number> {
  const results = new Set(graph.outputs.map(({ id }) => id));
  const lastReaders = new Map(steps.flatMap((step) => step.inputs.map(({ id }) => [id, step] as const)));
  const available = new Set(graph.inputs.flatMap(({ id, donatable }) => (donatable && !results.has(id) ? id : [])));
  const possible = new Map<number, number>();
  for (const step of steps) {
    const ids = step.inputs.map(({ id }) => id);
    const isFree = (id: number): boolean =>
      available.has(id) && lastReaders.get(id) === step && ids.indexOf(id) === ids.lastIndexOf(id);
    if (!ids.some(isFree)) continue;
    for (const output of step.outputs.toSorted((a, b) => Number(results.has(b.id)) - Number(results.has(a.id)))) {
      const replaced = step.overwritable(output).find((index) => isFree(ids[index]));
      if (replaced === undefined) continue;
      possible.set(output.id, ids[replaced]);
      available.delete(ids[replaced]);
      if (!results.has(output.id)) available.add(output.id);
    }
  }
  const chosen = new Map<number, number>();
  for (let id of results) for (; possible.has(id); id = possible.get(id)!) chosen.set(id, possible.get(id)!);
  return chosen;
}
