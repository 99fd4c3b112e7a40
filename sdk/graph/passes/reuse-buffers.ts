// Lays out a graph's intermediate values in one arena, so that each takes the place of those that are done with.
import { bytesOf } from '../../base/shape.js';
import type { Graph, GraphNode } from '../../contract/graph.js';

export interface BufferPlan {
  readonly bytes: number;
  /** By value, for all that are neither inputs nor outputs of the graph. A node's outputs never overlap its inputs. */
  readonly offsets: ReadonlyMap<number, number>;
  /** By position of the node. */
  readonly workspaces: readonly number[];
}

interface Range {
  offset: number;
  size: number;
}

const ALIGNMENT = 64;

/** @param workspaceOf Bytes that a node needs while it runs. */
export function reuseBuffers(
  graph: Graph,
  workspaceOf: (node: GraphNode, index: number) => number = () => 0,
): BufferPlan {
  const lastUse = new Map<number, number>();
  graph.nodes.forEach((node, index) => {
    for (const { id } of [...node.outputs, ...node.inputs]) lastUse.set(id, index);
  });
  const results = new Set(graph.outputs.map(({ id }) => id));
  const arena = new Arena();
  const held = new Map<number, Range>();
  const offsets = new Map<number, number>();
  const workspaces = graph.nodes.map((node, index) => {
    for (const output of node.outputs) {
      if (results.has(output.id)) continue;
      const range = arena.take(bytesOf(output));
      held.set(output.id, range);
      offsets.set(output.id, range.offset);
    }
    const workspace = arena.take(workspaceOf(node, index));
    const { offset } = workspace;
    arena.give(workspace);
    for (const { id } of [...node.outputs, ...node.inputs]) {
      if (lastUse.get(id) !== index || !held.has(id)) continue;
      arena.give(held.get(id)!);
      held.delete(id);
    }
    return offset;
  });
  return { bytes: arena.size, offsets, workspaces };
}

class Arena {
  size = 0;
  /** In order, and none touching the next. */
  readonly #free: Range[] = [];

  /** The smallest gap that fits; else the end, with the gap before it. */
  take(bytes: number): Range {
    const size = Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
    if (size === 0) return { offset: 0, size };
    const free = this.#free;
    let best = -1;
    for (let i = 0; i < free.length; i++)
      if (free[i].size >= size && (best < 0 || free[i].size < free[best].size)) best = i;
    if (best < 0) {
      const last = free.at(-1);
      const offset = last && last.offset + last.size === this.size ? free.pop()!.offset : this.size;
      this.size = offset + size;
      return { offset, size };
    }
    const { offset, size: gap } = free[best];
    if (gap === size) free.splice(best, 1);
    else free[best] = { offset: offset + size, size: gap - size };
    return { offset, size };
  }

  give(range: Range): void {
    if (range.size === 0) return;
    const free = this.#free;
    let at = free.length;
    while (at > 0 && free[at - 1].offset > range.offset) at--;
    free.splice(at, 0, { ...range });
    for (const i of [at, at - 1]) {
      if (i >= 0 && i + 1 < free.length && free[i].offset + free[i].size === free[i + 1].offset)
        free[i].size += free.splice(i + 1, 1)[0].size;
    }
  }
}
