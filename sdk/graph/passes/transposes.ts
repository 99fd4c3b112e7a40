// Folds a transposition of an operand's last two axes into the matrix product that reads it.
import { sameShape } from '../../base/shape.js';
import type { Graph, GraphNode } from '../../contract/graph.js';
import { intsOf } from '../../contract/op.js';
import { producersOf } from '../uses.js';
import { removeDeadCode } from './dead-code.js';

/** By product, the attribute that transposes each operand. */
export const TRANSPOSES = new Map([
  ['MatMul', ['transpose_a', 'transpose_b']],
  ['BatchMatMulV2', ['adj_x', 'adj_y']],
]);

export function swapsLastAxes(order: readonly number[]): boolean {
  const rank = order.length;
  return order.every((axis, i) => (axis + rank) % rank === (i < rank - 2 ? i : 2 * rank - 3 - i));
}

/** @param accepts Whether the kernel that took the product also takes it with the new flag. */
export function foldTransposes(graph: Graph, accepts: (product: GraphNode) => boolean): Graph {
  if (!graph.nodes.some(({ name }) => name === 'Transpose')) return graph;
  const producers = producersOf(graph);
  const fold = (node: GraphNode, flag: string, operand: number): GraphNode => {
    const { id, shape } = node.inputs[operand];
    const move = producers.get(id);
    if (move?.name !== 'Transpose' || move.kind !== 'kernel' || move.kernel || move.device !== node.device) return node;
    if (!sameShape(move.outputs[0].shape, shape) || !swapsLastAxes(intsOf(move.inputs[1]))) return node;
    const attrs = Object.freeze({ ...node.attrs, [flag]: !node.attrs[flag] });
    const folded = { ...node, attrs, inputs: node.inputs.with(operand, move.inputs[0]) };
    return accepts(folded) ? fold(folded, flag, operand) : node;
  };
  const nodes = graph.nodes.map((node) =>
    node.kind === 'kernel' && !node.fusion ? (TRANSPOSES.get(node.name) ?? []).reduce(fold, node) : node,
  );
  return removeDeadCode({ ...graph, nodes });
}
