// Replaces the composite ops that a device took whole by their decompositions, for a file format that lacks them.

import {
  holdsBits,
  sameShape,
  STANDARD_OPS,
  type Context,
  type GraphInput,
  type GraphNode,
  type PrintableGraph,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { reshape } from '../../sdk/ops/index.js';

/** Calls `use` with a graph that computes what `graph` does, with no node that `needsPieces`. That graph lasts until it returns. */
export function withPieces<T>(
  ctx: Context,
  graph: PrintableGraph,
  args: readonly Tensor[],
  needsPieces: (node: GraphNode) => boolean,
  use: (graph: PrintableGraph) => T,
): T {
  if (!graph.nodes.some(needsPieces)) return use(graph);
  using traced = ctx.fn((...inputs: Tensor[]) => replay(ctx, graph, inputs, needsPieces), { fuse: false });
  // A piece may itself be composite.
  return withPieces(
    ctx,
    ctx.device('CPU:0', () => traced.graph(...args)),
    args,
    needsPieces,
    use,
  );
}

/** Issues the graph's ops again, each on its device, and for a composite op its decomposition. */
function replay(
  ctx: Context,
  graph: PrintableGraph,
  args: readonly Tensor[],
  needsPieces: (node: GraphNode) => boolean,
): Tensor[] {
  const values = new Map(graph.constants.map(({ id, tensor }) => [id, tensor]));
  graph.inputs.forEach(({ id }, i) => values.set(id, args[i]));
  const tensorOf = ({ id, dtype, shape, value }: GraphInput): Tensor => {
    if (value) return ctx.tensor(value, { dtype: dtype as ValueType, shape, bits: holdsBits(dtype) });
    const made = values.get(id)!;
    return sameShape(made.shape, shape) ? made : reshape(made, Int32Array.from(shape));
  };
  const run = (node: GraphNode): readonly Tensor[] => {
    const { name, attrs, outputs, inputs: specs } = node;
    const inputs = specs.map(tensorOf);
    if (node.kind === 'copy') return [inputs[0].to(node.device)];
    if (needsPieces(node))
      return STANDARD_OPS.find((record) => record.name === name)!.decompose!({ inputs, specs, attrs, outputs })!;
    return ctx.execute(name, inputs, attrs);
  };
  for (const node of graph.nodes)
    ctx.device(node.device, () => run(node)).forEach((result, i) => values.set(node.outputs[i].id, result));
  return graph.outputs.map(tensorOf);
}
