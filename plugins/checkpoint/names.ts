// The names under which the tensors and variables of a nested structure are saved.
import {
  checkValue,
  invalid,
  isTensor,
  isVariable,
  option,
  show,
  StructureBudget,
  type Context,
  type Tensor,
  type Tree,
  type Variable,
} from '../../sdk/index.js';
import { checkOwnValue, isRecord } from './layout.js';

/** Arrays and objects, nested as for an optimizer. A lone value would have no name. */
export type Named<Leaf> = Readonly<Record<string, Tree<Leaf>>> | readonly Tree<Leaf>[];

const isBranch = (value: unknown): value is object =>
  !isTensor(value) && !isVariable(value) && (Array.isArray(value) || isRecord(value));

const BRANCH = option.rule('an object of names and values, such as { weights }, or an array', isBranch);

/** Each value under the keys that lead to it, joined by slashes, which is how an optimizer names its state. */
export function namedValues(where: string, ctx: Context, values: unknown): Map<string, Tensor | Variable> {
  checkValue(where, 'the third argument', values, BRANCH);
  const named = new Map<string, Tensor | Variable>();
  const budget = new StructureBudget(where);
  const walk = (branch: object, prefix: string, depth: number): void => {
    const entries: [string, unknown][] = Object.entries(branch);
    budget.open(depth, entries.length);
    for (const [key, value] of entries) {
      const name = prefix + key;
      if (isBranch(value) && !hidesContents(value)) {
        walk(value, `${name}/`, depth + 1);
        continue;
      }
      checkOwnValue(where, ctx, show(name), value as Tensor);
      if (named.has(name)) throw invalid(`${where}: two values are both named ${show(name)}. Change one of the keys.`);
      named.set(name, value as Tensor);
    }
  };
  walk(values as object, '', 0);
  return named;
}

/** An instance whose fields are all private would silently count as empty. */
function hidesContents(branch: object): boolean {
  const prototype: unknown = Object.getPrototypeOf(branch);
  const isPlain = Array.isArray(branch) || prototype === null || Object.getPrototypeOf(prototype) === null;
  return !isPlain && Object.keys(branch).length === 0;
}
