// Plans a whole graph. Neighbouring nodes that work element by element or row by row become one kernel with several
// outputs: a normalisation, its gradient, or an optimizer's update of a variable and its state.
import {
  coalesce,
  expr,
  isFloat,
  sizeOf,
  type CompilerGraph,
  type Expr,
  type Graph,
  type GraphInput,
  type GraphNode,
  type GraphValue,
  type OpRecord,
  type Shape,
} from '../../sdk/index.js';
import { producersOf, usersOf } from '../../sdk/graph/uses.js';
import { broadcastStrides } from '../../sdk/ops/geometry/strides.js';
import { inputsOf, substitute, termsOf } from '../expr.js';
import { chooseOverwrites, isSameSize, type Step } from './in-place.js';
import { widened } from './kernels/formula.js';
import { expressionOf, MAX_ELEMENTS, overwritableInputs, planOp } from './kernels/index.js';
import { REDUCTION_NAMES } from './kernels/monoids.js';
import { reducedAxes } from './kernels/reduce.js';
import { holdsRows, planRows, Rows } from './kernels/rows.js';
import { ROW_FORMS } from './kernels/softmax.js';
import { Plan, type Overwrites, type Target } from './plan.js';
import { recompute } from './recompute.js';

/** A node, or several as one. The plan's slots count its inputs and then its outputs. */
export interface PlannedNode extends GraphNode {
  readonly plan: Plan;
  /** Its name in a profile. */
  readonly label: string;
}

export interface PlannedGraph {
  /** In an order that they can be run in. A value that is written over an input of the graph has that input's id. */
  readonly nodes: readonly PlannedNode[];
  /** The graph's outputs, by such ids. */
  readonly outputs: readonly GraphInput[];
  /** If one of these inputs is not donated in a run, the device must give the nodes a copy of it. */
  readonly overwrites: Overwrites;
}

/** A node as an expression over `domain`, and what is then done along rows of `columns`, in the wide dtype. */
interface Form {
  readonly expr: Expr;
  readonly domain: Shape;
  readonly columns?: number;
  readonly finish?: (rows: Rows, x: Expr) => Expr;
}

type RecordOf = (op: string) => OpRecord | undefined;

/** How many nodes apart the members of a group may be. A later node would hold its result in memory for too long. */
const MAX_DISTANCE = 64;
const MAX_TERMS = 512;

/** A graph whose nodes `canPlanNode` accepts. */
export function planGraph(target: Target, recordOf: RecordOf, graph: CompilerGraph): PlannedGraph {
  const lean =
    target.tiling === 'register' ? graph : recompute(graph, (node) => expressionOf(recordOf(node.name), node));
  const grouping = new Grouping(target, recordOf, lean);
  const kernels = grouping
    .groups()
    .map((group) =>
      group.nodes.length > 1 ? kernelOfGroup(target, group, grouping) : kernelOfNode(target, recordOf, group.nodes[0]),
    );
  const replaced = chooseOverwrites(graph, kernels);
  const homes = new Map<number, number>();
  const renamed = <T extends { id: number }>(value: T): T => ({ ...value, id: homes.get(value.id) ?? value.id });
  const nodes = kernels.map(({ node, label, inputs, outputs, plan }) => {
    const overwrites = outputs.map(({ id }) => indexOfValue(inputs, replaced.get(id)));
    overwrites.forEach((index, i) => index === undefined || homes.set(outputs[i].id, renamed(inputs[index]).id));
    return { ...node, label, inputs: inputs.map(renamed), outputs: outputs.map(renamed), plan: plan(overwrites) };
  });
  const overwrites = graph.outputs.map(({ id }) => indexOfValue(graph.inputs, homes.get(id)));
  return { nodes, outputs: graph.outputs.map(renamed), overwrites };
}

function indexOfValue(values: readonly { id: number }[], id: number | undefined): number | undefined {
  return id === undefined ? undefined : values.findIndex((value) => value.id === id);
}

/** A node or a group, to be planned once it is known what it may write over. */
interface GraphKernel extends Step {
  readonly node: GraphNode;
  readonly label: string;
  readonly plan: (overwrites: Overwrites) => Plan;
}

const labelOf = (nodes: readonly GraphNode[]): string =>
  nodes.flatMap(({ name, fusion }) => fusion?.ops ?? name).join('+');

function kernelOfNode(target: Target, recordOf: RecordOf, node: GraphNode): GraphKernel {
  const record = recordOf(node.name);
  return {
    node,
    label: labelOf([node]),
    inputs: node.inputs,
    outputs: node.outputs,
    overwritable: () => overwritableInputs(record, node),
    plan: ([index]) => planOp(target, record, node, index === undefined ? [] : [index]),
  };
}

