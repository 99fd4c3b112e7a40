// Where the values of a graph lie while it runs, and which of its steps must therefore wait for which.
import { bytesOf, reuseBuffers, type Graph, type GraphNode } from '../../sdk/index.js';
import { FAULT_BYTES } from './checks.js';
import type { Step } from './tasks.js';

/** What cuBLAS asks of a workspace, and more than any kernel does. */
const ALIGNMENT = 256;

/** Values go by number: those of the graph, and negative ones for temporaries and faults. */
export class Values {
  readonly bytes = new Map<number, number>();
  /** For each step, in the order of its task's addresses. A host input is left without a size. */
  readonly slots: (readonly number[])[];
  /** What the caller gives, and what it takes: the graph's outputs and then the faults. */
  readonly given: readonly number[];
  readonly taken: readonly number[];

  constructor(
    graph: Graph,
    readonly steps: readonly Step[],
  ) {
    for (const value of [...graph.inputs, ...steps.flatMap(({ outputs }) => outputs)])
      this.bytes.set(value.id, bytesOf(value));
    const add = (bytes: number): number => {
      const id = -2 - this.bytes.size;
      this.bytes.set(id, bytes);
      return id;
    };
    const faults: number[] = [];
    this.slots = steps.map(({ inputs, outputs, task }) => {
      const ids = [...[...inputs, ...outputs].map(({ id }) => id), ...task.temporaries.map(add)];
      return task.check ? [...ids, faults[faults.push(add(FAULT_BYTES)) - 1]] : ids;
    });
    this.given = graph.inputs.map(({ id }) => id);
    this.taken = [...graph.outputs.map(({ id }) => id), ...faults];
  }
}

/** Offsets in one block of memory. Values that have none stay where the caller has them. */
export interface Layout {
  readonly bytes: number;
  readonly offsets: ReadonlyMap<number, number>;
}

/**
 * @param outside The given and taken values that are not to be in the block.
 * @param slack A place is not used again until this many steps later, so that so many can run side by side.
 */
export function layOut(
  { bytes, slots, steps, given, taken }: Values,
  outside: ReadonlySet<number>,
  slack: number,
): Layout {
  const specsOf = (ids: readonly number[] = []) =>
    ids
      .filter((id) => bytes.has(id) && !outside.has(id))
      .map((id) => ({ id, dtype: 'uint8', shape: [Math.max(1, Math.ceil(bytes.get(id)! / ALIGNMENT)) * ALIGNMENT] }));
  const node = (inputs: readonly number[], outputs: readonly number[]) =>
    ({ inputs: specsOf(inputs), outputs: specsOf(outputs) }) as unknown as GraphNode;
  const nodes = steps.map(({ inputs }, i) =>
    node(
      [...slots[i].slice(0, inputs.length), ...(slack > 0 ? (slots[i - slack] ?? []) : [])],
      slots[i].slice(inputs.length),
    ),
  );
  const last = [...taken, ...(slack > 0 ? slots.slice(-slack).flat() : [])];
  return reuseBuffers({ inputs: [], nodes: [node([], given), ...nodes, node(last, [])], outputs: [] });
}

/** For each step, the earlier ones that write what it uses, or read what it writes. All it writes must be in the block. */
export function dependenciesOf({ bytes, slots, steps }: Values, { offsets }: Layout): Set<number>[] {
  const endOf = (id: number): number => offsets.get(id)! + bytes.get(id)!;
  const bounds = [...new Set([...offsets].flatMap(([id, start]) => [start, endOf(id)]))].sort((a, b) => a - b);
  const indices = new Map(bounds.map((bound, index) => [bound, index]));
  // The block is cut at every bound, so each piece is wholly inside a value or outside it.
  const pieces = bounds.map(() => ({ writer: undefined as number | undefined, readers: [] as number[] }));
  return slots.map((ids, step) => {
    const earlier = new Set<number>();
    ids.forEach((id, slot) => {
      if (!offsets.has(id)) return;
      for (const piece of pieces.slice(indices.get(offsets.get(id)!), indices.get(endOf(id)))) {
        if (piece.writer !== undefined) earlier.add(piece.writer);
        if (slot < steps[step].inputs.length) piece.readers.push(step);
        else {
          for (const reader of piece.readers.splice(0)) earlier.add(reader);
          piece.writer = step;
        }
      }
    });
    return earlier;
  });
}
