// The nodes that a CPU device makes of a graph's, and its joining of elementwise ones into a map with several outputs.
import { Grouping, substitute, type Viewed } from '../../kit/index.js';
import { expr, sameShape, type Expr, type Graph, type GraphInput, type GraphNode } from '../../sdk/index.js';
import { SHARED_RECORDS, type CpuKernel } from './kernel.js';
import { MapKernel, MAX_OPERANDS } from './kernels/map.js';

export interface CpuNode extends GraphNode {
  /** The expression of each output, if it stands for several elementwise nodes. */
  readonly roots?: readonly Expr[];
  /** Set if its kernel reads or writes through strides. */
  readonly viewed?: Viewed;
}

export interface CpuGraph extends Graph {
  readonly nodes: readonly CpuNode[];
}

/** Neighbours that read the same tensor, or each other's results, become one pass over memory. */
export function joinMaps(graph: CpuGraph, kernelOf: (node: CpuNode) => CpuKernel): CpuGraph {
  const formOf = (node: GraphNode) => {
    if (node.hasEffects || !(kernelOf(node) instanceof MapKernel)) return undefined;
    const terms = node.inputs.map(({ dtype }, index) => expr.input(index, dtype));
    const root = node.fusion?.expr ?? SHARED_RECORDS.get(node.name)!.scalar?.(terms, node.attrs);
    return root && { expr: root, domain: node.outputs[0].shape };
  };
  const grouping = new Grouping(
    graph,
    formOf,
    (nodes, inputs, outputs) =>
      sameShape(nodes[0].outputs[0].shape, nodes.at(-1)!.outputs[0].shape) &&
      inputs.length + outputs.length <= MAX_OPERANDS,
  );
  const nodes = grouping.groups().flatMap(({ nodes }): readonly CpuNode[] => {
    if (nodes.length === 1) return nodes;
    const inputs: GraphInput[] = [];
    const made = new Map<number, Expr>();
    const read = (input: GraphInput): Expr => {
      const known = inputs.findIndex(({ id, shape }) => id === input.id && sameShape(shape, input.shape));
      return made.get(input.id) ?? expr.input(known < 0 ? inputs.push(input) - 1 : known, input.dtype);
    };
    for (const node of nodes) {
      const own = (term: Expr) => (term.op === 'input' ? read(node.inputs[term.index]) : undefined);
      made.set(node.outputs[0].id, substitute(grouping.forms.get(node)!.expr, own));
    }
    const { outputs } = grouping.boundaryOf(nodes);
    const roots = outputs.map(({ id }) => made.get(id)!);
    const ops = nodes.flatMap(({ name, fusion }) => fusion?.ops ?? name);
    const fusion = { kind: 'map', expr: roots[0], ops } as const;
    return MapKernel.of(...roots) ? [{ ...nodes[0], name: 'Map', attrs: {}, inputs, outputs, fusion, roots }] : nodes;
  });
  return { ...graph, nodes };
}
