// A model's nodes, joined by their inputs. Local functions are inlined, and Constant nodes become stored values.
import { decodeText, fromInt64 } from '../../../formats/tensorflow/index.js';
import { bytesOf, invalid, show, StatusError, type HostTensor, type Shape } from '../../../sdk/index.js';
import { checkHeap, type GraphInputInfo, type Stored } from '../../importer/index.js';
import {
  ATTRIBUTE_TYPES,
  type AttributeProto,
  type FunctionProto,
  type GraphProto,
  type ModelProto,
  type NodeProto,
  type OperatorSetIdProto,
  type SparseTensorProto,
  type ValueInfoProto,
} from '../schema.js';
import { damaged, toNumber } from './parse.js';
import { denseOf, dtypeOf, isSupported, StoredTensor } from './stored-tensor.js';

/** A named value. An input of a graph has neither a `node` nor a `stored` value, unless that is its default. */
export interface Edge {
  readonly name: string;
  /** The graph whose runs give it a value. */
  readonly graph: Graph;
  node?: Node;
  stored?: Stored;
  /** How many inputs of nodes it is. */
  uses: number;
}

export type Attribute = number | string | readonly number[] | readonly string[] | Stored | Graph;

export interface Node {
  readonly name: string;
  /** With its domain before it, unless that is ONNX's own: `Conv`, `com.microsoft.Gelu`. */
  readonly op: string;
  /** The version of its domain. */
  readonly opset: number;
  /** Undefined where an optional one is left out. */
  readonly inputs: readonly (Edge | undefined)[];
  readonly outputs: readonly (Edge | undefined)[];
  readonly attributes: ReadonlyMap<string, Attribute>;
  /** The program that wrote the model, as in `pytorch`. */
  readonly producer?: string;
}

export class Graph {
  inputs: readonly Edge[] = [];
  outputs: readonly Edge[] = [];
  /** By name, with those of the functions that it calls left out. */
  readonly edges = new Map<string, Edge>();

  constructor(readonly proto: GraphProto) {}
}

/** What the names in a list of nodes mean. */
interface Scope {
  readonly graph: Graph;
  readonly find: (name: string) => Edge | undefined;
  readonly opsets: readonly OperatorSetIdProto[];
  /** In a function: the attributes of its call, each with the scope that it was written in. */
  readonly passed?: ReadonlyMap<string, readonly [AttributeProto, Scope]>;
  readonly depth: number;
}

/** With each call of a function counted as its body. */
const MAX_NODES = 1_000_000;
const MAX_DEPTH = 100;
/** Heap bytes for a node, or one of its inputs, outputs or list items, from here until it runs. */
const BYTES = { node: 1000, item: 100 };
const MAX_SPARSE_BYTES = 2 ** 32;

const domainOf = ({ domain = '' }: { readonly domain?: string }): string => (domain === 'ai.onnx' ? '' : domain);
const keyOf = (domain: string, name: string, overload = ''): string => JSON.stringify([domain, name, overload]);

export const storedOf = (tensor: HostTensor): Stored => ({
  spec: { dtype: tensor.dtype, shape: tensor.shape },
  read: () => tensor,
});

export function describe({ name, type }: ValueInfoProto): GraphInputInfo {
  const tensor = type?.tensor_type;
  const shape: Shape | undefined = tensor?.shape?.dim.map((dim) =>
    Object.hasOwn(dim, 'dim_value') ? Math.max(-1, toNumber(dim.dim_value!)) : -1,
  );
  const dtype = tensor ? dtypeOf(tensor.elem_type) : 'a sequence, a map or an optional';
  return Object.freeze({ name, dtype, shape: shape && Object.freeze(shape), optional: false });
}

export class GraphBuilder {
  readonly main: Graph;
  /** Those whose values are in other files. */
  readonly external: StoredTensor[] = [];
  readonly #functions = new Map<string, FunctionProto>();
  /** A function's tensors are shared by its calls. */
  readonly #tensors = new Map<Uint8Array, StoredTensor>();
  readonly #producer: string | undefined;
  #nodes = 0;
  #uncheckedBytes = 0;
  #sparseBytes = 0;

  constructor(model: ModelProto & { readonly graph: GraphProto }) {
    this.#producer = model.producer_name;
    for (const each of model.functions ?? [])
      this.#functions.set(keyOf(domainOf(each), each.name, each.overload), each);
    // The main graph is inside nothing, so its own depth is 0.
    this.main = this.#graph(model.graph, { find: () => undefined, opsets: model.opset_import, depth: -1 });
  }

