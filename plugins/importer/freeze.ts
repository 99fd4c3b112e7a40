// Traces a function for an exporter, and reads the values of the variables and tensors that it uses.
import {
  checkShape,
  invalid,
  isTensor,
  option,
  shortName,
  show,
  StatusError,
  type Context,
  type Graph,
  type GraphNode,
  type HostTensor,
  type PrintableGraph,
  type Tensor,
  type TensorSpec,
  type WaitOptions,
} from '../../sdk/index.js';
import { zeros } from '../../sdk/ops/index.js';
import { graphsOf, withPieces } from './pieces.js';

/** The outputs of an object get its keys for names. Others are numbered. */
export type Exportable = (...inputs: Tensor[]) => Tensor | readonly Tensor[] | Readonly<Record<string, Tensor>>;

export interface ExportOptions extends WaitOptions {
  /** The function's arguments in order, by their names in the file. A tensor gives its dtype and shape. */
  readonly inputs: Readonly<Record<string, TensorSpec>>;
}

export const EXPORT_OPTIONS = {
  inputs: option.required(
    option.rule(
      "an object such as { x: { dtype: 'float32', shape: [1, 784] } }",
      (value) =>
        option.object.accepts(value) && Object.values(value as object).every((spec) => option.object.accepts(spec)),
    ),
  ),
  signal: option.signal,
};

/** What a file format asks of a graph. */
export interface Target {
  /** As in "ONNX has no tensors with parts". */
  readonly name: string;
  /** Outputs without names are called this, and then this with `_1`, `_2` and so on. */
  readonly output: string;
  /** Throws if an input or output cannot have this name. */
  checkName(name: string): void;
  /** Throws if a node of the function cannot be written, whole or in pieces. */
  checkNode?(node: GraphNode): void;
  needsPieces(node: GraphNode): boolean;
}

export interface Frozen {
  /** It reads no variable. */
  readonly graph: Graph;
  /** By id, those of its regions included. */
  readonly constants: Map<number, HostTensor>;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
}

/** Variables and captured tensors become constants, with the values that they have now. */
export async function freeze(
  ctx: Context,
  f: Exportable,
  { inputs, signal }: ExportOptions,
  target: Target,
): Promise<Frozen> {
  const inputNames = Object.keys(inputs);
  let outputNames: string[] = [];
  using traced = ctx.fn(
    (...args: Tensor[]) => {
      const results = namedResults(f(...args), target.output);
      outputNames = results.map(([name]) => name);
      return results.map(([, tensor]) => tensor);
    },
    { fuse: false },
  );
  const { graph, reads } = ctx.detached(() =>
    ctx.tidy(() => {
      const args = Object.entries(inputs).map(([name, { dtype, shape }]) =>
        zeros(ctx, Int32Array.from(checkShape(shape, `the shape of ${name}`)), dtype),
      );
      const whole = ctx.device('CPU:0', () => traced.graph(...args));
      checkNames([...inputNames, ...outputNames], target);
      for (const node of graphsOf(whole).flatMap(({ nodes }) => nodes)) checkNode(node, target);
      const needsPieces = (node: GraphNode): boolean => !usesVariable(node) && target.needsPieces(node);
      return withPieces(ctx, whole, args, needsPieces, (pieces) => readConstants(ctx, pieces, signal));
    }),
  );
  return { graph, constants: new Map(await reads), inputNames, outputNames };
}

function namedResults(result: unknown, stem: string): [string, Tensor][] {
  const list: unknown = isTensor(result) ? [result] : result;
  const named: [string, unknown][] = Array.isArray(list)
    ? list.map((tensor, i) => [i === 0 ? stem : `${stem}_${i}`, tensor])
    : Object.entries(list ?? {});
  if (named.length > 0 && named.every(([, tensor]) => isTensor(tensor))) return named as [string, Tensor][];
  throw invalid(
    `the function returned ${show(result)}. Return a tensor, or an array or object of them, without awaiting.`,
  );
}

function checkNames(names: readonly string[], target: Target): void {
  names.forEach((name, i) => {
    target.checkName(name);
    if (names.indexOf(name) !== i) throw invalid(`${show(name)} names both an input and an output. Rename one.`);
  });
}

function checkNode(node: GraphNode, target: Target): void {
  const { kind, name, regions } = node;
  if (kind === 'pack' || kind === 'unpack')
    throw new StatusError(
      'UNIMPLEMENTED',
      `${target.name} has no tensors with parts, and the function has one on ${shortName(node.device)}. Trace the function on one device.`,
    );
  target.checkNode?.(node);
  // A control node has a handle only if one of its regions changes that variable, which is then reported.
  if (usesVariable(node) && name !== 'ReadVariableOp' && !regions)
    throw new StatusError(
      'UNIMPLEMENTED',
      `the function changes a variable (${name}), but a frozen graph has none. Return the new value instead.`,
    );
}

/** The graph without its reads of variables, and the values of those and of its constants, by id. */
function readConstants(
  ctx: Context,
  graph: PrintableGraph,
  signal: AbortSignal | undefined,
): { graph: Graph; reads: Promise<[number, HostTensor][]> } {
  const { inputs, nodes, outputs } = graph;
  const tensors = new Map(graphsOf(graph).flatMap(({ constants }) => constants.map(({ id, tensor }) => [id, tensor])));
  for (const node of nodes.filter(usesVariable))
    tensors.set(node.outputs[0].id, ctx.execute('ReadVariableOp', [tensors.get(node.inputs[0].id)!])[0]);
  const read = async ([id, tensor]: [number, Tensor]): Promise<[number, HostTensor]> => [
    id,
    { dtype: tensor.dtype, shape: tensor.shape, data: await tensor.data({ signal, bits: true }) },
  ];
  const reads = Promise.all([...tensors].filter(([, tensor]) => !isHandle(tensor)).map(read));
  return { graph: { inputs, nodes: nodes.filter((node) => !usesVariable(node)), outputs }, reads };
}

function usesVariable({ inputs, outputs }: GraphNode): boolean {
  return [...inputs, ...outputs].some(isHandle);
}

function isHandle({ dtype }: TensorSpec): boolean {
  return dtype === 'resource';
}
