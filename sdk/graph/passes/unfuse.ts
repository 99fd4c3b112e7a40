// Takes a stretch's fused nodes apart again, once its device has declined it.
import type { Graph, GraphNode } from '../../contract/graph.js';

/** The nodes of `original`, the whole graph before fusion, that `stretch` stands for. */
export function unfuse(stretch: Graph, original: Graph): GraphNode[] {
  const [own, given] = [new Set(stretch.nodes), new Set(stretch.inputs.map(({ id }) => id))];
  const needed = new Set(stretch.outputs.map(({ id }) => id));
  const kept = original.nodes.toReversed().filter((node) => {
    if (!own.has(node) && !node.outputs.some(({ id }) => needed.has(id))) return false;
    for (const { id } of node.inputs) if (!given.has(id)) needed.add(id);
    return true;
  });
  return kept.reverse();
}
