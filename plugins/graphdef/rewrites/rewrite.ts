// How one of TensorFlow's ops is written in ours.
import {
  isNarrow,
  sizeOf,
  widen,
  type Attrs,
  type Context,
  type Operand,
  type Shape,
  type Tensor,
} from '../../../sdk/index.js';
import { cast, fill } from '../../../sdk/ops/index.js';
import { checkArray } from '../../importer/index.js';

export interface RewriteTools {
  readonly ctx: Context;
  /** The values of an input that decides a shape. */
  readonly ints: (index: number) => number[];
  /** The same for a tensor made from such inputs. */
  readonly valuesOf: (tensor: Tensor) => number[];
  /** An input for an op that reads it on the host: JavaScript values if it is a small constant. */
  readonly operand: (index: number) => Operand;
  /** A seed that is new for each call and each run. */
  readonly seed: () => Tensor;
  /** Fails the run unless the condition holds. */
  readonly check: (condition: Tensor, message: string) => void;
}

/** The inputs are borrowed, and the attributes are the node's own: those with defaults may be missing. */
export type Rewrite = (inputs: readonly Tensor[], attrs: Attrs, tools: RewriteTools) => Tensor | Tensor[];
export type Rewrites = Readonly<Record<string, Rewrite>>;

export const UNEVEN = 'it indexes a batch that is sharded unevenly. Give every replica as many examples.';

/** The same op under another name, with those of its attributes that still apply. */
export function alias(op: string, ...kept: string[]): Rewrite {
  return (inputs, attrs, { ctx }) => ctx.execute(op, inputs, pick(attrs, ...kept));
}

/** For a rewrite of several steps and one result: as an op does, it widens narrow inputs and rounds only once. */
export function widened(rewrite: Rewrite): Rewrite {
  return (inputs, attrs, tools) => {
    if (!isNarrow(inputs[0].dtype)) return rewrite(inputs, attrs, tools);
    const wide = inputs.map((x) => (isNarrow(x.dtype) ? cast(x, widen(x.dtype)) : x));
    return cast([rewrite(wide, attrs, tools)].flat()[0], inputs[0].dtype);
  };
}

export function pick(attrs: Attrs, ...names: string[]): Attrs {
  return Object.fromEntries(names.flatMap((name) => (attrs[name] === undefined ? [] : [[name, attrs[name]]])));
}

export function count(length: number, start = 0): number[] {
  checkArray('the positions along an axis', length);
  return Array.from({ length }, (_, i) => start + i);
}

/** The length of axes merged into one. The batch of an unevenly sharded tensor is -1, and so is what it merges into. */
export function merged(lengths: Shape): number {
  return lengths.includes(-1) ? -1 : sizeOf(lengths);
}

export function scalarLike({ context, dtype }: Tensor, value: number | bigint): Tensor {
  return fill(context, [], value, dtype);
}