  #graph(proto: GraphProto, outer: Omit<Scope, 'graph'>): Graph {
    const graph = new Graph(proto);
    const { edges } = graph;
    const scope = {
      ...outer,
      graph,
      find: (name: string) => edges.get(name) ?? outer.find(name),
      depth: outer.depth + 1,
    };
    graph.inputs = proto.input.map(({ name }) => define(edges, name, graph));
    const initialize = (name: string, stored: Stored): void => {
      const edge = edges.get(name);
      (edge && !edge.stored ? edge : define(edges, name, graph)).stored = stored;
    };
    this.#count(proto.input.length + proto.initializer.length, proto.output.length);
    for (const tensor of proto.initializer.map((bytes) => this.#tensor(bytes))) initialize(tensor.name, tensor);
    for (const sparse of proto.sparse_initializer ?? [])
      initialize(this.#tensor(sparse.values).name, this.#sparse(sparse));
    this.#body(proto.node, edges, scope);
    graph.outputs = proto.output.map(({ name }) => need(scope, name, 'an output'));
    return graph;
  }

  /** Every output is named first, since some exporters do not write the nodes in order. */
  #body(nodes: readonly NodeProto[], edges: Map<string, Edge | undefined>, scope: Scope): void {
    if (scope.depth > MAX_DEPTH)
      throw invalid(`its functions call themselves, or nest over ${MAX_DEPTH} deep. Inline them.`);
    for (const { input, output } of nodes) this.#count(1, input.length + output.length);
    const outputs = nodes.map(({ output }) =>
      output.map((name) => (name === '' ? undefined : define(edges, name, scope.graph))),
    );
    nodes.forEach((proto, i) => this.#node(proto, outputs[i], scope));
  }

  #node(proto: NodeProto, outputs: readonly (Edge | undefined)[], scope: Scope): void {
    const [domain, name] = [domainOf(proto), proto.name || (proto.output.find(Boolean) ?? proto.op_type)];
    const inputs = proto.input.map((input) =>
      input === '' ? undefined : need(scope, input, `an input of ${show(name)}`),
    );
    const given = new Map<string, readonly [AttributeProto, Scope]>();
    for (const attribute of proto.attribute) {
      const found = attribute.ref_attr_name
        ? scope.passed?.get(attribute.ref_attr_name)
        : ([attribute, scope] as const);
      if (found) given.set(attribute.name, found);
    }
    const called = this.#functions.get(keyOf(domain, proto.op_type, proto.overload));
    if (called) return this.#inline(called, inputs, outputs, given, scope);
    if (domain === '' && proto.op_type === 'Constant') {
      if (given.size !== 1) throw damaged(`Constant ${show(name)} has ${given.size} values`);
      if (outputs[0]) outputs[0].stored = this.#constant([...given.values()][0][0]);
      return;
    }
    const version = scope.opsets.find((opset) => domainOf(opset) === domain)?.version;
    if (version === undefined && domain === '')
      throw damaged("it does not say which version of ONNX's operators it uses");
    const attributes = new Map(
      [...given].map(([key, [value, home]]) => [key, this.#attribute(value, { ...home, depth: scope.depth })]),
    );
    link({
      name,
      op: domain ? `${domain}.${proto.op_type}` : proto.op_type,
      opset: toNumber(version ?? 1),
      inputs,
      outputs,
      attributes,
      producer: this.#producer,
    });
  }

  #inline(
    called: FunctionProto,
    inputs: readonly (Edge | undefined)[],
    outputs: readonly (Edge | undefined)[],
    given: ReadonlyMap<string, readonly [AttributeProto, Scope]>,
    caller: Scope,
  ): void {
    if (inputs.length > called.input.length || outputs.length > called.output.length)
      throw damaged(`a call of ${show(called.name)} has more inputs or outputs than that function`);
    this.#count(outputs.length, called.input.length + called.attribute_proto.length);
    const edges = new Map(called.input.map((name, i) => [name, inputs[i] ?? OMITTED]));
    const passed = new Map([
      ...called.attribute_proto.map((each) => [each.name, [each, caller] as const] as const),
      ...given,
    ]);
    const opsets = [...called.opset_import, ...caller.opsets];
    const scope = {
      graph: caller.graph,
      find: (name: string) => edges.get(name),
      opsets,
      passed,
      depth: caller.depth + 1,
    };
    this.#body(called.node, edges, scope);
    outputs.forEach((output, i) => {
      const result = need(scope, called.output[i], `an output of ${show(called.name)}`);
      link({ name: called.name, op: 'Identity', opset: 1, inputs: [result], outputs: [output], attributes: new Map() });
    });
  }

  #attribute(proto: AttributeProto, scope: Scope): Attribute {
    const { type, f, i, s, t, g, floats = [], ints = [], strings = [] } = proto;
    this.#count(0, 1 + floats.length + ints.length + strings.length);
    if (type === ATTRIBUTE_TYPES.f) return f ?? 0;
    if (type === ATTRIBUTE_TYPES.i) return toNumber(i ?? 0);
    if (type === ATTRIBUTE_TYPES.s) return Buffer.from(s ?? []).toString();
    if (type === ATTRIBUTE_TYPES.t && t) return this.#tensor(t);
    if (type === ATTRIBUTE_TYPES.g && g) return this.#graph(g, scope);
    if (type === ATTRIBUTE_TYPES.floats) return floats;
    if (type === ATTRIBUTE_TYPES.ints) return ints.map(toNumber);
    // No op that runs here takes the other kinds, such as a type. An empty list is wrong for each one that does.
    return strings.map((text) => Buffer.from(text).toString());
  }

  #constant({ name, f, i, s, t, floats = [], ints = [], strings = [], sparse_tensor, type }: AttributeProto): Stored {
    if (type === ATTRIBUTE_TYPES.t && t) return this.#tensor(t);
    if (sparse_tensor) return this.#sparse(sparse_tensor);
    this.#count(0, floats.length + ints.length + strings.length);
    const isList = type >= ATTRIBUTE_TYPES.floats;
    const of = (dtype: HostTensor['dtype'], data: HostTensor['data']): Stored =>
      storedOf({ dtype, shape: isList ? [data.length] : [], data });
    if (type === ATTRIBUTE_TYPES.f || type === ATTRIBUTE_TYPES.floats)
      return of('float32', Float32Array.from(isList ? floats : [f ?? 0]));
    if (type === ATTRIBUTE_TYPES.i || type === ATTRIBUTE_TYPES.ints)
      return of(
        'int64',
        BigInt64Array.from(isList ? ints : [i ?? 0], (x) => fromInt64(x)),
      );
    if (type === ATTRIBUTE_TYPES.s || type === ATTRIBUTE_TYPES.strings)
      return of('string', (isList ? strings : [s ?? new Uint8Array()]).map(decodeText));
    throw damaged(`a Constant's ${show(name)} has no value`);
  }

