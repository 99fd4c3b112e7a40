// Which nodes of a graph use which values.
import type { Graph, GraphNode } from '../contract/graph.js';

/** For each value that a node makes, that node. */
export function producersOf({ nodes }: Graph): Map<number, GraphNode> {
  const producers = new Map<number, GraphNode>();
  for (const node of nodes) for (const { id } of node.outputs) producers.set(id, node);
  return producers;
}

/** For each value, the nodes that use it. */
export function usersOf({ nodes }: Graph): Map<number, GraphNode[]> {
  const users = new Map<number, GraphNode[]>();
  for (const node of nodes) {
    for (const { id } of node.inputs) {
      const list = users.get(id);
      if (!list) users.set(id, [node]);
      else if (list.at(-1) !== node) list.push(node);
    }
  }
  return users;
}

/** The values that a node or an output uses, oldest first. */
export function idsUsedBy({ nodes, outputs }: Graph): number[] {
  const uses = [...nodes.flatMap(({ inputs }) => inputs), ...outputs];
  return [...new Set(uses.map(({ id }) => id))].sort((a, b) => a - b);
}

/** Its nodes, and those of their regions. */
export function allNodesOf({ nodes }: Graph): GraphNode[] {
  return nodes.flatMap((node) => [node, ...(node.regions?.flatMap(allNodesOf) ?? [])]);
}
