// Drops the nodes that nothing needs.
import type { Graph } from '../../contract/graph.js';

export function removeDeadCode(graph: Graph): Graph {
  const needed = new Set(graph.outputs.map(({ id }) => id));
  const kept = graph.nodes.toReversed().filter((node) => {
    if (!node.hasEffects && !node.outputs.some(({ id }) => needed.has(id))) return false;
    for (const { id } of node.inputs) needed.add(id);
    return true;
  });
  return { ...graph, nodes: kept.reverse() };
}
