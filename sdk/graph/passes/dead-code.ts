// Drops the nodes that nothing needs.
import type { Graph, GraphNode } from '../../contract/graph.js';

export function removeDeadCode(graph: Graph): Graph {
  const needed = new Set(graph.outputs.map(({ id }) => id));
  const kept = graph.nodes.toReversed().flatMap((node) => {
    if (!node.hasEffects && !node.outputs.some(({ id }) => needed.has(id))) return [];
    const lean = node.name === 'Cond' && node.regions ? withOutputs(node, needed) : node;
    for (const { id } of node.inputs) needed.add(id);
    return lean;
  });
  return { ...graph, nodes: kept.reverse() };
}

/** A `Cond` offers all that its branches compute, for its gradient. This keeps what is `needed`. */
function withOutputs(node: GraphNode, needed: ReadonlySet<number>): GraphNode {
  const isNeeded = (_: unknown, i: number): boolean => needed.has(node.outputs[i].id);
  const regions = node.regions!.map((region) => ({ ...region, outputs: region.outputs.filter(isNeeded) }));
  return { ...node, outputs: node.outputs.filter(isNeeded), regions };
}
