// Replaces the ops that a file format lacks by their decompositions, inside branches and loops too.

import {
  cond,
  holdsBits,
  sameShape,
  whileLoop,
  type Context,
  type Graph,
  type GraphInput,
  type GraphNode,
  type PrintableGraph,
  type Tensor,
  type TensorSpec,
  type ValueType,
} from '../../sdk/index.js';
import { reshape, zeros } from '../../sdk/ops/index.js';

/** A plugin's decomposition may lead back to its own op. */
const MAX_ROUNDS = 32;

/** The graph, and the regions of its control nodes at any depth. Each has constants of its own. */
export function graphsOf<G extends Graph>(graph: G): G[] {
  return [graph, ...graph.nodes.flatMap(({ regions = [] }) => (regions as G[]).flatMap(graphsOf))];
}

/**
 * The outputs of a `Cond` from those of its branch `k`. After the results of both come the values that the gradient
 * needs of the first branch, and then of the second. The branch that does not make one gives `absent` for it.
 */
export function branchResults<T>(
  { outputs, regions }: GraphNode,
  k: number,
  made: readonly T[],
  absent: (spec: TensorSpec) => T,
): T[] {
  const others = outputs.length - made.length;
  const at = k === 0 ? made.length : regions![0].outputs.length - others;
  return [...made.slice(0, at), ...outputs.slice(at, at + others).map(absent), ...made.slice(at)];
}

/**
 * Calls `use` with a graph that computes what `graph` does, in which a node `needsPieces` only if it has no
 * decomposition. That graph lasts until it returns.
 */
export function withPieces<T>(
  ctx: Context,
  graph: PrintableGraph,
  args: readonly Tensor[],
  needsPieces: (node: GraphNode) => boolean,
  use: (graph: PrintableGraph) => T,
  rounds = MAX_ROUNDS,
): T {
  const wanted = new Set(graphsOf(graph).flatMap(({ nodes }) => nodes.filter(needsPieces)));
  if (wanted.size === 0 || rounds === 0) return use(graph);
  let hasChanged = false;
  const run = (node: GraphNode, inputs: Tensor[]): readonly Tensor[] => {
    const { name, attrs, outputs, inputs: specs } = node;
    const pieces = wanted.has(node) ? ctx.findOp(name)?.decompose?.({ inputs, specs, attrs, outputs }) : undefined;
    hasChanged ||= pieces !== undefined;
    return pieces ?? ctx.execute(name, inputs, attrs);
  };
  using traced = ctx.fn((...inputs: Tensor[]) => replay(ctx, graph, inputs, run), { fuse: false });
  const next = ctx.device('CPU:0', () => traced.graph(...args));
  // A piece may need pieces in its turn.
  return hasChanged ? withPieces(ctx, next, args, needsPieces, use, rounds - 1) : use(graph);
}

/** Has `runOp` issue the graph's ops again, each on its device. */
function replay(
  ctx: Context,
  graph: PrintableGraph,
  args: readonly Tensor[],
  runOp: (node: GraphNode, inputs: Tensor[]) => readonly Tensor[],
): Tensor[] {
  const values = new Map(graph.constants.map(({ id, tensor }) => [id, tensor]));
  graph.inputs.forEach(({ id }, i) => values.set(id, args[i]));
  const tensorOf = ({ id, dtype, shape, value }: GraphInput): Tensor => {
    if (value) return ctx.tensor(value, { dtype: dtype as ValueType, shape, bits: holdsBits(dtype) });
    const made = values.get(id)!;
    return sameShape(made.shape, shape) ? made : reshape(made, Int32Array.from(shape));
  };
  const run = (node: GraphNode): readonly Tensor[] => {
    const inputs = node.inputs.map(tensorOf);
    if (node.kind === 'copy') return [inputs[0].to(node.device)];
    if (!node.regions) return runOp(node, inputs);
    const region = (k: number, given: Tensor[]): Tensor[] =>
      replay(ctx, node.regions![k] as PrintableGraph, given, runOp);
    if (node.name === 'Cond') {
      const absent = ({ dtype, shape }: TensorSpec): Tensor => zeros(ctx, Int32Array.from(shape), dtype);
      const branch = (k: number) => () => branchResults(node, k, region(k, inputs.slice(1)), absent);
      return cond(inputs[0], branch(0), branch(1));
    }
    const captured = inputs.splice(node.outputs.length);
    const step = (k: number, state: Tensor[]): Tensor[] => region(k, [...state, ...captured]);
    return whileLoop(
      (state) => step(0, state)[0],
      (state) => step(1, state),
      inputs,
    );
  };
  for (const node of graph.nodes)
    ctx.device(node.device, () => run(node)).forEach((result, i) => values.set(node.outputs[i].id, result));
  return graph.outputs.map(tensorOf);
}
