// Tensors or variables held in arrays and plain objects.
import { isFloat } from '../base/dtype.js';
import { StructureBudget } from '../base/limits.js';
import { invalid, show } from '../base/status.js';
import { isTensor, isVariable, type Tensor, type Variable } from '../contract/tensor.js';

export type Tree<Leaf> = Leaf | readonly Tree<Leaf>[] | { readonly [key: string]: Tree<Leaf> };

/** The structure of `T`, with `Leaf` in place of each tensor or variable. `any` stays as it is, and a `Tree` is not opened. */
export type Mirror<T, Leaf> = 0 extends 1 & T
  ? T
  : [Tree<Variable>] extends [T]
    ? Tree<Leaf>
    : [Tree<Tensor>] extends [T]
      ? Tree<Leaf>
      : T extends Tensor | Variable
        ? Leaf
        : { -readonly [K in keyof T]: Mirror<T[K], Leaf> };

export interface Branch {
  /** The keys that lead to the leaf. */
  readonly path: readonly string[];
  readonly leaf: Tensor | Variable;
}

function mapLeaves(where: string, tree: unknown, change: (branch: Branch) => unknown): unknown {
  const budget = new StructureBudget(where);
  const map = (node: unknown, path: readonly string[]): unknown => {
    if (isTensor(node) || isVariable(node)) return change({ path, leaf: node });
    if (Array.isArray(node)) {
      budget.open(path.length, node.length);
      return node.map((child, i) => map(child, [...path, String(i)]));
    }
    if (Object.prototype.toString.call(node) !== '[object Object]') {
      const found = `${path.length > 0 ? `${path.join('/')} is` : 'it was given'} ${show(node)}`;
      throw invalid(`${where}: ${found}. Give a tensor or a variable, or arrays and objects of them.`);
    }
    const entries = Object.entries(node as object);
    budget.open(path.length, entries.length);
    return Object.fromEntries(entries.map(([key, child]) => [key, map(child, [...path, key])]));
  };
  return map(tree, []);
}

/** The leaves of a tree that is to be differentiated: at least one, and all floats. */
export function floatBranches(where: string, tree: unknown): Branch[] {
  const branches: Branch[] = [];
  mapLeaves(where, tree, (branch) => branches.push(branch));
  if (branches.length === 0) throw invalid(`${where}: ${show(tree)} holds no tensor or variable. Give at least one.`);
  const odd = branches.find(({ leaf }) => !isFloat(leaf.dtype));
  if (odd)
    throw invalid(
      `${where}: ${odd.path.join('/') || 'the value'} is ${odd.leaf.dtype}, which has no gradient. Cast it to a float.`,
    );
  return branches;
}

/** The structure of `tree`, with `leaves` in the order of its branches. */
export function withLeaves<T, Leaf>(tree: T, leaves: readonly Leaf[]): Mirror<T, Leaf> {
  let next = 0;
  return mapLeaves('withLeaves', tree, () => leaves[next++]) as Mirror<T, Leaf>;
}
