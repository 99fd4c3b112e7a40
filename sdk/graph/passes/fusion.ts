// Joins chains of elementwise ops into one expression, and joins that to a reduction after it or a product before it.
import { isFloat } from '../../base/dtype.js';
import { sameShape, type TensorSpec } from '../../base/shape.js';
import { expr, type Expr } from '../../contract/expr.js';
import type { Fusion, Graph, GraphInput, GraphNode } from '../../contract/graph.js';
import type { OpRecord } from '../../contract/op.js';
import { producersOf, usersOf } from '../uses.js';

const PRODUCTS = new Set([
  'MatMul',
  'BatchMatMulV2',
  'Conv2D',
  'Conv2DBackpropInput',
  'Conv2DBackpropFilter',
  'DepthwiseConv2dNative',
  'DepthwiseConv2dNativeBackpropInput',
  'DepthwiseConv2dNativeBackpropFilter',
]);
const REDUCTIONS = new Set(['Sum', 'Mean', 'Max', 'Min', 'Prod', 'All', 'Any']);
const MAX_INPUTS = 16;
const MAX_OPS = 48;

export interface FusionRules {
  recordOf(op: string): OpRecord | undefined;
  /** The value of a constant that has one element. */
  scalarOf(id: number): unknown;
  /** Whether its device fuses at all. */
  mayFuse(node: GraphNode): boolean;
  accepts(fused: GraphNode): boolean;
}

export function fuse(graph: Graph, rules: FusionRules): Graph {
  const fuser = new Fuser(graph, rules);
  // From the last node back, so that each chain is found from its end.
  const nodes = graph.nodes
    .toReversed()
    .flatMap((node) => (fuser.absorbed.has(node) ? [] : [fuser.fuseInto(node) ?? node]));
  return { ...graph, nodes: nodes.reverse() };
}

class Fuser {
  readonly absorbed = new Set<GraphNode>();
  readonly #users: Map<number, GraphNode[]>;
  readonly #producers: Map<number, GraphNode>;
  readonly #positions = new Map<GraphNode, number>();
  readonly #results: Set<number>;
  readonly #taken = new Map<GraphNode, boolean>();
  readonly #uses = new Map<number, GraphInput[]>();

  constructor(
    graph: Graph,
    readonly rules: FusionRules,
  ) {
    this.#users = usersOf(graph);
    this.#results = new Set(graph.outputs.map(({ id }) => id));
    this.#producers = producersOf(graph);
    graph.nodes.forEach((node, position) => this.#positions.set(node, position));
  }

  /** A device mostly takes the whole group. Only if it does not is it asked about each member. */
  fuseInto(root: GraphNode): GraphNode | undefined {
    const hopeful = this.#fuseInto(root, true);
    return hopeful === null ? this.#fuseInto(root, false)! : hopeful;
  }

  /** Null if the device refused what was hoped for. */
  #fuseInto(root: GraphNode, isHopeful: boolean): GraphNode | undefined | null {
    const mayJoin = (node: GraphNode): boolean => this.#hasForm(node) && (isHopeful || this.#isTaken(node));
    const isReduction = REDUCTIONS.has(root.name) && this.#isPlain(root) && !root.kernel;
    if (!isReduction && !mayJoin(root)) return undefined;
    const domain = isReduction ? root.inputs[0] : root.outputs[0];
    const { group, frontier } = this.#grow(root, domain, mayJoin);
    const chain = [...group]
      .filter((node) => !isReduction || node !== root)
      .sort((a, b) => this.#positions.get(a)! - this.#positions.get(b)!);
    const product = isReduction
      ? undefined
      : frontier.find(
          (node) =>
            PRODUCTS.has(node.name) && node.outputs[0].dtype === domain.dtype && this.#isPrivateTo(group, node, domain),
        );
    const tries: [Fusion['kind'], GraphNode | undefined][] = [];
    if (isReduction && chain.length > 0) tries.push(['head', root]);
    if (product) tries.push(['tail', product]);
    if (!isReduction && (chain.length > 1 || root.name === 'Pow')) tries.push(['map', undefined]);
    for (const [kind, core] of tries) {
      const fused = this.#join(root, chain, kind, core);
      const isTaken = this.rules.accepts(fused);
      if (!isTaken && isHopeful) return null;
      if (!isTaken) continue;
      for (const node of core ? [...chain, core] : chain) this.absorbed.add(node);
      return fused;
    }
    return undefined;
  }

  #isPlain(node: GraphNode): boolean {
    return node.kind === 'kernel' && !node.hasEffects && node.outputs.length === 1 && this.rules.mayFuse(node);
  }

