// Plans a whole graph. Neighbouring nodes that work element by element or row by row become one kernel with several
// outputs: a normalisation, its gradient, or an optimizer's update of a variable and its state.
import {
  expr,
  isFloat,
  sizeOf,
  type CompilerGraph,
  type Expr,
  type Graph,
  type GraphInput,
  type GraphNode,
  type OpRecord,
} from '../../sdk/index.js';
import { inputsOf, substitute } from '../expr.js';
import { Grouping, type Group, type NodeForm } from '../grouping.js';
import { readInPlace } from '../views.js';
import { chooseOverwrites, isSameSize, type Step } from './in-place.js';
import { stridesOfAttention } from './kernels/attention.js';
import { widened } from './kernels/formula.js';
import { expressionOf, MAX_ELEMENTS, overwritableInputs, planOp } from './kernels/index.js';
import { REDUCTION_NAMES } from './kernels/monoids.js';
import { reducedAxes } from './kernels/reduce.js';
import { holdsRows, MIN_VECTOR_MAP, planRows, Rows } from './kernels/rows.js';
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
interface Form extends NodeForm {
  readonly finish?: (rows: Rows, x: Expr, read: (input: GraphInput) => Expr) => Expr;
}

type RecordOf = (op: string) => OpRecord | undefined;

/** A graph whose nodes `canPlanNode` accepts. */
export function planGraph(target: Target, recordOf: RecordOf, graph: CompilerGraph): PlannedGraph {
  let lean: Graph = graph.keepsNodes ? graph : readInPlace(graph, stridesOfAttention);
  if (!graph.keepsNodes && target.tiling === 'workgroup')
    lean = recompute(lean, (node) => expressionOf(recordOf(node.name), node));
  const results = new Set(graph.outputs.map(({ id }) => id));
  const grouping = new Grouping(
    lean,
    (node) => (graph.keepsNodes ? undefined : formOf(target, recordOf, node, results)),
    // A tensor that is read both in fours and one by one is bound twice.
    (_, inputs, outputs) =>
      inputs.length + inputs.filter(({ shape }) => sizeOf(shape) > 1).length + outputs.length <= target.maxBuffers,
  );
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

function formOf(target: Target, recordOf: RecordOf, node: GraphNode, results: ReadonlySet<number>): Form | undefined {
  const { fusion, inputs, outputs } = node;
  if (node.hasEffects || outputs.length !== 1 || sizeOf(outputs[0].shape) === 0) return undefined;
  if ([...inputs, ...outputs].some(({ shape }) => sizeOf(shape) > MAX_ELEMENTS)) return undefined;
  const whole = expressionOf(recordOf(node.name), node);
  // Such are the updates of a model's many small variables. A result is kept anyway, so making it early holds no memory.
  const isLight = results.has(outputs[0].id) && sizeOf(outputs[0].shape) < MIN_VECTOR_MAP;
  if (whole) return { expr: whole, domain: outputs[0].shape, isLight };
  const [core, isMean] = [fusion?.core ?? node, node.name === 'Mean'];
  const isReduction = REDUCTION_NAMES.includes(core.name) || (isMean && isFloat(outputs[0].dtype));
  if (!isReduction && !Object.hasOwn(ROW_FORMS, core.name)) return undefined;
  const domain = core.inputs[0].shape;
  const columns = isReduction ? sizeOf(domain) / sizeOf(outputs[0].shape) : domain.at(-1)!;
  if (columns < 2 || !holdsRows(target, columns)) return undefined;
  const form = { expr: fusion?.expr ?? expr.input(0, inputs[0].dtype), domain, columns };
  if (!isReduction) {
    const vectors = fusion ? [] : inputs.slice(1);
    return { ...form, finish: (rows, x, read) => ROW_FORMS[core.name](rows, x, vectors.map(read), core.attrs) };
  }
  const marked = reducedAxes(core).filter((_, axis) => domain[axis] > 1);
  if (marked.lastIndexOf(false) > marked.indexOf(true)) return undefined;
  return {
    ...form,
    finish: (rows, x) => (isMean ? expr.div(rows.reduce('Sum', x), columns) : rows.reduce(core.name, x)),
  };
}

function kernelOfGroup(target: Target, { nodes, size, columns }: Group, grouping: Grouping<Form>): GraphKernel {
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
    made.set(id, finish ? expr.cast(finish(rows, widened(value), read), dtype) : value);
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
