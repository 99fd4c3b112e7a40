// A GPU computes far faster than it reads. So a value that is made of one large tensor, element by element, is not
// stored: each of its users computes it again. A gradient then keeps only the input of an activation, not its every step.
import { expr, sameShape, sizeOf, type Expr, type Graph, type GraphInput, type GraphNode } from '../../sdk/index.js';
import { substitute, termsOf } from '../expr.js';

const MAX_TERMS = 48;
const MAX_INPUTS = 16;
/** An input with this share of the elements, or less, costs next to nothing to read. */
const SMALL = 1 / 16;

/** @param expressionOf Gives the expression of an elementwise node. */
export function recompute(graph: Graph, expressionOf: (node: GraphNode) => Expr | undefined): Graph {
  const isMap = (node: GraphNode): boolean => !node.hasEffects && expressionOf(node) !== undefined;
  const domainOf = ({ fusion, outputs }: GraphNode) => (fusion?.core?.inputs ?? outputs)[0].shape;
  const stored = new Set(graph.outputs.map(({ id }) => id));
  const shapes = new Map(graph.nodes.flatMap(({ outputs }) => outputs.map(({ id, shape }) => [id, shape] as const)));
  for (const node of graph.nodes) {
    const takesTerms = isMap(node) || node.fusion?.kind === 'head';
    for (const { id, shape } of node.inputs) {
      const isAsMade = shapes.has(id) && sameShape(shape, shapes.get(id)!);
      if (!takesTerms || !isAsMade || sizeOf(shape) !== sizeOf(domainOf(node))) stored.add(id);
    }
  }

  const dropped = new Map<number, GraphNode>();
  const nodes = graph.nodes.flatMap((given) => {
    const node = given.inputs.some(({ id }) => dropped.has(id)) ? inline(given, dropped, expressionOf) : given;
    if (!isMap(node) || stored.has(node.outputs[0].id)) return node;
    const size = sizeOf(node.outputs[0].shape);
    const large = node.inputs.filter(({ shape, value }) => !value && sizeOf(shape) > SMALL * size);
    const isCheap = large.length <= 1 && node.inputs.length <= MAX_INPUTS;
    if (!isCheap || termsOf(expressionOf(node)!).length > MAX_TERMS) return node;
    dropped.set(node.outputs[0].id, node);
    return [];
  });
  return { ...graph, nodes };
}

/** `node`, with the expressions of its dropped inputs in their place. */
function inline(
  node: GraphNode,
  dropped: ReadonlyMap<number, GraphNode>,
  expressionOf: (node: GraphNode) => Expr | undefined,
): GraphNode {
  const inputs: GraphInput[] = [];
  const terms = new Map<string, Expr>();
  const termOf = (input: GraphInput): Expr => {
    const [key, maker] = [`${input.id} ${input.shape.join()}`, dropped.get(input.id)];
    if (!terms.has(key)) terms.set(key, maker ? expand(maker) : expr.input(inputs.push(input) - 1, input.dtype));
    return terms.get(key)!;
  };
  const expand = (each: GraphNode): Expr =>
    substitute(each.fusion?.expr ?? expressionOf(each)!, (term) =>
      term.op === 'input' ? termOf(each.inputs[term.index]) : undefined,
    );
  const makers = new Set(node.inputs.flatMap(({ id }) => dropped.get(id) ?? []));
  const namesOf = ({ name, fusion }: GraphNode): readonly string[] => fusion?.ops ?? [name];
  const ops = [...new Set([...makers].flatMap(namesOf)), ...namesOf(node)];
  return { ...node, inputs, fusion: { kind: 'map', ...node.fusion, expr: expand(node), ops } };
}