  #tensor(bytes: Uint8Array): StoredTensor {
    let tensor = this.#tensors.get(bytes);
    if (tensor) return tensor;
    this.#tensors.set(bytes, (tensor = new StoredTensor(Buffer.isBuffer(bytes) ? bytes : new Uint8Array(bytes))));
    if (tensor.external) this.external.push(tensor);
    return tensor;
  }

  #sparse(proto: SparseTensorProto): Stored {
    const dense = denseOf(proto, this.#tensor(proto.values), this.#tensor(proto.indices));
    if (isSupported(dense.spec.dtype)) this.#sparseBytes += bytesOf(dense.spec);
    if (this.#sparseBytes <= MAX_SPARSE_BYTES) return dense;
    throw new StatusError('RESOURCE_EXHAUSTED', 'its sparse tensors claim over 4 GiB, the limit. Split the model.');
  }

  /** Functions that call each other make any number of nodes from a small file. */
  #count(nodes: number, items: number): void {
    if ((this.#nodes += nodes) > MAX_NODES)
      throw new StatusError('RESOURCE_EXHAUSTED', `it has over ${MAX_NODES} nodes, the limit. Split the model.`);
    if ((this.#uncheckedBytes += nodes * BYTES.node + items * BYTES.item) < 1 << 20) return;
    checkHeap('its nodes', this.#uncheckedBytes + this.#nodes * BYTES.node);
    this.#uncheckedBytes = 0;
  }
}

/** An input of a function that its call leaves out. */
const OMITTED = { name: '' } as Edge;

function define(edges: Map<string, Edge | undefined>, name: string, graph: Graph): Edge {
  if (edges.has(name)) throw damaged(`two values are named ${show(name)}`);
  const edge = { name, graph, node: undefined, stored: undefined, uses: 0 };
  edges.set(name, edge);
  return edge;
}

function need(scope: Scope, name: string, user: string): Edge {
  const edge = scope.find(name);
  if (edge) return edge;
  throw damaged(`${user} is ${show(name)}, which nothing in the graph gives`);
}

function link(node: Node): void {
  const linked = { ...node, inputs: node.inputs.map((input) => (input === OMITTED ? undefined : input)) };
  for (const input of linked.inputs) if (input) input.uses++;
  for (const output of node.outputs) if (output) output.node = linked;
}
