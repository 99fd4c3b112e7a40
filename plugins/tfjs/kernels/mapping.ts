// The form in which a TF.js kernel is written in our ops. Results are those of TF.js's CPU backend.
import { StatusError, type Context, type Tensor } from '../../../sdk/index.js';
import { cast } from '../../../sdk/ops/index.js';
import type { Library } from '../library.js';

/** By TF.js's names, or by position for a list. Borrowed. An optional one may be absent. */
export type Inputs = Readonly<Record<string, Tensor>>;

export interface Surroundings {
  readonly ctx: Context;
  readonly tf: Library;
  /** An input's values, if the host has them. Not for a fused mapping. */
  readonly known: (input: string) => Int32Array | undefined;
  /** An input's values, by a blocking read if need be. Not for a fused mapping. */
  readonly read: (input: string) => Float32Array | Int32Array;
}

/** It runs inside a `tidy`. If an op refuses its arguments, the call is forwarded. */
export interface Mapping {
  (inputs: Inputs, attrs: never, surroundings: Surroundings): Tensor | readonly Tensor[];
  /** With this many elements in its inputs, it is compiled by `ctx.fn`. */
  readonly fusesFrom?: number;
  /** With fewer elements than this on a CPU device, it is forwarded if that is allowed. */
  readonly forwardsBelow?: number;
}

export type Mappings = Readonly<Record<string, Mapping>>;

/** Below this, a chain of elementwise ops takes less time than tracing it would save. */
const WORTH_FUSING = 4096;

export function fused(mapping: Mapping, fusesFrom = WORTH_FUSING): Mapping {
  return Object.assign(mapping, { fusesFrom });
}

/** For a chain of some fifty ops, which unless it is compiled takes far longer than TF.js's own loop. */
export function longChain(mapping: Mapping): Mapping {
  return Object.assign(fused(mapping), { forwardsBelow: WORTH_FUSING });
}

/** Has the call forwarded. */
export function decline(reason: string): never {
  throw new StatusError('UNIMPLEMENTED', reason);
}

export const CHANNELS_LAST = [0, 2, 3, 1];
export const CHANNELS_FIRST = [0, 3, 1, 2];

export const castTo = (x: Tensor, dtype: Tensor['dtype']): Tensor => (x.dtype === dtype ? x : cast(x, dtype));
export const float = (x: Tensor): Tensor => castTo(x, 'float32');
/** TF.js counts with bools. */
export const numeric = (x: Tensor): Tensor => (x.dtype === 'bool' ? cast(x, 'int32') : x);

export function countTo(length: number): number[] {
  return Array.from({ length }, (_, index) => index);
}
