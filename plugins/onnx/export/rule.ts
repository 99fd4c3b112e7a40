// How one of our ops is written in ONNX's.
import type { OpSpec } from '../../../sdk/index.js';
import type { Shaped, Value, Writer } from './writer.js';

/**
 * Adds nodes that compute the op, and gives its outputs in their shapes. It throws `Declined` for a call that it
 * cannot do exactly, which must follow from `op` alone.
 * @param inputs One for each of the op's. Read a host input's values from `op`.
 */
export type Rule = (w: Writer, inputs: readonly Shaped[], op: OpSpec) => Value | readonly Value[];

export type Rules = Readonly<Record<string, Rule>>;
