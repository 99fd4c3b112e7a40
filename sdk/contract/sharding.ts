// How an op may be split among the devices of a mesh: which input axes go to which output axes, and which are reduced.
import type { Attrs } from './attrs.js';
import type { InputSpec } from './op.js';
import type { TensorSpec } from '../base/shape.js';
import type { Tensor } from './tensor.js';

/** One for each axis. Null, or `_` in an equation, is an axis that the op needs whole. */
export type AxisLabels = readonly (string | number | null)[];

/** One device's share of a call. */
export interface LocalOp<A = Attrs> {
  /** Its parts, and the host inputs as they were given. */
  readonly inputs: readonly Tensor[];
  /** The whole call's inputs. */
  readonly specs: readonly InputSpec[];
  readonly attrs: A;
  /** The parts that it must give. */
  readonly outputs: readonly TensorSpec[];
  /** Where each of those parts starts in its whole tensor. */
  readonly begins: Readonly<Record<'inputs' | 'outputs', readonly (readonly number[])[]>>;
}

export interface ShardingRule<A = Attrs> {
  /**
   * An equation such as `'mk,kn->mn'`, or its labels as lists, for all but the host inputs. The last term on each side
   * serves any further tensors, and `...` stands for axes that broadcast. Axes with one label are split alike, in
   * proportion if their lengths differ. An output that lacks a label is reduced over it. Without `axes`, the op goes by its decomposition.
   */
  readonly axes?: string | Readonly<Record<'inputs' | 'outputs', readonly AxisLabels[]>>;
  /** Default: `sum`, which is left partial until something needs it. */
  readonly reduction?: 'sum' | 'product' | 'min' | 'max';
  /** Partial sums pass through: if all inputs are partial, or for `scaling` if the other input is a plain number. */
  readonly linear?: boolean | 'scaling';
  /** It reads only its inputs' shapes. */
  readonly shapeOnly?: boolean;
  /** If the first input is split on an axis that has no label, the op goes by its decomposition instead of gathering. */
  readonly piecewise?: boolean;
  /** By label: position `i` of the output is position `i + shift` of the input, as in a slice. */
  readonly shifts?: ReadonlyMap<string | number, number>;
  /** The position of a host input that gives the output's shape. Each device gets that of its own part. */
  readonly shapeInput?: number;
  /** One device's outputs, written in ops. Default: the op itself on the parts. */
  local?(op: LocalOp<A>): Tensor[];
}
