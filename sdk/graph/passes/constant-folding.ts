// Computes, once and for all, what depends on no argument and no variable.
import { bytesOf } from '../../base/shape.js';
import { HOST_VALUE, type Graph, type GraphNode } from '../../contract/graph.js';

/** A larger result is cheaper to make on each call, often inside a fused kernel, than to keep. */
const MAX_GROWTH_BYTES = 64 << 10;

/** @param evaluate Runs a node, after which its outputs count as constants. */
export function foldConstants(
  graph: Graph,
  isConstant: (id: number) => boolean,
  evaluate: (node: GraphNode) => void,
): Graph {
  const total = (specs: GraphNode['inputs']): number => specs.reduce((sum, spec) => sum + bytesOf(spec), 0);
  const nodes = graph.nodes.filter((node) => {
    const folds =
      !node.hasEffects &&
      !node.regions &&
      !node.fusion &&
      node.kind !== 'variable' &&
      node.inputs.every(({ id }) => id === HOST_VALUE || isConstant(id)) &&
      total(node.outputs) <= total(node.inputs) + MAX_GROWTH_BYTES;
    if (folds) evaluate(node);
    return !folds;
  });
  return { ...graph, nodes };
}
