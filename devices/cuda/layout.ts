// Where the values of a graph lie while it runs, and which of its nodes must therefore wait for which.
import { bytesOf, reuseBuffers, type Graph, type GraphNode } from '../../sdk/index.js';
import { FAULT_BYTES } from './checks.js';
import type { TaskGraph, TaskNode } from './tasks.js';

/** cuBLAS needs this of a workspace. No kernel needs more. */
const ALIGNMENT = 256;

/** Values go by id: the graph's own, and negative ones for temporaries and faults. What is written over an input has its id. */
export class Values {
  readonly bytes = new Map<number, number>();
  /** For each node, in the order of its task's addresses. An input that is read from host memory has no size. */
  readonly slots: (readonly number[])[];
  readonly inputIds: readonly number[];
  /** The graph's outputs, and then the faults. */
  readonly resultIds: readonly number[];
  readonly nodes: readonly TaskNode[];

  constructor(graph: Graph, { nodes, outputs: results }: TaskGraph) {
    this.nodes = nodes;
    for (const value of [...graph.inputs, ...nodes.flatMap(({ outputs }) => outputs)])
      this.bytes.set(value.id, bytesOf(value));
    const add = (bytes: number): number => {
      const id = -2 - this.bytes.size;
      this.bytes.set(id, bytes);
      return id;
    };
    const faults: number[] = [];
    this.slots = nodes.map(({ inputs, outputs, task }) => {
      const ids = [...[...inputs, ...outputs].map(({ id }) => id), ...task.temporaries.map(add)];
      return task.check ? [...ids, faults[faults.push(add(FAULT_BYTES)) - 1]] : ids;
    });
    this.inputIds = graph.inputs.map(({ id }) => id);
    this.resultIds = [...results.map(({ id }) => id), ...faults];
  }
}

/** Offsets in one block of memory. Values that have none stay where the caller has them. */
export interface Layout {
  readonly bytes: number;
  readonly offsets: ReadonlyMap<number, number>;
}

/**
 * @param outside The inputs and results that are not to be in the block.
 * @param overlap A place is not used again until this many nodes later, so that so many can run side by side.
 */
export function layOut(
  { bytes, slots, nodes, inputIds, resultIds }: Values,
  outside: ReadonlySet<number>,
  overlap: number,
): Layout {
  const specsOf = (ids: readonly number[] = []) =>
    ids
      .filter((id) => bytes.has(id) && !outside.has(id))
      .map((id) => ({ id, dtype: 'uint8', shape: [Math.max(1, Math.ceil(bytes.get(id)! / ALIGNMENT)) * ALIGNMENT] }));
  const accessOf = (inputs: readonly number[], outputs: readonly number[]) =>
    ({ inputs: specsOf(inputs), outputs: specsOf(outputs) }) as unknown as GraphNode;
  const isInput = new Set(inputIds);
  const accesses = nodes.map(({ inputs }, i) =>
    accessOf(
      [...slots[i].slice(0, inputs.length), ...(overlap > 0 ? (slots[i - overlap] ?? []) : [])],
      slots[i].slice(inputs.length).filter((id) => !isInput.has(id)),
    ),
  );
  const last = [...resultIds, ...(overlap > 0 ? slots.slice(-overlap).flat() : [])];
  return reuseBuffers({ inputs: [], nodes: [accessOf([], inputIds), ...accesses, accessOf(last, [])], outputs: [] });
}

/** For each node, the earlier ones that write what it uses, or read what it writes. */
export function dependenciesOf({ bytes, slots, nodes }: Values, { offsets }: Layout): Set<number>[] {
  const endOf = (id: number): number => offsets.get(id)! + bytes.get(id)!;
  const bounds = [...new Set([...offsets].flatMap(([id, start]) => [start, endOf(id)]))].sort((a, b) => a - b);
  const indices = new Map(bounds.map((bound, index) => [bound, index]));
  // The block is cut at every bound, so each piece is wholly inside a value or outside it.
  const newPiece = () => ({ writer: undefined as number | undefined, readers: [] as number[] });
  const pieces = bounds.map(newPiece);
  const outside = new Map([...bytes.keys()].flatMap((id) => (offsets.has(id) ? [] : [[id, [newPiece()]] as const])));
  const piecesOf = (id: number) =>
    offsets.has(id) ? pieces.slice(indices.get(offsets.get(id)!), indices.get(endOf(id))) : (outside.get(id) ?? []);
  return slots.map((ids, node) => {
    const earlier = new Set<number>();
    ids.forEach((id, slot) => {
      for (const piece of piecesOf(id)) {
        if (piece.writer !== undefined) earlier.add(piece.writer);
        if (slot < nodes[node].inputs.length) piece.readers.push(node);
        else {
          for (const reader of piece.readers.splice(0)) earlier.add(reader);
          piece.writer = node;
        }
      }
    });
    earlier.delete(node);
    return earlier;
  });
}
