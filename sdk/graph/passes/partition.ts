// Groups nodes into stretches that each run whole on one device: the fewest that still let the stages of a pipeline overlap.
import {
  HOST_VALUE,
  type Graph,
  type GraphInput,
  type GraphNode,
  type GraphValue,
  type Piece,
} from '../../contract/graph.js';
import { producersOf } from '../uses.js';

/**
 * Each node goes in the earliest stage that it can. A stage is its single nodes, in program order, and then one
 * stretch per device; so all components get their stretch before a collective waits for any.
 */
export function partition(graph: Graph, compiles: (node: GraphNode) => boolean): Piece[] {
  const stages: { singles: GraphNode[]; stretches: Map<string, GraphNode[]> }[] = [];
  const places = new Map<GraphNode, { stage: number; stretch: string | undefined }>();
  const producers = producersOf(graph);
  const handedOn = handedToProducts(graph, producers);
  const preparing = preparingDevices(graph, handedOn);
  /** By device: the first stage that still takes nodes, and the last one that has a product. */
  const [firstOpen, workedUntil] = [new Map<string, number>(), new Map<string, number>()];
  let lastStage = 0;
  let lastEffect: GraphNode | undefined;
  let lastVariable: GraphNode | undefined;
  for (const node of graph.nodes) {
    const stretch = compiles(node) ? node.device : undefined;
    const isEffect = node.hasEffects && node.kind !== 'variable';
    const usesVariable = node.inputs.some(({ dtype }) => dtype === 'resource');
    const before = [
      ...node.inputs.map(({ id }) => producers.get(id)),
      isEffect && lastEffect,
      usesVariable && lastVariable,
    ];
    let stage = 0;
    for (const earlier of before) {
      const place = earlier ? places.get(earlier)! : undefined;
      if (place)
        stage = Math.max(stage, place.stage + (place.stretch === undefined || place.stretch === stretch ? 0 : 1));
    }
    if (stretch !== undefined) stage = Math.max(stage, firstOpen.get(stretch) ?? 0);
    // What a device prepares for the others, such as their parts of a batch, must not wait for its own products.
    if (isProduct(node) && preparing.has(node.device)) stage = Math.max(stage, 1);
    // Run early, a recomputation would hold the memory that it is there to save.
    if (node.recomputation) stage = Math.max(stage, lastStage);
    lastStage = stage;
    places.set(node, { stage, stretch });
    if (isEffect) lastEffect = node;
    if (usesVariable) lastVariable = node;
    const { singles, stretches } = (stages[stage] ??= { singles: [], stretches: new Map() });
    if (stretch === undefined) singles.push(node);
    else if (stretches.has(stretch)) stretches.get(stretch)!.push(node);
    else stretches.set(stretch, [node]);
    if (stretch !== undefined && isProduct(node)) workedUntil.set(stretch, stage);
    // Another device can start on this result while this one goes on with the next stretch.
    if (stretch !== undefined && workedUntil.get(stretch) === stage && node.outputs.some(({ id }) => handedOn.has(id)))
      firstOpen.set(stretch, stage + 1);
  }

  const leaving = new Set(graph.outputs.map(({ id }) => id));
  for (const node of graph.nodes) {
    for (const { id } of node.inputs) {
      const [from, to] = [places.get(producers.get(id)!), places.get(node)!];
      if (from && (from.stage !== to.stage || from.stretch !== to.stretch)) leaving.add(id);
    }
  }
  return stages.flatMap(({ singles, stretches }) => [
    ...singles.map((node) => ({ node })),
    ...[...stretches].map(([device, nodes]) => ({ device, graph: subgraph(device, nodes, leaving) })),
  ]);
}

function isProduct({ kind, name }: GraphNode): boolean {
  return kind === 'kernel' && /MatMul|Conv|Attention|Einsum/.test(name);
}

/** The values that are copied to another device and lead to a product there, as between the stages of a pipeline. */
function handedToProducts({ nodes }: Graph, producers: ReadonlyMap<number, GraphNode>): Set<number> {
  const [feeding, handed] = [new Set<number>(), new Set<number>()];
  for (const node of nodes.toReversed()) {
    if (!isProduct(node) && !node.outputs.some(({ id }) => feeding.has(id))) continue;
    if (node.kind === 'kernel') for (const { id } of node.inputs) feeding.add(id);
    if (node.kind === 'copy' && producers.has(node.inputs[0].id)) handed.add(node.inputs[0].id);
  }
  return handed;
}

/** The devices that hand on a value which no product has gone into. */
function preparingDevices({ nodes }: Graph, handedOn: ReadonlySet<number>): Set<string> {
  const [worked, devices] = [new Set<number>(), new Set<string>()];
  for (const node of nodes) {
    if (isProduct(node) || node.inputs.some(({ id }) => worked.has(id)))
      node.outputs.forEach(({ id }) => worked.add(id));
    else if (node.kind === 'kernel' && node.outputs.some(({ id }) => handedOn.has(id))) devices.add(node.device);
  }
  return devices;
}

function subgraph(device: string, nodes: readonly GraphNode[], leaving: ReadonlySet<number>): Graph {
  const made = nodes.flatMap(({ outputs }) => outputs);
  const known = new Set([HOST_VALUE, ...made.map(({ id }) => id)]);
  const isNew = ({ id }: GraphInput): boolean => !known.has(id) && Boolean(known.add(id));
  const inputs = nodes.flatMap((node) =>
    node.inputs.filter(isNew).map(({ id, dtype, shape }): GraphValue => ({ id, dtype, shape, device })),
  );
  return { inputs, nodes, outputs: made.filter(({ id }) => leaving.has(id)) };
}
