// Our graphs as ONNX models, for files and for the ONNX Runtime device alike.
import { STANDARD_PREFIX } from '../../../kit/index.js';
import {
  allocate,
  expr,
  runReference,
  STANDARD_OPS,
  widen,
  type Graph,
  type GraphInput,
  type GraphNode,
  type HostTensor,
  type OpRecord,
  type TensorSpec,
} from '../../../sdk/index.js';
import { branchResults } from '../../importer/index.js';
import { ARITHMETIC_RULES, FLOAT32_RULES, writeScalar } from './elementwise.js';
import { LAYER_RULES } from './layers.js';
import { MOVE_RULES } from './moves.js';
import { REDUCTION_RULES } from './reductions.js';
import type { Rule, Rules } from './rule.js';
import { computedAs, Declined, isEmpty, Writer, type Shaped, type Value } from './writer.js';

/** Finds an op's record, as `ctx.findOp` does. */
export type Records = (op: string) => OpRecord | undefined;

export interface Model {
  readonly graph: Graph;
  /** By id. An input of the graph that is among them is no input of the model. */
  readonly constants: ReadonlyMap<number, HostTensor>;
  /** One for each of the graph's inputs, and for each of its outputs. */
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
}

const STANDARD = new Set(STANDARD_OPS);
const COMPUTING_RULES: Rules = { ...ARITHMETIC_RULES, ...REDUCTION_RULES, ...LAYER_RULES };
/** They check their indices even if nothing comes of them. */
const INDEXING = ['GatherV2', 'UnsortedSegmentSum'];
/** Their rules allow for an empty input beside one that is not. The engine's kernels are not trusted with any. */
const TAKE_EMPTY = ['ConcatV2', 'Pad', 'PadV2'];

/** Whether the node is written whole. */
export function canTranslate(node: GraphNode, records: Records): boolean {
  const w = new Writer();
  try {
    const inputs = node.inputs.map(({ dtype, shape }) => ({ name: '', dtype, shape }));
    writeOp(w, node, inputs, records(node.name));
    return true;
  } catch (error) {
    if (error instanceof Declined) return false;
    throw error;
  }
}

/** Every op must be one that `canTranslate`, and the codec must be loaded. */
export function translate(model: Model, records: Records): Uint8Array {
  const { graph, inputNames, outputNames } = model;
  const w = new Writer([...inputNames, ...outputNames]);
  const constants = new Map([...model.constants].map(([id, tensor]) => [id, w.constant(tensor)]));

  function writeGraph({ inputs, nodes, outputs }: Graph, args: readonly Value[]): Shaped[] {
    const values = new Map(inputs.map(({ id }, i) => [id, args[i]]));
    const valueOf = ({ id, dtype, shape, value }: GraphInput): Shaped =>
      value ? w.constant({ dtype, shape, data: value }) : w.reshape(values.get(id) ?? constants.get(id)!, shape);
    for (const node of nodes) {
      const results = writeNode(node, node.inputs.map(valueOf));
      node.outputs.forEach(({ id, shape }, i) => values.set(id, { ...results[i], shape }));
    }
    return outputs.map(valueOf);
  }

  function writeNode(node: GraphNode, inputs: Shaped[]): readonly Value[] {
    if (node.kind === 'copy') return inputs;
    if (!node.regions) return writeOp(w, node, inputs, records(node.name));
    const [first, second] = node.regions;
    const dtypes = node.outputs.map(({ dtype }) => dtype);
    if (node.name === 'Cond') {
      const absent = ({ dtype, shape }: TensorSpec): Shaped => ({ ...w.expand(w.scalar(0, dtype), shape), shape });
      const [then_branch, else_branch] = [first, second].map((region, k) =>
        w.graph([], () => branchResults(node, k, writeGraph(region, inputs.slice(1)), absent)),
      );
      return w.addMany('If', [w.reshape(inputs[0], [])], { then_branch, else_branch }, dtypes);
    }
    // A Loop is given the first answer of the condition, and its body gives each later one.
    const captured = inputs.splice(dtypes.length);
    const goesOn = (state: readonly Value[]): Shaped => w.reshape(writeGraph(first, [...state, ...captured])[0], []);
    const specs: TensorSpec[] = [{ dtype: 'int64', shape: [] }, { dtype: 'bool', shape: [] }, ...node.outputs];
    const parameters = specs.map(({ dtype, shape }) => ({ name: w.newName('state'), dtype, shape }));
    const body = w.graph(parameters, () => {
      const next = writeGraph(second, [...parameters.slice(2), ...captured]);
      return [goesOn(next), ...next];
    });
    return w.addMany('Loop', [undefined, goesOn(inputs), ...inputs], { body }, dtypes);
  }

  const args = graph.inputs.map(
    ({ id, dtype, shape }, i) => constants.get(id) ?? { name: inputNames[i], dtype, shape },
  );
  const inputs = args.filter((_, i) => !constants.has(graph.inputs[i].id));
  return w.encode(w.graph(inputs, () => writeGraph(graph, args), outputNames));
}

function writeOp(
  w: Writer,
  node: GraphNode,
  inputs: readonly Shaped[],
  record: OpRecord | undefined,
): readonly Value[] {
  const { outputs } = node;
  if (!record || outputs.length === 0 || [...inputs, ...outputs].some(({ dtype }) => dtype === 'string'))
    throw new Declined();
  if (record.role === 'view') return outputs.map(({ shape }, i) => w.reshape(inputs[i], shape));
  // A plugin may have taken the name of a composite op.
  const isStandard = STANDARD.has(record) || node.name.startsWith(STANDARD_PREFIX);
  const name = isStandard ? node.name.replace(STANDARD_PREFIX, '') : '';
  const rule = ruleFor(name, node, record);
  const operands = node.inputs.filter(({ value }) => !value);
  if (isStandard && (record.role === 'static' || operands.every(isEmpty))) {
    const none = node.inputs.map(({ dtype }) => allocate(dtype, 0));
    return runReference(record, node, none).map((data, i) => w.constant({ ...outputs[i], data }));
  }
  if (!rule) throw new Declined();
  if (outputs.every(isEmpty) && !(INDEXING.includes(name) && !isEmpty(inputs[1])))
    return outputs.map((spec) => w.constant({ ...spec, data: allocate(spec.dtype, 0) }));
  if ([...operands, ...outputs].some(isEmpty) && !TAKE_EMPTY.includes(name)) throw new Declined();
  return [rule(w, inputs, node)].flat().map((y, i) => w.cast(y, outputs[i].dtype));
}

/** A rule may give its results in a wider dtype. */
function ruleFor(name: string, { inputs, attrs, outputs }: GraphNode, record: OpRecord): Rule | undefined {
  const own = (rules: Rules): Rule | undefined => (Object.hasOwn(rules, name) ? rules[name] : undefined);
  const whole = widen(outputs[0].dtype) === 'float32' ? own(FLOAT32_RULES) : undefined;
  const terms = inputs.map(({ dtype }, i) => expr.input(i, dtype));
  const scalar = whole ? undefined : record.scalar?.(terms, attrs);
  if (scalar) return (w, values) => writeScalar(w, scalar, values, outputs[0].shape);
  const computing = whole ?? own(COMPUTING_RULES);
  if (!computing) return own(MOVE_RULES);
  return (w, values, op) => {
    const wide = values.map((x) => ({ ...w.cast(x, computedAs(x.dtype)), shape: x.shape }));
    return computing(w, wide, op);
  };
}