  #hasForm(node: GraphNode): boolean {
    if (
      !this.#isPlain(node) ||
      node.kernel ||
      node.inputs.length > MAX_INPUTS ||
      !this.rules.recordOf(node.name)?.scalar
    )
      return false;
    return (
      this.#scalarForm(
        node,
        node.inputs.map(({ dtype }, i) => expr.input(i, dtype)),
      ) !== undefined
    );
  }

  #isTaken(node: GraphNode): boolean {
    if (!this.#taken.has(node)) this.#taken.set(node, this.rules.accepts(this.#join(node, [node], 'map', undefined)));
    return this.#taken.get(node)!;
  }

  /** The same for each use of a value under one shape. */
  #keyOf(input: GraphInput): GraphInput {
    const uses = this.#uses.get(input.id) ?? [];
    const earlier = uses.find(({ shape }) => sameShape(shape, input.shape));
    if (!earlier) this.#uses.set(input.id, [...uses, input]);
    return earlier ?? input;
  }

  #scalarForm(node: GraphNode, terms: readonly Expr[]): Expr | undefined {
    const exponent =
      node.name === 'Pow' && isFloat(terms[0].dtype) ? this.rules.scalarOf(node.inputs[1].id) : undefined;
    if (exponent === 2) return expr.mul(terms[0], terms[0]);
    if (exponent === 3) return expr.mul(expr.mul(terms[0], terms[0]), terms[0]);
    return this.rules.recordOf(node.name)?.scalar?.(terms, node.attrs);
  }

  /** Whether only the group uses it, with no broadcast or reshape between: no element is then computed twice. */
  #isPrivateTo(group: ReadonlySet<GraphNode>, producer: GraphNode, domain: TensorSpec): boolean {
    if (!this.#isPlain(producer)) return false;
    const [{ id, shape }] = producer.outputs;
    const usesItAsItIs = (user: GraphNode): boolean =>
      group.has(user) && user.inputs.every((input) => input.id !== id || sameShape(input.shape, shape));
    return sameShape(shape, domain.shape) && !this.#results.has(id) && this.#users.get(id)!.every(usesItAsItIs);
  }

  /** The largest group that ends in `root`, and the nodes outside it that make its inputs. */
  #grow(
    root: GraphNode,
    domain: TensorSpec,
    isElementwise: (node: GraphNode) => boolean,
  ): { group: Set<GraphNode>; frontier: GraphNode[] } {
    const [group, frontier, outside] = [new Set<GraphNode>(), new Set<GraphNode>(), new Set<GraphInput>()];
    const newInputsOf = ({ inputs }: GraphNode): Set<GraphInput> =>
      new Set(
        inputs
          .filter(({ value }) => !value)
          .map((input) => this.#keyOf(input))
          .filter((key) => !outside.has(key)),
      );
    // A node's output is among the group's inputs until it joins.
    const hasRoomFor = (node: GraphNode): boolean =>
      outside.size + node.inputs.length <= MAX_INPUTS || outside.size - 1 + newInputsOf(node).size <= MAX_INPUTS;
    const mayJoin = (node: GraphNode): boolean =>
      this.#isPrivateTo(group, node, domain) && isElementwise(node) && hasRoomFor(node);
    let next: GraphNode | undefined = root;
    while (next) {
      outside.delete(this.#keyOf(next.outputs[0]));
      for (const input of next.inputs) if (!input.value) outside.add(this.#keyOf(input));
      group.add(next);
      frontier.delete(next);
      for (const { id } of next.inputs) if (this.#producers.has(id)) frontier.add(this.#producers.get(id)!);
      next = group.size < MAX_OPS ? [...frontier].find(mayJoin) : undefined;
    }
    return { group, frontier: [...frontier] };
  }

  #join(root: GraphNode, chain: readonly GraphNode[], kind: Fusion['kind'], core: GraphNode | undefined): GraphNode {
    const product = kind === 'tail' ? core : undefined;
    const made = new Set([...chain, ...(product ? [product] : [])].map(({ outputs }) => outputs[0].id));
    const outside = chain.flatMap(({ inputs }) => inputs.filter(({ id, value }) => !value && !made.has(id)));
    const extra = [...new Map(outside.map((input) => [this.#keyOf(input), input])).values()];
    const inputs = [...(product?.inputs ?? []), ...extra];
    const terms = new Map(
      extra.map((input, i) => [this.#keyOf(input), expr.input(inputs.length - extra.length + i, input.dtype)]),
    );
    if (product) terms.set(this.#keyOf(product.outputs[0]), expr.input(inputs.length, product.outputs[0].dtype));
    for (const node of chain) {
      // A scalar form never uses a host input.
      const operands = node.inputs.map((input) =>
        input.value ? expr.constant(0, input.dtype) : terms.get(this.#keyOf(input))!,
      );
      terms.set(this.#keyOf(node.outputs[0]), this.#scalarForm(node, operands)!);
    }
    const names = chain.map(({ name }) => name);
    const fusion = {
      kind,
      expr: terms.get(this.#keyOf(chain.at(-1)!.outputs[0]))!,
      // A product whose casts have been fused has its core already.
      core:
        core &&
        (core.fusion?.core ?? { name: core.name, attrs: core.attrs, inputs: core.inputs, outputs: core.outputs }),
      ops: !core ? names : product ? [...(core.fusion?.ops ?? [core.name]), ...names] : [...names, core.name],
    };
    return { ...root, name: core?.name ?? 'Map', attrs: core?.attrs ?? {}, kernel: core?.kernel, inputs, fusion };
  }
}
