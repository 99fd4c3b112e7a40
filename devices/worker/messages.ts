// What a `DeviceClient` and a `DeviceServer` say to each other.
import { packSpec, type PackedSpec, type ProxyCommand, type RunRequest } from '../../kit/index.js';
import type {
  Attrs,
  CompilerGraph,
  DeviceProperties,
  DType,
  Fusion,
  GraphInput,
  GraphNode,
  GraphValue,
  HostTensor,
  OpSpec,
  PhysicalDevice,
  Precision,
  ResolvedModule,
  Shape,
  Span,
  StatusCode,
  TensorSpec,
  ValueType,
} from '../../sdk/index.js';
import { packAttrs, unpackAttrs } from './codec.js';

/** What a device offers, as plain data: all that can be known of it without calling it. */
export interface Description {
  readonly name: string;
  readonly dtypes: readonly ValueType[] | undefined;
  readonly precision: Precision | undefined;
  /** `asks` is set where only the device's own `supports` can tell. */
  readonly kernels: readonly {
    readonly op: string;
    readonly dtypes: readonly ValueType[] | undefined;
    readonly asks: boolean;
  }[];
  readonly execute: { readonly asks: boolean } | undefined;
  readonly ops: readonly string[];
  readonly compile:
    | ({ readonly asks: boolean } & Pick<
        PhysicalDevice,
        'fuses' | 'fusesCasts' | 'ignoresConstants' | 'compilesWithoutKernels'
      >)
    | undefined;
  readonly hasMemory: boolean;
  readonly hasSummary: boolean;
  readonly timesItself: boolean;
  readonly separateMemory: boolean;
  readonly independentCopies: boolean;
  /** Set if it has `loans`. */
  readonly family: string | undefined;
}

/** What is known of a device only once it is open. */
export interface Opened {
  readonly methods: readonly string[];
  readonly properties: DeviceProperties | undefined;
}

/** A failure on the thread. It keeps its `id` wherever it spreads, so that it is reported once. */
export interface Failure {
  readonly id: number;
  readonly code: StatusCode;
  readonly message: string;
  readonly hook: string;
  readonly op: string | undefined;
}

/** `moved` lists the buffers in the value that the thread gives up. */
export type Answer<T = unknown> =
  | { readonly value: T; readonly moved?: readonly ArrayBuffer[]; readonly failure?: undefined }
  | { readonly failure: Failure }
  | undefined;

/** Sent along with the next answer, whatever its request: spans, late failures, and whether the device has been full. */
export interface Extras {
  readonly spans?: readonly Omit<Span, 'device'>[];
  readonly failures?: readonly Failure[];
  readonly isFull?: boolean;
}

/** The answer to a `copyOut` that has a `read` number. It comes whenever the copy ends, apart from the replies. */
export type ReadNotice = readonly [read: number, answer: Answer | Extras];

/** What runs an op in place of the device's own kernels: a plugin's kernel, or a compiled graph. */
export type Runner = readonly ['kernel' | 'program', id: number];

export type PackedOp = readonly [name: string, attrs: Attrs, inputs: PackedSpec[], outputs: PackedSpec[]];

export type Call = readonly [op: PackedOp, runner?: Runner, fusion?: Fusion];

/** Tensors go by their ids. */
export type Request =
  | RunRequest<Call>
  | readonly ['copyIn', id: number, tensor: HostTensor & { readonly mirror?: true }]
  | readonly ['copyOut', id: number, dtype: DType, shape: Shape, read?: number]
  | readonly ['ready' | 'summary' | 'lend', id: number]
  | readonly ['borrow', id: number, loan: unknown, spec: TensorSpec]
  | readonly ['reclaim', id: number, receipt: unknown]
  | readonly ['supports', op: PackedOp]
  | readonly ['compiles', node: GraphNode]
  | readonly ['compile', program: number, graph: CompilerGraph]
  | readonly ['forgetRecord', op: string]
  | readonly ['mayEvict', values: readonly (readonly [id: number, dtype: DType, shape: Shape])[]]
  | readonly ['forget', program: number]
  | readonly ['load', kernel: number, source: ResolvedModule, hook: string]
  | readonly ['method', name: string, args: unknown[]]
  | readonly ['open', name: string, timeoutMs: number]
  | readonly ['release' | 'ping' | 'sync' | 'memory' | 'clearCaches' | 'dispose'];

export type RequestOf<Kind extends string> = Extract<Request, readonly [Kind, ...unknown[]]>;

export type Command = ProxyCommand<Request>;

export function packOp({ name, attrs, inputs, outputs }: OpSpec): PackedOp {
  return [name, packAttrs(attrs), inputs.map(packSpec), outputs.map(packSpec)];
}

export function unpackOp([name, attrs, inputs, outputs]: PackedOp): OpSpec {
  return {
    name,
    attrs: unpackAttrs(attrs),
    inputs: inputs.map(([dtype, shape, value]) => ({ dtype, shape: Object.freeze(shape), value })),
    outputs: outputs.map(([dtype, shape]) => ({ dtype, shape: Object.freeze(shape) })),
  };
}

const plainInput = ({ id, dtype, shape, value }: GraphInput): GraphInput => ({ id, dtype, shape, value });
const plainValue = ({ id, dtype, shape, device }: GraphValue): GraphValue => ({ id, dtype, shape, device });

/** Without what the tracer keeps on it, so that structured clone takes it. That, unlike the ring, keeps shared terms shared. */
export function plainNode({ kind, name, attrs, device, inputs, outputs, hasEffects, fusion }: GraphNode): GraphNode {
  const core = fusion?.core && unpackOp(packOp(fusion.core));
  const values = { inputs: inputs.map(plainInput), outputs: outputs.map(plainValue) };
  return { kind, name, attrs, device, hasEffects, ...values, fusion: fusion && { ...fusion, core } };
}

export function plainGraph(
  { inputs, nodes, outputs, fingerprint, donates, keepsNodes }: CompilerGraph,
  mapNode: (node: GraphNode) => GraphNode,
): CompilerGraph {
  return {
    inputs: inputs.map((input) => ({
      ...plainValue(input),
      isConstant: input.isConstant,
      constant: input.constant,
      donatable: input.donatable,
    })),
    nodes: nodes.map((node) => plainNode(mapNode(node))),
    outputs: outputs.map(plainInput),
    fingerprint,
    donates,
    keepsNodes,
  };
}
