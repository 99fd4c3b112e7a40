// What a checkpoint holds, in the same form whatever its format.
import { show, StatusError, type NumericData, type Shape } from '../../sdk/index.js';
import type { Element } from './elements.js';

export type Metadata = Readonly<Record<string, string>>;

/** One array in a file, whose values have not been read. */
export interface Stored {
  readonly name: string;
  /** As the file spells it. */
  readonly dtype: string;
  /** Undefined if it cannot be loaded. */
  readonly element: Element | undefined;
  readonly shape: Shape;
  /** Its values in row-major order. It needs an `element`, and the file still open. */
  readonly read: () => Promise<NumericData>;
  /** The same for `count` of them, if the format lets them be read and checked alone. */
  readonly readRange?: (first: number, count: number) => Promise<NumericData>;
}

export interface Contents {
  readonly metadata: Metadata;
  /** The values that were asked for, in that order. Each has one part, or one per replica. */
  readonly tensors: ReadonlyMap<string, readonly Stored[]>;
}

/** The members of `all` that have these names. Without names, it is all of them. */
export function select<T>(all: ReadonlyMap<string, T>, names: readonly string[] | undefined): ReadonlyMap<string, T> {
  if (!names) return all;
  const missing = names.find((name) => !all.has(name));
  if (missing === undefined) return new Map(names.map((name) => [name, all.get(name)!]));
  throw new StatusError('NOT_FOUND', `it has no tensor ${show(missing)}. Its names are ${show([...all.keys()])}.`);
}
