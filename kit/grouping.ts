// Finds the neighbouring nodes of a graph that can be one kernel with several outputs: those that work element by
// element, or row by row, on the same tensors.
import {
  coalesce,
  sizeOf,
  type Expr,
  type Graph,
  type GraphInput,
  type GraphNode,
  type GraphValue,
  type Shape,
} from '../sdk/index.js';
import { producersOf, usersOf } from '../sdk/graph/uses.js';
import { broadcastStrides } from '../sdk/ops/geometry/strides.js';
import { termsOf } from './expr.js';

/** A node as an expression over `domain`. With `columns`, it goes on to work along rows of that length. */
export interface NodeForm {
  readonly expr: Expr;
  readonly domain: Shape;
  readonly columns?: number;
  /** It costs less than a launch, so it may join a like node with which it shares nothing. */
  readonly isLight?: boolean;
}

/** How many nodes apart the members of a group may be. A later node would hold its result in memory for too long. */
const MAX_DISTANCE = 64;
const MAX_TERMS = 512;

/** Nodes in an order that they can be run in, over `size` elements. */
export interface Group {
  readonly nodes: GraphNode[];
  readonly size: number;
  columns: number | undefined;
}

export class Grouping<Form extends NodeForm> {
  readonly forms = new Map<GraphNode, Form | undefined>();
  readonly #producers: Map<number, GraphNode>;
  readonly #users: Map<number, GraphNode[]>;
  readonly #results: Set<number>;
  readonly #placed = new Set<GraphNode>();

  /**
   * @param formOf Gives nothing for a node that must stay alone.
   * @param accepts Whether the device can make one kernel of these nodes, with these operands.
   */
  constructor(
    readonly graph: Graph,
    formOf: (node: GraphNode) => Form | undefined,
    readonly accepts: (
      nodes: readonly GraphNode[],
      inputs: readonly GraphInput[],
      outputs: readonly GraphValue[],
    ) => boolean,
  ) {
    this.#results = new Set(graph.outputs.map(({ id }) => id));
    this.#producers = producersOf(graph);
    this.#users = usersOf(graph);
    for (const node of graph.nodes) this.forms.set(node, formOf(node));
  }

  /** Every node is in one, and they can be run in this order. Call it once. */
  groups(): Group[] {
    const { nodes } = this.graph;
    const groups: Group[] = [];
    const open = (first: GraphNode, candidates: Iterable<GraphNode>): void => {
      const form = this.forms.get(first);
      const group = { nodes: [first], size: form ? sizeOf(form.domain) : 0, columns: form?.columns };
      groups.push(group);
      this.#placed.add(first);
      if (form) for (const node of candidates) this.#tryToJoin(group, node);
    };
    // Arithmetic on single numbers, of which an optimizer has some for each variable, is done first and together.
    const scalars = nodes.filter((node) => this.forms.get(node) && sizeOf(this.forms.get(node)!.domain) === 1);
    scalars.forEach((node, i) => this.#isReady(node) && open(node, scalars.slice(i + 1, i + MAX_DISTANCE)));
    nodes.forEach((node, i) => this.#placed.has(node) || open(node, nodes.slice(i + 1, i + MAX_DISTANCE)));
    return groups;
  }

  /** What the nodes read from outside, and what they make that others need. */
  boundaryOf(nodes: readonly GraphNode[]): { inputs: GraphInput[]; outputs: GraphValue[] } {
    const inside = new Set<GraphNode | undefined>(nodes);
    const isNeeded = ({ id }: GraphValue): boolean =>
      this.#results.has(id) || (this.#users.get(id) ?? []).some((user) => !inside.has(user));
    const inputs = nodes.flatMap((node) =>
      node.inputs.filter(({ id, value }) => !value && !inside.has(this.#producers.get(id))),
    );
    return {
      inputs: [...new Map(inputs.map((input) => [input.id, input])).values()],
      outputs: nodes.flatMap(({ outputs }) => outputs).filter(isNeeded),
    };
  }

  #isReady(node: GraphNode): boolean {
    const isMade = ({ id }: GraphInput): boolean =>
      !this.#producers.has(id) || this.#placed.has(this.#producers.get(id)!);
    return !this.#placed.has(node) && node.inputs.every(isMade);
  }

  #tryToJoin(group: Group, node: GraphNode): void {
    const form = this.forms.get(node);
    if (!form || !this.#isReady(node) || !this.#fits(group, node, form)) return;
    // Run early, a recomputation would hold the memory that it is there to save.
    if (group.size > 1 && node.recomputation && node.recomputation !== group.nodes[0].recomputation) return;
    const nodes = [...group.nodes, node];
    const { inputs, outputs } = this.boundaryOf(nodes);
    const terms = termsOf(...nodes.map((each) => this.forms.get(each)!.expr)).length;
    if (terms > MAX_TERMS || !this.accepts(nodes, inputs, outputs)) return;
    group.nodes.push(node);
    group.columns ??= form.columns;
    this.#placed.add(node);
  }

  /** Whether it saves a pass over memory or a launch, and each thread has all that it needs of the group's values. */
  #fits({ nodes, size, columns }: Group, { inputs }: GraphNode, { domain, columns: own, isLight }: Form): boolean {
    const isWhole = sizeOf(domain) === size;
    if (isWhole ? own && columns && own !== columns : own || !columns || sizeOf(domain) !== size / columns)
      return false;
    const made = inputs.filter(({ id }) => nodes.includes(this.#producers.get(id)!));
    const isShared = ({ id, shape }: GraphInput): boolean =>
      sizeOf(shape) === size && nodes.some((member) => member.inputs.some((input) => input.id === id));
    const isAtHand = ({ shape }: GraphInput): boolean => {
      if (sizeOf(shape) === sizeOf(domain)) return true;
      const [along, ...others] = coalesce(domain, [broadcastStrides(shape, domain.length)]);
      return isWhole && along.length === columns && along.strides[0] === 0 && others.length <= 1;
    };
    const savesLaunch = size === 1 || (isLight === true && this.forms.get(nodes[0])!.isLight === true);
    return (savesLaunch || made.length > 0 || inputs.some(isShared)) && made.every(isAtHand);
  }
}
