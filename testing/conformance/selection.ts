// Which checks run, and how exact each has to be: patterns over their ids.
import { types } from 'node:util';
import { option } from '../../sdk/index.js';

/** A regular expression, or segments that an id must have in order: `Erf`, `float64`, `gradient/Erf/float64`. */
export type Pattern = string | RegExp;

export interface SelectionOptions {
  /** Runs just the checks that match one of these. */
  readonly only?: readonly Pattern[];
  /** Checks to leave out: patterns, or a reason for each pattern. They are counted and listed in the report. */
  readonly skip?: readonly Pattern[] | Readonly<Record<string, string>>;
  /** The error allowed in floats, for all checks or by pattern; the pattern with the most segments wins. */
  readonly tolerance?: number | Readonly<Record<string, number>>;
}

const isPattern = (value: unknown): boolean => types.isRegExp(value) || (typeof value === 'string' && value !== '');
const isPatterns = (value: unknown): boolean => Array.isArray(value) && value.every(isPattern);
const isTolerance = (value: unknown): boolean => typeof value === 'number' && value >= 0 && value < Infinity;
const isTableOf = (value: unknown, accepts: (item: unknown) => boolean): boolean =>
  option.object.accepts(value) && !types.isRegExp(value) && Object.values(value as object).every(accepts);

export const SELECTION_OPTIONS = {
  only: option.rule("an array of patterns, such as ['MatMul', /^behaviour/]", isPatterns),
  skip: option.rule(
    "an array of patterns such as ['Erf/float64'], or reasons by pattern",
    (value) => isPatterns(value) || isTableOf(value, (reason) => typeof reason === 'string'),
  ),
  tolerance: option.rule(
    "a number that is not negative, or such numbers by pattern, as in { 'Exp/float32': 1e-3 }",
    (value) => isTolerance(value) || isTableOf(value, isTolerance),
  ),
};

function matches(pattern: Pattern, id: string): boolean {
  if (typeof pattern !== 'string') return id.search(pattern) >= 0;
  const wanted = pattern.split('/');
  let found = 0;
  for (const segment of id.split('/')) if (segment === wanted[found]) found++;
  return found === wanted.length;
}

export class Selection {
  readonly #only: readonly Pattern[] | undefined;
  readonly #skips: (readonly [Pattern, string])[];
  readonly #tolerance: number | undefined;
  readonly #tolerances: [string, number][];

  constructor({ only, skip = [], tolerance = {} }: SelectionOptions) {
    this.#only = only;
    this.#skips = Array.isArray(skip)
      ? (skip as Pattern[]).map((pattern) => [pattern, `matches the skip ${String(pattern)}`])
      : Object.entries(skip as Record<string, string>);
    this.#tolerance = typeof tolerance === 'number' ? tolerance : undefined;
    const depth = ([pattern]: [string, number]): number => pattern.split('/').length;
    this.#tolerances = Object.entries<number>(typeof tolerance === 'number' ? {} : tolerance).sort(
      (a, b) => depth(a) - depth(b),
    );
  }

  includes(id: string): boolean {
    return this.#only?.some((pattern) => matches(pattern, id)) ?? true;
  }

  reasonToSkip(id: string): string | undefined {
    return this.#skips.find(([pattern]) => matches(pattern, id))?.[1];
  }

  /** The tolerance that the options give this check, if any. */
  toleranceFor(id: string): number | undefined {
    return this.#tolerances.findLast(([pattern]) => matches(pattern, id))?.[1] ?? this.#tolerance;
  }
}