function formOf(target: Target, recordOf: RecordOf, node: GraphNode): Form | undefined {
  const { fusion, inputs, outputs } = node;
  if (node.hasEffects || outputs.length !== 1 || sizeOf(outputs[0].shape) === 0) return undefined;
  if ([...inputs, ...outputs].some(({ shape }) => sizeOf(shape) > MAX_ELEMENTS)) return undefined;
  const whole = expressionOf(recordOf(node.name), node);
  if (whole) return { expr: whole, domain: outputs[0].shape };
  const [core, isMean] = [fusion?.core ?? node, node.name === 'Mean'];
  const isReduction = REDUCTION_NAMES.includes(core.name) || (isMean && isFloat(outputs[0].dtype));
  if (!isReduction && !Object.hasOwn(ROW_FORMS, core.name)) return undefined;
  const domain = core.inputs[0].shape;
  const columns = isReduction ? sizeOf(domain) / sizeOf(outputs[0].shape) : domain.at(-1)!;
  if (columns < 2 || !holdsRows(target, columns)) return undefined;
  const form = { expr: fusion?.expr ?? expr.input(0, inputs[0].dtype), domain, columns };
  if (!isReduction) return { ...form, finish: ROW_FORMS[core.name] };
  const marked = reducedAxes(core).filter((_, axis) => domain[axis] > 1);
  if (marked.lastIndexOf(false) > marked.indexOf(true)) return undefined;
  return {
    ...form,
    finish: (rows, x) => (isMean ? expr.div(rows.reduce('Sum', x), columns) : rows.reduce(core.name, x)),
  };
}

interface Group {
  readonly nodes: GraphNode[];
  readonly size: number;
  columns: number | undefined;
}

class Grouping {
  readonly forms = new Map<GraphNode, Form | undefined>();
  readonly #producers: Map<number, GraphNode>;
  readonly #users: Map<number, GraphNode[]>;
  readonly #results: Set<number>;
  readonly #placed = new Set<GraphNode>();

  constructor(
    readonly target: Target,
    recordOf: RecordOf,
    readonly graph: Graph,
  ) {
    this.#results = new Set(graph.outputs.map(({ id }) => id));
    this.#producers = producersOf(graph);
    this.#users = usersOf(graph);
    for (const node of graph.nodes) this.forms.set(node, formOf(target, recordOf, node));
  }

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
    const nodes = [...group.nodes, node];
    const { inputs, outputs } = this.boundaryOf(nodes);
    // A tensor that is read both in fours and one by one is bound twice.
    const buffers = inputs.length + inputs.filter(({ shape }) => sizeOf(shape) > 1).length + outputs.length;
    const terms = termsOf(...nodes.map((each) => this.forms.get(each)!.expr)).length;
    if (buffers > this.target.maxBuffers || terms > MAX_TERMS) return;
    group.nodes.push(node);
    group.columns ??= form.columns;
    this.#placed.add(node);
  }

  /** Whether it saves a pass over memory, and each thread has all that it needs of the group's values. */
  #fits({ nodes, size, columns }: Group, { inputs }: GraphNode, { domain, columns: own }: Form): boolean {
    const isWhole = sizeOf(domain) === size;
    if (isWhole ? own && columns && own !== columns : own || !columns || sizeOf(domain) !== size / columns)
      return false;
    const made = inputs.filter(({ id }) => nodes.includes(this.#producers.get(id)!));
    const isShared = ({ id, shape }: GraphInput): boolean =>
      sizeOf(shape) === size && this.#users.get(id)!.some((user) => nodes.includes(user));
    const isAtHand = ({ shape }: GraphInput): boolean => {
      if (sizeOf(shape) === sizeOf(domain)) return true;
      const [along, ...others] = coalesce(domain, [broadcastStrides(shape, domain.length)]);
      return isWhole && along.length === columns && along.strides[0] === 0 && others.length <= 1;
    };
    return (size === 1 || made.length > 0 || inputs.some(isShared)) && made.every(isAtHand);
  }
}

function kernelOfGroup(target: Target, { nodes, size, columns }: Group, grouping: Grouping): GraphKernel {
  const { inputs, outputs } = grouping.boundaryOf(nodes);
  const slots = new Map(inputs.map(({ id }, slot) => [id, slot]));
  const rows = new Rows(size, columns);
  const made = new Map<number, Expr>();
  for (const node of nodes) {
    const { expr: root, domain, finish } = grouping.forms.get(node)!;
    const read = ({ id, dtype, shape }: GraphInput): Expr =>
      made.get(id) ?? rows.load({ dtype, shape, slot: slots.get(id)! }, domain);
    const value = substitute(root, (term) => (term.op === 'input' ? read(node.inputs[term.index]) : undefined));
    const [{ id, dtype }] = node.outputs;
    made.set(id, finish ? expr.cast(finish(rows, widened(value)), dtype) : value);
  }
  return {
    node: { ...nodes[0], fusion: undefined },
    label: labelOf(nodes),
    inputs,
    outputs,
    // A value that there is one of for each row is read by several threads, and so is never written over.
    overwritable: (output) =>
      inputsOf(made.get(output.id)!).flatMap(({ index }) => {
        const source = rows.sources[index];
        return 'value' in source && sizeOf(output.shape) === size && isSameSize(source.value, output)
          ? source.value.slot
          : [];
      }),
    plan(overwrites) {
      const plan = new Plan(target, { name: nodes[0].name, attrs: {}, inputs, outputs }, overwrites);
      outputs.forEach(({ id }, i) => rows.store(plan.call.outputs[i], made.get(id)!));
      planRows(plan, rows);
      return plan;
    },
  };
}
