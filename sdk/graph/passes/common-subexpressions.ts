// Computes once what is computed twice.
import type { Graph, GraphInput, GraphNode } from '../../contract/graph.js';
import { keyOfAttrs } from '../../core/kernel-states.js';

export function mergeCommonSubexpressions(graph: Graph): Graph {
  /** The first node of each op and inputs. Its whole key, which costs more, is made only if another follows. */
  const firsts = new Map<string, GraphNode | null>();
  const earlier = new Map<string, GraphNode>();
  const replacements = new Map<number, number>();
  const replace = (input: GraphInput): GraphInput =>
    replacements.has(input.id) ? { ...input, id: replacements.get(input.id)! } : input;
  const nodes = graph.nodes.flatMap((original) => {
    const node = { ...original, inputs: original.inputs.map(replace) };
    // A variable may have been written between two reads.
    if (node.hasEffects || node.kind === 'variable' || node.regions) return [node];
    let outline = node.name;
    for (const { id } of node.inputs) outline += ` ${id}`;
    const first = firsts.get(outline);
    firsts.set(outline, first === undefined ? node : null);
    if (first === undefined) return [node];
    if (first) earlier.set(keyOf(first), first);
    const key = keyOf(node);
    const twin = earlier.get(key);
    if (!twin) return (earlier.set(key, node), [node]);
    node.outputs.forEach(({ id }, i) => replacements.set(id, twin.outputs[i].id));
    return [];
  });
  return { ...graph, nodes, outputs: graph.outputs.map(replace) };
}

function keyOf({ kind, name, device, attrs, inputs, recomputation }: GraphNode): string {
  const valueOf = ({ value = [] }: GraphInput): string[] =>
    Array.from(value as ArrayLike<number>, (each) => (Object.is(each, -0) ? '-0' : String(each)));
  return JSON.stringify([
    kind,
    recomputation,
    name,
    device,
    keyOfAttrs(attrs),
    inputs.map((input) => [input.id, input.dtype, input.shape, valueOf(input)]),
  ]);
}
