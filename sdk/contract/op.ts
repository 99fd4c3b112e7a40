// The op record: everything that is known about an op, in one place.
import type { DType, TensorData } from '../base/dtype.js';
import { checkListLength } from '../base/limits.js';
import type { HostTensor, TensorSpec } from '../base/shape.js';
import type { AttrDefs, Attrs, AttrsOf } from './attrs.js';
import type { Expr } from './expr.js';
import type { ResolvedModule } from './modules.js';
import type { ShardingRule } from './sharding.js';
import type { Tensor } from './tensor.js';

export interface InputDef {
  readonly name: string;
  /** A dtype, or the name of a `type` attribute. The name of a `types` attribute makes this a list. */
  readonly type: DType | (string & {});
  /** Makes this a list of one dtype, and names the `int` attribute that holds its length. An op has one list at most. */
  readonly count?: string;
  /** A host input decides a shape. It is never placed, and records and kernels read it as `value`. */
  readonly host?: boolean;
}

export interface InputSpec extends TensorSpec {
  /** The values of a host input. */
  readonly value?: TensorData;
}

/** A call before its outputs are known. Lists are flattened, and every attribute has a value. */
export interface OpInputs<A = Attrs> {
  readonly inputs: readonly InputSpec[];
  readonly attrs: A;
}

/** A call in shapes and dtypes alone. */
export interface OpSpec<A = Attrs> extends OpInputs<A> {
  readonly name: string;
  readonly outputs: readonly TensorSpec[];
}

export interface ReferenceOp<A = Attrs> {
  /** Borrowed: never changed or kept. A host input has `value` as well as `data`. */
  readonly inputs: readonly (HostTensor & InputSpec)[];
  readonly attrs: A;
  readonly outputs: readonly TensorSpec[];
}

/** A call on tensors, as gradients and decompositions see it. No shape in it holds -1. */
export interface TensorOp<A = Attrs, Output extends TensorSpec = TensorSpec> {
  readonly inputs: readonly Tensor[];
  /** The inputs again, with the `value` of each host input. */
  readonly specs: readonly InputSpec[];
  readonly attrs: A;
  readonly outputs: readonly Output[];
}

/** One entry per input, called only if that gradient is needed. Null and missing entries mean that there is none. */
export type InputGradients = readonly ((() => Tensor) | null)[];

/** A call that shows the op off, for conformance and gradient checks. */
export interface OpSample {
  readonly inputs: readonly HostTensor[];
  readonly attrs?: Attrs;
}

/** Written as a method, so that a record with typed attributes is still an `OpRecord`. */
type ShardingOf<A> = { of(op: OpSpec<A>): string | ShardingRule<A> | undefined }['of'];

export interface OpRecord<Defs extends AttrDefs = AttrDefs> {
  /** TensorFlow's raw name, such as `MatMul`. */
  readonly name: string;
  readonly inputs: readonly InputDef[];
  /** Names the outputs, for graph files and the op reference. One name may stand for a list. Default: `['output']`. */
  readonly outputs?: readonly string[];
  /** The first `type` attribute is the op's main type, which a kernel's `dtypes` constrain. */
  readonly attrs: Defs;
  /**
   * Ops that the SDK runs itself, so that no physical device needs a kernel for them.
   * - `view`: output i shares the storage of input i.
   * - `static`: `reference` needs no input's data, and runs on the dispatching thread.
   * - `variable`: creates, reads, writes or destroys a variable.
   * - `group`: crosses the boundary of a device that has components, and is addressed to that device.
   */
  readonly role?: 'view' | 'static' | 'variable' | 'group';
  /**
   * The op is defined by `decompose`, from which it gets the `reference` and `gradient` that it leaves out. A physical
   * device takes it whole only by a kernel that names it: a catch-all `execute` gets its pieces.
   */
  readonly composite?: boolean;
  /** For a standard op such as Cast: its own functions deal with the narrow dtypes, so those are not widened for it. @internal */
  readonly handlesNarrow?: boolean;
  /** For a standard op whose decomposition is long or approximate: a device that may fall back to the host does that instead. @internal */
  readonly prefersFallback?: boolean;
  /** Checks shapes and host inputs, and gives the outputs' specs. Dtypes and attributes are already checked. */
  infer(op: OpInputs<AttrsOf<Defs>>): readonly TensorSpec[];
  /** The plain kernel, against which all others are checked. It throws a StatusError on bad data. Default: `decompose`. */
  reference?(op: ReferenceOp<AttrsOf<Defs>>): TensorData[];
  /**
   * Written in ops. `upstream` has one tensor per output, zeros where `arrived` is false. An op that stops
   * gradients returns `[]`; differentiating through one with no `gradient` at all is an error.
   */
  gradient?(
    op: TensorOp<AttrsOf<Defs>, Tensor>,
    upstream: readonly Tensor[],
    arrived: readonly boolean[],
  ): InputGradients;
  /** The op in terms of others, or undefined if this call has no such form. The tensors have no values. */
  decompose?(op: TensorOp<AttrsOf<Defs>>): Tensor[] | undefined;
  /**
   * For an op with one output, each element of which depends only on the inputs broadcast to its shape: that
   * element, from one expression per input (host inputs included, and unused). Undefined if these dtypes have none.
   */
  scalar?(inputs: readonly Expr[], attrs: AttrsOf<Defs>): Expr | undefined;
  /**
   * How a mesh may split it: an equation such as `'mk,kn->mn'`, a fuller rule, or a function that gives either for a call.
   * Default: elementwise if it has a `scalar`, by its decomposition if it is composite, and else on gathered inputs.
   */
  readonly sharding?: string | ShardingRule<AttrsOf<Defs>> | ShardingOf<AttrsOf<Defs>>;
  /** Where threads load the record from. The SDK sets it on an op that is registered by module. */
  readonly source?: ResolvedModule;
  /** Valid calls with `dtype` as the main type, away from the ties and kinks of the gradient. */
  samples?(dtype: DType): readonly OpSample[];
}

/** A record whose type keeps its name and attributes, from which the op's kernels get their types. */
export interface DefinedOp<Name extends string, Defs extends AttrDefs> extends OpRecord {
  readonly name: Name;
  readonly attrs: Defs;
}

/** The attributes of each of a union of records, by its name. A plain `OpRecord` has no name in its type, and adds none. */
export type AttrsByOp<Op extends OpRecord> = {
  readonly [Each in Op as string extends Each['name'] ? never : Each['name']]: AttrsOf<Each['attrs']>;
};

/** Defines an op. Its functions see each attribute with the type that `attrs` gives it. */
export function defineOp<const Defs extends AttrDefs, Name extends string = string>(
  record: OpRecord<Defs> & { readonly name: Name },
): DefinedOp<Name, Defs> {
  return record;
}

/** The values of a host input, as numbers. */
export function intsOf({ value }: InputSpec): number[] {
  const data = value as ArrayLike<number | bigint>;
  checkListLength('a host input', data.length);
  const numbers = new Array<number>(data.length);
  for (let i = 0; i < data.length; i++) numbers[i] = Number(data[i]);
  return numbers;
}
