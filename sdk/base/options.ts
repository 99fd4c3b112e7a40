// Checks on the objects and functions that callers pass in.
import { LIMITS } from './limits.js';
import { invalid, show } from './status.js';

export interface OptionRule {
  /** Completes "Give ...". */
  readonly expected: string;
  readonly required?: boolean;
  accepts(value: unknown): boolean;
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function rule(expected: string, accepts: (value: unknown) => boolean): OptionRule {
  return { expected, accepts };
}

/** Rules for `checkOptions`. */
export const option = {
  rule,
  any: rule('anything', () => true),
  boolean: rule('true or false', (value) => typeof value === 'boolean'),
  string: rule('a string', (value) => typeof value === 'string'),
  function: rule('a function', (value) => typeof value === 'function'),
  object: rule('an object', isObject),
  array: rule('an array', (value) => Array.isArray(value) && value.length <= LIMITS.structureItems),
  signal: rule('an AbortSignal', (value) => value instanceof AbortSignal),
  duration: rule('a positive number of milliseconds', (value) => typeof value === 'number' && value > 0),
  device: rule(
    "a device name such as 'CPU:0', or a handle from ctx.register",
    (value) => typeof value === 'string' || (isObject(value) && typeof value.name === 'string'),
  ),
  integer: (min: number, max: number): OptionRule =>
    rule(
      `a whole number from ${min} to ${max}`,
      (n) => typeof n === 'number' && Number.isInteger(n) && n >= min && n <= max,
    ),
  // Their wording is only worked out for an error: formatting every rule's would slow every start.
  oneOf: (...choices: readonly unknown[]): OptionRule => ({
    accepts: (value) => choices.includes(value),
    get expected() {
      return `one of ${choices.map(show).join(', ')}`;
    },
  }),
  listOf: (item: OptionRule): OptionRule => ({
    accepts: (value) => Array.isArray(value) && value.length > 0 && value.findIndex((each) => !item.accepts(each)) < 0,
    get expected() {
      return `a non-empty array, each item being ${item.expected}`;
    },
  }),
  required: (optional: OptionRule): OptionRule => Object.create(optional, { required: { value: true } }) as OptionRule,
};

export function checkValue(where: string, what: string, value: unknown, rule: OptionRule): void {
  if (rule.accepts(value)) return;
  throw invalid(`${where}: ${what} is ${value === undefined ? 'missing' : show(value)}. Give ${rule.expected}.`);
}

/** Checks the members of `given` that have a rule. `undefined` counts as absent. */
export function checkMembers(where: string, given: object, rules: Readonly<Record<string, OptionRule>>): void {
  for (const key in rules) {
    const value = (given as Record<string, unknown>)[key];
    if (value !== undefined || rules[key].required) checkValue(where, key, value, rules[key]);
  }
}

/** Like `checkMembers`, but also refuses members that have no rule, so that a typo is never ignored. */
export function checkOptions(where: string, given: unknown, rules: Readonly<Record<string, OptionRule>>): void {
  if (given !== undefined && (!isObject(given) || ArrayBuffer.isView(given))) {
    throw invalid(
      `${where}: the options are ${show(given)}. Give an object with any of ${Object.keys(rules).join(', ')}.`,
    );
  }
  for (const key in given) {
    if (!Object.hasOwn(rules, key)) {
      throw invalid(`${where}: unknown option ${show(key)}. The options are ${Object.keys(rules).join(', ')}.`);
    }
  }
  checkMembers(where, given ?? {}, rules);
}
