// The walk over the scalar IR that code generators share. A term that is used twice is visited once.
import type { Expr } from '../sdk/index.js';

/** Every term of the expressions, each after its arguments. */
export function termsOf(...roots: readonly Expr[]): Expr[] {
  const terms = new Set<Expr>();
  const visit = (term: Expr): void => {
    if (terms.has(term)) return;
    if ('args' in term) term.args.forEach(visit);
    terms.add(term);
  };
  roots.forEach(visit);
  return [...terms];
}

/** Computes a result for each term from those of its arguments, in the order of `termsOf`, and returns the root's. */
export function foldExpr<T>(root: Expr, visit: (term: Expr, args: T[]) => T): T {
  const results = new Map<Expr, T>();
  for (const term of termsOf(root))
    results.set(term, visit(term, 'args' in term ? term.args.map((arg) => results.get(arg)!) : []));
  return results.get(root)!;
}

/** The inputs that the expressions read, one term for each index. */
export function inputsOf(...roots: readonly Expr[]): Extract<Expr, { op: 'input' }>[] {
  const inputs = termsOf(...roots).filter((term) => term.op === 'input');
  return [...new Map(inputs.map((input) => [input.index, input])).values()];
}

/** `root`, with each term for which `replace` gives another replaced. Shared terms stay shared. */
export function substitute(root: Expr, replace: (term: Expr) => Expr | undefined): Expr {
  return foldExpr<Expr>(root, (term, args) => replace(term) ?? ('args' in term ? { ...term, args } : term));
}
