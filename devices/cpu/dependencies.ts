// Which nodes of a program must wait for which: those that touch the same memory, if either writes it.
import { bytesOf } from '../../sdk/index.js';
import type { Placed, ProgramNode } from './program.js';

type Range = readonly [begin: number, end: number];

/** Each base gets a stretch of its own on one line of numbers. Only an output and its donor can overlap. */
const BASE_BYTES = 2 ** 32;

function rangeOf(tensor: Placed): Range {
  const begin = (tensor.donor ?? tensor.base) * BASE_BYTES + tensor.offset;
  return [begin, begin + bytesOf(tensor)];
}

/** For each node, the later ones that wait for it, in order. */
export function successorsOf(nodes: readonly ProgramNode[]): number[][] {
  const accesses = nodes.map(({ inputs, outputs, workspace, workspaceBytes }) => ({
    reads: inputs.filter(({ value }) => !value).map(rangeOf),
    writes: [...outputs.map(rangeOf), [workspace, workspace + workspaceBytes] as const],
  }));
  // Memory is cut into cells at both ends of every range.
  const edges = [...new Set(accesses.flatMap(({ reads, writes }) => [...reads, ...writes].flat()))];
  const cellAt = new Map(edges.sort((a, b) => a - b).map((edge, index) => [edge, index]));
  const cells = edges.map(() => ({ writer: -1, readers: [] as number[] }));
  const cellsOf = ([begin, end]: Range) => cells.slice(cellAt.get(begin), cellAt.get(end));

  const successors = nodes.map((): number[] => []);
  accesses.forEach(({ reads, writes }, node) => {
    const waitFor = (earlier: number): void => {
      if (earlier >= 0 && earlier !== node && successors[earlier].at(-1) !== node) successors[earlier].push(node);
    };
    for (const range of reads) {
      for (const cell of cellsOf(range)) {
        waitFor(cell.writer);
        cell.readers.push(node);
      }
    }
    for (const range of writes) {
      for (const cell of cellsOf(range)) {
        // The readers have waited for the writer.
        if (cell.readers.length === 0) waitFor(cell.writer);
        cell.readers.splice(0).forEach(waitFor);
        cell.writer = node;
      }
    }
  });
  return successors;
}
