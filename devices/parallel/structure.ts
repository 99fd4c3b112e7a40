// Values held in arrays and plain objects.
import {
  invalid,
  isTensor,
  isVariable,
  LIMITS,
  show,
  StructureBudget,
  type Literal,
  type Tensor,
  type Variable,
} from '../../sdk/index.js';

export type Value = Tensor | Variable;
export type Nested<Leaf> = Leaf | readonly Nested<Leaf>[] | { readonly [key: string]: Nested<Leaf> };

/** The structure of `T`, with a tensor for each value in it. `any` stays, and the recursive `Nested` is not expanded. */
export type Tensors<T, Leaf = Tensor> = 0 extends 1 & T
  ? T
  : [Nested<Variable>] extends [T]
    ? Nested<Leaf>
    : [Nested<Tensor>] extends [T]
      ? Nested<Leaf>
      : T extends Tensor | Variable | Literal
        ? Leaf
        : { -readonly [K in keyof T]: Tensors<T[K], Leaf> };

export function isValue(node: unknown): node is Value {
  return isTensor(node) || isVariable(node);
}

/** The innermost first item of nested arrays: an empty array, or anything but an array. */
function firstIn(node: unknown): unknown {
  for (let depth = 0; Array.isArray(node) && node.length > 0 && depth <= LIMITS.structureDepth; depth++) node = node[0];
  return node;
}

/** An array of numbers is one literal, not a container. Nor is a Map or a promise, which would look empty. */
export function isContainer(node: unknown): node is Record<string, unknown> {
  const first = firstIn(node);
  if (isValue(first)) return first !== node;
  return Object.prototype.toString.call(first) === '[object Object]';
}

/** Where only tensors and variables belong, an empty array is a container too. */
export function isStructure(node: unknown): boolean {
  return isContainer(node) || Array.isArray(firstIn(node));
}

/** The structure that all of `nodes` share, with `combine` of their values at each place. */
export function zipValues(
  where: string,
  nodes: readonly unknown[],
  combine: (values: readonly unknown[]) => unknown,
  isBranch: (node: unknown) => boolean = isContainer,
  path: readonly string[] = [],
  budget = new StructureBudget(where),
): unknown {
  const [first] = nodes;
  if (!nodes.some(isBranch)) return combine(nodes);
  const container = nodes.find(isBranch) as object;
  budget.open(path.length, (Array.isArray(container) ? container : Object.keys(container)).length);
  const outline = (node: unknown): string =>
    isBranch(node) ? JSON.stringify([Array.isArray(node), Object.keys(node as object).sort()]) : '';
  const expected = nodes.length > 1 ? outline(first) : '';
  const odd = nodes.findIndex((node) => node !== first && outline(node) !== expected);
  if (odd >= 0) {
    const place = path.length > 0 ? ` at ${path.join('/')}` : '';
    throw invalid(
      `${where}: part 0 has ${show(first)}${place}, but part ${odd} has ${show(nodes[odd])}. Give them one structure.`,
    );
  }
  const below = (key: string): unknown => {
    const children = (nodes as Record<string, unknown>[]).map((node) => node[key]);
    return zipValues(where, children, combine, isBranch, [...path, key], budget);
  };
  if (Array.isArray(first)) return first.map((_, i) => below(String(i)));
  return Object.fromEntries(Object.keys(first as object).map((key) => [key, below(key)]));
}

export function valuesIn(where: string, node: unknown): unknown[] {
  const values: unknown[] = [];
  zipValues(where, [node], ([value]) => values.push(value), isStructure);
  return values;
}

/** The structure of `node`, with `values` in the order of `valuesIn`. */
export function withValues(node: unknown, values: readonly unknown[]): unknown {
  let next = 0;
  return zipValues('withValues', [node], () => values[next++], isStructure);
}
