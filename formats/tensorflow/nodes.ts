// A traced graph as TensorFlow's nodes.
import { widenAttrs } from '../../kit/index.js';
import {
  HOST_VALUE,
  isInteger,
  isNarrow,
  sameShape,
  StatusError,
  widen,
  type Attrs,
  type DType,
  type Graph,
  type GraphInput,
  type GraphNode,
  type HostTensor,
  type Shape,
} from '../../sdk/index.js';
import { encodeAttrs, RECORDS } from './attrs.js';
import type { NodeDef } from './messages.js';
import { needsWidening } from './narrow.js';
import { outputNamesOf } from './output-names.js';

export interface EncodeGraphOptions {
  /** How nodes refer to each of the graph's inputs: a placeholder's name, or that of a function's argument. */
  readonly inputs: readonly string[];
  /** Refer to values as a FunctionDef's body does, `node:output_name:0`, rather than as a GraphDef does. */
  readonly inFunction?: boolean;
  /** Values that neither an input nor a node makes, by id. */
  readonly constants?: ReadonlyMap<number, HostTensor>;
  /** Names that no node may get, besides those of the inputs. */
  readonly reserved?: readonly string[];
  /** Default: the `device` fields stay empty. */
  readonly deviceOf?: (node: GraphNode) => string;
}

export interface EncodedGraph {
  readonly nodes: NodeDef[];
  /** How to refer to each of the graph's outputs. */
  readonly outputs: string[];
  /** The last node with effects, if any. It has the others among its control inputs, so running it runs them all. */
  readonly lastEffect: string | undefined;
}

const ENCODABLE_KINDS: readonly string[] = ['kernel', 'variable', 'custom', 'copy'];

/** Refuses a node that is neither one op nor a copy. */
export function checkEncodable({ kind, name, fusion, regions }: GraphNode): void {
  if (fusion || kind === 'pack' || kind === 'unpack') {
    const what = fusion ? 'fused node' : 'tensors with parts';
    throw new StatusError('UNIMPLEMENTED', `TensorFlow has no ${what}. Trace the function on one device.`);
  }
  if (ENCODABLE_KINDS.includes(kind) && !regions) return;
  const message = `${name} is a ${regions ? 'control' : kind} node, which cannot be written for TensorFlow. Use ops alone: where for a branch, and an unrolled loop.`;
  throw new StatusError('UNIMPLEMENTED', message, { op: name });
}

/** The graph must hold standard ops, variable ops and copies, unfused. */
export function encodeGraph(graph: Graph, options: EncodeGraphOptions): EncodedGraph {
  const { inputs, inFunction, constants, reserved = [], deviceOf } = options;
  const nodes: NodeDef[] = [];
  const taken = new Set([...inputs, ...reserved]);
  const values = new Map<number, { readonly ref: string; readonly shape: Shape }>(
    graph.inputs.map(({ id, shape }, i) => [id, { ref: inputs[i], shape }]),
  );

  const add = (op: string, input: string[], attrs: Attrs, device = ''): NodeDef => {
    let name = `${op}_${nodes.length}`;
    while (taken.has(name)) name += '_';
    nodes.push({ name, op, input, device, attr: encodeAttrs({ name: op, attrs }) });
    return nodes.at(-1)!;
  };
  const refer = ({ name, op }: NodeDef, index = 0): string => {
    if (!inFunction) return index === 0 ? name : `${name}:${index}`;
    const names = outputNamesOf(op);
    return names.length > 1 ? `${name}:${names[index]}:0` : `${name}:${names[0]}:${index}`;
  };
  const constant = (value: HostTensor): string => refer(add('Const', [], { dtype: value.dtype, value }));
  const use = ({ id, dtype, shape, value }: GraphInput, device?: string): string => {
    if (value || id === HOST_VALUE) return constant({ dtype, shape, data: value! });
    if (!values.has(id)) values.set(id, { ref: constant(constants!.get(id)!), shape: constants!.get(id)!.shape });
    const made = values.get(id)!;
    if (dtype === 'resource' || sameShape(made.shape, shape)) return made.ref;
    const lengths = constant({ dtype: 'int64', shape: [shape.length], data: BigInt64Array.from(shape, BigInt) });
    return refer(add('Reshape', [made.ref, lengths], { T: dtype, Tshape: 'int64' }, device));
  };

  let lastEffect: string | undefined;
  for (const node of graph.nodes) {
    checkEncodable(node);
    const device = deviceOf?.(node);
    const widens = needsWidening(node);
    const held = (dtype: DType): DType => (widens ? widen(dtype) : dtype);
    const cast = (ref: string, SrcT: DType, DstT: DType): string =>
      SrcT === DstT ? ref : refer(add('Cast', [ref], { SrcT, DstT }, device));
    const input = node.inputs.map((each) => cast(use(each, device), each.dtype, held(each.dtype)));
    const attrs = widens ? widenAttrs(RECORDS.get(node.name)!, node.attrs, isNarrow) : node.attrs;
    const isOrdered = node.hasEffects || node.kind === 'variable';
    if (isOrdered && lastEffect) input.push(`^${lastEffect}`);
    // TensorFlow's Round gives zeros for integers.
    const isCopy = node.kind === 'copy' || (node.name === 'Round' && isInteger(attrs.T as DType));
    const added = isCopy
      ? add('Identity', input, { T: held(node.inputs[0].dtype) }, device)
      : add(node.name, input, attrs, device);
    if (isOrdered) lastEffect = added.name;
    node.outputs.forEach(({ id, dtype, shape }, i) =>
      values.set(id, { ref: cast(refer(added, i), held(dtype), dtype), shape }),
    );
  }
  return { outputs: graph.outputs.map((output) => use(output)), nodes, lastEffect };
}
