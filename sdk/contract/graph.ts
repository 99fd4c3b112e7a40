// A traced function as plain data.
import type { ModuleKernel } from './device.js';
import type { Expr } from './expr.js';
import type { InputSpec, OpSpec } from './op.js';
import type { TensorSpec } from '../base/shape.js';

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
   * - `custom`: an op that a custom device gets on every call.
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
}

/** Each value is made once, by an input or by a node, and before it is used. */
export interface Graph {
  readonly inputs: readonly GraphValue[];
  readonly nodes: readonly GraphNode[];
  readonly outputs: readonly GraphInput[];
}

/** For each value, the nodes that use it. */
export function usersOf({ nodes }: Graph): Map<number, GraphNode[]> {
  const users = new Map<number, GraphNode[]>();
  for (const node of nodes) {
    for (const { id } of node.inputs) {
      const list = users.get(id);
      if (!list) users.set(id, [node]);
      else if (list.at(-1) !== node) list.push(node);
    }
  }
  return users;
}

/** The values that a node or an output uses, oldest first. */
export function idsUsedBy({ nodes, outputs }: Graph): number[] {
  const uses = [...nodes.flatMap(({ inputs }) => inputs), ...outputs];
  return [...new Set(uses.map(({ id }) => id))].sort((a, b) => a - b);
}
