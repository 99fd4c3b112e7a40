// Traced functions, and their graphs as plain data.
import type { inspect } from 'node:util';
import type { TensorData } from '../base/dtype.js';
import type { Scalar } from '../base/literal.js';
import type { TensorSpec } from '../base/shape.js';
import type { ModuleKernel } from './device.js';
import type { Expr } from './expr.js';
import type { InputSpec, OpSpec } from './op.js';
import type { Tensor } from './tensor.js';

/** A value where it is made. */
export interface GraphValue extends TensorSpec {
  readonly id: number;
  /** Full name. */
  readonly device: string;
}

/** A value where it is used. Its shape may be another of the same size, since a reshape is no node. */
export interface GraphInput extends InputSpec {
  /** `HOST_VALUE` for a host input, which has a `value` instead. */
  readonly id: number;
}

export const HOST_VALUE = -1;

/**
 * Elementwise ops as one expression over the node's inputs.
 * - `map`: the expression is the whole node.
 * - `tail`: `core` runs on the first inputs, and the expression has its result as one more input, after all others.
 * - `head`: the expression is the first input of `core`, a reduction.
 *
 * On a device that `fusesCasts`, the core of a `tail` may be a MatMul or BatchMatMulV2 whose inputs have a wider dtype
 * than the node's first two, which are then float16, bfloat16, int8 or uint8. Its expression may be just the result.
 */
export interface Fusion {
  readonly kind: 'map' | 'tail' | 'head';
  readonly expr: Expr;
  readonly core?: OpSpec;
  /** Names of the ops that it stands for, in order. */
  readonly ops: readonly string[];
}

export interface GraphNode extends OpSpec {
  /**
   * - `kernel`: an op on a physical device.
   * - `variable`: reads, writes or destroys a variable on a physical device.
   * - `custom`: an op that a custom device gets on every call; or, with `regions`, a `Cond` or `While` that the SDK runs.
   * - `copy`: moves a value to `device`.
   * - `pack`, `unpack`: go between a group's tensor and its parts.
   */
  readonly kind: 'kernel' | 'variable' | 'custom' | 'copy' | 'pack' | 'unpack';
  readonly device: string;
  readonly inputs: readonly GraphInput[];
  readonly outputs: readonly GraphValue[];
  /** It does more than compute its outputs from its inputs, so it is never dropped, merged or reordered. */
  readonly hasEffects: boolean;
  /** Set if a plugin's kernel runs it rather than the device's own: the kernel, if that came by module. */
  readonly kernel?: ModuleKernel | 'function';
  readonly fusion?: Fusion;
  /** The branches of `Cond`, or the condition and the body of `While`. Each takes the node's inputs, but for a `Cond`'s predicate. */
  readonly regions?: readonly Graph[];
  /** Nodes of a gradient that recomputes values share a number here. They are not merged with others, nor run early. */
  readonly recomputation?: number;
}

/** Each value is made once, by an input or by a node, and before it is used. */
export interface Graph {
  /** It is a stretch of a function that may write over its variables. */
  readonly donates?: boolean;
  /** It is a stretch of a function with `fuse: false`, so a compiler should not join its nodes either. */
  readonly keepsNodes?: boolean;
  readonly inputs: readonly GraphValue[];
  readonly nodes: readonly GraphNode[];
  readonly outputs: readonly GraphInput[];
}

export interface CompilerInput extends GraphValue {
  /** Its payload is the same on every run. */
  readonly isConstant?: boolean;
  /** The values of such an input, unless the device `ignoresConstants`. The compiler's to keep. */
  readonly constant?: TensorData;
  /** Its payload may arrive `donated`. Each run says whether it has. */
  readonly donatable?: boolean;
}

/** A graph as a physical device's `compile` gets it. */
export interface CompilerGraph extends Graph {
  readonly inputs: readonly CompilerInput[];
  /** Equal, in any process, for graphs of equal ops, attributes, dtypes and shapes. Constants' values are not in it. */
  readonly fingerprint: string;
}

/** A node that runs by itself, or a stretch as a graph of its own. */
export type Piece =
  | { readonly node: GraphNode }
  | {
      readonly device: string;
      readonly graph: Graph;
      /** Set once the device has declined the stretch, whose nodes then run one by one: why. */
      readonly declined?: string;
    };

export interface GraphConstant extends GraphValue {
  /** Its value, if it was a single JavaScript value. */
  readonly scalar: Scalar | undefined;
  /** Its values, or a variable's handle. Borrowed: it is freed with the graph. */
  readonly tensor: Tensor;
}

/** What a traced function runs, after the passes. */
export interface PrintableGraph extends Graph {
  /** Captured tensors, variable handles, literals and folded results. */
  readonly constants: readonly GraphConstant[];
  /** The nodes again, in the order in which they run: alone, or in a stretch that a device takes whole. */
  readonly pieces: readonly Piece[];
  toString(): string;
  /** For Graphviz: one box per node, in a cluster per device. */
  toDot(): string;
  [inspect.custom](): string;
}

export interface FunctionOptions {
  /** Graphs kept; the one used longest ago goes first. Default: 32. */
  readonly maxGraphs?: number;
  /** False keeps every op a node of its own. Default: true. */
  readonly fuse?: boolean;
  /**
   * Lets a call write over the variables that it updates. A list adds arguments, by position or by their key in an
   * object argument, and the call disposes of their tensors. `optimizer.recover` cannot undo such a call.
   */
  readonly donate?: boolean | readonly (number | string)[];
}

export interface TracedFunction<Args extends unknown[], Result> extends Disposable {
  (...args: Args): Result;
  /** The graph for these arguments in this scope. It traces if need be, and runs nothing. */
  graph(...args: Args): PrintableGraph;
  /** How many times the function has been traced. */
  readonly traces: number;
  /** Frees the graphs and the tensors that they have captured. The next call traces again. */
  dispose(): void;
}
