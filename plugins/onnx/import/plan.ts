// The steps from some feeds to some fetches, or the list of all that is unsupported on the way.
import { invalid, show, STANDARD_OPS, type Context } from '../../../sdk/index.js';
import { inOrder, Unsupported, type Stored } from '../../importer/index.js';
import type { Rule } from './call.js';
import { Fusions, type Fused } from './fusions.js';
import { Graph, type Edge, type Node } from './graph.js';
import { LATEST_OPSET, pluginRule, RULES } from './rules/index.js';
import { dtypeOf, isSupported } from './stored-tensor.js';

export interface Step {
  readonly node: Node | Fused;
  /** Or why there is none. Such a step is in a branch, and is refused if that is taken. */
  readonly rule: Rule | string;
  /** The values that no later step needs. */
  readonly frees: Edge[];
}

export interface Plan {
  readonly feeds: readonly Edge[];
  readonly steps: readonly Step[];
  readonly fetches: readonly Edge[];
  /** What it takes from the graphs around it. */
  readonly captures: readonly Edge[];
  /** Its steps, and those of its branches and loops' bodies. */
  readonly size: number;
  readonly isRandom: boolean;
}

const NO_SUCH_OP = 'Export the model without these, or register ops of these names from a plugin.';
export const lacksDtype = (dtype: string): string => `${dtype} is not supported. Export the model with other types.`;
export const labelOf = ({ op, opset }: Node): string => `${op} of opset ${opset}`;

export const graphsOf = ({ attributes }: Node): Graph[] =>
  [...attributes.values()].filter((each) => each instanceof Graph);

/** Plans one set of feeds and fetches. */
export class Planner {
  readonly #plans = new Map<Graph | Fused, Plan>();
  readonly #fusions: Fusions;
  /** Those in branches are listed with the others, but alone they stop nothing. */
  readonly #unsupported = new Unsupported();
  #isRefused = false;

  /** @param fed Values of the main graph. */
  constructor(
    readonly ctx: Context,
    readonly fed: ReadonlySet<Edge>,
  ) {
    this.#fusions = new Fusions(fed);
  }

  /** Adds to the list of what is unsupported, which `plan` throws. */
  refuse(what: string, name: string, why: string): void {
    this.#unsupported.add(what, name, why);
    this.#isRefused = true;
  }

  plan(main: Graph, fetches: readonly Edge[]): Plan {
    for (const { name, stored } of fetches)
      if (stored && !isSupported(stored.spec.dtype)) this.refuse('output', name, lacksDtype(stored.spec.dtype));
    const plan = this.#plan(main, [...this.fed], fetches, true);
    if (this.#isRefused) this.#unsupported.throwIfAny('it needs what is not supported.');
    if (plan.captures.length === 0) return plan;
    throw invalid(`the model needs ${show(plan.captures.map(({ name }) => name))}. Feed each of these inputs.`);
  }

  /** For a branch or a body of a node that has been planned. */
  planOf(graph: Graph): Plan {
    return this.#plans.get(graph)!;
  }

  /** The nodes that a fused one stands for, from its inputs. */
  unfused(fused: Fused): Plan {
    const output = fused.outputs[0]!;
    const plan = this.#plans.get(fused) ?? this.#plan(output.graph, fused.inputs, [output], false, output);
    this.#plans.set(fused, plan);
    return plan;
  }

  /** @param isCertain It is in no branch. */
  #plan(graph: Graph, feeds: readonly Edge[], fetches: readonly Edge[], isCertain: boolean, unfused?: Edge): Plan {
    const [given, captures] = [new Set(feeds), new Set<Edge>()];
    const needs = new Map<Node, Edge[]>();
    const makers = (edges: readonly Edge[]): Node[] =>
      edges.flatMap((edge) => {
        if (given.has(edge) || (edge.stored && !this.fed.has(edge))) return [];
        if (edge.graph === graph && edge.node) return (edge !== unfused && this.#fusions.of(edge)) || edge.node;
        captures.add(edge);
        return [];
      });
    const nodes = inOrder(makers(fetches), (node) => {
      const inner = graphsOf(node).flatMap((each) => this.#planInner(each, isCertain && node.op !== 'If').captures);
      needs.set(node, [...node.inputs.filter((input) => input !== undefined), ...inner]);
      return makers(needs.get(node)!);
    });
    const steps = nodes.map((node): Step => ({ node, rule: this.#ruleOf(node, isCertain), frees: [] }));
    const lastUses = new Map<Edge | undefined, Step>();
    for (const step of steps)
      for (const edge of [...needs.get(step.node)!, ...step.node.outputs]) lastUses.set(edge, step);
    for (const edge of fetches) lastUses.delete(edge);
    for (const [edge, step] of lastUses) if (edge) step.frees.push(edge);
    const inner = nodes.flatMap(graphsOf).map((each) => this.planOf(each));
    return {
      feeds,
      steps,
      fetches,
      captures: [...captures],
      size: inner.reduce((sum, { size }) => sum + size, steps.length),
      isRandom: nodes.some(({ op }) => op.startsWith('Random')) || inner.some(({ isRandom }) => isRandom),
    };
  }

  #planInner(graph: Graph, isCertain: boolean): Plan {
    const plan = this.#plans.get(graph) ?? this.#plan(graph, graph.inputs, graph.outputs, isCertain);
    this.#plans.set(graph, plan);
    return plan;
  }

  #ruleOf(node: Node | Fused, isCertain: boolean): Rule | string {
    const rule = 'rule' in node ? node.rule : this.#findRule(node);
    const lacking = dtypesOf(node).find((dtype) => !isSupported(dtype));
    const refusal = typeof rule === 'string' ? rule : lacking && lacksDtype(lacking);
    if (!refusal) return rule;
    this.#unsupported.add(labelOf(node), node.name, refusal);
    this.#isRefused ||= isCertain;
    return refusal;
  }

  #findRule({ op, opset, attributes }: Node): Rule | string {
    if (!Object.hasOwn(RULES, op)) {
      const record = this.ctx.findOp(op.slice(op.lastIndexOf('.') + 1));
      return record && !STANDARD_OPS.includes(record) && !record.role ? pluginRule(record) : NO_SUCH_OP;
    }
    if (!op.includes('.') && opset > LATEST_OPSET)
      return `Export the model for opset ${LATEST_OPSET} or an earlier one.`;
    if (attributes.has('broadcast') && attributes.has('axis'))
      return 'Broadcasting by `axis` is not supported. Convert the model to opset 7 or later.';
    if (op.startsWith('Random') && attributes.has('seed'))
      return "A seed cannot give another runtime's numbers. Export the model without one.";
    return RULES[op];
  }
}

/** Those that the node names, and those of its weights. */
function dtypesOf({ attributes, inputs }: Node): string[] {
  const named = ['to', 'dtype', 'output_dtype', 'output_datatype']
    .map((name) => attributes.get(name))
    .filter((type) => typeof type === 'number' && type !== 0);
  const stored = [...inputs.map((input) => input?.stored), attributes.get('value') as Stored | undefined];
  return [...(named as number[]).map(dtypeOf), ...stored.flatMap((each) => each?.spec?.dtype ?? [])];
}
